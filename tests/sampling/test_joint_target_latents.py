"""Plumbline Scheduler, Sampler and Decode on a 2.1 latent of joint targets, (B, C, targets, H, W)."""

from unittest.mock import patch

import pytest
import torch

from comfyui_plumbline.conditioning.latent import infer_geometry
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.sampling import decode
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.schedule import compute_latent_sigmas
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.direct import create_conditioning, create_noise

QWEN21 = "qwen-image-2.1"
JOB = ImageJob(size=Size(70, 40), steps=1, batch_size=2)


def add_target_axis(latent, target_count):
    return latent | {"samples": torch.stack([latent["samples"]] * target_count, dim=2)}


def test_schedule_matches_single_target(pipelines):
    model = pipelines.load_components(QWEN21).model
    latent = pipelines.encode_job(model, JOB)[2]
    assert torch.equal(
        compute_latent_sigmas(model, add_target_axis(latent, 3), 4), compute_latent_sigmas(model, latent, 4)
    )


def test_sampler_returns_every_target(pipelines):
    model = pipelines.load_components(QWEN21).model
    positive, negative, latent = pipelines.encode_job(model, JOB)
    result = run_sampling(model, positive, negative, add_target_axis(latent, 3), seed=0, steps=1)
    assert result["samples"].shape == (2, 64, 3, 4, 6)
    assert infer_geometry(get_sampling_config(model).variant.family, result).frame_count == 3
    assert pipelines.decode_latent(model, result).shape == (6, 40, 70, 4)


@pytest.mark.parametrize("has_geometry", [True, False])
def test_decode_returns_one_image_per_target(pipelines, has_geometry):
    model = pipelines.load_components(QWEN21).model
    metadata, samples = pipelines.encode_job(model, JOB)[2] if has_geometry else {}, create_noise(2, 64, 3, 4, 6)
    expected = [pipelines.decode_latent(model, metadata | {"samples": element.transpose(0, 1)}) for element in samples]
    torch.testing.assert_close(pipelines.decode_latent(model, metadata | {"samples": samples}), torch.cat(expected))


def test_opaque_targets_decode_to_rgb(pipelines):
    with patch.object(decode, "decode_images", return_value=torch.ones(2, 64, 64, 4)):
        images, _ = decode.decode_latent(
            {"samples": create_noise(1, 64, 2, 4, 4)}, pipelines.load_components(QWEN21).vae, "auto"
        )
    assert images.shape == (2, 64, 64, 3)


def test_z_image_rejects_a_target_axis(pipelines):
    with pytest.raises(ValueError, match="This latent was not made for Z-Image"):
        run_sampling(
            pipelines.load_components("z-image").model,
            create_conditioning(),
            create_conditioning(),
            {"samples": create_noise(1, 16, 2, 4, 4)},
            seed=0,
            steps=1,
        )
