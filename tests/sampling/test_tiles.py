"""Plumbline Tiles, on one device."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import pytest
import torch
from comfy.controlnet import ControlNet
from comfy.model_management import InterruptProcessingException
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_custom_sampler import SamplerCustom
from PIL import Image, ImageDraw

from comfyui_plumbline.conditioning.images import SourceImage, resize_and_pad, to_image_tensor
from comfyui_plumbline.conditioning.latent import build_empty_latent
from comfyui_plumbline.conditioning.regions import attach_region
from comfyui_plumbline.core.geometry import LatentGeometry
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.tiling import TileGrid, TilingConfig
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.models import FAMILIES
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.schedule import compute_latent_sigmas
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.sampling.tiling.comfy_sampler import crop_controlnet
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.controlnets import ControlNetInputs
from comfyui_plumbline.verify.reference_pipeline import (
    ImageJob,
    compute_max_error,
    compute_relative_error,
    generate_random_image,
    generate_reference_latent,
)
from environment import COMFYUI
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.official_tiles import LARGE_TILES, SMALL_TILES, sample_reference_tiles

QWEN, EDIT, QWEN21, Z_IMAGE = "qwen-image", "qwen-image-edit-2511", "qwen-image-2.1", "z-image"
FOUR_TILE_SIZE, SIX_TILE_SIZE = Size(214, 150), Size(310, 150)  # neither is a multiple of a model's size_multiple
CFG_JOB = ImageJob(negative_prompt="blurry", cfg=3, steps=2, size=FOUR_TILE_SIZE, seed=5)


def enable_test_tiling(model, tiles=SMALL_TILES):
    return enable_tiling(model, tiles.tile_size, tiles.overlap)


def build_half_size_image(size, seed=0, mode="RGB"):
    return generate_random_image(Size(size.width // 2, size.height // 2), seed, mode)


def draw_ellipse_mask(size, box):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse(box, fill=255)
    return mask


def attach_forward_spy(model, on_forward):
    """Return a clone of `model` that calls `on_forward` with each forward pass's latent and conditioning."""
    model = model.clone()

    def wrap_forward(apply, inputs):
        on_forward(inputs["input"], inputs["c"])
        return apply(inputs["input"], inputs["timestep"], **inputs["c"])

    model.set_model_unet_function_wrapper(wrap_forward)
    return model


def build_four_tile_latent(model):
    return create_latent(model, *Size(224, 160).divide_ceil(get_sampling_config(model).variant.family.vae_scale)[::-1])


@pytest.mark.parametrize(
    ("name", "size", "tiles", "references", "kind", "masked"),
    [
        (QWEN, FOUR_TILE_SIZE, SMALL_TILES, 0, "InstantX Union", False),
        (EDIT, Size(214, 90), SMALL_TILES, 2, None, True),
        (QWEN21, Size(822, 250), LARGE_TILES, 2, None, True),
        (QWEN21, SIX_TILE_SIZE, SMALL_TILES, 0, "2.1 Fun", False),
        (Z_IMAGE, Size(214, 90), SMALL_TILES, 0, "Z-Image Fun 1", True),
    ],
)
def test_tiled_latent_matches_loop_over_reference_pipeline(pipelines, name, size, tiles, references, kind, masked):
    model = pipelines.load_components(name).model
    family, latents = get_sampling_config(model).variant.family, model.get_model_object("latent_format")
    images = [build_half_size_image(size, 1, "RGB"), generate_random_image(Size(60, 120), 2)][:references]
    job, control = replace(CFG_JOB, size=size, references=images), None
    if kind:
        inpainting = (
            (build_half_size_image(size, 4), draw_ellipse_mask(size, (40, 30, 170, 120))) if kind == "2.1 Fun" else ()
        )
        control = pipelines.get_controlnet(kind)[0], ControlNetInputs(build_half_size_image(size, 3), *inpainting)
        model = pipelines.apply_controlnet(kind, control[1])
    model = enable_test_tiling(model, tiles)
    mask = to_image_tensor(draw_ellipse_mask(size, (20, 9, 0.8 * size.width, 80))) if masked else None
    positive, negative, latent = pipelines.encode_job(
        model, job, init_image=to_image_tensor(build_half_size_image(size)), mask=mask
    )
    actual = run_sampling(model, positive, negative, latent, job.seed, job.steps, job.cfg, denoise=0.5)

    def flatten_channels(x):
        return x.flatten(1, -3)

    source = flatten_channels(latents.process_in(latent["samples"]))
    mask = flatten_channels(latent["noise_mask"]) if masked else None
    first_sigma = float(compute_latent_sigmas(model, latent, job.steps, 0.5)[0])
    expected = sample_reference_tiles(
        pipelines.load_reference_pipeline(name), job, tiles, family, source, mask, first_sigma, 0.5, control
    )
    assert compute_relative_error(flatten_channels(latents.process_in(actual["samples"])), expected) <= 1e-4
    assert compute_relative_error(source, expected) > 0.05


