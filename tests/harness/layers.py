"""A MODEL of one linear layer in any weight format, with CPU emulations of GPU-only kernels."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import comfy.ops
import torch
from comfy.model_management import load_models_gpu
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.backends import eager
from torch import nn

from comfyui_plumbline.comfy_compat.quantization import quantize_layer
from comfyui_plumbline.lora.unmerged import get_adapters, unmerge_loras
from comfyui_plumbline.lora.weight_adapters import build_builtin_delta
from comfyui_plumbline.verify.files import FORMATS

from .direct import create_noise

WEIGHT, BIAS = "diffusion_model.layer.weight", "diffusion_model.layer.bias"
KINDS = ["bf16", "fp8_fast", *(kind for kind in FORMATS if kind != "fp8_mixed")]


@contextmanager
def emulate_blackwell_kernels():
    """Emulate the nvfp4 and mxfp8 matmuls on the CPU. Like the GPU kernels, they accumulate in fp32 and round once."""

    def multiply_nvfp4(
        a, b, tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b, bias=None, out_dtype=None, **_
    ):
        operands = (a, tensor_scale_a, block_scale_a), (b, tensor_scale_b, block_scale_b)
        return multiply_operands(
            [eager.dequantize_nvfp4(*operand, torch.float32) for operand in operands], bias, out_dtype
        )

    def multiply_mxfp8(a, b, block_scale_a, block_scale_b, bias=None, out_dtype=None):
        operands = (a, block_scale_a), (b, block_scale_b)
        return multiply_operands(
            [eager.dequantize_mxfp8(*operand, torch.float32) for operand in operands], bias, out_dtype
        )

    def multiply_operands(operands, bias, dtype):
        return nn.functional.linear(*operands, None if bias is None else bias.float()).to(dtype)

    with patch.multiple(eager, scaled_mm_nvfp4=multiply_nvfp4, scaled_mm_mxfp8=multiply_mxfp8):
        yield


def build_layer_model(kind, outputs, inputs=256, dtype=torch.bfloat16, bias=True):
    """Return a MODEL whose layer is in format `kind`, and its dequantized fp32 weight."""
    weight = create_noise(outputs, inputs, seed=10) / inputs**0.5
    if kind in FORMATS and FORMATS[kind].layer_config:
        operations = comfy.ops.mixed_precision_ops({}, dtype)
        tensors, weight = quantize_layer("layer", weight, FORMATS[kind].layer_config, **FORMATS[kind].options)
    else:
        operations = comfy.ops.fp8_ops if kind == "fp8_fast" else comfy.ops.manual_cast
        tensors = {"layer.weight": weight.to(dtype if kind == "bf16" else torch.float8_e4m3fn)}
        weight = tensors["layer.weight"].float()
    tensors |= {"layer.bias": (create_noise(outputs, seed=11) / 2).to(dtype)} if bias else {}
    diffusion_model = nn.ModuleDict({"layer": operations.Linear(inputs, outputs, bias=bias)}).requires_grad_(False)
    diffusion_model.load_state_dict(tensors, strict=False, assign=True)
    base = nn.ModuleDict({"diffusion_model": diffusion_model})
    vars(base).update(get_dtype=lambda: dtype, manual_cast_dtype=dtype, model_config=SimpleNamespace(quant_config=None))
    return ModelPatcher(base, torch.device("cpu"), torch.device("cpu")), weight


def attach_deltas(model, *patches):
    """Return a clone of `model` with `patches` added, each a (key, delta, strength) tuple."""
    model = model.clone()
    for key, delta, strength in patches:
        model.add_patches({key: delta}, strength)
    return model


def load_layer(model):
    """Load `model` and return its layer as a callable, with patches applied."""
    model = unmerge_loras(model)
    load_models_gpu([model, *model.get_nested_additional_models()])
    layer, adapters = model.model.diffusion_model.layer, get_adapters(model)
    return (lambda x: adapters[layer](layer, x)) if layer in adapters else layer


def measure_retained_fractions(kind, sizes, bias=True, form="lora", tokens=4096, outputs=2048):
    """Return the fraction of a LoRA update that reaches the output, for each update-to-weight norm ratio in `sizes`.

    Outputs are rounded, so the fraction is the projection of the output's change onto the exact update.
    """
    model, weight = build_layer_model(kind, outputs, bias=bias)
    x = create_noise(tokens, 256).bfloat16()
    left = create_noise(outputs, 16, seed=1)
    right = create_noise(16, 256, seed=2)
    if form == "lokr":
        left, right = create_noise(8, 8, seed=1), create_noise(outputs // 8, 32, seed=2)
    change = torch.kron(left, right) if form == "lokr" else left @ right
    parts = ("lokr_w1", "lokr_w2") if form == "lokr" else ("lora_up.weight", "lora_down.weight")
    delta = build_builtin_delta(dict(zip(parts, (left, right), strict=True)))
    unit = float(weight.norm() / change.norm())
    update = x.float() @ (unit * change).T

    def measure_fraction(size):
        plus, minus = (
            load_layer(attach_deltas(model, (WEIGHT, delta, sign * unit * size)))(x).float() for sign in (1, -1)
        )
        return float(((plus - minus) * update).sum() / update.square().sum()) / (2 * size)

    return list(map(measure_fraction, sizes))
