"""Schedules, initial images, masks, progress and decoding."""

import asyncio
import json
import time

import aiohttp
import pytest
import torch
from PIL import Image

from comfy_server import PromptError
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness.server import FAMILIES, PARITY_TOLERANCE, compute_image_error, create_image


def run_scheduler(server, name, patch=None, size=(1024, 1024), **inputs):
    graph = server.create_graph()
    model = server.add_loader(graph, name)
    latent = graph.EmptySD3LatentImage(width=size[0], height=size[1])
    return graph.run_and_capture(
        graph.PlumblineScheduler(model=patch(graph, model) if patch else model, latent=latent, **inputs)
    ), graph


def test_qwen_shift_increases_with_size_and_ends_at_terminal_sigma(server):
    small, large = (run_scheduler(server, "qwen-image", size=(side, side), steps=5)[0] for side in (512, 2048))
    assert (large[1:-2] > small[1:-2]).all()
    assert large[-2:].tolist() == pytest.approx([0.02, 0], abs=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_single_step_gives_finite_image(server, name):
    assert run_scheduler(server, name, steps=1)[0].tolist() == [1, 0]
    assert server.run_job(name, ImageJob(steps=1)).image.std() > 0.01


def test_lightning_schedule_requires_steps(server):
    actual, _ = run_scheduler(server, "qwen-image", schedule="lightning", steps=4)
    assert actual.tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])
    with pytest.raises(PromptError, match="Set steps"):
        run_scheduler(server, "qwen-image", schedule="lightning")


@pytest.mark.parametrize("schedule", ["auto", "model", "official"])
def test_model_sampling_node_sets_schedule_unless_overridden(server, schedule):
    shifted = lambda graph, model: graph.ModelSamplingAuraFlow(model=model, shift=9)  # noqa: E731
    actual, graph = run_scheduler(server, "z-image", shifted, steps=2, schedule=schedule)
    assert actual.tolist() == pytest.approx([1, 6 / 7 if schedule == "official" else 0.9, 0])
    assert ("shift is unused" in graph.get_messages("PlumblineScheduler")) == (schedule == "official")


def test_builtin_schedulers_use_z_image_shift(server):
    assert run_scheduler(server, "z-image", steps=2, schedule="model")[0].tolist() == pytest.approx([1, 6 / 7, 0])


def test_turbo_sigmas_are_interpolated_with_message(server):
    actual, graph = run_scheduler(server, "qwen-image-2.1-turbo", steps=4)
    assert actual.tolist() == pytest.approx([1, 0.95418, 0.89508, 0.704534, 0])
    assert "interpolated" in graph.get_messages("PlumblineScheduler")


def test_denoise_takes_the_tail_of_a_longer_schedule(server):
    full, tail = (run_scheduler(server, "qwen-image", steps=n, denoise=d)[0] for n, d in ((10, 1), (4, 0.4)))
    assert torch.equal(tail, full[-5:])


def test_connected_sigmas_replace_the_schedule(server):
    result = server.run_job(
        "z-image-turbo", ImageJob(steps=50), sampler=lambda graph: {"sigmas": graph.ManualSigmas(sigmas="1, 0.75, 0")}
    )
    assert (
        compute_image_error(result.image, server.get_reference_image("z-image-turbo", ImageJob(steps=2)))
        <= PARITY_TOLERANCE
    )


def build_init_inputs(server, image, mask=None):
    return lambda graph: {"init_image": server.add_image(graph, image), "mask": mask and server.add_mask(graph, mask)}


def test_init_image_matches_reference_img2img(server):
    from diffusers import QwenImageImg2ImgPipeline

    photo = create_image(96, 64)
    pipeline = QwenImageImg2ImgPipeline(**server.load_reference_pipeline("qwen-image").components)
    # Use the posterior's mode, where the pipeline would sample from it.
    pipeline._encode_vae_image = lambda image, generator: encode_normalized_mode(pipeline.vae, image)
    expected = generate_reference_image(pipeline, ImageJob(steps=6), image=photo, strength=0.5)
    result = server.run_job(
        "qwen-image", ImageJob(steps=3), encode=build_init_inputs(server, photo), sampler={"denoise": 0.5}
    )
    assert compute_image_error(result.image, expected) <= PARITY_TOLERANCE