def test_single_tile_matches_reference_pipeline(pipelines):
    job = replace(CFG_JOB, size=LARGE_TILES.tile, references=[build_half_size_image(LARGE_TILES.tile)])
    actual = pipelines.sample_tensor(enable_test_tiling(pipelines.load_components(QWEN21).model, LARGE_TILES), job)
    assert (
        compute_relative_error(actual, generate_reference_latent(pipelines.load_reference_pipeline(QWEN21), job))
        <= 1e-4
    )


def test_tiling_after_encode_and_builtin_sampler_give_same_latent(pipelines):
    baseline = pipelines.load_components(QWEN21).model
    model = enable_test_tiling(baseline)
    job = replace(CFG_JOB, cfg=1, references=[build_half_size_image(FOUR_TILE_SIZE, mode="RGBA")])
    expected, (positive, negative, latent) = pipelines.sample_tensor(model, job), pipelines.encode_job(baseline, job)
    assert torch.equal(run_sampling(model, positive, negative, latent, job.seed, job.steps)["samples"], expected)
    euler, sigmas = comfy.samplers.sampler_object("euler"), compute_latent_sigmas(model, latent, job.steps)
    output, denoised = SamplerCustom.execute(model, True, job.seed, 1, positive, negative, euler, sigmas, latent).result
    assert torch.equal(output["samples"], expected)
    assert compute_max_error(denoised["samples"], expected) <= 1e-5


def test_untiled_sampler_reencodes_tiled_conditioning(pipelines):
    baseline = pipelines.load_components(QWEN21).model
    job = replace(CFG_JOB, cfg=1, references=[build_half_size_image(FOUR_TILE_SIZE)])
    actual = run_sampling(baseline, *pipelines.encode_job(enable_test_tiling(baseline), job), job.seed, job.steps)
    assert torch.equal(actual["samples"], pipelines.sample_tensor(baseline, job))


def test_vae_receives_only_tiles_and_preserves_alpha(pipelines):
    model, clip, vae = pipelines.load_components(QWEN21)
    reference, events = build_half_size_image(FOUR_TILE_SIZE, 11, "RGBA"), []
    model = attach_forward_spy(enable_test_tiling(model), lambda *_: events.append("step"))
    with (
        patch.object(vae, "encode", side_effect=vae.encode) as encoded,
        patch.object(vae, "decode", side_effect=vae.decode) as decoded,
        patch.object(clip, "load_model", lambda load=clip.load_model: events.append("text") or load()),
    ):
        image = pipelines.generate_image(
            model, replace(CFG_JOB, size=SIX_TILE_SIZE, cfg=1, references=[reference.resize(SIX_TILE_SIZE)])
        )
    assert image.shape == (1, SIX_TILE_SIZE.height, SIX_TILE_SIZE.width, 4)
    assert {call.args[0].shape[1:] for call in encoded.call_args_list} == {(96, 128, 4)}
    assert all(call.args[0][..., 3].min() < 0.9 for call in encoded.call_args_list)
    assert [call.args[0].shape[2:] for call in decoded.call_args_list] == [(6, 8)] * 6
    assert "".join(event[0] for event in events).count("ts") == 4  # one model swap per wave


