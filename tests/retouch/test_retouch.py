"""Crop and Blend on tensors, using real photos with a known transform, color cast and change."""

import random

import pytest
import torch

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.retouch.align import IDENTITY_TRANSFORM, AffineTransform
from comfyui_plumbline.retouch.blend import blend_edits
from comfyui_plumbline.retouch.compare import ImagePair
from comfyui_plumbline.retouch.crop import compute_crop_box, crop_image
from comfyui_plumbline.retouch.filters import gaussian_blur, get_size, resample
from comfyui_plumbline.retouch.masks import Box
from harness.blending import compute_mean_error, erode_mask, find_equal_pixels, run_blend, simulate_model_output
from harness.photos import (
    PHOTOS,
    add_color_cast,
    build_box_mask,
    dilate_mask,
    draw_sign,
    fill_mask,
    load_photo,
    resize_image,
    sample_transform,
    warp_image,
)

SMALL_SIZE = Size(300, 200)


def estimate_transform(original, edit):
    return ImagePair.from_images(original, edit, None, align=True).transform


@pytest.fixture(scope="module")
def coffee():
    return load_photo("coffee.png", SMALL_SIZE)


@pytest.fixture(scope="module")
def patch_mask(coffee):
    return build_box_mask(coffee, 0.55, 0.3, 0.85, 0.7)


# Change detection


@pytest.mark.parametrize(("seed", "name"), list(enumerate(PHOTOS)))
def test_only_changed_region_is_blended_despite_warp_cast_and_noise(seed, name):
    original = load_photo(name)
    mask = build_box_mask(original, 0.1 * (seed + 1), 0.3, 0.1 * (seed + 1) + 0.25, 0.55)
    expected = fill_mask(original, mask)
    edit = simulate_model_output(expected, seed)
    assert (
        estimate_transform(original, edit).compute_distance(
            AffineTransform(*sample_transform(seed)), get_size(original)
        )
        < 0.25
    )
    result = run_blend(original, edit)
    assert find_equal_pixels(result.image, original)[dilate_mask(mask, 20) == 0].float().mean() >= 0.99
    assert compute_mean_error(result.image, expected, erode_mask(mask, 3)) < 3
    assert all(phrase in result.messages for phrase in ("of the image that changed", "Undid a shift", "color cast"))


def test_downscaled_edit_aligns_within_quarter_pixel_of_original():
    original = load_photo("motorcycle_left.png", (1801, 1203))
    mask, transform = build_box_mask(original, 0.4, 0.4, 0.6, 0.7), (1.03, 1.03, -0.03, 0.03)
    edit = add_color_cast(warp_image(resize_image(fill_mask(original, mask), (608, 416)), *transform))
    assert estimate_transform(original, edit).compute_distance(AffineTransform(*transform), get_size(original)) < 0.25
    result = run_blend(original, edit)
    assert find_equal_pixels(result.image, original)[dilate_mask(mask, 60) == 0].all()
    assert compute_mean_error(result.image, fill_mask(original, mask), erode_mask(mask)) < 3


@pytest.mark.parametrize(("text", "height"), [("SHUT 6 on 13", 12), ("OPEN 8 to 18", 18)])
def test_changed_text_is_detected_completely(text, height):
    image = load_photo("coffee.png", (1248, 832))
    original, expected = draw_sign(image, "OPEN 9 to 18", height), draw_sign(image, text, height)
    changed = run_blend(original, simulate_model_output(expected)).changed
    assert changed[(original - expected).abs().amax(-1) > 0.2].min() > 0.9
    assert changed.mean() < 0.01


def test_removed_object_leaves_no_outline(coffee, patch_mask):
    result = run_blend(fill_mask(coffee, patch_mask), add_color_cast(coffee))
    assert (result.changed[patch_mask > 0] == 1).all()
    assert compute_mean_error(result.image, coffee, patch_mask > 0) < 3


def test_unchanged_edit_returns_original(coffee):
    for edit in (coffee, simulate_model_output(coffee)):
        result = run_blend(coffee, edit)
        assert torch.equal(result.image, coffee) and not result.changed.any() and not result.layer.any()
        assert "Warning: No part of the image changed" in result.messages
    assert estimate_transform(coffee, coffee) == IDENTITY_TRANSFORM


WHOLE_EDITS = {
    "pencil": lambda image: (1 - 8 * (image - gaussian_blur(image, 2)).abs().amax(-1, keepdim=True)).expand_as(image),
    "blur": lambda image: gaussian_blur(image, 2.5),
    "a new view": lambda image: warp_image(image, 1.5, 1.5, 0.1, 0),
    "another photo": lambda _: load_photo("rocket.jpg", SMALL_SIZE),
}


