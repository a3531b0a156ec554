"""Features of current ComfyUI that release 0.30 lacks."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import comfy.latent_formats
import comfy.model_prefetch
from torch import nn

TARGET_EMBEDDINGS = "target_embeddings"  # the Qwen-Image 2.1 submodule that offsets each joint target's latent


def build_torus_layout(*args: Any, **kwargs: Any) -> object:
    """Call ComfyUI's `torus_layout`. Only releases that have it can enable Seamless Tiling."""
    from comfy.ldm.modules.torus import torus_layout

    return torus_layout(*args, **kwargs)


def add_target_embeddings(diffusion_model: nn.Module) -> None:
    """Add ComfyUI's empty embedding table, which a file or LoRA fills through its `.config` key."""
    if find_spec("comfy.ldm.qwen_image21"):
        builtin = import_module("comfy.ldm.qwen_image21.model")
        if hasattr(builtin, "TargetEmbeddings"):
            diffusion_model.add_module(TARGET_EMBEDDINGS, builtin.TargetEmbeddings())


def exit_memory_compiler() -> None:
    """End the allocation scope that the built-in 2.1 model opens around its wrappers.

    Each tensor that outlives the scope costs a replacement page, which would double the VRAM of the KV cache. The
    scopes also cannot nest, as they would when Parallel interleaves branches.
    """
    if hasattr(comfy.model_prefetch, "malloc_graph_end"):
        comfy.model_prefetch.malloc_graph_end()


def get_preview_decoder_name(latent_format: str) -> str | None:
    """Return the preview decoder's file name prefix, or None if this release lacks the built-in `latent_format`."""
    builtin_format = getattr(comfy.latent_formats, latent_format, None)
    return builtin_format().taesd_decoder_name if builtin_format else None