@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m", "euler_ancestral"])
@pytest.mark.parametrize("softness", [None, 0.6])
def test_conflicting_tiles_leave_no_seam(pipelines, sampler, softness):
    """Each tile predicts a different constant, so pasting tiles would leave a discontinuity of at least 1."""
    model, colors = enable_tiling(pipelines.load_components(QWEN).model, 384, 128), iter(range(100))

    def wrap_sample(executor, *args, **kwargs):
        color, options = next(colors), executor.class_obj.model_options
        options["model_function_wrapper"] = lambda _, inputs: torch.full_like(inputs["input"], color)
        return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "colors", wrap_sample)
    start = torch.ones_like(create_latent(model, 80, 112))
    mask = softness and torch.full((80, 112), softness)
    arguments = create_noise(*start.shape), 1, comfy.samplers.sampler_object(sampler), torch.tensor([0.7, 0.4, 0.2, 0])
    actual = comfy.sample.sample_custom(
        model, *arguments, create_conditioning(), create_conditioning(), start, mask, seed=0
    )
    actual = model.get_model_object("latent_format").process_in(actual)
    assert actual.max() - actual.min() > 2
    for axis, edges in ((-1, [31, 47, 63, 79]), (-2, [31, 47])):
        steps = actual.diff(dim=axis).abs().movedim(axis, 0).flatten(1).amax(1)
        assert steps.max() < 0.6 and steps[edges].max() < 0.02


@pytest.mark.parametrize("name", [QWEN, QWEN21])
def test_column_differences_are_not_larger_at_tile_edges(pipelines, name):
    """A tiny VAE leaves a pattern within each latent pixel, so compare only columns at latent pixel boundaries."""
    model, size = enable_tiling(pipelines.load_components(name).model, 192, 64), Size(448, 192)
    vae_scale = get_sampling_config(model).variant.family.vae_scale
    inputs = pipelines.encode_job(model, ImageJob(size=size), init_image=to_image_tensor(generate_random_image(size)))
    image = pipelines.decode_latent(model, run_sampling(model, *inputs, 0, 3, 1, denoise=0.5))
    steps = image.diff(dim=2).abs().mean((0, 1, 3))[vae_scale - 1 :: vae_scale]
    at_edge = torch.isin(torch.arange(1, len(steps) + 1) * vae_scale, torch.tensor([128, 192, 256, 320]))
    assert steps[at_edge].mean() <= steps[~at_edge].mean() + steps[~at_edge].std()


def test_overlap_matches_when_sampling_stops_above_sigma_0(pipelines):
    model, results = enable_test_tiling(pipelines.load_components(QWEN).model), []
    model.add_wrapper_with_key(
        WrappersMP.OUTER_SAMPLE, "results", lambda run, *a, **k: results.append(run(*a, **k)) or results[-1]
    )
    run_sampler(model, sigmas=(1, 0.8, 0.6), start=build_four_tile_latent(model))
    left, right = results[0][..., :8, 12], results[1][..., :8, 0]
    assert compute_relative_error(right, left) < 0.03


def test_tile_outside_mask_is_skipped(pipelines):
    passes = []
    model = attach_forward_spy(enable_test_tiling(pipelines.load_components(QWEN21).model), lambda *_: passes.append(1))
    mask = to_image_tensor(draw_ellipse_mask(FOUR_TILE_SIZE, (150, 110, 200, 140)))
    inputs = pipelines.encode_job(
        model, replace(CFG_JOB, references=[build_half_size_image(FOUR_TILE_SIZE)]), mask=mask
    )
    with capture_messages() as messages:
        actual = run_sampling(model, *inputs, 0, 2, 1)["samples"]
    assert len(passes) == 2 and "4 tiles of 128x96, of which the mask touches 1" in messages
    assert torch.equal(actual[..., :6], inputs[2]["samples"][..., :6])


