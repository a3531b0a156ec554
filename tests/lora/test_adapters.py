"""A linear layer with unmerged patches: its output, its kernels, and its precision for small-magnitude updates."""

import random

import comfy.hooks
import comfy.lora
import comfy.sd
import pytest
import torch
from comfy.weight_adapter import LoRAAdapter
from roofline import count_kernels

from comfyui_plumbline.comfy_compat.patches import compute_model_key, mark_new_patches_for_merge
from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.lora import deltas
from comfyui_plumbline.lora.unmerged import get_adapters, unmerge_loras
from comfyui_plumbline.lora.weight_adapters import DoRAAdapter, ScaledAdapter, build_builtin_delta
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.parallel.workers.transfer import can_serialize_patches
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness import files
from harness.direct import attach_random_lora, create_conditioning, create_noise, run_sampler
from harness.layers import (
    BIAS,
    KINDS,
    WEIGHT,
    attach_deltas,
    build_layer_model,
    emulate_blackwell_kernels,
    load_layer,
    measure_retained_fractions,
)
from harness.server import WIDE

OUTPUTS, INPUTS = 192, 256
KERNEL_FORMATS = [kind for kind in KINDS if kind not in ("bf16", "fp8")]
ADAPTER_TYPE_NAMES = ["lora", "lokr", "dora", "column dora", "builtin dora", "builtin column dora", "ia3", "loha"]


@pytest.fixture(autouse=True)
def all_kernels():
    with emulate_blackwell_kernels():
        yield


