"""Load, Encode, Sampler, Decode, in a running ComfyUI, against the official pipelines."""

from dataclasses import replace

import pytest
import torch
from comfy.latent_formats import Flux

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.server import FAMILIES, PARITY_TOLERANCE, compute_image_error

VARIANTS = [*FAMILIES, "qwen-image-2.1-turbo", "z-image-turbo"]
GUIDED = ImageJob(negative_prompt="blurry, low quality, an ugly watermark in one corner", cfg=4, size=Size(96, 64))


def adapt_job(name, job):
    """Return `job` with an odd token grid, and eight steps for 2.1 Turbo."""
    size = Size(160, 96) if "2.1" in name else Size(112, 80)
    return replace(job, size=size, steps=8 if name == "qwen-image-2.1-turbo" else job.steps)


@pytest.mark.parametrize("builtin_sampler", [False, True], ids=["our sampler", "SamplerCustom"])
@pytest.mark.parametrize("job", [ImageJob(), GUIDED, ImageJob(cfg=4)], ids=["no CFG", "CFG", "empty negative"])
@pytest.mark.parametrize("name", VARIANTS)
def test_image_matches_reference_pipeline(server, name, job, builtin_sampler):
    assert server.measure_error(name, adapt_job(name, job), builtin_sampler=builtin_sampler) <= PARITY_TOLERANCE


@pytest.mark.parametrize(
    ("name", "steps", "cfg"),
    [("qwen-image", 50, 4), ("qwen-image-2.1", 40, 1), ("z-image", 50, 6), ("z-image-turbo", 8, 1)],
)
def test_default_steps_and_cfg_match_reference_pipeline(server, name, steps, cfg):
    job = ImageJob(size=Size(32, 32), steps=steps, cfg=cfg)
    result = server.run_job(name, job, sampler={"steps": 0, "true_cfg_scale": 0})
    assert compute_image_error(result.image, server.get_reference_image(name, job)) <= PARITY_TOLERANCE
    assert f"official schedule, {steps} steps from sigma 1" in result.get_messages("PlumblineSampler")
    assert name in result.get_messages("PlumblineLoadPipeline")


@pytest.mark.parametrize("name", FAMILIES)
def test_batch_matches_reference_pipeline(server, name):
    job = replace(GUIDED, batch_size=4)
    images = server.run_job(name, job).image
    assert all(
        compute_image_error(*pair) <= PARITY_TOLERANCE
        for pair in zip(images, server.get_reference_image(name, job), strict=True)
    )
    assert min(compute_image_error(images[i], images[i - 1]) for i in range(4)) > 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_batched_cfg_branches_match_reference_pipeline(server, name):
    assert (
        server.measure_error(name, ImageJob(prompt="a red fox", negative_prompt="a blue dog", cfg=3))
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_fully_offloaded_model_matches_reference_pipeline(server, name):
    spy = server.create_spy()
    assert (
        server.measure_error(name, GUIDED, patch=lambda graph, model: spy(graph, graph.Offload(model=model)))
        <= PARITY_TOLERANCE
    )
    assert all(all(call["streamed"]) for call in spy.calls)


@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-2.1"])
def test_bf16_error_is_below_that_of_diffusers(server, name):
    job, spy = replace(GUIDED, steps=10), server.create_spy()
    exact, ours = server.get_reference_image(name, job), server.run_job(name, job, dtype="bf16", patch=spy)
    assert compute_image_error(ours.image, exact) < compute_image_error(
        server.get_reference_image(name, job, torch.bfloat16), exact
    )
    assert {dtype for call in spy.calls for dtype in call["dtypes"]} == {"torch.bfloat16"}
    assert {call["timestep"] for call in spy.calls} == {"torch.float32"}
    assert ours.latent.dtype == torch.float32


@pytest.mark.parametrize(("text_dtype", "expected"), [("auto", "torch.bfloat16"), ("fp32", "torch.float32")])
def test_z_image_encodes_text_in_bf16_when_it_runs_in_bf16(server, text_dtype, expected):
    spy = server.create_spy()

    def load_components(graph):
        model, clip, vae = server.add_loader(graph, "z-image", "bf16", text_dtype=text_dtype)
        return model, graph.SpyOnClip(clip=clip, name=spy.name), vae

    job = ImageJob(prompt=f"a fox, encoded in {text_dtype}")
    graph, _, latent = server.build_graph(load_components, job)
    ours = (
        Flux().process_in(graph.run_and_capture(latent)["samples"]).movedim(1, -1)
    )  # a CPU takes minutes over this VAE in bf16
    assert set(spy.calls) == {expected}
    exact, theirs = (
        server.get_reference_image("z-image", job, dtype, output_type="latent")
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert compute_image_error(ours, exact) < 1.5 * compute_image_error(theirs, exact)


@pytest.mark.parametrize("name", FAMILIES)
def test_builtin_encode_and_decode_match_reference_pipeline(server, name):
    graph = server.create_graph()
    model, clip, vae = server.add_loader(graph, name)
    prompts = (graph.CLIPTextEncode(clip=clip, text=text) for text in (GUIDED.prompt, GUIDED.negative_prompt))
    latent = server.add_sampler(graph, model, (*prompts, graph.EmptyLatentImage(width=96, height=64)), GUIDED)
    assert (
        compute_image_error(
            graph.run_and_capture(graph.VAEDecode(samples=latent, vae=vae)), server.get_reference_image(name, GUIDED)
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_unaligned_size_is_cropped_from_padded_size(server, name):
    image = server.run_job(name, replace(GUIDED, size=Size(85, 51))).image
    assert compute_image_error(image, server.get_reference_image(name, GUIDED)[:, :51, :85]) <= PARITY_TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_latent_not_divisible_by_patch_size_is_sampled(server, name):
    vae_scale = 16 if "2.1" in name else 8
    latent = lambda graph: {"latent": graph.EmptyLatentImage(width=7 * vae_scale, height=5 * vae_scale)}  # noqa: E731
    image = server.run_job(name, GUIDED, sampler=latent).image
    assert image.shape[1:3] == (5 * vae_scale, 7 * vae_scale)
    assert image.isfinite().all()


def test_cached_run_returns_messages(server):
    first, again = (server.run_job("z-image-turbo", ImageJob(seed=5)) for _ in range(2))
    assert again.get_messages("PlumblineEncode") == first.get_messages("PlumblineEncode") == "z-image-turbo, 96x64"