@pytest.mark.parametrize("kind", WHOLE_EDITS)
def test_global_edit_selects_whole_mode_without_color_correction(coffee, kind):
    edit = WHOLE_EDITS[kind](coffee).clamp(0, 1)
    result = run_blend(coffee, edit)
    assert torch.equal(result.image, edit) and (result.changed == 1).all()
    assert "kept whole" in result.messages


def test_recolored_object_on_flat_background_is_not_corrected_as_cast(coffee, patch_mask):
    original = torch.where(patch_mask[..., None] > 0, coffee, 0.9)
    expected = torch.where(patch_mask[..., None] > 0, coffee.flip(-1), 0.9)
    assert compute_mean_error(run_blend(original, add_color_cast(expected)).image, expected, patch_mask > 0) < 6


def test_alignment_and_color_matching_can_be_disabled(coffee, patch_mask):
    expected = fill_mask(coffee, patch_mask)
    edit = warp_image(expected, shift_x=0.02) * 0.95
    assert torch.equal(
        run_blend(coffee, edit, patch_mask, align=False, match_color=False, match_grain=False).image[
            erode_mask(patch_mask)
        ],
        edit[erode_mask(patch_mask)],
    )
    assert (
        compute_mean_error(
            run_blend(coffee, edit, patch_mask, match_color=False, match_grain=False).image,
            expected * 0.95,
            erode_mask(patch_mask),
        )
        < 0.5
    )


# Alignment robustness


def test_untextured_image_gets_identity_transform(patch_mask):
    sky = torch.linspace(0.4, 0.7, SMALL_SIZE.height)[:, None, None] * torch.tensor([0.7, 0.9, 1.2]).expand(
        *SMALL_SIZE[::-1], 3
    )
    original, edit = add_color_cast(sky, seed=1), add_color_cast(fill_mask(sky, patch_mask), seed=2)
    assert estimate_transform(original, edit) == IDENTITY_TRANSFORM
    assert find_equal_pixels(run_blend(original, edit).image, original)[dilate_mask(patch_mask, 20) == 0].all()


@pytest.mark.parametrize("kind", ["stripes", "checks", "bricks"])
def test_periodic_texture_aligns_to_nearest_match(patch_mask, kind):
    x, y = (torch.arange(side) * torch.pi / 6 for side in SMALL_SIZE)
    waves = x.sin() * (y.sin()[:, None] if kind == "checks" else torch.ones(len(y), 1))
    original = (
        load_photo("brick.png", SMALL_SIZE) if kind == "bricks" else (0.5 + 0.3 * waves)[..., None].expand(-1, -1, 3)
    )
    transform = AffineTransform(shift_x=2 / SMALL_SIZE.width)
    assert (
        estimate_transform(
            original, add_color_cast(warp_image(fill_mask(original, patch_mask), *transform))
        ).compute_distance(transform, SMALL_SIZE)
        < 0.25
    )


@pytest.mark.parametrize("name", PHOTOS[2:])
def test_unrelated_edit_is_pasted_without_correction(coffee, patch_mask, name):
    edit = load_photo(name, SMALL_SIZE)
    result = run_blend(coffee, edit, patch_mask, match_grain=False)
    assert torch.allclose(result.image[erode_mask(patch_mask)], edit[erode_mask(patch_mask)], atol=1e-7)
    assert "Warning: Outside the mask, the edit differs from the original" in result.messages


# Masks and regions


def build_masks(image):
    middle, corner = build_box_mask(image, 0.4, 0.4, 0.6, 0.65), build_box_mask(image, 0.85, 0, 1, 0.25)
    return {
        "middle": middle,
        "corner": corner,
        "two parts": middle + corner,
        "soft": gaussian_blur(middle, 5),
        "everything": torch.ones_like(middle),
    }


@pytest.mark.parametrize("kind", ["middle", "corner", "two parts", "soft", "everything"])
def test_edited_crop_changes_only_masked_pixels(kind):
    original = load_photo("chelsea.png", (601, 403))
    mask = build_masks(original)[kind]
    crops, crop_masks, region = crop_image(original[None], mask, megapixels=0.1)
    edit = fill_mask(crops[0], crop_masks[0])
    result = run_blend(original, edit if kind == "everything" else simulate_model_output(edit), region=region)
    assert find_equal_pixels(result.image, original)[mask == 0].all() and (result.changed <= mask).all()
    assert compute_mean_error(result.image, fill_mask(original, mask), erode_mask((mask > 0.5).float(), 24)) < 3