def test_tiled_first_sigma_is_independent_of_image_size(pipelines):
    model = pipelines.load_components(QWEN21).model

    def get_first_sigma(model, *size):
        latent = build_empty_latent(
            LatentGeometry.from_output_size(get_sampling_config(model).variant.family, Size(*size))
        )
        return float(compute_latent_sigmas(model, latent, 8, 0.3)[0])

    assert get_first_sigma(model, 6000, 4000) > 0.9
    assert get_first_sigma(enable_tiling(model), 6000, 4000) == pytest.approx(
        get_first_sigma(model, 1024, 1024), abs=0.01
    )


def test_progress_counts_all_tiles_and_interrupt_stops_within_tile(pipelines):
    model, calls = enable_test_tiling(pipelines.load_components(QWEN).model), []
    start, euler = build_four_tile_latent(model), comfy.samplers.sampler_object("euler")

    def run_with_callback(cancel_at=None):
        def record_step(step, denoised, _, total):
            calls.append((step, total, denoised.shape[-2:]))
            comfy.model_management.interrupt_current_processing(step == cancel_at)

        calls.clear()
        sigmas = torch.tensor([1, 0.5, 0])
        comfy.sample.sample_custom(
            model, start, 1, euler, sigmas, create_conditioning(), create_conditioning(), start, callback=record_step
        )

    with pytest.raises(InterruptProcessingException):
        run_with_callback(cancel_at=2)
    assert len(calls) == 3
    run_with_callback()
    assert calls == [(step, 8, (12, 16)) for step in range(8)]


def test_builtin_references_and_masks_are_cropped_to_tile(pipelines):
    recorded, model = [], enable_test_tiling(pipelines.load_components(EDIT).model)
    start, other = build_four_tile_latent(model), create_latent(model, 6, 6)
    mask = torch.zeros(1, 160, 224)
    mask[:, :32, :32] = 1
    positive = create_conditioning(reference_latents=[start, other]) + create_conditioning(
        9, mask=mask, mask_strength=1.0
    )
    run_sampler(
        attach_forward_spy(model, lambda _, c: recorded.append(c.get("ref_latents"))),
        positive,
        sigmas=(1, 0),
        start=start,
    )
    normalize = model.get_model_object("latent_format").process_in
    assert sum(references is None for references in recorded) == 1  # the masked prompt, in the first tile
    assert torch.equal(recorded[-1][0], normalize(start)[..., 8:, 12:]) and torch.equal(
        recorded[-1][1], normalize(other)
    )


def test_builtin_controlnet_hint_crop_matches_comfyui_resize():
    tile = TileGrid(
        LatentGeometry.from_output_size(FAMILIES["Qwen-Image"], Size(224, 160)), TilingConfig(112, 32)
    ).tiles[3]
    controlnet, hint = ControlNet(), create_noise(1, 3, 80, 132)
    controlnet.control_model_wrapped = None
    chained = (
        controlnet.copy()
        .set_cond_hint(hint)
        .set_previous_controlnet(controlnet.copy().set_cond_hint(-hint, extra_concat=[hint]))
    )
    cropped = crop_controlnet(chained, tile)
    fitted = comfy.utils.common_upscale(hint, 224, 160, "nearest-exact", "center")
    assert torch.equal(cropped.cond_hint_original, fitted[..., 64:, 96:])
    assert torch.equal(
        cropped.previous_controlnet.cond_hint_original, -cropped.previous_controlnet.extra_concat_orig[0]
    )
    assert chained.cond_hint_original is hint