def encode_normalized_mode(vae, image):
    mean, std = (
        torch.tensor(values).view(1, -1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    return (vae.encode(image).latent_dist.mode() - mean) / std


@pytest.mark.parametrize("name", FAMILIES)
def test_init_image_at_denoise_1_has_no_effect_and_warns(server, name):
    result = server.run_job(name, ImageJob(), encode=build_init_inputs(server, create_image(96, 64)))
    assert compute_image_error(result.image, server.get_reference_image(name, ImageJob())) <= PARITY_TOLERANCE
    assert "no effect" in result.get_messages("PlumblineSampler")


@pytest.mark.parametrize("name", FAMILIES)
def test_mask_repaints_only_overlapping_latent_pixels(server, name):
    mask = Image.new("L", (192, 128))
    mask.paste(255, (70, 0, 73, 128))  # a stroke of 1.5 pixels at the output's size
    job, inputs = ImageJob(batch_size=2), build_init_inputs(server, create_image(192, 128), mask)
    before = server.run_job(name, job, encode=inputs, sampler={"denoise": 0}).latent
    changed = (server.run_job(name, job, encode=inputs).latent - before).abs().flatten(0, -2) > 1e-4
    assert changed.any(0).nonzero().flatten().tolist() == [35 // (16 if "2.1" in name else 8)]


@pytest.mark.parametrize("name", FAMILIES)
def test_sampler_reports_progress_and_previews(server, name):
    graph, decoded, latent = server.build_graph(name, ImageJob(seed=77))
    graph.PreviewImage(images=decoded)

    async def collect_events():
        steps, previews = [], 0
        async with (
            aiohttp.ClientSession() as client,
            client.ws_connect(f"{server.client.url}/ws?clientId=plumbline") as ws,
        ):
            await ws.receive()
            prompt_id = server.client.queue_prompt(graph.prompt)
            async for message in ws:
                event = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else {"type": "preview"}
                previews += event["type"] == "preview"
                if event["type"] == "progress" and event["data"]["node"] == latent.id:
                    steps.append(event["data"]["value"])
                if (
                    event["type"] in ("execution_success", "execution_error")
                    and event["data"]["prompt_id"] == prompt_id
                ):
                    return steps, previews
        return None

    assert asyncio.run(collect_events()) == ([1, 2, 3], 3)


def test_interrupt_stops_sampling_and_next_run_is_correct(server):
    graph, decoded, _ = server.build_graph("qwen-image", ImageJob(steps=10_000))
    graph.PreviewImage(images=decoded)
    prompt_id = server.client.queue_prompt(graph.prompt)
    while "/10000" not in server.client.log.read_text(errors="replace")[-2000:]:
        time.sleep(0.05)
    server.client.request("/interrupt", {})
    with pytest.raises(PromptError, match="PlumblineSampler: interrupted"):
        server.client.wait_for_prompt(prompt_id)
    assert server.measure_error("qwen-image", ImageJob(seed=3)) <= PARITY_TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_decode_falls_back_to_tiles_on_out_of_memory(server, name):
    size = Size(72, 40) if name == "z-image" else Size(330, 60)  # Z-Image's VAE is of full size, and slow
    graph, decoded, latent = server.build_graph(name, ImageJob(size=size, steps=1))
    failing_vae = graph.FailFirstDecode(vae=graph.prompt[decoded.id]["inputs"]["vae"])
    tiled, untiled = graph.run_and_capture(
        graph.PlumblineDecode(samples=latent, vae=failing_vae, alpha="keep"), decoded
    )
    assert "retrying with tiled" in server.client.log.read_text(errors="replace")[-3000:]
    assert compute_image_error(tiled, untiled) < 0.2  # each tile's attention and norms see only that tile


def test_builtin_tiled_encode_supports_rgba_vae(server):
    graph = server.create_graph()
    inputs = {
        "pixels": server.add_image(graph, create_image(96, 64, mode="RGBA")),
        "vae": server.add_loader(graph, "qwen-image-2.1")[2],
    }
    tiled, untiled = graph.run_and_capture(graph.VAEEncodeTiled(**inputs), graph.VAEEncode(**inputs))
    assert compute_image_error(tiled["samples"], untiled["samples"]) <= 1e-6


def test_builtin_tiled_decode_supports_rgba_vae(server):
    graph, decoded, latent = server.build_graph("qwen-image-2.1", ImageJob())
    tiled, untiled = graph.run_and_capture(
        graph.VAEDecodeTiled(samples=latent, vae=graph.prompt[decoded.id]["inputs"]["vae"]), decoded
    )
    assert compute_image_error(tiled, untiled) <= 1e-6
