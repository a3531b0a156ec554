"""Pairs of tiny models on the same weights: one with Plumbline's forward pass, one with the built-in one."""

from functools import cache

import comfy.sd

from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.patch_model import patch_model
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.utils.checkpoint import Checkpoint

from . import files
from .direct import remove_wrappers
from .tiny_models import get_tiny_pipeline

QWEN_21 = "qwen-image-2.1"
WIDTH, DEPTH = 256, 4


def get_transformer_directory(name):
    return get_tiny_pipeline(name, heads=WIDTH // 128, depth=DEPTH) / "transformer"


@cache
def load_model_pair(name, patched=False):
    """Return Plumbline's model and the built-in one. With `patched`, 2.1 is the built-in module after Patch Model."""
    directory, variant = get_transformer_directory(name), VARIANTS[name]
    tensors = files.convert_transformer(files.load_weights(directory))
    checkpoint = Checkpoint(name, dict(tensors)) if name == QWEN_21 else None  # with the built-in model's fused layers
    model = attach_sampling_config(
        load_transformer(directory, variant, "fp32", file=checkpoint), SamplingConfig(variant, variant.schedule)
    )
    if name != QWEN_21:
        return model, remove_wrappers(model)
    builtin = comfy.sd.load_diffusion_model_state_dict(tensors)
    return patch_model(builtin, name) if patched else model, builtin
