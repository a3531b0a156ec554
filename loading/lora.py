"""Application of a LoRA file to a MODEL and a CLIP. An unmatched key is an error."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import nn

from ..comfy_compat.module_configs import CONFIG_SUFFIX
from ..core.variants import Variant
from ..lora.file import has_adapter_keys, parse_updates
from ..lora.key_mapping import (
    apply_aliases,
    flatten_layer_name,
    get_transformer_weights,
    is_encoder_layer,
    normalize_encoder_name,
)
from ..lora.matching import Deltas, match_encoder, match_updates, validate_match
from ..lora.module_configs import match_module_configs
from ..lora.peft_config import get_config_paths
from ..lora.weight_adapters import attach_clip_lora, build_config_deltas
from ..model_patches.attach import attach_sampling_config, get_sampling_config
from ..utils.checkpoint import Checkpoint
from ..utils.files import FileSignature, get_file_signature
from ..utils.messages import log_info, log_warning
from .checkpoint import read_checkpoint
from .detection.components import LORA, require_component, suggest_compatible_files
from .detection.distilled import apply_lora_schedule, detect_distillation
from .detection.lora_family import build_wrong_family_error, is_lora_compatible
from .model_files import get_relative_path, list_candidate_files


def load_lora(model: ModelPatcher, path: Path, strength: float = 1) -> ModelPatcher:
    return load_lora_with_clip(model, None, path, strength)[0]


def load_lora_with_clip(
    model: ModelPatcher, clip: CLIP | None, path: Path, strength: float = 1
) -> tuple[ModelPatcher, CLIP | None]:
    sampling_config, checkpoint = get_sampling_config(model), read_checkpoint(path)
    deltas, clip_deltas = build_lora_deltas(
        checkpoint, path, sampling_config.variant, model.model, clip and clip.cond_stage_model
    )
    if strength == 0:
        log_info("strength is 0, so the LoRA is off.")
        return model, clip
    log_info(
        f"{len(deltas)} weights patched" + (f", and {len(clip_deltas)} in the text encoder" if clip_deltas else "")
    )
    relative_path = get_relative_path(path)
    if strength > 0:
        sampling_config = apply_lora_schedule(
            sampling_config,
            relative_path,
            detect_distillation(sampling_config.variant, relative_path, checkpoint.metadata, is_lora=True),
        )
    model = attach_sampling_config(model, replace(sampling_config, loras=(*sampling_config.loras, relative_path)))
    model.add_patches(deltas, strength)
    return model, attach_clip_lora(clip, clip_deltas, strength) if clip_deltas else clip


def build_lora_deltas(
    checkpoint: Checkpoint, path: Path, variant: Variant, model: nn.Module, encoder: nn.Module | None = None
) -> tuple[Deltas, Deltas]:
    """Return the LoRA's deltas for `model` and for the text `encoder`."""

    @cache
    def normalize_name(layer: str) -> str:
        return (
            normalize_encoder_name(layer)
            if is_encoder_layer(layer)
            else apply_aliases(flatten_layer_name(layer), variant.family.aliases)
        )

    name, weights = checkpoint.name, checkpoint.rename_keys(lambda key: None if key.endswith(CONFIG_SUFFIX) else key)
    has_only_configs = checkpoint.tensors and not weights.tensors
    if not has_only_configs and not has_adapter_keys(weights):
        require_component(weights, LORA)
    updates = [] if has_only_configs else parse_updates(weights, path, normalize_name)
    model_updates = [update for update in updates if not is_encoder_layer(update.layer)]
    encoder_updates = [update for update in updates if is_encoder_layer(update.layer)]
    targets = get_transformer_weights(model, variant.family.fused)
    lora_match = match_updates(model_updates, targets, normalize_name)
    if lora_match.unmatched and (error := build_wrong_family_error(name, model_updates, lora_match, variant)):
        with suggest_compatible_files(lambda other: is_lora_compatible(other, targets, normalize_name), "loras"):
            raise error
    deltas = validate_match(lora_match, name, variant.name) | build_config_deltas(
        match_module_configs(checkpoint, variant, model)
    )
    if encoder is not None:
        return deltas, match_encoder(encoder_updates, encoder, name)
    if encoder_updates and not deltas:
        raise ValueError(f"{name} trains only the text encoder. Connect clip, and give Encode this node's CLIP.")
    if encoder_updates:
        log_warning(
            f"{name} also trains the text encoder. To apply that part, connect clip, and give Encode this node's CLIP."
        )
    return deltas, {}


def get_lora_file_signatures(lora_name: str | None) -> list[FileSignature]:
    """Return the signatures of a listed LoRA and its possible configs, for a node's `fingerprint_inputs`."""
    return [
        get_file_signature(path)
        for lora in list_candidate_files("loras", lora_name)
        for path in (lora, *get_config_paths(lora))
    ]
