"""A latent's size, batch indices and frames reach every sampler and Decode, also through built-in nodes."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from comfy.samplers import sampler_object
from comfy_extras.nodes_custom_sampler import SamplerCustom
from nodes import ConditioningSetAreaPercentage, ConditioningZeroOut, LatentCrop, LatentFromBatch, VAEEncode

from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.files import load_files
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.schedule import compute_latent_sigmas
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.controlnets import ControlNetInputs
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness import files
from harness.server import create_image

QWEN, QWEN21, LAYERED, FUN = "qwen-image", "qwen-image-2.1", "qwen-image-layered", "Qwen-Image Fun"
SMALL, TOLERANCE = ImageJob(size=Size(48, 32), steps=1), 1e-5


def run_plumbline_sampler(model, positive, negative, latent, steps=1):
    return run_sampling(model, positive, negative, latent, 0, steps, 1)


def run_builtin_sampler(model, positive, negative, latent):
    sigmas = compute_latent_sigmas(model, latent, 1)
    return SamplerCustom.execute(model, True, 0, 1, positive, negative, sampler_object("euler"), sigmas, latent)[0]


def filter_warnings(messages):
    return [line for line in messages if line.startswith(WARNING_PREFIX)]


@pytest.mark.parametrize("origin", ["Plumbline Encode", "VAE Encode"])
def test_control_image_is_aligned_with_builtin_sampler(pipelines, origin):
    model = pipelines.apply_controlnet(FUN, ControlNetInputs(create_image(144, 80)))
    job = replace(SMALL, size=Size(72, 40))
    positive, negative, latent = pipelines.encode_job(model, job)
    latent = {
        "Plumbline Encode": latent,
        "VAE Encode": VAEEncode().encode(pipelines.load_components(QWEN).vae, to_image_tensor(create_image(160, 96)))[
            0
        ],
    }[origin]
    assert torch.equal(
        *(run(model, positive, negative, latent)["samples"] for run in (run_plumbline_sampler, run_builtin_sampler))
    )


@pytest.mark.parametrize(("encoded_size", "is_warning"), [(Size(72, 40), True), (Size(80, 48), False)])
def test_builtin_sampler_reports_assumed_size_of_resized_latent(pipelines, encoded_size, is_warning):
    model = pipelines.apply_controlnet(FUN, ControlNetInputs(create_image(144, 80)))
    positive, negative, _ = pipelines.encode_job(model, replace(SMALL, size=encoded_size))
    latent = pipelines.encode_job(model, replace(SMALL, size=Size(100, 56)))[2]
    with capture_messages() as messages:
        actual = run_builtin_sampler(model, positive, negative, latent)["samples"]
    (message,) = (message for message in messages if "are aligned to 112x64" in message)
    assert message.startswith(WARNING_PREFIX) == is_warning
    assert torch.equal(
        actual, run_plumbline_sampler(model, positive, negative, {"samples": latent["samples"]})["samples"]
    )


def test_builtin_sampler_takes_crop_from_conditioning_of_same_latent_size(pipelines):
    model = pipelines.apply_controlnet(FUN, ControlNetInputs(create_image(144, 80)))
    positive, negative, latent = pipelines.encode_job(model, replace(SMALL, size=Size(72, 40)))
    with capture_messages() as messages:
        actual = run_builtin_sampler(model, positive, negative, {"samples": torch.zeros(1, 4, 6, 10)})["samples"]
    assert any("are aligned to 72x40" in message for message in messages)
    assert torch.equal(actual, run_plumbline_sampler(model, positive, negative, latent)["samples"])


@pytest.mark.parametrize(("first", "count"), [(2, 2), (1, 2), (3, 1)])
def test_selected_batch_element_keeps_its_control_image(pipelines, first, count):
    model = pipelines.apply_controlnet(
        FUN, image=torch.cat([to_image_tensor(create_image(48, 32, seed)) for seed in (1, 2)])
    )
    positive, negative, latent = pipelines.encode_job(model, replace(SMALL, batch_size=4))
    (selected,) = LatentFromBatch().frombatch(latent, first, count)
    expected = run_plumbline_sampler(model, positive, negative, latent)["samples"][first : first + count]
    assert (
        compute_max_error(run_plumbline_sampler(model, positive, negative, selected)["samples"], expected) <= TOLERANCE
    )
    with pytest.raises(ValueError, match=f"has {count} of Plumbline Encode's 4 batch elements.*Use Plumbline Sampler"):
        run_builtin_sampler(model, positive, negative, selected)


@pytest.mark.parametrize(("crop", "size"), [((64, 64), (64, 64)), ((112, 64), (100, 64))])
def test_cropped_latent_side_is_decoded_without_further_crop(pipelines, crop, size):
    model = pipelines.load_components("z-image").model
    (cropped,) = LatentCrop().crop(pipelines.encode_job(model, ImageJob(size=Size(100, 100)))[2], *crop, 0, 0)
    assert pipelines.decode_latent(model, cropped).shape[1:3] == size[::-1]


def test_latent_without_geometry_ignores_earlier_encode(pipelines):
    model = pipelines.load_components(QWEN).model
    samples = pipelines.encode_job(model, ImageJob(size=Size(100, 100)))[2]["samples"]
    with capture_messages() as messages:
        assert pipelines.decode_latent(model, {"samples": torch.ones_like(samples)}).shape[1:3] == (112, 112)
    assert not filter_warnings(messages)


def test_all_layers_are_decoded_after_first_frame_is_removed(pipelines):
    model = pipelines.load_components(LAYERED).model
    latent = pipelines.sample_latent(model, replace(SMALL, references=[create_image(48, 32)]), layers=2)
    assert torch.equal(
        pipelines.decode_latent(model, latent | {"samples": latent["samples"][:, :, 1:]}),
        pipelines.decode_latent(model, latent),
    )


@pytest.mark.parametrize("layers", [0, 1])
def test_layered_control_generates_one_frame(pipelines, tmp_path, layers):
    directory = pipelines.get_pipeline_directory(LAYERED)
    path = tmp_path / "qwen_image_layered_control_bf16.safetensors"
    files.save_tensors(files.load_weights(directory / "transformer"), path)
    model = load_files(path, directory / "text_encoder", directory / "vae", dtype="fp32").model
    latent = pipelines.sample_latent(model, replace(SMALL, references=[create_image(48, 32)]), layers=layers)
    assert latent["samples"].shape[2] == 1
    assert pipelines.decode_latent(model, latent, "auto").shape == (1, 32, 48, 4)


def test_builtin_vae_encode_returns_one_latent_per_image(pipelines):
    vae, images = pipelines.load_components(QWEN).vae, [to_image_tensor(create_image(48, 32, seed)) for seed in (1, 2)]
    batched, *individual = (VAEEncode().encode(vae, pixels)[0]["samples"] for pixels in (torch.cat(images), *images))
    assert batched.shape == (2, 16, 1, 4, 6)
    assert compute_max_error(batched, torch.cat(individual)) <= TOLERANCE


def test_percentage_area_matches_area_in_latent_pixels(pipelines):
    model = pipelines.load_components(QWEN).model
    positive, negative, latent = pipelines.encode_job(model, ImageJob(size=Size(96, 64)))
    (in_percent,) = ConditioningSetAreaPercentage().append(positive, width=0.5, height=0.75, x=0.5, y=0.25, strength=1)
    in_latent_pixels = [[positive[0][0], positive[0][1] | {"area": (6, 6, 2, 6)}]]
    assert torch.equal(
        *(
            run_plumbline_sampler(model, negative + area, negative, latent)["samples"]
            for area in (in_percent, in_latent_pixels)
        )
    )


def test_zeroed_negative_logs_no_warning(pipelines):
    model = pipelines.load_components(QWEN).model
    positive, _, latent = pipelines.encode_job(model, SMALL)
    with capture_messages() as messages:
        run_plumbline_sampler(model, positive, ConditioningZeroOut().zero_out(positive)[0], latent)
    assert not filter_warnings(messages)


def test_conditioning_round_trips_through_tensors_and_scalars(pipelines):
    model = pipelines.load_components("qwen-image-edit").model
    positive, negative, latent = pipelines.encode_job(model, replace(SMALL, references=[create_image(48, 32)]))
    ((states, extras),) = positive
    tensors = {name: value for name, value in extras.items() if torch.is_tensor(value)}
    scalars = json.loads(json.dumps({name: extras[name] for name in extras.keys() - {*tensors, "reference_latents"}}))
    assert all(isinstance(value, str | bool | None) for value in scalars.values())
    saved = scalars | safetensors.torch.load(safetensors.torch.save(tensors))
    loaded = [[states, saved | {"reference_latents": extras["reference_latents"]}]]
    assert torch.equal(
        *(
            run_plumbline_sampler(model, conditioning, negative, latent)["samples"]
            for conditioning in (positive, loaded)
        )
    )


def test_control_range_shorter_than_one_step_controls_one_step(pipelines):
    model = pipelines.apply_controlnet(FUN, end_percent=0.1)
    expected = pipelines.sample_tensor(pipelines.apply_controlnet(FUN, end_percent=0.125), replace(SMALL, steps=8))
    assert torch.equal(pipelines.sample_tensor(model, replace(SMALL, steps=8)), expected)


def test_thin_mask_stroke_survives_10x_downscale(pipelines):
    def sample_with_stroke(stroke):
        mask = torch.zeros(1, 640, 960)
        mask[:, :160, :160], mask[:, 200:600, 700:704] = 1, stroke
        model = pipelines.apply_controlnet(
            FUN, ControlNetInputs(None), inpaint_image=to_image_tensor(create_image(96, 64)), mask=mask
        )
        return pipelines.sample_tensor(model, ImageJob(steps=1))

    assert compute_max_error(sample_with_stroke(1), sample_with_stroke(0)) > 100 * TOLERANCE


def test_encode_normalizes_mask_like_crop_node(pipelines):
    """The mask editor's brush has 70% opacity, and a mask may have the model's size instead of the image's."""
    mask, photo = torch.zeros(1, 896, 1184), torch.zeros(1, 1, 1, 3).expand(1, 972, 1296, 3)
    mask[:, :400] = 0.7
    latent = pipelines.encode_job(
        pipelines.load_components(QWEN).model, ImageJob(), init_image=photo, mask=mask[:, ::2, ::2]
    )[2]
    assert latent["noise_mask"].max() == 1
    photo = photo[:, :1, :1].expand(1, 3888, 5184, 3)
    assert (
        "noise_mask"
        in pipelines.encode_job(pipelines.load_components(QWEN).model, ImageJob(), init_image=photo, mask=mask)[2]
    )


