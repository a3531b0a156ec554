"""Construction and inspection of ComfyUI's layers, and access to their offloaded or quantized weights."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import comfy.model_prefetch
import comfy.ops
import comfy.quant_ops
import torch
from comfy.ldm.flux.layers import EmbedND
from torch import nn

from .types import Options

CPU_RESIDENT_ATTRIBUTE = "plumbline_off_device"  # set on a layer that ComfyUI neither loads nor patches

_NVFP4_RANGE = 448 * 6  # the largest fp8 block scale times the largest fp4 value


class LayerFactory(NamedTuple):
    """Builds layers that ComfyUI can offload, cast and quantize."""

    classes: Any = comfy.ops.manual_cast
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None

    def build_linear(self, in_features: int, out_features: int, bias: bool = False) -> nn.Linear:
        return self.classes.Linear(in_features, out_features, bias=bias, dtype=self.dtype, device=self.device)

    def build_rms_norm(self, width: int, eps: float) -> nn.RMSNorm:
        return self.classes.RMSNorm(width, eps=eps, dtype=self.dtype, device=self.device)

    def build_conv2d(self, in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
        return self.classes.Conv2d(in_channels, out_channels, kernel_size, dtype=self.dtype, device=self.device)


def get_layer_factory(weight_dtype: torch.dtype, compute_dtype: torch.dtype, quantized: bool) -> LayerFactory:
    """Return a factory for the layer classes that ComfyUI selects for these dtypes and `quantized`."""
    config = SimpleNamespace(quant_config={"mixed_ops": True} if quantized else None)
    device = comfy.model_management.get_torch_device()
    return LayerFactory(
        comfy.ops.pick_operations(weight_dtype, compute_dtype, device, model_config=config), weight_dtype
    )


def build_linear_from_weights(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    layer = LayerFactory(dtype=weight.dtype, device="meta").build_linear(weight.shape[1], weight.shape[0])
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def build_rope_embedder(theta: float, axes: Sequence[int]) -> nn.Module:
    """Build a module without buffers that maps positions (B, L, axes) to fp32 RoPE matrices (B, 1, L, D/2, 2, 2)."""
    return EmbedND(sum(axes), theta, list(axes))


@contextmanager
def get_dequantized_weights(layer: Any, like: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Yield the dequantized weight and bias on the device and in the dtype of `like`. Do not modify or retain them."""
    if not hasattr(layer, "comfy_cast_weights"):
        yield layer.weight.to(like), None
    elif _is_gguf(layer):
        yield layer.cast_bias_weight(like)
    else:
        with cast_weights(layer, like) as (weight, bias):
            yield weight.dequantize() if isinstance(weight, comfy.quant_ops.QuantizedTensor) else weight, bias


@contextmanager
def cast_weights(layer: Any, like: torch.Tensor, storage_dtype: torch.dtype | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield the weight and bias that ComfyUI passes to a kernel. With `storage_dtype`, the weight stays quantized."""
    comfy.ops.run_every_op()
    options = (
        {} if storage_dtype is None else {"dtype": storage_dtype, "compute_dtype": like.dtype, "want_requant": True}
    )
    weight, bias, stream = comfy.ops.cast_bias_weight(layer, like, bias_dtype=like.dtype, offloadable=True, **options)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


def is_quantized(layer: Any) -> bool:
    return isinstance(layer.weight, comfy.quant_ops.QuantizedTensor)


def is_cpu_resident(layer: nn.Module) -> bool:
    return CPU_RESIDENT_ATTRIBUTE in vars(layer)


def is_method_replaced(module: nn.Module, name: str) -> bool:
    """Return True if the instance overrides method `name`. ComfyUI unpatches by assigning the bound original."""
    return name in vars(module) and getattr(vars(module)[name], "__func__", None) is not getattr(type(module), name)


def is_hooked(module: nn.Module) -> bool:
    return is_method_replaced(module, "forward") or bool(module._forward_hooks or module._forward_pre_hooks)


def is_comfyui_linear(layer: Any) -> bool:
    return hasattr(layer, "in_features") and type(layer).__module__ == "comfy.ops"


def is_unmodified_linear(layer: Any) -> bool:
    """Return True if `layer` is a ComfyUI linear layer that computes only `x @ weight.T + bias`."""
    return is_comfyui_linear(layer) and getattr(layer, "pre_quant_scale", None) is None and not is_hooked(layer)


def supports_functional_linear(layer: Any) -> bool:
    """Return True if `F.linear` with the result of `get_dequantized_weights` is equivalent to calling `layer`."""
    return is_unmodified_linear(layer) or (_is_gguf(layer) and not is_hooked(layer))


def _is_gguf(layer: Any) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "is_ggml_quantized") and layer.is_ggml_quantized()


def supports_weight_hooks(layer: Any) -> bool:
    """Return False for the layers of a quantized model, which ComfyUI's hooks cannot patch in place."""
    return not hasattr(layer, "set_weight")


def copy_layer_to_device(layer: Any, device: torch.device) -> nn.Module:
    """Return a shallow copy of `layer` with its parameters on `device`. `layer` is not moved."""
    device_copy = copy.copy(layer)
    device_copy._parameters = {name: None if p is None else p.to(device) for name, p in layer._parameters.items()}
    return device_copy


def uses_dynamic_input_scale(layer: nn.Module) -> bool:
    """Return True if `layer` computes its input scale per call, so that each token's output depends on all tokens."""
    return getattr(layer, "quant_format", None) == "nvfp4" and getattr(layer, "input_scale", None) is None


def copy_with_input_scale(layer: Any, input_amax: torch.Tensor) -> nn.Module:
    """Return a shallow copy of `layer` that quantizes its input as if `input_amax` were its largest magnitude."""
    scaled_layer = copy.copy(layer)
    vars(scaled_layer)["input_scale"] = (input_amax / _NVFP4_RANGE).float()
    return scaled_layer


def iter_with_prefetch(modules: Sequence[nn.Module], device: torch.device, options: Options) -> Iterator[int]:
    """Yield each index of `modules`. Under dynamic VRAM, the next module's weights are prefetched during compute."""
    queue = comfy.model_prefetch.make_prefetch_queue(list(modules), device, options)
    for index, module in enumerate(modules):
        comfy.model_prefetch.prefetch_queue_pop(queue, device, module)
        yield index
    comfy.model_prefetch.prefetch_queue_pop(queue, device, None)
