"""Regional LoRA: y = Wx + m * BAx, where m is a token mask."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher

from ..comfy_compat.module_configs import CONFIG_SUFFIX
from ..comfy_compat.patches import WeightPatch, clone_with_added_patches
from ..kernels.attention import KERNEL_CONFIG_SUFFIX
from ..lora.deltas import parse_formula
from ..model_patches.attach import get_sampling_config
from ..models import ARCHITECTURES
from ..utils.messages import capture_messages, log_info, log_warning, summarize_names
from .checkpoint import read_checkpoint
from .lora import build_lora_deltas


class _CachedApplication(NamedTuple):
    key: tuple[ModelPatcher, int]
    model: ModelPatcher
    messages: list[str]


@dataclass
class RegionalLoraFile:
    """A Region node's LoRA. That node has no model input, so the LoRA is matched when sampling starts."""

    path: Path
    strength: float
    _cached: _CachedApplication | None = None  # reused when only the seed changes

    def __call__(self, model: ModelPatcher, region_index: int) -> ModelPatcher:
        if self._cached is None or self._cached.key != (model, region_index):
            with capture_messages() as messages:
                self._cached = _CachedApplication(
                    (model, region_index), self._apply_lora(model, region_index), messages
                )
        for line in self._cached.messages:
            log_info(line)
        return self._cached.model

    def _apply_lora(self, model: ModelPatcher, region_index: int) -> ModelPatcher:
        variant, patches, skipped_keys = get_sampling_config(model).variant, [], []
        for target, delta in build_lora_deltas(read_checkpoint(self.path), self.path, variant, model.model)[0].items():
            key, weight_slice = (target, None) if isinstance(target, str) else target
            if key.endswith(CONFIG_SUFFIX) and not key.endswith(KERNEL_CONFIG_SUFFIX):
                raise ValueError(
                    f"{self.path.name} has {key}, which configures the whole model and cannot be restricted to a "
                    "region. Apply this LoRA with Plumbline Load LoRA."
                )
            patch = WeightPatch(self.strength, delta, 1.0, weight_slice, None, region_index=region_index)
            if re.search(ARCHITECTURES[variant.family].token_layer_pattern, key) and _is_maskable_update(
                model, key, patch
            ):
                patches.append((key, patch))
            else:
                skipped_keys.append(key.removeprefix("diffusion_model."))
        if not patches:
            raise ValueError(
                f"{self.path.name} is of a type that cannot be restricted to a region, such as DoRA or LoHa. "
                "Use a plain LoRA or a LoKr, or apply this one to the whole image with Plumbline Load LoRA."
            )
        if skipped_keys:
            unused = summarize_names(skipped_keys, 3)
            log_warning(
                f"{len(skipped_keys)} weights of {self.path.name} cannot be restricted to a region, "
                f"and are unused: {unused}."
            )
        return clone_with_added_patches(model, patches)


def _is_maskable_update(model: ModelPatcher, key: str, patch: WeightPatch) -> bool:
    path, _, name = key.rpartition(".")
    layer = model.model.get_submodule(path)
    if name != "weight" or not hasattr(layer, "in_features"):
        return False
    formula = parse_formula(patch, (layer.out_features, layer.in_features))
    return bool(formula and not formula.scales_shape)
