"""Plumbline ControlNet, against the official pipelines and the Fun ControlNets' reference implementation."""

import gc
import os
import random
import shutil
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import comfy.model_management
import comfy.sample
import comfy.sd
import folder_paths
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.hints import get_controlled_steps
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.controlnet import apply_controlnet, find_controlnet, list_controlnet_files
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.controlnet import get_control_requests, get_controlnets, get_first_control_image
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.qwen_image21.prefill import CACHE_OPTION
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.schedule import compute_latent_sigmas
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify import files
from comfyui_plumbline.verify.comfy_modes import force_offload
from comfyui_plumbline.verify.controlnets import (
    CONTROLNET_VARIANTS,
    ControlNetInputs,
    build_controlnet_inputs,
    generate_controlnet_reference,
)
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness.files import save_tensors
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

TOLERANCE = 1e-5  # the same arithmetic in another order
POSE_AND_INPAINT = build_controlnet_inputs("2.1 Fun")
POSE = ControlNetInputs(POSE_AND_INPAINT.image)
INPAINT = replace(POSE_AND_INPAINT, image=None)
SECOND_POSE = ControlNetInputs(create_image(96, 64, 5), strength=0.4)
REPRESENTATIVE_KINDS = ["InstantX Union", "Qwen-Image Fun", "2.1 Fun", "Z-Image Fun 2.1"]
CASES = {kind: (kind, build_controlnet_inputs(kind)) for kind in CONTROLNET_VARIANTS} | {
    "Qwen-Image Fun, pose only": ("Qwen-Image Fun", POSE),
    "2.1 Fun, inpainting only": ("2.1 Fun", INPAINT),
    "Z-Image Fun 2.1, pose only": ("Z-Image Fun 2.1", POSE),
}


def build_image_job(kind, **changes):
    """Return a job with a 5x3 token grid, or 6x4 for 2.1, whose grid is always even."""
    size = Size(96, 64) if CONTROLNET_VARIANTS[kind] == "qwen-image-2.1" else Size(80, 48)
    return replace(ImageJob(size=size, steps=2, cfg=3, negative_prompt="blur"), **changes)


def generate_expected_image(pipelines, kind, job, *control_inputs, **extra):
    controls = [
        (pipelines.get_controlnet(kind)[0], inputs) for inputs in control_inputs or [build_controlnet_inputs(kind)]
    ]
    return generate_controlnet_reference(
        pipelines.load_reference_pipeline(CONTROLNET_VARIANTS[kind]), job, *controls, **extra
    )


def get_last_controlnet(model):
    return get_controlnets(model)[str(get_control_requests(model)[-1].path)]


@contextmanager
def record_token_counts(layer):
    """Yield a list that receives the token count of each call of `layer`."""
    calls = []
    with layer.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[1])):
        yield calls


@pytest.mark.parametrize(("kind", "control_inputs"), CASES.values(), ids=CASES)
def test_controlnet_matches_reference(pipelines, kind, control_inputs):
    job = build_image_job(kind)
    expected = generate_expected_image(pipelines, kind, job, control_inputs)
    assert (
        compute_image_error(pipelines.generate_image(pipelines.apply_controlnet(kind, control_inputs), job), expected)
        <= PARITY_TOLERANCE
    )
    assert (
        compute_image_error(
            pipelines.generate_image(pipelines.load_components(CONTROLNET_VARIANTS[kind]).model, job), expected
        )
        > 100 * PARITY_TOLERANCE
    )


