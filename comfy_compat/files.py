"""Tensors that ComfyUI memory-maps from safetensors files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ..utils.checkpoint import Checkpoint, Tensors

_KEEP_MAPPED_ATTRIBUTE = "plumbline_watched"  # set on a tensor whose loader node reruns when the file changes


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Return a file's tensors and metadata. The tensors are memory-mapped unless ComfyUI runs with --disable-mmap."""
    # The dynamic VRAM reader lacks the dtype of mxfp8 scales. The layers also accept them as uint8.
    getattr(comfy.utils, "_TYPES", {}).setdefault("F8_E8M0", torch.uint8)
    tensors, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    return tensors, metadata or {}


def make_checkpoint_writable(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with tensors that can be patched in place. Dynamic VRAM maps files read-only."""
    if not comfy.memory_management.aimdo_enabled:
        return checkpoint
    return replace(checkpoint, tensors={key: tensor.clone() for key, tensor in checkpoint.tensors.items()})


def mark_keep_mapped(tensor: torch.Tensor) -> torch.Tensor:
    """Exempt `tensor` from `copy_mapped_loras`, because its loader detects changes to the file."""
    setattr(tensor, _KEEP_MAPPED_ATTRIBUTE, True)
    return tensor


def copy_mapped_loras(model: ModelPatcher) -> None:
    """Copy the memory-mapped LoRA tensors of other loaders into RAM, in place and only once.

    Otherwise their values would change with the file, while the caches key them by object identity.
    """
    if os.name != "nt":  # Windows does not allow overwriting a mapped file
        for _, delta, *_ in (patch for patches in model.patches.values() for patch in patches):
            _copy_mapped_tensors(getattr(delta, "weights", delta))


def _copy_mapped_tensors(value: Any) -> None:
    if isinstance(value, tuple):  # a list holds another model's weights
        for item in value:
            _copy_mapped_tensors(item)
    elif (
        type(value) is torch.Tensor
        and not hasattr(value, _KEEP_MAPPED_ATTRIBUTE)
        and not value.untyped_storage().resizable()
    ):
        value.data = value.clone()  # only storage that torch allocated is resizable