def test_tiling_supports_odd_latent_size_and_layers(pipelines):
    model = enable_test_tiling(pipelines.load_components(QWEN).model)
    latent = run_sampling(
        model, create_conditioning(), create_conditioning(), {"samples": create_latent(model, 19, 27)}, 0, 1, 1
    )
    assert pipelines.decode_latent(model, latent).shape == (1, 152, 216, 4)
    model = enable_test_tiling(pipelines.load_components("qwen-image-layered").model)
    assert pipelines.generate_image(
        model, ImageJob(size=FOUR_TILE_SIZE, steps=1, references=[build_half_size_image(FOUR_TILE_SIZE)]), layers=2
    ).shape == (2, 150, 214, 4)


def test_sampler_warns_of_repeated_subject_and_large_untiled_image(pipelines):
    baseline = pipelines.load_components(QWEN21).model

    def capture_sampler_messages(model, job, denoise):
        with capture_messages() as messages:
            run_sampling(model, *pipelines.encode_job(model, job), 0, 1, 1, denoise)
        return "\n".join(messages)

    assert "subject may repeat" in capture_sampler_messages(enable_test_tiling(baseline), CFG_JOB, 1)
    assert "may repeat" not in capture_sampler_messages(enable_test_tiling(baseline), CFG_JOB, 0.3)
    assert "may repeat" not in capture_sampler_messages(
        enable_test_tiling(baseline), replace(CFG_JOB, references=[build_half_size_image(FOUR_TILE_SIZE)]), 1
    )
    skipping = baseline.clone()
    skipping.set_model_unet_function_wrapper(lambda _, inputs: inputs["input"])
    assert "Add Plumbline Tiles" in capture_sampler_messages(skipping, ImageJob(size=Size(3000, 2000)), 1)
    assert "Tiles" not in capture_sampler_messages(skipping, ImageJob(size=Size(2752, 1536)), 1)


def test_unsupported_tiling_inputs_raise(pipelines):
    baseline = pipelines.load_components(QWEN21).model
    model, start = enable_test_tiling(baseline), build_four_tile_latent(baseline)
    for settings, cause in (((48, 16), "need at least 64"), ((128, 80), "half of tile_size"), ((128, 0), "from 1")):
        with pytest.raises(ValueError, match=cause):
            enable_tiling(baseline, *settings)
    for size, cause in ((Size(8192, 8192), "the limit is 1,024"), (Size(16400, 9000), "16384 pixels. Choose")):
        with pytest.raises(ValueError, match=cause):
            pipelines.encode_job(model, ImageJob(size=size))
    with pytest.raises(ValueError, match="area cannot follow"):
        run_sampler(model, create_conditioning(area=(4, 4, 0, 0)), start=start)
    ((states, extras),), negative, latent = pipelines.encode_job(
        model, replace(CFG_JOB, references=[build_half_size_image(FOUR_TILE_SIZE)])
    )
    with pytest.raises(ValueError, match="cannot be encoded again for each tile"):
        run_sampling(model, [[states * 2, extras]], negative, latent, 0, 1, 1)
    model.set_model_double_block_patch(SimpleNamespace(encoded_image=None))
    with pytest.raises(ValueError, match="with Plumbline ControlNet"):
        run_sampler(model, start=start)