def test_default_context_adds_half_of_mask_box_per_side():
    original, mask = load_photo("astronaut.png"), torch.zeros(512, 512)
    mask[200:328, 100:228] = 1
    crops, crop_masks, _ = crop_image(original[None], mask, megapixels=1 / 16)
    assert torch.equal(crops[0], original[136:392, 36:292]) and torch.equal(crop_masks[0], mask[136:392, 36:292])


def test_crop_box_contains_mask_fits_image_and_has_valid_size():
    rng = random.Random(0)
    for _ in range(2000):
        size, area = Size(rng.randint(200, 8000), rng.randint(200, 8000)), rng.choice([512**2, 1024**2, 2048**2])
        rows, columns = (slice(*sorted(rng.sample(range(side + 1), 2))) for side in size[::-1])
        box, crop_size = compute_crop_box(Box(rows, columns), size, rng.choice([0, 0.3, 1, 5]), area)
        for outer, inner, side in zip(box, (rows, columns), size[::-1], strict=True):
            assert 0 <= outer.start <= inner.start < inner.stop <= outer.stop <= side
        assert crop_size.width % 32 == crop_size.height % 32 == 0 and 0.8 < crop_size.area / area < 1.2
        assert 0.8 < (box.size.width / box.size.height) / (crop_size.width / crop_size.height) < 1.2


def test_resample_matches_pillow(coffee):
    for size in (Size(97, 61), Size(411, 333)):
        assert (resample(coffee, size).clamp(0, 1) - resize_image(coffee, size))[5:-5, 5:-5].abs().max() < 1e-4


@pytest.mark.parametrize("scale", [0.5, 2])
def test_mask_is_resized_to_original(coffee, patch_mask, scale):
    mask = torch.nn.functional.interpolate(patch_mask[None, None], scale_factor=scale)[0]
    crops, _, region = crop_image(coffee[None], mask, megapixels=0.05)
    for result in (run_blend(coffee, 1 - crops[0], region=region), run_blend(coffee, 1 - coffee, mask)):
        assert (
            find_equal_pixels(result.image, coffee)[dilate_mask(patch_mask, 1) == 0].all()
            and (result.changed[erode_mask(patch_mask)] == 1).all()
        )


def test_feather_applies_at_crop_border_with_zero_context(coffee):
    mask = torch.zeros(SMALL_SIZE[::-1])
    mask[:128, 100:228] = 1
    crops, _, region = crop_image(coffee[None], mask, context=0, megapixels=1 / 64)
    soft, hard = (run_blend(coffee, 1 - crops[0], region=region, feather=width).changed for width in (12, 0))
    assert soft[64, 100] < 0.1 and (soft[64, 100:114].diff() >= 0).all() and soft[64, 113] == 1
    assert soft[0, 164] == 1  # the image border is not feathered
    assert torch.equal(hard, mask)


def test_default_brush_opacity_is_opaque_and_other_opacities_are_preserved(coffee, patch_mask):
    edit = fill_mask(coffee, patch_mask)
    assert (run_blend(coffee, edit, patch_mask * 178 / 255).changed[erode_mask(patch_mask)] == 1).all()
    assert (run_blend(coffee, edit, patch_mask / 2).changed[erode_mask(patch_mask)] == 0.5).all()


def test_thin_mask_reaches_full_weight(coffee):
    mask = torch.zeros(SMALL_SIZE[::-1])
    mask[100:104, 50:250] = 1
    assert (run_blend(coffee, fill_mask(coffee, mask), mask).changed[101:103, 60:240] == 1).all()


def test_connected_mask_overrides_region_mask(coffee, patch_mask):
    crops, _, region = crop_image(coffee[None], patch_mask, megapixels=0.05)
    smaller = build_box_mask(coffee, 0.6, 0.4, 0.7, 0.6)
    assert torch.equal(run_blend(coffee, 1 - crops[0], smaller, region=region).changed > 0, smaller > 0)
    with pytest.raises(ValueError, match="outside the region"):
        run_blend(coffee, crops[0], build_box_mask(coffee, 0, 0, 0.1, 0.1), region=region)


def test_two_regions_of_one_image_blend_sequentially(coffee, patch_mask):
    other, image = build_box_mask(coffee, 0.1, 0.2, 0.3, 0.6), coffee
    for mask in (patch_mask, other):
        crops, crop_masks, region = crop_image(coffee[None], mask, megapixels=0.05)
        image = run_blend(image, fill_mask(crops[0], crop_masks[0]), region=region).image
    assert compute_mean_error(image, fill_mask(coffee, patch_mask + other), erode_mask(patch_mask + other)) < 1


# Batches and channels


