"""Weight loading and upload in a worker. No other node pack runs in that process, so ComfyUI can be monkey-patched."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management as manager
import comfy.model_patcher
import comfy.utils
import torch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher

from ...comfy_compat.layers import uses_dynamic_input_scale
from ...comfy_compat.memory import AsyncUpload
from ...loading.gguf import is_gguf_layer
from .mapped import load_memory_mapped


def configure_shared_ram(worker_count: int) -> None:
    """Memory-map model files, and divide the pinned memory limit between `worker_count` processes and ComfyUI."""
    if not args.disable_mmap:
        comfy.utils.load_torch_file = lambda path, **_: load_memory_mapped(Path(path))
    manager.MAX_PINNED_MEMORY /= worker_count + 1
    pin_inplace = ModelPatcher.pin_weight_to_device

    def pin_weight_copy(patcher: ModelPatcher, key: str) -> None:
        """Pin a copy, because CUDA cannot pin a read-only mapping. Weights over the limit stay memory-mapped."""
        weight = comfy.model_patcher.get_key_weight(patcher.model, key)[0]
        unpinned = weight is not None and weight.device.type == "cpu" and key not in patcher.pinned
        if unpinned and manager.TOTAL_PINNED_MEMORY + weight.nbytes <= manager.MAX_PINNED_MEMORY:
            if weight.data_ptr() not in manager.PINNED_MEMORY:
                comfy.utils.set_attr_param(patcher.model, key, weight.clone())
            pin_inplace(patcher, key)

    ModelPatcher.pin_weight_to_device = pin_weight_copy


def get_weight_capacity(device: torch.device) -> float:
    """Return the bytes available for weights. It uses total memory, not free memory, to be the same in every run."""
    return max(1, manager.get_total_memory(device) - manager.minimum_inference_memory())


def is_offloaded(layer: Any, device: torch.device) -> bool:
    """Return True if `layer` needs an upload. A GGUF layer uploads itself; a plain copy would lose its format."""
    return layer.weight.device != device and not is_gguf_layer(layer)


def start_upload(layer: Any, device: torch.device) -> Callable[[], Any]:
    """Start uploading `layer`'s weights. The returned function gives a copy on `device`; `layer` is unchanged."""
    weights = {name: p for name, p in layer._parameters.items() if p is not None and p.device != device}
    upload = AsyncUpload([*weights.values()], device)

    def finish_upload() -> Any:
        device_copy = copy.copy(layer)
        device_copy._parameters = layer._parameters | dict(zip(weights, upload(), strict=True))
        return device_copy

    return finish_upload


def needs_global_input_scale(layer: Any) -> bool:
    """Return True if `layer` quantizes its input by its maximum, which requires a GPU with kernels for the format."""
    return uses_dynamic_input_scale(layer) and not layer._full_precision_mm
