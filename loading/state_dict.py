"""Strict state dict loading. ComfyUI only logs a warning for missing and unexpected keys."""

import json
import re

import torch
from comfy import model_management
from comfy.quant_ops import QUANT_ALGOS
from torch import nn

from ..comfy_compat.quantization import QUANT_FORMAT_SUFFIX, find_quantized_layers
from ..kernels.attention import KERNEL_CONFIG_SUFFIX
from ..utils.checkpoint import Checkpoint, iter_parameter_shapes, validate_checkpoint
from ..utils.messages import log_warning

_FORMAT_HINT = "Use a bf16, fp8, int8_convrot or nvfp4 file made for ComfyUI, or the loader that was made for this one."
_UNSUPPORTED_QUANTIZERS = {
    r"\.(wscales|wtscale|smooth_factor)$": "Nunchaku (SVDQuant)",
    r"\.(absmax|SCB)$|\.quant_state\.": "bitsandbytes",
    r"\.(qweight|qzeros)$": "GPTQ or AWQ",
    r"\.(svd_up|zero_point)$": "SDNQ",
    r"\.weight\._(data|scale)\b": "quanto",
    r"\._weight_\w+$|\.weight:\w+$": "torchao",
    r"\.trellis$": "EXL3",
    r"\.encoded_exponent$": "DFloat11",
    r"\.W_q$": "HQQ",
    r"\.weight_packed$": "compressed-tensors",
    r"\.biases$": "MLX",
}


def reject_unsupported_quantization(checkpoint: Checkpoint) -> None:
    for pattern, quantizer in _UNSUPPORTED_QUANTIZERS.items():
        if checkpoint.has_key_matching(pattern):
            raise ValueError(
                f"{checkpoint.name} is quantized with {quantizer}, which Plumbline does not support. {_FORMAT_HINT}"
            )


def load_weights(module: nn.Module, checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> None:
    """Assign the tensors of `checkpoint` to `module`, cast to `dtype` if set. Only casting copies a tensor."""
    quantized = find_quantized_layers(checkpoint)
    _check_formats(checkpoint, quantized)
    kernel_keys = {key for key in checkpoint.tensors if key.endswith(KERNEL_CONFIG_SUFFIX)}
    if not {key.removesuffix(".config") for key in kernel_keys} <= dict(module.named_modules()).keys():
        log_warning(f"{checkpoint.name} selects an attention kernel that this ComfyUI lacks. Update ComfyUI to use it.")
    packed_keys = {
        key for key in checkpoint.tensors if key.rpartition(".")[0] in quantized and not key.endswith(".bias")
    }
    configurable = {f"{name}.config" for name, child in module.named_modules() if hasattr(child, "with_config")}
    packed_keys |= kernel_keys | (configurable & checkpoint.tensors.keys())
    validate_checkpoint(checkpoint, dict(iter_parameter_shapes(module)), packed_keys)
    tensors = {key: t if dtype is None or key in packed_keys else t.to(dtype) for key, t in checkpoint.tensors.items()}
    module.requires_grad_(False).load_state_dict(tensors, strict=False, assign=True)
    model_management.archive_model_dtypes(module)


def _check_formats(checkpoint: Checkpoint, quantized: set[str]) -> None:
    try:
        formats = {
            json.loads(checkpoint.tensors[name + QUANT_FORMAT_SUFFIX].numpy().tobytes()).get("format")
            for name in quantized
        }
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{checkpoint.name} has an invalid quantization config. {_FORMAT_HINT}") from error
    if unknown := formats - QUANT_ALGOS.keys():
        raise ValueError(
            f"{checkpoint.name} is quantized as {', '.join(sorted(map(str, unknown)))[:80]}, which this ComfyUI does "
            "not support. Update ComfyUI, or use another file."
        )
    for key in checkpoint.tensors:
        layer, _, name = key.rpartition(".")
        if re.fullmatch(r"weight_scale(_inv)?|scale_weight", name) and layer not in quantized:
            raise ValueError(f"{checkpoint.name} has scaled weights, but no quantization config. {_FORMAT_HINT}")
