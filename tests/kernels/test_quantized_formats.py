"""Every format in ComfyUI's table gets the kernels of its layout, whatever its name."""

import comfy.ops
import pytest
import torch
from comfy.quant_ops import QUANT_ALGOS

from comfyui_plumbline.comfy_compat.quantization import quantize_layer
from comfyui_plumbline.kernels import quantized_linear as kernels
from harness.direct import create_noise
from harness.releases import requires_current

GROUPED_FORMATS = [
    pytest.param(name, {"bits": bits}, marks=requires_current(f"{name} format"))
    for name, bits in {"w3a8_int8": 3, "asym_w4a8_int8": 4, "w5a8_int8": 5, "w6a8_int8": 6}.items()
]


def create_layer(format_name, options):
    tensors, _ = quantize_layer("layer", create_noise(64, 256) / 16, {"format": format_name}, **options)
    layer = comfy.ops.mixed_precision_ops({}, torch.bfloat16).Linear(256, 64, bias=False).requires_grad_(False)
    torch.nn.ModuleDict({"layer": layer}).load_state_dict(tensors, strict=False, assign=True)
    return layer


def assert_kernel_applies_factors(layer):
    """The factor must scale the fp32 accumulator: applied to the input, it would change the input's rounding."""
    x, row_factors = create_noise(32, 256, seed=1).bfloat16(), 2.0 ** (torch.arange(64) % 3)[:, None]
    expected = layer(x).float()
    assert kernels.has_kernel(layer)
    assert kernels.supports_row_scales(layer)
    assert torch.equal(kernels.scaled_matmul(layer, x, row_factors)[0].float(), expected * row_factors.T)
    error = kernels.scaled_matmul(layer, x, 0.7)[0].float() - 0.7 * expected
    assert error.norm() <= 2**-8 * (0.7 * expected).norm()


@pytest.mark.parametrize(("format_name", "options"), GROUPED_FORMATS)
def test_grouped_int8_format_uses_fused_kernels(format_name, options):
    assert_kernel_applies_factors(create_layer(format_name, options))


@pytest.mark.parametrize(("format_name", "options"), [("int8_tensorwise", {"per_channel": True}), GROUPED_FORMATS[1]])
def test_new_format_name_is_classified_by_layout(monkeypatch, format_name, options):
    layer = create_layer(format_name, options)
    monkeypatch.setitem(QUANT_ALGOS, "new_format", QUANT_ALGOS[format_name])
    layer.quant_format = "new_format"
    assert_kernel_applies_factors(layer)
