"""Image-to-image and inpainting, compared with diffusers' pipelines."""

import inspect
from dataclasses import replace

import diffusers
import pytest
from PIL import Image

from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

JOB = ImageJob(size=Size(96, 64), steps=4, cfg=3, negative_prompt="blur")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("z-image", "ZImageImg2ImgPipeline"),
        ("z-image", "ZImageInpaintPipeline"),
        ("qwen-image", "QwenImageInpaintPipeline"),
        ("qwen-image-edit", "QwenImageEditInpaintPipeline"),
    ],
)
def test_img2img_and_inpainting_match_reference_pipeline(pipelines, monkeypatch, name, kind):
    pipeline = getattr(diffusers, kind)(**pipelines.load_reference_pipeline(name).components)
    photo = create_image(96, 64)
    mask = None
    pipeline.set_progress_bar_config(disable=True)
    module, official = inspect.getmodule(type(pipeline)), {"image": photo, "strength": 0.5}
    # Use the posterior's mode, where the pipeline would sample from it.
    monkeypatch.setattr(module, "retrieve_latents", lambda output, *_, **__: output.latent_dist.mode())
    if "Inpaint" in kind:
        official["mask_image"] = painted = Image.new("L", photo.size)
        painted.paste(255, (16, 8, 56, 48))
        mask = to_image_tensor(painted)
    model, job = pipelines.load_components(name).model, replace(JOB, references=[photo] if "Edit" in kind else ())
    encoded = pipelines.encode_job(model, job, init_image=to_image_tensor(photo), mask=mask)
    image = pipelines.decode_latent(
        model, run_sampling(model, *encoded, job.seed, steps=2, true_cfg_scale=job.cfg, denoise=0.5)
    )
    assert compute_image_error(image, generate_reference_image(pipeline, JOB, **official)) <= PARITY_TOLERANCE
