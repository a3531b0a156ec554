"""Linear layers fused with an activation, a residual, or other layers that have the same input.

A layer with a LoRA is not fused: the LoRA reads the activation, and its update must be added before the residual.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ..comfy_compat.layers import cast_weights, get_dequantized_weights, is_unmodified_linear
from . import quantized_linear
from .activation import Activation, apply_activation
from .dispatch import Operator, can_fuse_inplace
from .residual import gated_residual
from .segments import PerSegment, split_segments


class SharedInput(NamedTuple):
    """Intermediate results computed once for layers with the same input, as (tokens, channels)."""

    hidden: Tensor | None = None  # this layer's slice of the LoRA down projections
    quantized: Tensor | None = None  # the input, quantized for the layers' kernels


class LinearRunner(Protocol):
    """Runs a layer with its LoRAs, on the weights of this device."""

    def __call__(self, layer: nn.Linear, x: Tensor, *, shared: SharedInput = ...) -> Tensor: ...
    def has_lora(self, layer: nn.Module) -> bool: ...
    def has_token_masks(self, layer: nn.Module) -> bool: ...
    def get_lora_down(self, layer: nn.Module) -> nn.Linear | None: ...
    def can_share_quantized_input(self, layer: nn.Module) -> bool: ...
    def get_device_copy(self, layer: nn.Module, x: Tensor) -> nn.Module: ...


def _can_fuse_layer(x: Tensor, layer: nn.Linear, linear: LinearRunner) -> bool:
    """Return True if `layer` has an integer kernel, which applies an activation while it quantizes its input."""
    is_unpatched = can_fuse_inplace(x) and not linear.has_lora(layer) and is_unmodified_linear(layer)
    return is_unpatched and quantized_linear.has_kernel(layer) and quantized_linear.supports_row_scales(layer)


@Operator
def activation_linear(x: Tensor, layer: nn.Linear, linear: LinearRunner, activation: Activation) -> Tensor:
    """Return `layer(activation(x))`."""
    return linear(layer, apply_activation(x, activation))


@activation_linear.register(lambda x, layer, linear, activation: bool(activation) and _can_fuse_layer(x, layer, linear))
def _fuse_activation(x: Tensor, layer: nn.Linear, linear: LinearRunner, activation: Activation) -> Tensor:
    return comfy.ops.linear_input_act(linear.get_device_copy(layer, x), x, activation)


@Operator
def linear_gated_residual(
    x: Tensor,
    layer: nn.Linear,
    linear: LinearRunner,
    residual: Tensor,
    gates: PerSegment,
    split_index: int | None = None,
    activation: Activation = None,
) -> Tensor:
    """Return `residual + gate * layer(activation(x))`."""
    return gated_residual(residual, activation_linear(x, layer, linear, activation), gates, split_index)


def _supports_residual(
    x: Tensor,
    layer: nn.Linear,
    linear: LinearRunner,
    residual: Tensor,
    gates: PerSegment,
    split_index: int | None = None,
    activation: Activation = None,
) -> bool:
    """Return True if all tokens of a segment share one gate and the kernel exists. ComfyUI 0.30 lacks it."""
    has_one_gate = len(gates[0] if split_index is None else x) == 1
    return has_one_gate and _can_fuse_layer(x, layer, linear) and hasattr(QuantizedTensor, "linear_input_act")


@linear_gated_residual.register(_supports_residual)
def _fuse_residual(
    x: Tensor,
    layer: nn.Linear,
    linear: LinearRunner,
    residual: Tensor,
    gates: PerSegment,
    split_index: int | None = None,
    activation: Activation = None,
) -> Tensor:
    segments = zip(split_segments(x, split_index), split_segments(residual, split_index), gates, strict=False)
    device_copy = linear.get_device_copy(layer, x)
    with cast_weights(device_copy, x, layer.weight.dtype) as (weight, bias):  # one upload for both segments
        weight = weight.to(x.dtype)
        outputs = [
            weight.linear_input_act(tokens, bias, activation, residual=skip, residual_scale=gate.flatten())
            for tokens, skip, gate in segments
            if tokens.numel()
        ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


@Operator
def shared_input_linear(x: Tensor, layers: Sequence[nn.Linear], linear: LinearRunner) -> list[Tensor]:
    """Return `layer(x)` for each of `layers`, such as q, k and v."""
    return list(map(partial(linear, x=x), layers))  # after a graph break, torch.compile fails on a comprehension


@shared_input_linear.register(lambda x, layers, linear: can_fuse_inplace(x))
def _share_input(x: Tensor, layers: Sequence[nn.Linear], linear: LinearRunner) -> list[Tensor]:
    """Read `x` once to quantize it, and once for all LoRA down projections."""
    tokens = x.flatten(0, -2)
    quantized = (
        quantized_linear.quantize_shared_input(layers, tokens)
        if all(map(linear.can_share_quantized_input, layers))
        else None
    )
    hidden = _project_lora_downs([linear.get_lora_down(layer) for layer in layers], tokens)
    return [linear(layer, x, shared=SharedInput(part, quantized)) for layer, part in zip(layers, hidden, strict=True)]


def _project_lora_downs(downs: Sequence[nn.Linear | None], tokens: Tensor) -> list[Tensor | None]:
    """Return the output of each of `downs` from one matmul, or all None if fewer than two are present."""
    present = [down for down in downs if down is not None]
    if len(present) < 2:
        return [None] * len(downs)
    ranks = [down.out_features for down in present]
    weight, bias = tokens.new_empty(sum(ranks), tokens.shape[1]), tokens.new_zeros(sum(ranks))
    for down, weight_slice, bias_slice in zip(present, weight.split(ranks), bias.split(ranks), strict=True):
        # One layer at a time, since streamed weights share their buffers.
        with get_dequantized_weights(down, tokens) as (down_weight, down_bias):
            weight_slice.copy_(down_weight)
            if down_bias is not None:
                bias_slice.copy_(down_bias)
    outputs = iter(F.linear(tokens, weight, bias).split(ranks, dim=1))
    return [None if down is None else next(outputs) for down in downs]


@Operator
def swiglu_projection(
    x: Tensor, gate: nn.Linear, up: nn.Linear, down: nn.Linear, linear: LinearRunner
) -> tuple[Tensor, Activation]:
    """Return a tensor, and the activation that turns it into `silu(gate(x)) * up(x)`, the input of `down`."""
    gates, values = shared_input_linear(x, [gate, up], linear)
    return F.silu(gates, inplace=True).mul_(values), None


def _supports_stacking(x: Tensor, gate: nn.Linear, up: nn.Linear, down: nn.Linear, linear: LinearRunner) -> bool:
    are_fusible = all(_can_fuse_layer(x, layer, linear) for layer in (down, gate, up))
    return are_fusible and quantized_linear.should_stack_weights([gate, up], x)


@swiglu_projection.register(_supports_stacking)
def _stack_weights(
    x: Tensor, gate: nn.Linear, up: nn.Linear, down: nn.Linear, linear: LinearRunner
) -> tuple[Tensor, Activation]:
    return quantized_linear.stacked_matmul([linear.get_device_copy(layer, x) for layer in (gate, up)], x), "swiglu"
