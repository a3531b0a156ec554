"""Blend's modes, seams and grain matching, and multi-part crops. benchmarks/retouch.py runs all known edits."""

import random

import pytest
import torch

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.retouch import masks
from comfyui_plumbline.retouch.align import AffineTransform
from comfyui_plumbline.retouch.blend import blend_edits
from comfyui_plumbline.retouch.compare import ImagePair
from comfyui_plumbline.retouch.crop import MAX_PARTS, crop_image
from harness import known_edits
from harness.blending import compute_mean_error, erode_mask, find_equal_pixels, run_blend, simulate_model_output
from harness.known_edits import (
    EDIT_BUILDERS,
    LEVEL,
    Scene,
    blur_image,
    build_known_edit,
    composite_over,
    evaluate_blend,
)
from harness.photos import (
    add_color_cast,
    build_box_mask,
    dilate_mask,
    fill_mask,
    load_photo,
    render_label,
    resize_image,
    warp_image,
)

EDIT_SIZE, PHOTO_SIZE = Size(384, 256), Size(768, 512)


@pytest.fixture(scope="module")
def clean_image():
    return 0.04 + 0.9 * load_photo("astronaut.png", PHOTO_SIZE)


@pytest.fixture(scope="module")
def patch_mask(clean_image):
    return build_box_mask(clean_image, 0.55, 0.3, 0.8, 0.7)


def add_grain(image, strength=5, coarseness=0):
    noise = blur_image(torch.randn(image.shape, generator=torch.Generator().manual_seed(1)), coarseness)
    return (image + strength * LEVEL * noise / noise.std()).clamp(0, 1)


def simulate_edit(image, seed=0):
    return simulate_model_output(resize_image(image, EDIT_SIZE), seed)


def build_boundary_band(mask, radius):
    return (dilate_mask(mask, radius) > 0) & ~erode_mask(mask, radius)


@pytest.mark.parametrize("build_edit", EDIT_BUILDERS, ids=lambda build_edit: build_edit.__name__)
def test_known_edit_selects_expected_mode_and_matches_ground_truth(build_edit):
    case = build_known_edit(build_edit, 0, (448, 320), scale=1.5)
    result = evaluate_blend(case)
    assert result.mode in case.modes and result.warned == case.ambiguous, result.verdict
    assert result.preserved_fraction is None or result.preserved_fraction >= 0.99
    if not case.ambiguous and result.mode != "whole":
        # The larger tolerance is for a new background, which is upscaled from the edit.
        assert result.error < (4 if build_edit is known_edits.replace_background_and_lighting else 2.5)
    assert ("is enlarged to" in result.verdict) == (result.mode in ("whole", "detail"))


# Subject and background


@pytest.mark.parametrize(
    ("old", "new", "area"), [((0.9, 0.1, 0.1), (0.1, 0.3, 0.8), 0.05), ((242 * LEVEL,) * 3, (1.0,) * 3, 0.3)]
)
def test_background_replacement_preserves_subject_and_thin_structures_without_halo(clean_image, old, new, area):
    scene = Scene(3, EDIT_SIZE, 2, allow_portrait=False)
    body = scene.sample_blob(area)
    product = torch.maximum(body, build_box_mask(clean_image, 0.49, 0.1, 0.515, 0.5))
    original, expected = (
        composite_over(torch.tensor(color).expand_as(clean_image), 0.8 * clean_image, product) for color in (old, new)
    )
    result = run_blend(original, warp_image(resize_image(expected, EDIT_SIZE), 1.01, 1.01, 0.01, -0.005))
    assert result.mode == "part" and not result.warned
    assert find_equal_pixels(result.image, original)[scene.compute_interior(product, 3)].float().mean() >= 0.99
    assert (result.changed[product == 0] > 0.9).float().mean() > 0.9995
    assert compute_mean_error(result.image, expected, dilate_mask(product, 8) == 0) < 0.5


def test_untextured_subject_is_detected_by_outline(clean_image):
    scene = Scene(4, EDIT_SIZE, 2, allow_portrait=False)
    product, color = scene.sample_blob(0.2), torch.tensor([0.15, 0.2, 0.5])
    original, expected = (
        add_grain(composite_over(background, color, product), 3)
        for background in (torch.full_like(clean_image, 0.9), 0.5 + clean_image / 2)
    )
    result = run_blend(original, add_color_cast(resize_image(expected, EDIT_SIZE)))
    assert (
        result.mode == "part"
        and find_equal_pixels(result.image, original)[scene.compute_interior(product, 3)].float().mean() >= 0.99
    )


