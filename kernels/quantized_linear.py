"""Matrix multiplication in the quantized format of a ComfyUI layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor, TensorCoreFP8Layout, ck, get_layout_class
from comfy_kitchen import tensor as layouts
from torch import Tensor

from ..comfy_compat.layers import cast_weights, is_comfyui_linear, is_hooked, is_quantized

_ROW_SCALE_FIELD = "s_channel"  # of the grouped int8 layout, at any bit width
# Their `scale` field multiplies the kernel's fp32 accumulator. That of mxfp8 holds only powers of two.
_LAYOUTS_WITH_FP32_SCALE = (
    layouts.TensorCoreFP8Layout,
    layouts.TensorCoreNVFP4Layout,
    layouts.TensorWiseINT8Layout,
    layouts.TensorCoreConvRotW4A4Layout,
)


def _get_layout(layer: Any) -> Any:
    """Return the layout class that ComfyUI's format table gives for a quantized `layer`."""
    return get_layout_class(QUANT_ALGOS[layer.quant_format]["comfy_tensor_layout"])


def _is_plain_int8(layer: Any) -> bool:
    return is_quantized(layer) and issubclass(_get_layout(layer), layouts.TensorWiseINT8Layout)


def _get_scale_field(layer: Any) -> str | None:
    """Return the layout parameter that scales the fp32 accumulator, or None if only the input can be scaled."""
    layout = _get_layout(layer)
    if hasattr(layout.Params, _ROW_SCALE_FIELD):
        return _ROW_SCALE_FIELD
    return "scale" if issubclass(layout, _LAYOUTS_WITH_FP32_SCALE) else None


def has_kernel(layer: Any) -> bool:
    """Return True if ComfyUI runs the matmul of `layer` in its storage format of 8 bits or fewer."""
    if not is_comfyui_linear(layer) or is_hooked(layer) or layer.weight_function or layer.bias_function:
        return False
    if isinstance(layer, comfy.ops.fp8_ops.Linear):
        return getattr(layer, "weight_comfy_model_dtype", layer.weight.dtype) == torch.float8_e4m3fn
    return (
        is_quantized(layer) and not layer._full_precision_mm and not getattr(layer, "comfy_force_cast_weights", False)
    )


def supports_row_scales(layer: Any) -> bool:
    """Return True if the kernel of `layer` accepts one scale per output feature. Requires `has_kernel(layer)`."""
    return _is_plain_int8(layer) or (is_quantized(layer) and _get_scale_field(layer) == _ROW_SCALE_FIELD)


def scaled_matmul(
    layer: Any, x: Tensor, factor: float | Tensor, quantized: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return `x @ (factor * weight).T` and, separately, the bias. Requires `has_kernel(layer)`.

    `quantized` is the result of `quantize_shared_input` for `x`, if available.
    """
    if (smoothing := getattr(layer, "pre_quant_scale", None)) is not None:
        x = x * smoothing.to(x)
    if not is_quantized(layer):
        return _run_unscaled_fp8_matmul(layer, x, float(factor))
    field = _get_scale_field(layer)
    if quantized is None or field is None:
        quantized = _quantize_input(layer, x if field else x * factor)
    with cast_weights(layer, x, layer.weight.dtype) as (weight, bias):
        scales = (
            {field: _multiply_scale(getattr(weight._params, field).to(x.device, torch.float32), factor)}
            if field
            else {}
        )
        params = replace(weight._params, orig_dtype=x.dtype, **scales)  # copied: `_params` may belong to the layer
        return F.linear(quantized, QuantizedTensor(weight._qdata, weight._layout_cls, params)), _clone_bias(bias)


def _multiply_scale(scale: Tensor, factor: float | Tensor) -> Tensor:
    return scale * (factor.flatten() if isinstance(factor, Tensor) and scale.ndim == 1 else factor)


def quantize_shared_input(layers: Sequence[Any], x: Tensor) -> Tensor | None:
    """Return `x` quantized once for all `layers`, or None if they cannot share it. Their `forward` accepts it too."""
    if not all(has_kernel(layer) and is_quantized(layer) and layer.weight.dtype == x.dtype for layer in layers):
        return None
    input_scales = (getattr(layer, name, None) for layer in layers for name in ("input_scale", "pre_quant_scale"))
    if len({layer.quant_format for layer in layers}) > 1 or any(scale is not None for scale in input_scales):
        return None
    quantized = _quantize_input(layers[0], x) if _get_scale_field(layers[0]) else x
    return None if quantized is x else quantized


def _quantize_input(layer: Any, x: Tensor) -> Tensor:
    """Return `x` quantized for `layer`, or unchanged for integer kernels, which quantize their input internally."""
    if not QUANT_ALGOS[layer.quant_format].get("quantize_input", True):
        return x
    scale = getattr(layer, "input_scale", None)
    return QuantizedTensor.from_float(x, layer.layout_type, scale=None if scale is None else scale.to(x.device))


def _run_unscaled_fp8_matmul(layer: Any, x: Tensor, factor: float) -> tuple[Tensor, Tensor | None]:
    """Run the matmul of the loaders' fp8_e4m3fn_fast mode, whose weights have no scale."""
    quantized, scale = QuantizedTensor.from_float(x, "TensorCoreFP8Layout"), x.new_full((), factor, dtype=torch.float32)
    with cast_weights(layer, x, torch.float8_e4m3fn) as (weight, bias):
        params = TensorCoreFP8Layout.Params(scale=scale, orig_dtype=x.dtype, orig_shape=tuple(weight.shape))
        return F.linear(quantized, QuantizedTensor(weight, "TensorCoreFP8Layout", params)), _clone_bias(bias)


def _clone_bias(bias: Tensor | None) -> Tensor | None:
    """Return a copy of `bias`, because the next upload overwrites the buffer of a streamed bias."""
    return None if bias is None else bias.clone()


def should_stack_weights(layers: Sequence[Any], x: Tensor) -> bool:
    """Return True if the int8 weights can be concatenated, and that moves fewer bytes than an unfused activation."""
    if not all(has_kernel(layer) and _is_plain_int8(layer) for layer in layers):
        return False
    rotations = {(layer.weight._params.convrot, layer.weight._params.convrot_groupsize) for layer in layers}
    width = x.shape[-1]
    return len(rotations) == 1 and all(layer.bias is None for layer in layers) and 2 * x.numel() // width >= width


def stacked_matmul(layers: Sequence[Any], x: Tensor) -> Tensor:
    """Return the outputs of `layers`, concatenated along the channels. Requires `should_stack_weights`."""
    output_sizes, params = [layer.out_features for layer in layers], layers[0].weight._params
    values = x.new_empty(sum(output_sizes), x.shape[-1], dtype=torch.int8)
    scales = x.new_empty(sum(output_sizes), 1, dtype=torch.float32)
    for layer, *destinations in zip(layers, values.split(output_sizes), scales.split(output_sizes), strict=True):
        with cast_weights(layer, x, layer.weight.dtype) as (weight, _):
            for destination, source in zip(destinations, weight.layout_cls.get_plain_tensors(weight), strict=True):
                destination.copy_(source.reshape(-1, destination.shape[1]))
    return ck.int8_linear(x, values, scales, None, x.dtype, params.convrot, params.convrot_groupsize)