@pytest.mark.parametrize("kind", ["Qwen-Image Fun", "2.1 Fun"])
def test_stacked_controlnets_match_reference(pipelines, kind):
    job, model = build_image_job(kind), pipelines.apply_controlnet(kind, SECOND_POSE, pipelines.apply_controlnet(kind))
    assert (
        compute_image_error(
            pipelines.generate_image(model, job),
            generate_expected_image(pipelines, kind, job, POSE_AND_INPAINT, SECOND_POSE),
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("kind", ["InstantX Union", "Z-Image Fun 1"])
def test_two_half_strength_controlnets_equal_one(pipelines, kind):
    job, half = build_image_job(kind), replace(POSE, strength=POSE.strength / 2)
    stacked = pipelines.apply_controlnet(kind, half, pipelines.apply_controlnet(kind, half))
    assert (
        compute_image_error(pipelines.generate_image(stacked, job), generate_expected_image(pipelines, kind, job))
        <= PARITY_TOLERANCE
    )


def test_step_range_matches_diffusers(pipelines):
    kind, job = "InstantX Union", build_image_job("InstantX Union", steps=5)
    expected = generate_expected_image(pipelines, kind, job, control_guidance_start=0.1, control_guidance_end=0.6)
    with capture_messages() as messages:
        assert (
            compute_image_error(
                pipelines.generate_image(pipelines.apply_controlnet(kind, start_percent=0.1, end_percent=0.6), job),
                expected,
            )
            <= PARITY_TOLERANCE
        )
    assert any("controls steps 2 to 3 of 5" in line for line in messages)


def test_adjacent_ranges_partition_steps():
    rng = random.Random(0)
    for steps in (rng.randint(1, 100) for _ in range(200)):
        split_index = rng.randint(0, steps)
        rounded = sum([1 / steps] * split_index)  # with the rounding error of accumulated widget increments
        assert get_controlled_steps(steps, 0, rounded) + get_controlled_steps(steps, rounded, 1) == list(range(steps))


@pytest.mark.parametrize("kind", REPRESENTATIVE_KINDS)
def test_inactive_controlnet_adds_no_flops(pipelines, kind):
    job, base_model = build_image_job(kind, cfg=1), pipelines.load_components(CONTROLNET_VARIANTS[kind]).model

    def measure_flops(model):
        pipelines.sample_tensor(model, job)  # warm up the caches that persist between prompts
        with FlopCounterMode(display=False) as counter:
            samples = pipelines.sample_tensor(model, job)
        return counter.get_total_flops(), samples

    flops, samples = measure_flops(base_model)
    off = pipelines.apply_controlnet(kind, strength=0)
    no_range = pipelines.apply_controlnet(kind, start_percent=0.4, end_percent=0.4)
    assert not off.get_nested_additional_models()
    with capture_messages() as messages:
        for actual_flops, actual_samples in map(measure_flops, (off, no_range)):
            assert actual_flops == flops and torch.equal(actual_samples, samples)
    assert any("Warning: start_percent and end_percent are equal" in line for line in messages)
    assert (
        2 * measure_flops(pipelines.apply_controlnet(kind, start_percent=0.5))[0]
        == flops + measure_flops(pipelines.apply_controlnet(kind))[0]
    )

    late = pipelines.apply_controlnet(kind, start_percent=0.5)
    positive, negative, latent = pipelines.encode_job(base_model, job)
    first, second = (compute_latent_sigmas(base_model, latent, 2)[start : start + 2] for start in (0, 1))
    halfway = run_sampling(base_model, positive, negative, latent, 0, true_cfg_scale=1, sigmas=first)
    stepped = run_builtin_sampler(
        pipelines.apply_controlnet(kind), positive, halfway["samples"], second, add_noise=False
    )
    assert compute_max_error(pipelines.sample_tensor(late, job), stepped) <= TOLERANCE


def run_builtin_sampler(model, positive, samples, sigmas, add_noise=True, sampler="euler"):
    """Sample as SamplerCustom does, at CFG 1."""
    noise = comfy.sample.prepare_noise(samples, 0) * add_noise
    steps = comfy.samplers.sampler_object(sampler)
    return comfy.sample.sample_custom(model, noise, 1, steps, sigmas, positive, positive, samples, disable_pbar=True)


def test_intermediate_sigma_belongs_to_earlier_step(pipelines):
    model = pipelines.apply_controlnet("InstantX Union", end_percent=0.5)
    positive, _, latent = pipelines.encode_job(model, build_image_job("InstantX Union"))
    with record_token_counts(get_last_controlnet(model).img_in) as calls:
        run_builtin_sampler(
            model, positive, latent["samples"], compute_latent_sigmas(model, latent, 4), sampler="dpm_2"
        )
    assert len(calls) == 4


def test_unloading_all_models_destroys_no_controlnet(pipelines):
    """ComfyUI indexes its loaded models while it unloads, and a destroyed model would leave that list."""
    model = pipelines.apply_controlnet("2.1 Fun", path=pipelines.get_controlnet("2.1 Fun", 9)[1])
    pipelines.sample_tensor(model, build_image_job("2.1 Fun", steps=1))
    controlnet = weakref.ref(get_last_controlnet(model))
    del model
    gc.collect()
    comfy.model_management.unload_all_models()
    gc.collect()
    assert controlnet() is not None


def test_instantx_runs_once_for_both_branches_of_cfg(pipelines):
    model = pipelines.apply_controlnet("InstantX Union")
    with record_token_counts(get_last_controlnet(model).img_in) as calls:
        pipelines.sample_tensor(model, build_image_job("InstantX Union", steps=3))
    assert len(calls) == 3


EDIT = ImageJob(size=Size(256, 256), steps=3, references=[create_image(256, 256, 4)])


def test_controlnet_edit_prefills_kv_cache_once_and_matches_reference(pipelines):
    model = pipelines.apply_controlnet("2.1 Fun", POSE)
    with record_token_counts(get_last_controlnet(model).control_blocks[1].after_proj) as calls:
        assert (
            compute_image_error(
                pipelines.generate_image(model, EDIT), generate_expected_image(pipelines, "2.1 Fun", EDIT, POSE)
            )
            <= PARITY_TOLERANCE
        )
        (reference, text_tokens), steps = calls[:2], calls[2:]
        assert reference > 256 > text_tokens and steps == [256] * 3
        calls.clear()
        pipelines.sample_tensor(
            pipelines.apply_controlnet("2.1 Fun", replace(SECOND_POSE, strength=POSE.strength)), EDIT
        )
        assert calls == steps  # a different control image does not invalidate the KV cache


@pytest.mark.parametrize("change", [{"strength": 0.3}, {"start_percent": 0.3, "end_percent": 0.7}, {"seed": 8}])
def test_controlnet_change_invalidates_kv_cache(pipelines, change):
    pipelines.sample_tensor(pipelines.apply_controlnet("2.1 Fun"), EDIT)
    inputs = {"path": pipelines.get_controlnet("2.1 Fun", change["seed"])[1]} if "seed" in change else change
    model = pipelines.apply_controlnet("2.1 Fun", **inputs)
    uncached = model.clone()
    uncached.model_options["transformer_options"][CACHE_OPTION] = {"device": "off"}
    assert compute_max_error(pipelines.sample_tensor(model, EDIT), pipelines.sample_tensor(uncached, EDIT)) <= TOLERANCE


def test_controlnet_with_references_matches_builtin_residuals(pipelines):
    """The ControlNet receives no reference tokens, and its residuals are added only to the target tokens."""
    kind, job = "InstantX Union", build_image_job("InstantX Union", cfg=1)
    model, controlnet = pipelines.apply_controlnet(kind), pipelines.get_controlnet(kind)[0]
    positive, negative, latent = pipelines.encode_job(model, job)
    with_reference = [[text, extras | {"reference_latents": [torch.ones(1, 16, 1, 4, 8)]}] for text, extras in positive]
    recorded = []
    with controlnet.register_forward_hook(lambda *call: recorded.extend(call[2])):
        generate_expected_image(pipelines, kind, job)
    residual_model = pipelines.load_components("qwen-image").model.clone()
    residuals = {"input": [recorded[index // 2] for index in range(4)]}
    residual_model.set_model_unet_function_wrapper(
        lambda apply, call: apply(call["input"], call["timestep"], **call["c"] | {"control": residuals})
    )
    actual, expected = (
        run_sampling(patcher, with_reference, negative, latent, 0, 1, 1)["samples"]
        for patcher in (model, residual_model)
    )
    assert compute_max_error(actual, expected) <= TOLERANCE


def test_control_image_is_resized_for_second_pass(pipelines):
    kind, model = "Qwen-Image Fun", pipelines.apply_controlnet("Qwen-Image Fun")
    small, large = build_image_job(kind), build_image_job(kind, size=Size(144, 112))
    pipelines.sample_tensor(model, small)
    positive, negative, _ = pipelines.encode_job(model, small)
    second = run_sampling(model, positive, negative, pipelines.encode_job(model, large)[2], 0, large.steps, large.cfg)
    assert (
        compute_image_error(pipelines.decode_latent(model, second), generate_expected_image(pipelines, kind, large))
        <= PARITY_TOLERANCE
    )


def test_unaligned_control_image_is_padded_with_any_sampler(pipelines):
    control_inputs, job = ControlNetInputs(create_image(75, 41, 1)), ImageJob(steps=1)
    model = pipelines.apply_controlnet("Qwen-Image Fun", control_inputs)
    positive, negative, latent = pipelines.encode_job(
        model, job, output_size="same_as_image", control_image=get_first_control_image(model)
    )
    actual = run_sampling(model, positive, negative, latent, 0, 1, 1)
    assert pipelines.decode_latent(model, actual).shape[1:3] == (41, 75)
    assert torch.equal(
        actual["samples"],
        run_builtin_sampler(model, positive, latent["samples"], compute_latent_sigmas(model, latent, 1)),
    )
    padded = torch.nn.functional.pad(
        to_image_tensor(control_inputs.image).movedim(-1, 1), (0, 5, 0, 7), "replicate"
    ).movedim(1, -1)
    on_grid = pipelines.apply_controlnet("Qwen-Image Fun", control_inputs, image=padded)
    assert torch.equal(actual["samples"], pipelines.sample_tensor(on_grid, replace(job, size=Size(80, 48))))


@pytest.mark.parametrize("kind", REPRESENTATIVE_KINDS)
def test_batch_elements_use_corresponding_control_images(pipelines, kind):
    job = build_image_job(kind, batch_size=4, steps=1)
    images = [to_image_tensor(create_image(96, 64, seed)) for seed in (1, 2)]
    batched = pipelines.sample_tensor(pipelines.apply_controlnet(kind, image=torch.cat(images)), job)
    for batch_slice, image in zip((slice(0, 2), slice(2, 4)), images, strict=True):
        assert (
            compute_max_error(
                batched[batch_slice],
                pipelines.sample_tensor(pipelines.apply_controlnet(kind, image=image), job)[batch_slice],
            )
            <= TOLERANCE
        )


def test_area_conditioning_crops_hint(pipelines):
    model, recorded = pipelines.apply_controlnet("2.1 Fun"), []
    positive, negative, latent = pipelines.encode_job(model, build_image_job("2.1 Fun"))
    with get_last_controlnet(model).control_img_in.register_forward_pre_hook(
        lambda _, inputs: recorded.append(inputs[0])
    ):
        for conds in (positive, [[positive[0][0], positive[0][1] | {"area": (2, 4, 2, 1)}]]):
            run_sampling(model, conds, negative, latent, 0, 1, 1)
    assert torch.equal(recorded[1], recorded[0].unflatten(1, (4, 6))[:, 2:4, 1:5].flatten(1, 2))


@pytest.mark.parametrize("kind", REPRESENTATIVE_KINDS)
def test_offloaded_controlnet_with_lora_matches_reference(pipelines, kind):
    job, transformer = build_image_job(kind), pipelines.load_reference_pipeline(CONTROLNET_VARIANTS[kind]).transformer
    weights = {key: tensor.clone() for key, tensor in transformer.state_dict().items()}
    lora, deltas = files.build_random_lora(weights, seed=1)
    model = load_lora(
        pipelines.apply_controlnet(kind),
        pipelines.root / save_tensors(lora, pipelines.root / f"{kind} lora.safetensors"),
    )
    try:
        transformer.load_state_dict(weights | {key: weights[key] + delta for key, delta in deltas.items()})
        expected = generate_expected_image(pipelines, kind, job)
    finally:
        transformer.load_state_dict(weights)
    assert compute_image_error(pipelines.generate_image(force_offload(model), job), expected) <= PARITY_TOLERANCE
    assert all(
        layer.comfy_cast_weights for layer in get_last_controlnet(model).modules() if hasattr(layer, "in_features")
    )


@pytest.mark.parametrize(
    ("kind", "weight_format"),
    [("InstantX Union", "fp8_scaled"), ("Z-Image Fun 2.1", "fp8"), ("2.1 Fun", "nvfp4"), ("2.1 Fun", "int8_convrot")],
)
def test_quantized_controlnet_stays_quantized_and_matches_dequantized(pipelines, kind, weight_format):
    """The file has ComfyUI's fused keys. int8 also quantizes its inputs, with about the same error as its weights."""
    job, family = build_image_job(kind, cfg=1), VARIANTS[CONTROLNET_VARIANTS[kind]].family
    stored, dequantized = files.quantize_state_dict(
        files.to_single_file(family, load_file(pipelines.get_controlnet(kind)[1])), weight_format
    )
    quantized, unquantized = (
        pipelines.apply_controlnet(
            kind,
            path=pipelines.root / save_tensors(tensors, pipelines.root / f"{kind} {weight_format} {name}.safetensors"),
        )
        for name, tensors in (("quantized", stored), ("dequantized", dequantized))
    )
    sizes = [model.get_nested_additional_models()[0].model_size() for model in (quantized, unquantized)]
    assert sizes[0] < 0.4 * sizes[1]
    expected = pipelines.sample_tensor(unquantized, job)
    rounding = compute_max_error(pipelines.sample_tensor(pipelines.apply_controlnet(kind), job), expected)
    assert rounding < 0.1
    assert compute_max_error(pipelines.sample_tensor(quantized, job), expected) <= (
        2 * rounding if "int8" in weight_format else TOLERANCE
    )


@pytest.mark.parametrize("kind", REPRESENTATIVE_KINDS)
def test_controlnet_at_most_doubles_bf16_error(pipelines, kind):
    job, components = build_image_job(kind, cfg=1), pipelines.load_components(CONTROLNET_VARIANTS[kind], "bf16")
    model = pipelines.apply_controlnet(kind, model=components.model)
    exact = pipelines.load_components(CONTROLNET_VARIANTS[kind]).model
    assert {weight.dtype for weight in get_last_controlnet(model).parameters()} == {torch.bfloat16}
    baseline_error = compute_image_error(
        pipelines.sample_tensor(components.model, job), pipelines.sample_tensor(exact, job)
    )
    assert (
        compute_image_error(
            pipelines.sample_tensor(model, job), pipelines.sample_tensor(pipelines.apply_controlnet(kind), job)
        )
        <= 2 * baseline_error
    )


def test_compiled_model_respects_step_range(pipelines):
    kind = "2.1 Fun"
    torch._dynamo.reset()
    job = build_image_job(kind, cfg=1, size=Size(32, 32))
    eager = pipelines.apply_controlnet(kind, end_percent=0.5)
    graphs = Counter()
    compiled = eager.clone()
    backend = lambda graph, inputs, **_: graphs.update(["compiled"]) or graph.forward  # noqa: E731
    set_torch_compile_wrapper(compiled, backend, options={"guard_filter_fn": skip_torch_compile_dict})
    assert compute_max_error(pipelines.sample_tensor(compiled, job), pipelines.sample_tensor(eager, job)) <= TOLERANCE
    assert graphs


def test_controlnet_is_reloaded_only_if_file_changes(pipelines, tmp_path):
    path = shutil.copy(pipelines.get_controlnet("2.1 Fun")[1], tmp_path / "union.safetensors")
    first = id(get_last_controlnet(pipelines.apply_controlnet("2.1 Fun", path=path)))
    assert id(get_last_controlnet(pipelines.apply_controlnet("2.1 Fun", path=path, strength=0.5))) == first
    os.utime(path, (0, 0))
    assert id(get_last_controlnet(pipelines.apply_controlnet("2.1 Fun", path=path))) != first


def test_same_file_name_in_both_directories_gives_two_choices(tmp_path, monkeypatch):
    for directory in ("controlnet", "model_patches"):
        save_tensors({"weight": torch.ones(1)}, tmp_path / directory / "a.safetensors")
        monkeypatch.setitem(
            folder_paths.folder_names_and_paths, directory, ([str(tmp_path / directory)], {".safetensors"})
        )
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    actual = {name: find_controlnet(name).parent.name for name in list_controlnet_files()}
    assert actual == {"a.safetensors": "controlnet", "model_patches/a.safetensors": "model_patches"}


def test_inpainting_controlnet_accepts_either_image_input(pipelines):
    kind, job = "InstantX Inpainting", build_image_job("InstantX Inpainting", steps=1)
    other_socket = pipelines.apply_controlnet(kind, ControlNetInputs(INPAINT.inpaint_image, None, INPAINT.mask))
    assert torch.equal(
        pipelines.sample_tensor(other_socket, job), pipelines.sample_tensor(pipelines.apply_controlnet(kind), job)
    )


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("InstantX Union", {"image": None}, "has no image"),
        ("InstantX Union", POSE_AND_INPAINT.to_node_inputs(), "cannot inpaint"),
        ("Z-Image Fun 1", POSE_AND_INPAINT.to_node_inputs(), "cannot inpaint"),
        ("InstantX Inpainting", POSE.to_node_inputs(), "only inpaints"),
        ("InstantX Inpainting", POSE_AND_INPAINT.to_node_inputs(), "only inpaints"),
        ("2.1 Fun", {"mask": None}, "needs a mask"),
        ("2.1 Fun", {"inpaint_image": None}, "no image to repaint"),
        ("2.1 Fun", {"mask": torch.zeros(1, 64, 64)}, "mask is empty"),
        ("2.1 Fun", {"mask": torch.full((1, 90, 130), 0.4)}, "too faint"),
        ("2.1 Fun", {"mask": torch.ones(1, 900, 90)}, "does not fit"),
        ("2.1 Fun", {"start_percent": 0.8, "end_percent": 0.2}, "Swap them"),
        ("2.1 Fun", {"image": torch.zeros(3, 64, 96, 3)}, "3 control images for a batch of 1"),
    ],
)
def test_unusable_inputs_raise(pipelines, kind, inputs, message):
    with pytest.raises(ValueError, match=message):
        pipelines.sample_tensor(pipelines.apply_controlnet(kind, **inputs), build_image_job(kind))


def test_incompatible_files_raise_specific_errors(pipelines, tmp_path):
    def assert_rejected(message, kind, path):
        with pytest.raises(ValueError, match=message):
            pipelines.apply_controlnet(kind, path=path)

    for kind, other in zip(
        REPRESENTATIVE_KINDS, ["Z-Image Fun 1", "2.1 Fun", "Qwen-Image Fun", "InstantX Union"], strict=True
    ):
        controlnet_family, model_family = (
            VARIANTS[CONTROLNET_VARIANTS[controlnet_kind]].family.name for controlnet_kind in (other, kind)
        )
        assert_rejected(
            f"is the {controlnet_family} ControlNet, and this model is {model_family}\\.",
            kind,
            pipelines.get_controlnet(other)[1],
        )
    state_dict, path = load_file(pipelines.get_controlnet("2.1 Fun")[1]), tmp_path / "a.safetensors"
    save_tensors({"controlnet_blocks.0.y_rms.weight": torch.ones(4)}, path)
    assert_rejected("not an InstantX or Fun ControlNet", "2.1 Fun", path)
    save_tensors(
        {key: tensor for key, tensor in state_dict.items() if "1.after_proj" not in key},
        path := tmp_path / "b.safetensors",
    )
    assert_rejected("lacks 2 weights", "2.1 Fun", path)
    third = {key.replace(".1.", ".2."): tensor for key, tensor in state_dict.items()}
    save_tensors(state_dict | third, path := tmp_path / "c.safetensors")
    assert_rejected("3 blocks, which does not fit", "2.1 Fun", path)
    with pytest.raises(ValueError, match="Choose it in Plumbline ControlNet"):
        load_transformer(pipelines.get_controlnet("InstantX Union")[1], VARIANTS["qwen-image"], "fp32")
    with pytest.raises(ValueError, match="This VAE is not"):
        apply_controlnet(
            pipelines.load_components("qwen-image").model,
            pipelines.load_components("z-image").vae,
            path,
            **POSE.to_node_inputs(),
        )
