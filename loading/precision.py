"""Selection of storage and compute dtypes."""

from collections.abc import Sequence

import comfy.model_management as manager
import comfy.utils
import torch

from ..comfy_compat.models import Precision
from ..comfy_compat.quantization import find_quantized_layers
from ..utils.checkpoint import Checkpoint

DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TEXT_DTYPES = ("auto", "fp32")


def choose_precision(choice: str, checkpoint: Checkpoint, supported: Sequence[torch.dtype]) -> Precision:
    """Choose storage and compute dtypes. `auto` follows ComfyUI, and upcasts weights only if the device needs it."""
    device = manager.get_torch_device()
    file_dtype = None if find_quantized_layers(checkpoint) else comfy.utils.weight_dtype(checkpoint.tensors)
    if compute := DTYPES[choice]:
        weights = file_dtype if file_dtype and file_dtype.itemsize == 1 else compute
    else:
        allowed = manager.unet_dtype(
            device, comfy.utils.calculate_parameters(checkpoint.tensors), [*supported], file_dtype
        )
        compute = manager.unet_manual_cast(file_dtype and allowed, device, [*supported]) or allowed
        weights = min(allowed, file_dtype, key=lambda dtype: dtype.itemsize) if file_dtype else compute
    return Precision(weights if manager.supports_cast(device, weights) else compute, compute)


def choose_text_dtype(choice: str, model_compute: torch.dtype) -> torch.dtype:
    """Choose bf16, as the official pipelines do, unless the encoder is offloaded to a CPU, where bf16 is slow."""
    device = manager.text_encoder_device()
    has_bf16 = device == manager.get_torch_device() or manager.should_use_bf16(device)
    return torch.bfloat16 if choice == "auto" and model_compute == torch.bfloat16 and has_bf16 else torch.float32


def get_dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, candidate in DTYPES.items() if candidate == dtype), str(dtype).removeprefix("torch."))