@pytest.mark.parametrize(("mode", "expected"), [("RGBA", "with its transparency"), ("RGB", "opaque")])
def test_encode_logs_reference_transparency(pipelines, mode, expected):
    with capture_messages() as messages:
        pipelines.encode_job(
            pipelines.load_components(QWEN21).model,
            ImageJob(size=Size(32, 32), references=[create_image(32, 32, 0, mode)]),
        )
    assert f"Picture 1: 32x32 as 32x32, {expected}" in messages


INVALID_IMAGES = {
    "has NaN": torch.ones(1, 32, 32, 3).index_fill(1, torch.tensor([7]), torch.nan),
    "is empty": torch.ones(0, 32, 32, 3),
    "has the shape .1, 32, 32, 2": torch.ones(1, 32, 32, 2),
    "has the shape .1, 32, 32, 5": torch.ones(1, 32, 32, 5),
}


@pytest.mark.parametrize("problem", INVALID_IMAGES)
def test_invalid_image_error_names_input(pipelines, problem):
    model, invalid_image = pipelines.load_components(QWEN21).model, INVALID_IMAGES[problem]
    for input_name, inputs in {
        "image2": {"images": {2: invalid_image}},
        "init_image": {"init_image": invalid_image},
    }.items():
        with pytest.raises(ValueError, match=f"^{input_name} {problem}"):
            pipelines.encode_job(model, ImageJob(), **inputs)
    for input_name in ("image", "inpaint_image"):
        with pytest.raises(ValueError, match=f"^{input_name} {problem}"):
            pipelines.apply_controlnet("2.1 Fun", **{input_name: invalid_image})


def test_invalid_mask_or_latent_raises(pipelines):
    model = pipelines.load_components(QWEN).model
    mask = torch.ones(1, 64, 96).index_fill(1, torch.tensor([7]), torch.nan)
    with pytest.raises(ValueError, match="The mask has NaN"):
        pipelines.encode_job(model, ImageJob(), init_image=to_image_tensor(create_image(96, 64)), mask=mask)
    with pytest.raises(ValueError, match="The mask has NaN"):
        pipelines.apply_controlnet(FUN, mask=mask)
    positive, negative, latent = pipelines.encode_job(model, SMALL)
    for problem, samples in {"is empty": latent["samples"][:0], "has NaN": latent["samples"] / 0}.items():
        with pytest.raises(ValueError, match=f"The latent {problem}"):
            run_plumbline_sampler(model, positive, negative, {"samples": samples})
        with pytest.raises(ValueError, match=f"The latent {problem}"):
            pipelines.decode_latent(model, {"samples": samples})