@pytest.mark.parametrize("blur", [0, 6, 100])
def test_background_color_shift_is_applied_and_subject_is_preserved(clean_image, blur):
    scene = Scene(5, EDIT_SIZE, 2, allow_portrait=False)
    face = scene.sample_blob(0.25)
    background = blur_image(0.1 + 0.75 * load_photo("motorcycle_left.png", PHOTO_SIZE), blur)
    original = add_grain(composite_over(background, clean_image, face), 3)
    expected = composite_over(original + torch.tensor([20, 4, -20]) * LEVEL, original, face).clamp(0, 1)
    result = run_blend(original, simulate_edit(expected, seed=1))
    assert (
        find_equal_pixels(result.image, original)[scene.compute_interior(face, 3)].float().mean() >= 0.99
        and not result.warned
    )
    assert (result.image - expected)[face == 0].mean(0).abs().max() < 3 * LEVEL


def test_alpha_is_refined_at_full_resolution_without_background_spill(clean_image):
    alpha = Scene(6, (192, 128), 4, allow_portrait=False).sample_blob(0.3)
    subject = 0.5 * clean_image * torch.tensor([1, 0.2, 1])
    original = composite_over(torch.tensor([0.1, 0.9, 0.1]).expand_as(clean_image), subject, alpha)
    edit = resize_image(torch.cat([original, alpha[..., None]], dim=-1), (192, 128))
    result, edge = run_blend(original, edit), build_boundary_band(alpha.round(), 4)
    assert result.mode == "alpha" and torch.equal(result.layer, result.image)
    assert compute_mean_error(result.image[..., 3], alpha, edge) < 0.3 * compute_mean_error(
        resize_image(edit, PHOTO_SIZE)[..., 3], alpha, edge
    )
    assert (result.image[..., 1] * result.image[..., 3])[edge].max() < 0.2  # green
    with pytest.raises(ValueError, match="nothing in the edit is transparent"):
        run_blend(original, edit[..., :3], take="alpha")


# Forced modes


def test_light_mode_keeps_color_shift_and_new_object(clean_image, patch_mask):
    original = add_grain(clean_image)
    expected = (fill_mask(original, patch_mask) + torch.tensor([10, 2, -10]) * LEVEL).clamp(0, 1)
    edit = warp_image(resize_image(expected, EDIT_SIZE), 1.01, 1.01, 0.01)
    assert "set take to light" in run_blend(original, edit).verdict
    result = run_blend(original, edit, take="light", match_grain=False)
    assert not result.warned and compute_mean_error(result.image, expected, ~build_boundary_band(patch_mask, 20)) < 1.5


def test_whole_mode_returns_edit_and_no_mode_changes_unmasked_pixels(clean_image, patch_mask):
    edit = torch.cat([clean_image * 0.7, build_box_mask(clean_image, 0, 0, 0.7, 1)[..., None]], dim=-1)
    assert torch.equal(run_blend(clean_image, edit[..., :3], take="whole").image, edit[..., :3])
    for mode in ("part", "light", "detail", "alpha", "whole"):
        result = run_blend(clean_image, resize_image(edit, EDIT_SIZE), patch_mask, take=mode)
        assert result.mode == mode and result.changed.any() and not result.changed[patch_mask == 0].any()
        assert (
            find_equal_pixels(result.image[..., :3], clean_image)[patch_mask == 0].all()
            and (result.image[patch_mask == 0, 3] == 1).all()
        )


@pytest.mark.parametrize("upscale_first", [False, True])
def test_detail_mode_restores_source_colors_at_upscaled_size(clean_image, upscale_first):
    source = resize_image(clean_image, (192, 128))
    tiles = torch.rand(2, 3, 3, generator=torch.Generator().manual_seed(0)) * 0.08 - 0.04
    edit = clean_image + blur_image(tiles.repeat_interleave(256, 0).repeat_interleave(256, 1), 30)
    result = run_blend(resize_image(source, PHOTO_SIZE) if upscale_first else source, edit, take="detail")
    assert result.image.shape == clean_image.shape and not result.warned
    assert compute_mean_error(result.image, clean_image, ...) < 0.5 < 3 < compute_mean_error(edit, clean_image, ...)