def test_batched_blend_matches_single_blends(coffee, patch_mask):
    originals = torch.stack([coffee, coffee.flip(0)])
    edits = torch.stack(
        [simulate_model_output(fill_mask(originals[index // 2], patch_mask), index) for index in range(4)]
    )
    images, changed, layers, _ = blend_edits(originals, edits)
    assert len(images) == len(changed) == len(layers) == 4
    for index in (1, 2):
        assert torch.equal(images[index], run_blend(originals[index // 2], edits[index]).image)


def test_layer_composited_over_original_equals_result(coffee, patch_mask):
    result = run_blend(coffee, simulate_model_output(fill_mask(coffee, patch_mask)))
    assert torch.equal(result.layer[..., 3], result.changed)
    assert torch.allclose(torch.lerp(coffee, result.layer[..., :3], result.layer[..., 3:]), result.image, atol=1e-6)


@pytest.mark.parametrize("channels", [(), (1,)])
def test_grayscale_original_accepts_color_edit(patch_mask, channels):
    gray = load_photo("camera.png", SMALL_SIZE)
    result = run_blend(
        gray[..., 0].reshape(*SMALL_SIZE[::-1], *channels), simulate_model_output(fill_mask(gray, patch_mask))
    )
    assert find_equal_pixels(result.image, gray)[dilate_mask(patch_mask, 20) == 0].all()
    assert compute_mean_error(result.image, fill_mask(gray, patch_mask), erode_mask(patch_mask)) < 3


def test_rgb_edit_preserves_original_alpha(coffee, patch_mask):
    original = torch.cat([coffee, gaussian_blur(build_box_mask(coffee, 0.1, 0.1, 0.9, 0.9), 2)[..., None]], dim=-1)
    result = run_blend(original, simulate_model_output(fill_mask(coffee, patch_mask)))
    assert torch.equal(result.image[..., 3], original[..., 3])
    assert find_equal_pixels(result.image, original)[dilate_mask(patch_mask, 20) == 0].all()
    assert compute_mean_error(result.image[..., :3], fill_mask(coffee, patch_mask), erode_mask(patch_mask)) < 3


def test_background_removal_preserves_subject_pixels(coffee):
    subject = build_box_mask(coffee, 0.2, 0.1, 0.8, 0.9)
    result = run_blend(coffee, torch.cat([fill_mask(add_color_cast(coffee), 1 - subject), subject[..., None]], dim=-1))
    assert torch.allclose(result.image[..., 3], subject, atol=1e-6)
    assert find_equal_pixels(result.image[..., :3], coffee)[erode_mask(subject, 20)].all()


@pytest.mark.parametrize("size", [(1, 1), (2, 40), (17, 3)])
def test_tiny_image_gives_finite_result(size):
    original = load_photo("coffee.png", size)
    crops, _, region = crop_image(original[None], torch.ones(size[::-1]), megapixels=0.01)
    for result in (run_blend(original, 1 - crops[0], region=region), run_blend(original, 1 - original)):
        assert result.image.shape == original.shape and result.image.isfinite().all() and result.changed.any()


def test_inputs_are_not_mutated(coffee, patch_mask):
    inputs = coffee[None], simulate_model_output(fill_mask(coffee, patch_mask))[None], patch_mask * 2
    copies = [tensor.clone() for tensor in inputs]
    crop_image(inputs[0], inputs[2], megapixels=0.05)
    blend_edits(*inputs[:2], mask=inputs[2])
    assert all(map(torch.equal, inputs, copies))


# Bad input


def test_invalid_input_error_names_cause(coffee, patch_mask):
    image, unpainted = coffee[None], torch.zeros(1, 64, 64)
    crops, _, region = crop_image(image, patch_mask, megapixels=0.05)
    for message, call in [
        ("mask is empty", lambda: crop_image(image, unpainted)),
        ("mask is empty", lambda: blend_edits(image, image, mask=unpainted)),
        ("mask does not fit", lambda: crop_image(image, patch_mask.T)),
        ("3 masks for 2 images", lambda: crop_image(image.repeat(2, 1, 1, 1), patch_mask.repeat(3, 1, 1))),
        ("another image: that was 300x200", lambda: blend_edits(load_photo("coffee.png")[None], crops, region)),
        (
            "another image of the same size",
            lambda: blend_edits(load_photo("rocket.jpg", SMALL_SIZE)[None], crops, region),
        ),
        ("connect region too", lambda: blend_edits(image, crops, mask=patch_mask)),
        ("batch sizes do not match", lambda: blend_edits(image.repeat(2, 1, 1, 1), image.repeat(3, 1, 1, 1))),
        ("smaller batch", lambda: blend_edits(image, image[:, :2, :3].expand(5000, -1, -1, -1))),
        ("NaN or infinite", lambda: blend_edits(image, image / 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