def create_delta(adapter_type, rows=OUTPUTS, seed=0):
    def create_tensor(*shape):
        return create_noise(*shape, seed=seed + sum(shape)) / 8

    low_rank = {"lora_up.weight": create_tensor(rows, 3), "lora_down.weight": create_tensor(3, INPUTS)}
    magnitudes = 1 + (create_tensor(1, INPUTS) if "column" in adapter_type else create_tensor(rows, 1))
    if "dora" in adapter_type:
        dora = DoRAAdapter.wrap_adapter(build_builtin_delta(low_rank, 2), magnitudes)
        return build_builtin_delta(low_rank | {"dora_scale": magnitudes}, 2) if "builtin" in adapter_type else dora
    if adapter_type == "ia3":
        return ScaledAdapter.wrap_adapter(None, magnitudes)
    hadamard = {f"hada_w{n}_{side}": 2 * t for n in "12" for side, t in zip("ab", low_rank.values(), strict=True)}
    kronecker = {
        "lokr_w1": create_tensor(4, 8),
        "lokr_w2_a": 4 * create_tensor(rows // 4, 2),
        "lokr_w2_b": create_tensor(2, INPUTS // 8),
    }
    return build_builtin_delta(
        {"lora": low_rank, "lokr": kronecker, "loha": hadamard, "bias": {"diff": create_tensor(rows)}}[adapter_type], 2
    )


def compute_merged_output(model, weight, x):
    weight, bias = weight.clone(), model.model.diffusion_model.layer.bias
    bias = None if bias is None else comfy.lora.calculate_weight(model.patches.get(BIAS, []), bias.float().clone(), "")
    return torch.nn.functional.linear(x, comfy.lora.calculate_weight(model.patches.get(WEIGHT, []), weight, ""), bias)


@pytest.mark.parametrize("seed", range(150))
def test_random_patch_stack_matches_comfyui_merged_weight(seed):
    rng, x = random.Random(seed), create_noise(2, 5, INPUTS)
    model, weight = build_layer_model(rng.choice(["bf16", "fp8"]), OUTPUTS, dtype=torch.float32, bias=seed % 3 > 0)
    may_merge = model.model.diffusion_model.layer.weight.dtype == torch.float32
    for index in range(rng.randint(1, 4)):
        adapter_type = rng.choice([*ADAPTER_TYPE_NAMES, "lora", "lora", "lokr"] + ["bias"] * 2 * (seed % 3 > 0))
        before = model
        rows = rng.choice([None, None, (0, 0, 64), (0, 64, 64), (0, 96, 96)])
        key = BIAS if adapter_type == "bias" else WEIGHT
        delta = create_delta(adapter_type, rows[2] if rows else OUTPUTS, index)
        model = attach_deltas(model, ((key, rows) if rows else key, delta, rng.choice([1, 0.6, -0.5])))
        if may_merge and rng.random() < 0.3:
            mark_new_patches_for_merge(model, base=before)
    expected = compute_merged_output(model, weight, x)
    assert compute_max_error(load_layer(model)(x), expected) <= 1e-5


@pytest.mark.parametrize("adapter_type", ADAPTER_TYPE_NAMES[:-1])
@pytest.mark.parametrize("kind", KERNEL_FORMATS)
def test_update_with_bias_delta_uses_quantized_kernel(kind, adapter_type):
    (model, weight), x = build_layer_model(kind, OUTPUTS), create_noise(128, INPUTS).bfloat16()
    patched = attach_deltas(model, (WEIGHT, create_delta(adapter_type), 0.8), (BIAS, create_delta("bias"), 1))

    def measure_matmuls_and_error(model):
        layer, expected = load_layer(model), compute_merged_output(model, weight, x.float())
        with count_kernels() as cost:
            out = layer(x.clone())
        assert out.dtype == x.dtype
        assert not [kernel for kernel in cost if "dequant" in kernel.name or kernel.dtype == "fp32"]
        large = [(kernel.dtype, kernel.flops) for kernel in cost if kernel.flops >= len(x) * weight.numel()]
        return large, (out - expected).norm() / expected.norm()

    (builtin, builtin_error), (actual, error) = map(measure_matmuls_and_error, (model, patched))
    assert actual == builtin
    assert [dtype for dtype, _ in actual] not in ([], ["bf16"])
    assert error < 1.25 * builtin_error


@pytest.mark.parametrize(
    ("kind", "bias", "adapter_type"),
    [(kind, True, "lora") for kind in KINDS if kind not in ("fp8", "int4_convrot")]
    + [("bf16", False, "lora"), ("int8_convrot", False, "lokr"), ("int8_convrot", True, "lokr")],
)
def test_small_update_is_preserved_in_output(kind, bias, adapter_type):
    assert measure_retained_fractions(kind, [3e-4], bias, adapter_type) == pytest.approx([1], abs=0.01)


@pytest.mark.parametrize("axis", [0, 1])
def test_small_scale_change_is_preserved_in_output(axis):
    (model, weight), x = build_layer_model("bf16", 2048), create_noise(4096, INPUTS).bfloat16()
    change = 1e-3 * create_noise(*[(2048, 1), (1, INPUTS)][axis], seed=3)
    effect = load_layer(attach_deltas(model, (WEIGHT, ScaledAdapter.wrap_adapter(None, 1 + change), 1)))(
        x
    ) - load_layer(model)(x)
    update = x.float() @ (weight * change).T
    assert (effect * update).sum() / update.square().sum() == pytest.approx(1, abs=0.02)


def test_dense_adapter_logs_merge_hint_on_every_run():
    model = build_layer_model("int8_convrot", OUTPUTS)[0]
    loha, lora = (attach_deltas(model, (WEIGHT, create_delta(adapter_type), 1)) for adapter_type in ("loha", "lora"))
    merged = loha.clone()
    mark_new_patches_for_merge(merged, base=model)
    for patched, is_logged in ((loha, True), (loha, True), (lora, False), (merged, False)):
        with capture_messages() as messages:
            unmerge_loras(patched)
        assert any("turn on merge" in message for message in messages) == is_logged


@pytest.mark.parametrize("kind", ["bf16", "fp8_scaled", "int8_convrot"])
def test_merge_matches_comfyui_and_is_independent_of_unmerged_patches(kind):
    model, x = build_layer_model(kind, OUTPUTS)[0], create_noise(32, INPUTS).bfloat16()
    unmerged_model = attach_deltas(model, (WEIGHT, create_delta("lora"), 1))
    merged = unmerged_model.clone()
    mark_new_patches_for_merge(merged, base=model)
    assert compute_model_key(merged) != compute_model_key(unmerged_model)
    out = load_layer(merged)(x)
    unmerged_model.patch_model(model.load_device)
    assert torch.equal(out, model.model.diffusion_model.layer(x))
    weak, strong = (
        unmerge_loras(attach_deltas(merged, (WEIGHT, create_delta("lokr"), strength))) for strength in (0.5, 1)
    )
    assert len(get_adapters(weak)) == len(weak.patches[WEIGHT]) == 1
    assert weak.patches_uuid == strong.patches_uuid != model.patches_uuid


@pytest.mark.parametrize("kind", ["bf16", "fp8_scaled", "int8_convrot"])
def test_hook_applies_to_its_conditioning_at_keyframe_strength(server, kind):
    """The hook has a LoRA, a LoHa, and deltas of a bias and a norm. It must equal loading them as another LoRA."""
    name, block = "qwen-image" + WIDE, "transformer_blocks.0"
    file = (
        files.save_single_files(server, name)["model_name"]
        if kind == "bf16"
        else files.save_quantized_model(server, name, kind)[0]
    )
    variant, generator = VARIANTS["qwen-image"], torch.Generator().manual_seed(0)
    model = load_transformer(server.models_directory / "diffusion_models" / file, variant, "fp32")
    model = attach_random_lora(attach_sampling_config(model, SamplingConfig(variant, variant.schedule)))
    shapes = {"attn.to_v.lora_up.weight": (768, 2), "attn.to_v.lora_down.weight": (2, 768), "attn.to_v.diff_b": (768,)}
    shapes |= {
        "img_mod.1.lora_up.weight": (6 * 768, 2),
        "img_mod.1.lora_down.weight": (2, 768),
        "attn.norm_k.diff": (128,),
    }
    shapes |= {f"attn.to_q.hada_w{n}_{side}": shape for n in "12" for side, shape in (("a", (768, 2)), ("b", (2, 768)))}
    tensors = {f"diffusion_model.{block}.{key}": torch.randn(s, generator=generator) / 6 for key, s in shapes.items()}
    hooks, keyframes = comfy.hooks.create_hook_lora(tensors, 0.8, 0), comfy.hooks.HookKeyframeGroup()
    for strength, start in ((0.5, 0), (1, 0.5)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(keyframes)

    def get_predictions(model, **extras):
        """Return the predictions of both CFG branches at both steps, each from the same latent."""
        predictions, model = [], model.clone()
        model.set_model_sampler_cfg_function(
            lambda arguments: predictions.append([arguments["cond"], arguments["uncond"]]) or 0 * arguments["cond"]
        )
        run_sampler(model, create_conditioning(**extras), cfg=2, sigmas=(0.99, 0.1, 0))
        return predictions

    hooked, baseline = get_predictions(model, hooks=hooks), get_predictions(model)
    for step, strength in enumerate((0.4, 0.8)):
        expected = get_predictions(comfy.sd.load_lora_for_models(model, None, tensors, strength, 0)[0])[step][0]
        effect = compute_max_error(baseline[step][0], expected)
        assert effect > 0.01
        assert compute_max_error(hooked[step][0], expected) < (0.1 if kind == "int8_convrot" else 0.001) * effect
        assert (
            compute_max_error(hooked[step][1], baseline[step][1]) < (0.1 if kind == "int8_convrot" else 0.001) * effect
        )


def swap_factors(weights):
    return weights[1], weights[0], *weights[2:]


# Attribute layouts that a future ComfyUI adapter might have, each with its conversion to the current weights tuple.
OTHER_LAYOUTS = {
    "another order": (lambda w: {"weights": swap_factors(w)}, lambda adapter: swap_factors(adapter.weights)),
    "a scale for alpha": (
        lambda w: {"weights": (*w[:2], w[2] / len(w[1]), *w[3:])},
        lambda adapter: (*adapter.weights[:2], adapter.weights[2] * len(adapter.weights[1]), *adapter.weights[3:]),
    ),
    "alpha elsewhere": (
        lambda w: {"weights": (*w[:2], None, *w[3:]), "alpha": w[2]},
        lambda adapter: (*adapter.weights[:2], adapter.alpha, *adapter.weights[3:]),
    ),
    "no tuple": (lambda w: {"tensors": dict(enumerate(w))}, lambda adapter: tuple(adapter.tensors.values())),
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_adapter_with_unknown_layout_falls_back_to_comfyui(monkeypatch, request, layout):
    (model, weight), x = build_layer_model("fp8", INPUTS, dtype=torch.float32), create_noise(4, INPUTS)
    parts = {
        "lora_up.weight": create_noise(INPUTS, INPUTS, seed=1) / 16,
        "lora_down.weight": create_noise(INPUTS, INPUTS) / 16,
    }
    expected = compute_merged_output(attach_deltas(model, (WEIGHT, build_builtin_delta(parts, 128), 1)), weight, x)
    (to_attributes, to_weights), calculate = OTHER_LAYOUTS[layout], LoRAAdapter.calculate_weight

    def calculate_weight(adapter, *args):
        current = LoRAAdapter.__new__(LoRAAdapter)
        current.weights = to_weights(adapter)
        return calculate(current, *args)

    monkeypatch.setattr(
        LoRAAdapter, "__init__", lambda adapter, keys, w: vars(adapter).update(to_attributes(w), loaded_keys=keys)
    )
    monkeypatch.setattr(LoRAAdapter, "calculate_weight", calculate_weight)
    deltas._get_verified_layout.cache_clear()
    request.addfinalizer(deltas._get_verified_layout.cache_clear)
    patched, other = (attach_deltas(model, (WEIGHT, build_builtin_delta(parts, alpha), 1)) for alpha in (128, 64))
    assert compute_max_error(load_layer(patched)(x), expected) <= 1e-5
    assert compute_model_key(patched) != compute_model_key(other)
    assert can_serialize_patches(patched) == (layout in ("another order", "a scale for alpha"))