def test_verdict_has_one_line_per_result(clean_image, patch_mask):
    small = resize_image(clean_image, EDIT_SIZE)
    verdict = blend_edits(
        small[None], torch.stack([resize_image(fill_mask(clean_image, patch_mask), EDIT_SIZE), small / 2, small])
    )[3]
    assert [line.partition(":")[0] for line in verdict.splitlines()] == ["part", "light", "part"]
    assert ["Warning" in line for line in verdict.splitlines()] == [False, False, True]


def test_repeated_text_lines_align_to_nearest_shift():
    lines = ["INGREDIENTS: water, salt, 500 ml"] * 18
    original = render_label(lines, Size(600, 800))
    for index, shift in enumerate([7, -5, 11]):
        expected = render_label([*lines[: 5 * index], "NEW RECIPE", *lines[5 * index + 1 :]], Size(600, 800))
        transform = AffineTransform(shift_y=shift / 800)
        actual = ImagePair.from_images(
            original, add_color_cast(warp_image(expected, *transform)), None, align=True
        ).transform
        assert actual.compute_distance(transform, Size(600, 800)) < 0.5


# Seams and grain


@pytest.mark.parametrize("feather", [12, 64])
def test_exact_mask_leaves_no_fringe_of_original_color(clean_image, feather):
    alpha = Scene(7, EDIT_SIZE, 2, allow_portrait=False).sample_blob(0.1)
    original = fill_mask(clean_image, alpha, (1.0, 0, 1))
    region = crop_image(original[None], alpha, megapixels=0.1)[2]
    edit = crop_image(clean_image[None], alpha, megapixels=0.1)[0][0]
    result = run_blend(original, simulate_model_output(edit), region=region, feather=feather)
    assert (result.changed[alpha > 0.01] > 0.99).all() and not result.changed[alpha == 0].any()
    assert (result.image - clean_image)[build_boundary_band(alpha.round(), 6)].mean(0).abs().max() < 1.5 * LEVEL


def test_oversized_mask_is_feathered(clean_image, patch_mask):
    mask = dilate_mask(patch_mask, 40)
    changed = run_blend(clean_image, simulate_edit(fill_mask(clean_image, patch_mask)), mask).changed
    assert changed[(mask > 0) & ~erode_mask(mask, 3)].mean() < 0.15 and (changed[patch_mask > 0] == 1).all()


def test_small_recoloring_of_masked_object_is_not_corrected_as_tint(clean_image, patch_mask):
    original = fill_mask(clean_image, patch_mask, (0.1, 0.8, 0.2))
    expected = original + patch_mask[..., None] * torch.tensor([12, -12, 12]) * LEVEL
    assert (
        compute_mean_error(
            run_blend(original, resize_image(expected, EDIT_SIZE), patch_mask, match_grain=False).image,
            expected,
            erode_mask(patch_mask, 30),
        )
        < 1
    )


def test_shadow_of_removed_object_leaves_no_residual(clean_image):
    background = torch.where(build_box_mask(clean_image, 0.25, 0, 1, 1)[..., None] > 0, 0.8, clean_image)
    object_mask = build_box_mask(clean_image, 0.58, 0.4, 0.68, 0.6)
    original = fill_mask(background * (1 - 0.3 * blur_image(object_mask.roll(20, 0), 30))[..., None], object_mask)
    result = run_blend(add_grain(original, 2), simulate_edit(background))
    assert blur_image(result.image - background, 8)[:, 230:].abs().max() < 1.5 * LEVEL


@pytest.mark.parametrize(("strength", "coarseness", "cropped"), [(3, 0, False), (8, 0.7, False), (6, 0, True)])
def test_synthesized_grain_matches_original_and_is_deterministic(
    clean_image, patch_mask, strength, coarseness, cropped
):
    original, expected = (
        add_grain(content, strength, coarseness) for content in (clean_image, fill_mask(clean_image, patch_mask))
    )
    region = crop_image(original[None], patch_mask, megapixels=0.04)[2] if cropped else None
    edit = (
        crop_image(expected[None], patch_mask, megapixels=0.04)[0][0] if cropped else resize_image(expected, EDIT_SIZE)
    )
    results = [
        run_blend(original, blur_image(edit, 0.5), region=region, match_grain=enabled).image
        for enabled in (True, True, False)
    ]
    with_grain, _, without_grain = (image[erode_mask(patch_mask, 30)].std(0).mean() / LEVEL for image in results)
    assert without_grain < 0.7 * strength and 0.75 * strength < with_grain < 1.25 * strength
    assert torch.equal(results[0], results[1])


