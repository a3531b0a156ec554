"""ComfyUI's GPU code paths on the fake GPU: output images, transferred bytes and synchronizations."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.text_encoders import TOKENIZER_DIRECTORY
from comfyui_plumbline.verify import controlnets as controls
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from comfyui_plumbline.verify.tiny_models import save_tiny_pipeline
from harness import files
from harness.gpu_server import (
    AMPLE_VRAM,
    LOW_VRAM,
    MAX_CONDITIONING_BYTES,
    MB,
    NO_VRAM,
    SERIAL,
    UPLOADED,
    build_cache_patch,
)
from harness.loras import build_lora_patch, compute_deltas, create_lora_factors, override_weights, save_lora
from harness.server import FAMILIES, PARITY_TOLERANCE, WIDE, compute_image_error, create_image

EDIT_2511, QWEN21 = "qwen-image-edit-2511", "qwen-image-2.1"
TINY_JOB = ImageJob(size=Size(32, 32), steps=2)
# Qwen-Image 2.1's vision tower would upscale a smaller reference.
EDIT_JOB = ImageJob(size=Size(256, 256), references=[create_image(256, 256)], steps=2)
ONE_SYNC = ["input_reader.py"]  # a forward pass reads its timestep, before it queues any work

parametrize_patchers = pytest.mark.parametrize("dynamic", [False, True], ids=["legacy", "dynamic"])


@cache
def build_quantized_lora_case(gpu, family, kind):
    """Return the loader, the LoRA patch, and the reference image from the dequantized weights plus the LoRA."""
    name = family + WIDE
    (file, dequantized), lora_factors = files.save_quantized_model(gpu, name, kind), create_lora_factors(gpu, name)
    with override_weights(gpu.load_reference_pipeline(name).transformer, dequantized, compute_deltas(lora_factors)):
        expected = generate_reference_image(gpu.load_reference_pipeline(name), TINY_JOB)
    return (
        files.build_files_loader(gpu, name, model_name=file),
        build_lora_patch(save_lora(gpu, f"{name}-whole", lora_factors)),
        expected,
    )


@cache
def save_deep_qwen21(gpu):
    """Save a five-block model, because two blocks cannot show whether uploads overlap compute."""
    return save_tiny_pipeline(
        VARIANTS[QWEN21], gpu.models_directory / "diffusers" / "deep-2.1", TOKENIZER_DIRECTORY, heads=1, depth=5
    ).name


def get_sync_files(step):
    """Return the source file name of each CPU-GPU synchronization in `step`."""
    return [Path(line.rpartition(":")[0]).name for line in step["waits"]]


def count_loaded_bytes(path):
    """Return the loaded size of the file at `path`: fp32, except for quantized tensors."""
    return sum(tensor.numel() * (1 if tensor.itemsize == 1 else 4) for tensor in load_file(path).values())


@pytest.mark.parametrize("free_vram", [AMPLE_VRAM, LOW_VRAM, NO_VRAM], ids=["ample", "low", "none"])
@parametrize_patchers
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_model_with_lora_at_each_vram_level(gpu, family, dynamic, free_vram):
    source, lora, expected = build_quantized_lora_case(gpu, family, "fp8_scaled")
    gpu.reset_gpu(dynamic, free_vram)
    assert compute_image_error(gpu.run_job(source, TINY_JOB, patch=lora).image, expected) <= PARITY_TOLERANCE
    (step,) = gpu.read_later_passes()
    weights = count_loaded_bytes(gpu.models_directory / "diffusion_models" / f"{family}{WIDE}_fp8_scaled.safetensors")
    weights += count_loaded_bytes(gpu.models_directory / "loras" / f"{family}{WIDE}-whole.safetensors")
    min_bytes, max_bytes = (0, 0) if free_vram == AMPLE_VRAM else (MB, weights)  # no weight is uploaded twice
    assert min_bytes <= step[UPLOADED] < max_bytes + MAX_CONDITIONING_BYTES
    assert get_sync_files(step) == ONE_SYNC
    if dynamic:  # every block was prefetched and released
        assert set(step["left in queues"]) == {0} and not gpu.read_counters()["pinned weights"]


def test_nvfp4_weights_are_streamed(gpu):
    source, lora, expected = build_quantized_lora_case(gpu, "z-image", "nvfp4")
    gpu.reset_gpu(free_vram=NO_VRAM)
    assert compute_image_error(gpu.run_job(source, TINY_JOB, patch=lora).image, expected) <= PARITY_TOLERANCE


def test_streamed_int8_weights_match_resident_weights(gpu):
    """int8 also quantizes activations, which adds an error below 2% here."""
    source, lora, expected = build_quantized_lora_case(gpu, QWEN21, "int8_convrot")
    images = []
    for dynamic, free_vram in ((False, AMPLE_VRAM), (True, LOW_VRAM)):
        gpu.reset_gpu(dynamic, free_vram)
        images.append(gpu.run_job(source, TINY_JOB, patch=lora).image)
    assert compute_image_error(images[0], expected) <= 0.02
    assert compute_image_error(*images) <= 1e-6


@pytest.mark.parametrize(("dynamic", "free_vram"), [(True, AMPLE_VRAM), (False, NO_VRAM)], ids=["dynamic", "novram"])
@pytest.mark.parametrize("name", [EDIT_2511, QWEN21])
def test_cfg_edit_matches_reference_with_one_sync(gpu, name, dynamic, free_vram):
    gpu.reset_gpu(dynamic, free_vram)
    assert gpu.measure_error(name, replace(EDIT_JOB, cfg=3, negative_prompt="blur")) <= PARITY_TOLERANCE
    assert list(map(get_sync_files, gpu.read_later_passes()[-2:])) == 2 * [ONE_SYNC]


@pytest.mark.parametrize("kind", ["InstantX Union", "2.1 Fun"])
def test_controlnet_at_each_vram_level(gpu, kind):
    name, guide = controls.CONTROLNET_VARIANTS[kind], controls.ControlNetInputs(create_image(32, 32))
    controlnet = controls.build_tiny_controlnet(kind, gpu.load_reference_pipeline(name).transformer)
    file = controls.save_controlnet(controlnet, gpu.models_directory / "controlnet" / f"{kind}.safetensors").name
    expected = controls.generate_controlnet_reference(gpu.load_reference_pipeline(name), TINY_JOB, (controlnet, guide))

    def add_controlnet(graph, model):
        inputs = {"vae": [model[0], 2], "image": gpu.add_image(graph, guide.image), "strength": guide.strength}
        return graph.PlumblineControl(model=model, control_name=file, **inputs)

    for dynamic, free_vram in ((True, AMPLE_VRAM), (True, NO_VRAM), (False, LOW_VRAM)):
        gpu.reset_gpu(dynamic, free_vram)
        assert (
            compute_image_error(gpu.run_job(name, TINY_JOB, patch=add_controlnet).image, expected) <= PARITY_TOLERANCE
        )
        (step,) = gpu.read_later_passes()
        assert get_sync_files(step) == ONE_SYNC and (step[UPLOADED] < MAX_CONDITIONING_BYTES) == (
            free_vram == AMPLE_VRAM
        )
        assert not (dynamic and gpu.read_counters()["pinned weights"])


@pytest.mark.parametrize("with_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_second_prompt_reads_no_files(gpu, family, with_lora):
    """VRAM fits the text encoder or the transformer, but not both, and leaves no spare working memory.

    One non-dynamic patcher would then make ComfyUI drop the other patchers' pinned RAM copies.
    """
    source, lora, _ = build_quantized_lora_case(gpu, family, "fp8_scaled")
    encoder = gpu.models_directory / "text_encoders" / files.save_single_files(gpu, family + WIDE)["clip_name"]
    gpu.reset_gpu(free_vram=encoder.stat().st_size + LOW_VRAM, vram_full=True)
    bytes_read = []
    for prompt in ("a red fox", "a grey wolf"):
        gpu.run_job(source, replace(TINY_JOB, prompt=prompt, steps=1), patch=lora if with_lora else None)
        bytes_read.append(gpu.read_counters()["read from files"])
    assert bytes_read[0] > 64 * MB and bytes_read[1] == 0


def test_kv_cache_evicts_idle_weights(gpu):
    gpu.reset_gpu(vram_full=True)
    gpu.run_job(QWEN21, EDIT_JOB)
    assert gpu.read_later_passes()[-1][UPLOADED] < MAX_CONDITIONING_BYTES


def test_builtin_cache_node_selects_kv_cache_device(gpu):
    gpu.reset_gpu()
    last = {}
    for device in ("gpu", "cpu", "off"):
        assert gpu.measure_error(QWEN21, EDIT_JOB, patch=build_cache_patch(device=device)) <= PARITY_TOLERANCE
        last[device] = gpu.read_later_passes()[-1]
    reference = 2 * 2 * 256 * 384 * 4  # keys and values, blocks, tokens, width, fp32
    assert last["gpu"][UPLOADED] < MAX_CONDITIONING_BYTES and last["cpu"][UPLOADED] > reference
    assert (
        last["off"][UPLOADED] < MAX_CONDITIONING_BYTES and last["off"]["operations"] > 1.2 * last["gpu"]["operations"]
    )
    assert list(map(get_sync_files, last.values())) == 3 * [ONE_SYNC]


def test_cpu_kv_cache_preserves_weight_prefetch(gpu):
    """Only the first of five blocks has no earlier compute to overlap with."""
    images, steps = [], []
    for device in ("gpu", "cpu"):
        gpu.reset_gpu(free_vram=NO_VRAM)
        images.append(gpu.run_job(save_deep_qwen21(gpu), EDIT_JOB, patch=build_cache_patch(device=device)).image)
        steps.append(gpu.read_later_passes()[-1])
    assert torch.equal(*images) and steps[1][SERIAL] < steps[1][UPLOADED] / 4


def test_chunked_split_prefetches_each_weight_once(gpu):
    images, steps = [], []
    for patch in (None, lambda graph, model: graph.InChunks(model=model)):
        gpu.reset_gpu(dynamic=False, free_vram=NO_VRAM)
        images.append(gpu.run_job(save_deep_qwen21(gpu), ImageJob(size=Size(128, 128), steps=2), patch=patch).image)
        steps.append(gpu.read_later_passes()[-1])
    unchunked, chunked = steps
    assert compute_image_error(*images) <= 1e-5 and chunked[UPLOADED] < unchunked[UPLOADED] + MAX_CONDITIONING_BYTES
    assert chunked[SERIAL] < chunked[UPLOADED] / 4


@pytest.mark.parametrize("change", ["timesteps by row", "replaced vec"])
def test_uncached_modulation_preserves_streamed_block_weights(gpu, change):
    """A LoRA on the modulation layers is streamed through the same buffers as the blocks are."""
    name, images = "qwen-image", []
    lora = build_lora_patch(save_lora(gpu, f"{name}-wide-rank", create_lora_factors(gpu, name, r"_mod\.1")))
    for free_vram in (AMPLE_VRAM, NO_VRAM):
        gpu.reset_gpu(free_vram=free_vram)
        changed_time = lambda graph, model: graph.ChangeTime(model=lora(graph, model), change=change)  # noqa: E731
        images.append(gpu.run_job(name, replace(TINY_JOB, batch_size=2), patch=changed_time).image)
        gpu.read_counters()
    assert compute_image_error(*images) <= 1e-6


def test_sampler_reports_ignored_kv_cache_dtype(gpu):
    gpu.reset_gpu()
    result = gpu.run_job(QWEN21, TINY_JOB, patch=build_cache_patch(dtype="int8"))
    assert compute_image_error(
        result.image, gpu.get_reference_image(QWEN21, TINY_JOB)
    ) <= PARITY_TOLERANCE and "int8" in result.get_messages("PlumblineSampler")


@parametrize_patchers
def test_second_order_sampler_uploads_modulation_weights_once(gpu, dynamic):
    gpu.reset_gpu(dynamic)
    second_order = lambda graph: {"sampler": graph.KSamplerSelect(sampler_name="dpm_2")}  # noqa: E731
    gpu.run_job("qwen-image", replace(TINY_JOB, steps=3), builtin_sampler=True, sampler=second_order)
    first, *others = (step[UPLOADED] for step in gpu.read_later_passes())
    assert first > 4 * MB and max(others) < MAX_CONDITIONING_BYTES


def test_strength_change_uploads_modulation_weights_only_for_modulation_lora(gpu):
    name, uploaded = "qwen-image", []
    gpu.reset_gpu()
    for pattern in (r"\.attn\.", r"_mod\.1"):
        lora_factors = create_lora_factors(gpu, name, pattern)
        for strength in (1, 0.5):
            gpu.read_counters()
            result = gpu.run_job(
                name, TINY_JOB, patch=build_lora_patch(save_lora(gpu, f"{name}-{pattern[2:5]}", lora_factors), strength)
            )
        uploaded.append(gpu.read_counters()["passes"][0][UPLOADED])
        with override_weights(gpu.load_reference_pipeline(name).transformer, None, compute_deltas(lora_factors, 0.5)):
            assert (
                compute_image_error(result.image, generate_reference_image(gpu.load_reference_pipeline(name), TINY_JOB))
                <= PARITY_TOLERANCE
            )
    assert uploaded[0] < MB and uploaded[1] > 4 * MB


@pytest.mark.parametrize("kind", ["legacy", "dynamic", "for hooks"])
def test_modulation_layers_are_registered_and_cpu_resident(gpu, kind):
    gpu.reset_gpu(dynamic=kind != "legacy")
    graph = gpu.create_graph()
    node = graph.ListTensorLocations(model=gpu.add_loader(graph, "qwen-image")[0], disable_dynamic=kind == "for hooks")
    (report,) = gpu.client.run(graph.prompt)[node.id]["result"]
    assert set(report["parameters"]) == set(report["state_dict"])
    assert set(report["in RAM"]) == {key for key in report["state_dict"] if "_mod." in key} != set()


def test_fp8_weights_are_upcast_without_device_support(gpu):
    source, lora, expected = build_quantized_lora_case(gpu, QWEN21, "fp8")
    gpu.reset_gpu(dynamic=False, casts_fp8=False)
    assert compute_image_error(gpu.run_job(source, TINY_JOB, patch=lora).image, expected) <= PARITY_TOLERANCE


def test_cpu_text_encoder_computes_in_fp32(gpu):
    gpu.reset_gpu(dynamic=False, free_vram=NO_VRAM)
    graph = gpu.create_graph()
    auto, fp32 = graph.run_and_capture(
        *(
            gpu.add_encode(graph, gpu.add_loader(graph, QWEN21, "auto", text_dtype=d), TINY_JOB)
            for d in ("auto", "fp32")
        )
    )
    assert torch.equal(auto["states"], fp32["states"])


@pytest.mark.parametrize("family", ["qwen-image", QWEN21], ids=["builtin", "plumbline"])
def test_select_vae_device_moves_the_vae(gpu, family):
    def load_models(graph):
        model, clip, vae = gpu.add_loader(graph, family)
        return model, clip, graph.SelectVAEDevice(vae=vae, device="gpu:1")

    gpu.reset_gpu()
    assert (
        compute_image_error(gpu.run_job(load_models, TINY_JOB).image, gpu.get_reference_image(family, TINY_JOB))
        <= PARITY_TOLERANCE
    )
    assert gpu.read_counters()["sent to cuda:1"] > 64 * 1024


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_guidance_with_streamed_weights_matches_resident_with_one_sync(gpu, family):
    source, *_ = build_quantized_lora_case(gpu, family, "fp8_scaled")
    lora = save_lora(gpu, f"{family}{WIDE}-attention", create_lora_factors(gpu, family + WIDE, r"\.(attn|attention)\."))
    job = replace(TINY_JOB, prompt="a (red:2) fox", negative_prompt="blurry")

    def sample_with_guidance(free_vram, **region):
        gpu.reset_gpu(free_vram=free_vram)
        model, clip, vae = source(graph := gpu.create_graph())
        positive, *rest = gpu.add_encode(graph, (model, clip, vae), job, weighted=True)
        mask = gpu.add_mask(graph, create_image(32, 32))
        positive = graph.PlumblineRegion(positive=positive, prompt="a hat", mask=mask, **region)
        latent = gpu.add_sampler(graph, graph.PlumblineNegative(model=model, end_percent=1), (positive, *rest), job)
        return graph.run_and_capture(latent)["samples"]

    without_lora = sample_with_guidance(AMPLE_VRAM)
    ample = sample_with_guidance(AMPLE_VRAM, lora_name=lora)
    full = sample_with_guidance(NO_VRAM, lora_name=lora)
    last = gpu.read_later_passes()[-1]
    assert get_sync_files(last) == ONE_SYNC and last["efficient attention"]
    assert compute_image_error(full, ample) <= 1e-6 < compute_image_error(without_lora, ample) / 100
