"""Marker tensors that record a saved model's variant and schedule.

ComfyUI's save nodes take no metadata from a model, so both are written as the keys of empty tensors. These survive
casting and quantization, and other loaders ignore them.
"""

import re
from functools import partial

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.models import ComfyModelConfig
from ..conditioning.model_config import find_model_config
from ..core.distilled import find_schedule_by_name
from ..core.sigmas import Schedule
from ..core.variants import Variant
from ..models import ARCHITECTURES
from ..utils.checkpoint import Checkpoint, Tensors
from .detection.distilled import resolve_sampling_config

MARKER_PREFIX = "plumbline."

_VARIANT_PREFIX, _DISTILLED_PREFIX = f"{MARKER_PREFIX}variant.", f"{MARKER_PREFIX}few_step."


def install_save_hook(model: ModelPatcher) -> None:
    config = model.model.model_config
    config.process_unet_state_dict_for_saving = partial(_add_markers, config)


def _add_markers(config: ComfyModelConfig, tensors: Tensors) -> Tensors:
    tensors = type(config).process_unet_state_dict_for_saving(config, tensors)
    for model in model_management.loaded_models():  # saving loads this clone and unloads the other clones
        if model is not None and getattr(model.model, "model_config", None) is config:
            return tensors | _build_markers(model)
    return tensors


def read_variant_markers(file: Checkpoint) -> list[str]:
    return [key.removeprefix(_VARIANT_PREFIX) for key in file.tensors if key.startswith(_VARIANT_PREFIX)]


def read_distilled_marker(file: Checkpoint, variant: Variant) -> Schedule | None:
    for key in file.tensors:
        if match := key.startswith(_DISTILLED_PREFIX) and re.fullmatch(
            r"(.+)\.(\d{1,2})", key.removeprefix(_DISTILLED_PREFIX)
        ):
            return find_schedule_by_name(ARCHITECTURES[variant.family].file_name_rules, match[1], int(match[2]) or None)
    return None


def _build_markers(model: ModelPatcher) -> Tensors:
    if find_model_config(model) is None:
        return {}
    sampling_config = resolve_sampling_config(model)
    names = [_VARIANT_PREFIX + sampling_config.variant.name]
    if sampling_config.variant.marker:
        names.append(f"model.diffusion_model.{sampling_config.variant.marker}")  # for the built-in loader
    if sampling_config.distilled:
        names.append(f"{_DISTILLED_PREFIX}{sampling_config.distilled.name}.{sampling_config.distilled.steps or 0}")
    return {name: torch.empty(0) for name in names}