def test_fur_and_text_are_not_classified_as_grain():
    for original in (
        load_photo("chelsea.png")[60:260, 120:340],
        render_label(["NOT A GRAIN OF TRUTH IN IT"] * 9, Size(500, 400)),
    ):
        mask = build_box_mask(original, 0.4, 0.4, 0.7, 0.7)
        assert run_blend(original, fill_mask(original, mask), mask).image[erode_mask(mask)].std(0).max() < LEVEL


def test_alpha_equal_to_inverted_mask_is_dropped(clean_image, patch_mask):
    brush = patch_mask * 178 / 255
    result = run_blend(
        torch.cat([clean_image, 1 - brush[..., None]], dim=-1),
        resize_image(fill_mask(clean_image, patch_mask), EDIT_SIZE),
        brush,
    )
    assert (
        result.image.shape == clean_image.shape
        and compute_mean_error(result.image, fill_mask(clean_image, patch_mask), erode_mask(patch_mask)) < 2
    )


# Crop


def test_dilate_mask_is_isotropic_and_preserves_opacity():
    dot = torch.zeros(101, 101)
    dot[50, 50] = 0.5
    distance = torch.hypot(*torch.meshgrid(*[torch.arange(101.0) - 50] * 2, indexing="ij"))
    for pixels in (1, 2, 7, 30):
        dilated = masks.dilate_mask(dot, pixels)
        assert (dilated[distance <= pixels - 0.5] == 0.5).all() and not dilated[distance > 1.09 * pixels + 1].any()


def test_distant_components_get_separate_crops_and_blend_into_each_original(clean_image):
    components = build_box_mask(clean_image, 0.08, 0.1, 0.14, 0.2), build_box_mask(clean_image, 0.85, 0.75, 0.9, 0.9)
    photos, mask = torch.stack([clean_image, clean_image.flip(0)]), sum(components)
    assert len(crop_image(photos, mask, megapixels=0.02, parts="together")[0]) == 2
    crops, crop_masks, region = crop_image(photos, mask, megapixels=0.02, grow=4)
    assert (len(crops), len(crop_masks)) == (4, 2)

    colors = torch.rand(8, 3, generator=torch.Generator().manual_seed(0))  # two edits of each crop
    edits = torch.stack(
        [fill_mask(crops[n // 2], crop_masks[n // 4], color.tolist()) for n, color in enumerate(colors)]
    )
    images, changed, layers, verdict = blend_edits(photos, edits, region, match_grain=False)
    assert len(images) == len(verdict.splitlines()) == 4 and torch.equal(layers[..., 3], changed)
    for index, image in enumerate(images):
        assert find_equal_pixels(image, photos[index // 2])[dilate_mask(mask, 4) == 0].all()
        for part, component in enumerate(components):
            assert compute_mean_error(image, colors[4 * part + index], component > 0) < 2
    assert torch.equal(blend_edits(photos, edits, region, mask)[1][0] > 0, mask > 0)
    with pytest.raises(ValueError, match="made 2 crops"):
        blend_edits(photos, edits[:1], region)


def test_crop_parts_partition_random_masks():
    rng = random.Random(0)
    for _ in range(40):
        mask = torch.zeros(rng.randint(60, 700), rng.randint(60, 700))
        for _ in range(rng.choice([1, 2, 3, 12, 60])):
            top, left = rng.randrange(len(mask)), rng.randrange(mask.shape[1])
            mask[top : top + rng.choice([1, 5, 90]), left : left + rng.choice([1, 5, 90])] = 1
        region = crop_image(torch.zeros(1, *mask.shape, 3), mask, rng.choice([0, 1]), megapixels=0.02)[2]
        for part in region.parts:
            mask[part.box] -= part.masks[0]
        assert len(region.parts) <= MAX_PARTS and not mask.any()


def test_oversized_batch_is_rejected_before_pixels_are_read():
    unread = torch.tensor(torch.nan)
    with pytest.raises(ValueError, match="At most 16 results of 4900x3300"):
        crop_image(unread.expand(20, 3300, 4900, 3), unread.expand(3300, 4900))
    with pytest.raises(ValueError, match="At most 16 crops of 16 megapixels"):
        crop_image(unread.expand(20, 64, 64, 3), unread.expand(64, 64), megapixels=16)


def test_interrupt_is_checked_during_compositing(clean_image):
    checks = []

    def interrupt_on_eighth_call():
        checks.append(None)
        if len(checks) == 8:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        blend_edits(
            torch.zeros(1, 1500, 2250, 3),
            clean_image[None, ::8, ::8],
            take="whole",
            check_interrupt=interrupt_on_eighth_call,
        )