def test_tiles_are_equal_bounded_and_weights_sum_to_1():
    rng = random.Random(0)
    for _ in range(150):
        family, size = rng.choice(list(FAMILIES.values())), rng.randrange(64, 700, 16)
        tiling, output = TilingConfig(size, rng.randint(1, size // 2)), Size(*(rng.randint(16, 4 * size) for _ in "wh"))
        grid = TileGrid(geometry := LatentGeometry.from_output_size(family, output), tiling)
        if grid.tiles == [geometry]:
            assert output.area <= (size + 32) ** 2 * 2
            continue
        assert grid.tile_size.area <= size**2 and {tile.padded_size for tile in grid.tiles} == {grid.tile_size}
        ones = (torch.ones(tile.latent_size[::-1]) for tile in grid.tiles)
        assert torch.allclose(grid.merge_tiles(ones), torch.ones(geometry.latent_size[::-1]))
        assert sorted(tile.offset for wave in grid.waves for tile in wave) == sorted(t.offset for t in grid.tiles)
        for one, other in (pair for wave in grid.waves for pair in combinations(wave, 2)):
            assert any(abs(a - b) >= side for a, b, side in zip(one.offset, other.offset, one.latent_size, strict=True))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ((6000, 4000), "30 tiles of 1120x928"),
        ((2048, 2048), "6 tiles of 768x1088"),
        ((1184, 896), "1 tiles of 1184x896"),
    ],
)
def test_tile_grid_minimizes_tile_count(output, expected):
    assert (
        str(
            TileGrid(
                LatentGeometry.from_output_size(FAMILIES["Qwen-Image 2.1"], Size(*output)), TilingConfig(1024, 128)
            )
        )
        == expected
    )


@pytest.mark.parametrize("source", [Size(214, 150), Size(71, 50), Size(500, 351)])
def test_crop_to_tile_matches_crop_of_resized_image(source):
    geometry = LatentGeometry.from_output_size(FAMILIES["Qwen-Image 2.1"], FOUR_TILE_SIZE)
    pixels = to_image_tensor(generate_random_image(source))[0]
    full_image = to_image_tensor(resize_and_pad(pixels, geometry.placement))[0].movedim(-1, 0)
    for tile in TileGrid(geometry, TilingConfig(112, 32)).tiles:
        errors = (SourceImage(pixels).crop_to_tile(tile).pixels.movedim(-1, 0) - tile.crop_tensor(full_image, 16)).abs()
        assert errors.max() < 1.5 / 255 and errors.count_nonzero() < 0.001 * errors.numel()


def test_region_affects_only_overlapping_tiles(pipelines):
    model = enable_test_tiling(pipelines.load_components(QWEN21).model)
    positive, negative, latent = pipelines.encode_job(
        model, replace(CFG_JOB, references=[build_half_size_image(FOUR_TILE_SIZE)])
    )
    regional = attach_region(
        positive, "a blue door", to_image_tensor(draw_ellipse_mask(FOUR_TILE_SIZE, (140, 100, 210, 148)))
    )
    baseline, actual = (
        run_sampling(model, conditioning, negative, latent, 0, 2, 1)["samples"] for conditioning in (positive, regional)
    )
    assert compute_max_error(actual[..., :6], baseline[..., :6]) <= 1e-5
    assert compute_max_error(actual[..., 7:, 9:], baseline[..., 7:, 9:]) > 1e-3


def test_decoded_tiles_are_cross_faded(pipelines):
    """Each tile decodes brighter than the previous one, as can happen when a VAE normalizes over its input."""
    model, _, vae = pipelines.load_components(QWEN21)
    levels, latent = iter(range(2)), pipelines.encode_job(enable_test_tiling(model), ImageJob(size=Size(224, 96)))[2]
    with patch.object(vae, "decode", lambda _: torch.full((1, 96, 128, 4), next(levels))):
        row = pipelines.decode_latent(model, latent)[0, 50, :, 0]
    assert (row[:96] == 0).all() and (row[128:] == 1).all()
    assert row.diff().max() < 0.05 and row.diff()[[95, 127]].max() < 0.001


def test_peak_vram_depends_on_tile_size_not_image_size(pipelines):
    command = [sys.executable, "-m", "harness.tiles_on_gpu", COMFYUI, pipelines.get_pipeline_directory(QWEN21)]
    peaks = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]).splitlines()[-1])
    assert 0 < peaks["16"] <= 1.1 * peaks["4"]
