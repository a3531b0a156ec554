"""Compare Qwen-Image-Layered with its official pipeline."""

from dataclasses import replace

import pytest
import torch

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.files import load_files
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness import files
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

NAME = "qwen-image-layered"
JOB = ImageJob(size=Size(80, 48), steps=2, cfg=3, references=[create_image(160, 96, 3, "RGBA")])


@pytest.mark.parametrize(
    ("job", "layers"),
    [(JOB, 0), (replace(JOB, size=Size(160, 96), cfg=1), 1), (replace(JOB, size=Size(160, 96), seed=3), 2)],
)
def test_rgba_layers_match_official_pipeline(pipelines, job, layers):
    """If the frame count exceeds half the token grid, it determines the text's first RoPE position."""
    image = pipelines.generate_image(pipelines.load_components(NAME).model, job, layers=layers)
    assert image.shape == (layers or 4, job.size.height, job.size.width, 4)
    assert (
        compute_image_error(
            image, generate_reference_image(pipelines.load_reference_pipeline(NAME), job, layers=layers or 4)
        )
        <= PARITY_TOLERANCE
    )


def test_single_files_are_detected_and_use_official_schedule(pipelines, tmp_path):
    state_dicts = {
        component: files.load_weights(pipelines.get_pipeline_directory(NAME) / component)
        for component in ("transformer", "text_encoder", "vae")
    }
    paths = [tmp_path / f"{component}.safetensors" for component in state_dicts]
    files.save_tensors(state_dicts["transformer"], paths[0])
    files.save_tensors(files.convert_vae(NAME, state_dicts["vae"]), paths[2])
    model, _, vae = load_files(
        paths[0], pipelines.get_pipeline_directory(NAME) / "text_encoder", paths[2], dtype="fp32"
    )
    assert vae.output_channels == 4
    assert (
        compute_image_error(
            pipelines.generate_image(model, JOB), generate_reference_image(pipelines.load_reference_pipeline(NAME), JOB)
        )
        <= PARITY_TOLERANCE
    )
    with pytest.raises(ValueError, match="needs the Qwen-Image-Layered VAE"):
        load_files(
            paths[0],
            pipelines.get_pipeline_directory(NAME) / "text_encoder",
            pipelines.get_pipeline_directory("qwen-image") / "vae",
        )


def test_batch_decodes_layers_grouped_by_image_at_exact_size(pipelines):
    model = pipelines.load_components(NAME).model
    job = replace(JOB, size=Size(75, 41), steps=1, references=[create_image(75, 41)])
    latent = pipelines.sample_latent(model, replace(job, batch_size=2), layers=2)
    layers = pipelines.decode_latent(model, latent, "auto")
    assert layers.shape == (4, 41, 75, 4)
    assert (
        compute_image_error(layers[2:], pipelines.decode_latent(model, latent | {"samples": latent["samples"][1:]}))
        <= 1e-5
    )


def test_reference_is_resized_for_second_pass(pipelines):
    model, large = pipelines.load_components(NAME).model, replace(JOB, size=Size(160, 96), steps=1)
    positive, negative, _ = pipelines.encode_job(model, JOB)
    second = run_sampling(model, positive, negative, pipelines.encode_job(model, large, layers=1)[2], 0, 1, 3)
    assert torch.equal(second["samples"], pipelines.sample_tensor(model, large, layers=1))


def test_default_latent_shape_and_empty_prompt_warning(pipelines):
    with capture_messages() as messages:
        latent = pipelines.encode_job(pipelines.load_components(NAME).model, ImageJob(prompt=""), output_size="auto")[2]
    assert latent["samples"].shape == (1, 16, 5, 80, 80)
    assert any("Warning: The official pipeline would caption" in line for line in messages)


def test_unsupported_inputs_are_rejected(pipelines):
    layered, plain = pipelines.load_components(NAME), pipelines.load_components("qwen-image")
    with pytest.raises(ValueError, match="makes no layers"):
        pipelines.encode_job(plain.model, ImageJob(), layers=3)
    with pytest.raises(ValueError, match="takes no init_image"):
        pipelines.encode_job(layered.model, JOB, init_image=to_image_tensor(create_image(80, 48)))
    with pytest.raises(ValueError, match="This VAE is not Qwen-Image-Layered's"):
        encode_conditioning(VARIANTS[NAME], layered.clip, plain.vae, "a fox")
    with pytest.raises(ValueError, match="It supports no ControlNet"):
        pipelines.apply_controlnet("InstantX Union", model=layered.model, vae=layered.vae)
