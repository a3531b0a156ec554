"""Loading of a text encoder checkpoint as a CLIP."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import nn

from ..comfy_compat.files import make_checkpoint_writable
from ..comfy_compat.models import set_reload_function
from ..comfy_compat.quantization import convert_legacy_quantization, find_quantized_layers
from ..conditioning.clip import TextEncoder, Tokenizer
from ..core.prompts import TextEncoderConfig
from ..core.variants import Family, Variant
from ..models.common.text_encoders import build_clip, build_encoder_network
from ..utils.checkpoint import Checkpoint
from ..utils.messages import log_warning
from .checkpoint import read_checkpoint
from .detection.components import ENCODER, require_component, suggest_compatible_files
from .split import extract_component
from .state_dict import load_weights, reject_unsupported_quantization

_FIRST_NORM_KEY = "model.layers.0.input_layernorm.weight"


def load_clip(
    path: Path,
    variant: Variant,
    width: int,
    compute_dtype: torch.dtype,
    disable_dynamic: bool = False,
    file: Checkpoint | None = None,
) -> CLIP:
    """Load a CLIP whose hidden size is `width`. Weights keep their storage dtype, and are cast on each use."""
    encoder = variant.family.encoder
    with suggest_compatible_files(
        lambda other: _has_required_vision_tower(_extract_text_encoder(other, variant.family, width), encoder),
        "text_encoders",
    ):
        checkpoint = _extract_text_encoder(file or read_checkpoint(path), variant.family, width)
    if not _has_required_vision_tower(checkpoint, encoder):
        log_warning(
            f"{checkpoint.name} has no vision tower, so it may be a plain language model and not {encoder.label}. "
            "If the images ignore your prompt, choose the official encoder."
        )
    checkpoint = convert_legacy_quantization(make_checkpoint_writable(checkpoint) if disable_dynamic else checkpoint)
    checkpoint = checkpoint.rename_keys(partial(_to_comfyui_key, encoder))
    model = partial(TextEncoder, variant, partial(_build_text_encoder, encoder, checkpoint), compute_dtype)
    dtype, quantized = checkpoint.tensors[_FIRST_NORM_KEY].dtype, bool(find_quantized_layers(checkpoint))
    clip = build_clip(partial(Tokenizer, variant), model, path, dtype, quantized, dynamic=not disable_dynamic)
    set_reload_function(clip.patcher, _load_patcher, path, variant, width, compute_dtype)
    return clip


def _extract_text_encoder(file: Checkpoint, family: Family, width: int) -> Checkpoint:
    checkpoint = extract_component(file, ENCODER)
    reject_unsupported_quantization(checkpoint)
    require_component(checkpoint, ENCODER, family)
    if (
        actual_width := checkpoint.rename_keys(partial(_to_comfyui_key, family.encoder)).get_out_features(
            _FIRST_NORM_KEY
        )
    ) != width:
        raise ValueError(
            f"{checkpoint.name} is {actual_width} wide, and this model needs the {family.encoder.label} "
            f"that is {width} wide. Choose that file."
        )
    return checkpoint


def _has_required_vision_tower(checkpoint: Checkpoint, encoder: TextEncoderConfig) -> bool:
    """Return False if `encoder` needs a vision tower and `checkpoint` has none, so may be a plain language model."""
    return not encoder.image_processor or checkpoint.has_key_matching(r"visual\.")


def _load_patcher(*args: Any, **kwargs: Any) -> ModelPatcher:
    return load_clip(*args, **kwargs).patcher


def _to_comfyui_key(encoder: TextEncoderConfig, key: str) -> str | None:
    key = re.sub(r"^(model\.)?visual\.", "visual.", key)
    key = re.sub(r"^(model\.)?(language_model\.)?(model\.)?(?=layers\.|embed_tokens\.|norm\.)", "model.", key)
    unused = re.search(r"lm_head\.|logit_scale$|inv_freq$", key) or (
        key == "model.norm.weight" and not encoder.final_norm
    )
    return None if unused else key


def _build_text_encoder(
    encoder: TextEncoderConfig, checkpoint: Checkpoint, network_kwargs: dict[str, Any]
) -> nn.Module:
    module = build_encoder_network(encoder, checkpoint, network_kwargs)
    if (
        position_embedding := checkpoint.tensors.get("visual.pos_embed.weight")
    ) is not None and position_embedding.dtype.itemsize == 2:
        # ComfyUI interpolates the position embedding in the embedding's dtype.
        checkpoint.tensors["visual.pos_embed.weight"] = position_embedding.float()
    load_weights(module, checkpoint)
    return module
