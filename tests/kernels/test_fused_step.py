"""The output and the kernel calls of a full denoising step on the GPU code paths."""

from collections import Counter
from functools import cache

import comfy.model_management
import pytest
import torch
from comfy.quant_ops import QuantizedTensor
from roofline import GPUS, count_kernels, estimate_seconds

from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.kernels import dispatch
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.lora.weight_adapters import build_builtin_delta
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.utils.checkpoint import Checkpoint
from comfyui_plumbline.verify.files import get_block_matrices, quantize_state_dict, to_single_file
from comfyui_plumbline.verify.full_size import NO_FILE
from harness import files
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.layers import emulate_blackwell_kernels
from harness.tiny_models import get_tiny_pipeline

EDIT = "qwen-image-edit-2511"
NAMES = [EDIT, "qwen-image-2.1", "z-image"]
HAS_RESIDUAL = hasattr(QuantizedTensor, "linear_input_act")


@pytest.fixture(autouse=True)
def fake_accelerator(monkeypatch):
    for kind in ("fp8", "nvfp4"):
        monkeypatch.setattr(comfy.model_management, f"supports_{kind}_compute", lambda *_: True)
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: True)
    with emulate_blackwell_kernels():
        yield


@cache
def build_tensors(name, kind, wide):
    """Return the weights in format `kind`. Z-Image's last MLP layer can be quantized only if `wide`."""
    directory = get_tiny_pipeline(name, heads=6, depth=2) if wide else get_tiny_pipeline(name, heads=2, depth=4)
    tensors = to_single_file(VARIANTS[name].family, files.load_weights(directory / "transformer"))
    return tensors if kind == "bf16" else quantize_state_dict(tensors, kind)[0]


def build_model(name, kind, dtype, lora, wide=False):
    """Return a model with a small-magnitude LoRA with bias deltas, like one extracted from a fine-tune."""
    variant, weights = VARIANTS[name], build_tensors(name, "bf16", wide)
    model = load_transformer(NO_FILE, variant, dtype, file=Checkpoint(name, dict(build_tensors(name, kind, wide))))
    model = attach_sampling_config(model, SamplingConfig(variant, variant.schedule))
    for seed, (key, weight) in enumerate(get_block_matrices(weights).items() if lora else ()):
        up, down = create_noise(len(weight), 4, seed=seed), create_noise(4, weight.shape[1], seed=seed + 1)
        deltas = {key: build_builtin_delta({"lora_up.weight": up, "lora_down.weight": down})}
        if (bias := key.removesuffix("weight") + "bias") in weights:
            deltas[bias] = build_builtin_delta({"diff": up[:, 0]})
        assert model.add_patches({f"diffusion_model.{name}": delta for name, delta in deltas.items()}, lora)
    return model


def run_step(model, name, batch_size=1, token_rows=8):
    """Run one step, and return its latent and kernel costs. 2511's reference has half the tokens of its target."""
    patch = VARIANTS[name].family.patch_size
    start = create_latent(model, token_rows * patch, 16 * patch, batch_size)
    extras = {"reference_latents": [create_latent(model, 16, 16, seed=3)]} if name == EDIT else {}
    with count_kernels() as cost:
        return run_sampler(model, create_conditioning(**extras), sigmas=(0.8, 0), start=start), cost


def count_kernel_calls(cost):
    return Counter(kernel.name for kernel in cost.elements())


@pytest.mark.parametrize(("kind", "batch_size"), [("bf16", 2), ("int8_convrot", 2), ("fp8_scaled", 1)])
@pytest.mark.parametrize("lora", [0, 0.01])
@pytest.mark.parametrize("name", NAMES)
def test_fused_kernels_change_only_the_rounding(monkeypatch, name, lora, kind, batch_size):
    """In 8 bits a rounding difference can change a quantization level, so the bound is the format's own error."""
    model = build_model(name, kind, "fp32", lora)
    fused, fused_cost = run_step(model, name, batch_size)
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: False)
    baseline, baseline_cost = run_step(model, name, batch_size)
    exact = baseline if kind == "bf16" else run_step(build_model(name, "bf16", "fp32", lora), name, batch_size)[0]
    assert (fused - baseline).norm() <= 1e-5 * baseline.norm() + (exact - baseline).norm()
    assert count_kernel_calls(fused_cost)["rms_rope"] > count_kernel_calls(baseline_cost)["rms_rope"] == 0


@pytest.mark.parametrize("name", NAMES)
def test_int8_step_fuses_activations_and_residuals(monkeypatch, name):
    model = build_model(name, "int8_convrot", "fp32", 0, wide=name == "z-image")
    fused, cost = run_step(model, name, token_rows=24)
    image_bytes = 24 * 16 * (768 if name == "z-image" else 256) * 4
    large = {kernel.name for kernel in cost if kernel.bytes >= 2 * image_bytes}
    assert not {"gelu", "silu", "layer_norm", "mul"} & large
    assert ("addcmul" in large) == (name == "z-image" or not HAS_RESIDUAL)
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: False)
    assert (fused - run_step(model, name, token_rows=24)[0]).norm() < 0.02 * fused.norm()


@pytest.mark.parametrize("kind", ["int8_convrot", "fp8_scaled", "nvfp4"])
@pytest.mark.parametrize("name", NAMES)
def test_step_with_lora_uses_quantized_matmuls_without_dequantizing(name, kind):
    def count_flops(lora):
        cost = run_step(build_model(name, kind, "bf16", lora), name)[1]
        flops = Counter()
        for kernel in cost.elements():
            flops[kernel.dtype] += kernel.flops
        assert not [kernel for kernel in cost if "dequant" in kernel.name]
        return flops

    baseline, adapted = count_flops(0), count_flops(1e-5)
    assert all(adapted[dtype] == baseline[dtype] for dtype in ("int8", "fp8", "fp4"))
    assert baseline["int8"] + baseline["fp8"] + baseline["fp4"] > baseline["bf16"]
    assert adapted["fp32"] < 1e-4 * adapted.total()
    assert baseline["bf16"] < adapted["bf16"] < baseline["bf16"] + 0.1 * baseline.total()


def test_qkv_share_lora_down_projection_and_input_quantization(monkeypatch):
    model = build_model("qwen-image-2.1", "fp8_scaled", "bf16", 0.01)
    run_step(model, "qwen-image-2.1")
    shared = count_kernel_calls(run_step(model, "qwen-image-2.1")[1])
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: False)
    unshared = count_kernel_calls(run_step(model, "qwen-image-2.1")[1])
    for kernel in ("linear", "quantize_fp8"):
        assert unshared[kernel] - shared[kernel] >= 2 * 4


def test_roofline_takes_maximum_of_compute_and_memory_time():
    gpu, x = GPUS["RTX 4090"], torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    cases = {
        lambda: x @ x: 2 * 4096**3 / (165e12 * 0.9),
        lambda: x + x[0]: (2 * x.nbytes + 2 * 4096) / (1008e9 * 0.88),
        lambda: x.float() @ x.float(): 2 * 4096**3 / (83e12 * 0.6) + 6 * x.nbytes / (1008e9 * 0.88),
        lambda: torch.empty(10**7, dtype=torch.uint8).to("meta"): 1e7 / (31.5e9 * 0.8),
        lambda: x.T.unflatten(0, (2, -1)): 0,
    }
    for compute, expected in cases.items():
        with count_kernels() as cost:
            compute()
        assert estimate_seconds(cost, gpu) == pytest.approx(expected)
