"""Builds the patch for each blend mode, with its notes and warnings for the user."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.masks import has_same_aspect
from . import masks, seams, thresholds
from .align import IDENTITY_TRANSFORM, compute_aspect_transforms
from .changes import PixelDifference, compute_background_weight, find_background
from .compare import (
    COARSE_AREA,
    FINE_AREA,
    ImageComparison,
    ImagePair,
    estimate_blur_variance,
    match_blur,
    remove_color_cast,
)
from .crop import CropPart
from .cutout import AlphaMatte
from .features import EditFeatures
from .filters import (
    LEVEL,
    compute_mean,
    fill_unknown,
    get_size,
    label_components,
    max_filter,
    min_filter,
    select_seeded_components,
    sum_by_label,
    weighted_blur,
)
from .grain import synthesize_missing_grain
from .images import compute_opaque_mask, is_transparent
from .mode_selection import BlendMode, is_color_shift_intended, preserves_detail, select_mode
from .patch import EditPatch

_FULL_WEIGHT, _ZERO_WEIGHT = torch.ones(1, 1), torch.zeros(1, 1)
_DETAIL_CUTOFF_PIXELS = 8  # in the upscaled image. Lower frequencies come from the original.


@dataclass(frozen=True)
class BlendSettings:
    mode: BlendMode
    align: bool
    match_color: bool
    match_grain: bool
    feather: float  # in pixels of the edit
    check_interrupt: Callable[[], None]


def build_patch(
    original: Tensor, edit: Tensor, mask: Tensor | None, part: CropPart | None, settings: BlendSettings
) -> EditPatch:
    """Build the patch that blends `edit` into `original`. With a `part`, `original` and `mask` are cropped to it."""
    if settings.mode == BlendMode.ALPHA and not is_transparent(edit):
        raise ValueError("take is alpha, but nothing in the edit is transparent. Connect an RGBA edit, or choose part.")
    # The light, detail and alpha modes preserve the masked area's detail, so they compare that area too.
    excluded = mask if settings.mode in (BlendMode.AUTO, BlendMode.PART, BlendMode.WHOLE) else None
    pair = ImagePair.from_images(original, edit, excluded, settings.align and settings.mode != BlendMode.WHOLE)
    settings.check_interrupt()
    builder = _PatchBuilder(ImageComparison(pair), edit, settings)
    patch = builder.build_unmasked() if mask is None else builder.build_masked(mask, part)
    settings.check_interrupt()

    if settings.match_grain and patch.mode not in (BlendMode.DETAIL, BlendMode.WHOLE):
        edit_weight = (
            patch.weight
            if patch.relit_weight is None
            else _combine_resized(torch.mul, patch.weight, 1 - patch.relit_weight)
        )
        patch.grain = synthesize_missing_grain(
            original, patch.edit, patch.transform, edit_weight, masked=mask is not None
        )
        if patch.grain:
            patch.notes.append(f"Added grain of {patch.grain.strength / LEVEL:.1f} in 255")
    return patch


class _PatchBuilder:
    def __init__(self, comparison: ImageComparison, edit: Tensor, settings: BlendSettings) -> None:
        self.comparison, self.pair, self.edit, self.settings = comparison, comparison.pair, edit, settings

    @property
    def features(self) -> EditFeatures:
        return EditFeatures(self.comparison)

    def build_unmasked(self) -> EditPatch:
        mode, reason = select_mode(self.features) if self.settings.mode == BlendMode.AUTO else (self.settings.mode, "")
        self.settings.check_interrupt()
        patch = self._build_for_mode(mode)
        if reason:
            patch.notes.insert(0, reason)
        original_size, size = self.pair.original_size, self.pair.edit_size
        if reason and original_size.area > thresholds.NOTICEABLE_UPSCALE**2 * size.area:
            patch.warnings.append(
                f"The whole {size} edit is enlarged to {original_size}. "
                "To keep the original's detail, set take to light or part."
            )
        return patch

    def build_masked(self, mask: Tensor, part: CropPart | None) -> EditPatch:
        """Build a patch that changes no pixel outside `mask`, in any mode."""
        comparison, mode = self.comparison, self.settings.mode
        inside = masks.resize_mask(mask, comparison.size) > 0
        replaced = None
        if mode in (BlendMode.AUTO, BlendMode.PART):
            patch, replaced = self._build_from_mask(cropped=part is not None)
        elif mode == BlendMode.WHOLE:
            patch = EditPatch(mode, self.edit, _FULL_WEIGHT, notes=["Took the edit as it is, where the mask covers it"])
        else:
            patch = self._build_for_mode(mode)
        fade = seams.feather_inward(inside, self._get_feather(), replaced)
        if part and not (interior := part.clear_crop_border(inside)).equal(inside):
            fade = fade.minimum(seams.feather_inward(interior | ~inside, self._get_feather()))
        patch.weight, patch.mask = _combine_resized(torch.minimum, patch.weight, fade), mask
        if replaced is not None and replaced.any():
            patch.mask = _harden_mask(mask, replaced)
        if (max_opacity := float(mask.amax())) < thresholds.OPAQUE_MASK:
            patch.notes.append(f"The mask is nowhere opaque, so at most {max_opacity:.0%} of the edit shows")
        return patch

    def _build_for_mode(self, mode: BlendMode) -> EditPatch:
        builders = {
            BlendMode.PART: self._build_part,
            BlendMode.LIGHT: self._build_light,
            BlendMode.DETAIL: self._build_detail,
            BlendMode.ALPHA: self._build_alpha,
        }
        return builders.get(mode, self._build_whole)()

    def _build_part(self) -> EditPatch:
        """Build a patch of the changed regions.

        The feather lies outside them, so a removed object leaves no outline.
        """
        if not self.comparison.changed.any() and get_size(self.pair.original).area > COARSE_AREA:
            self.comparison = ImageComparison(self.pair, FINE_AREA)  # the change may be as small as one letter
        comparison = self.comparison
        if not comparison.changed.any():
            return self._build_part_fallback()
        changed = comparison.objects | comparison.background
        color_cast = comparison.color_cast.fit_shading(
            comparison.blur_matched, comparison.after, comparison.valid & ~changed
        )
        patch = self._create_aligned_patch(
            BlendMode.PART, seams.feather_outward(comparison.objects, self._get_feather())
        )
        if comparison.background.any():
            background_weight = self._compute_background_weight(
                comparison.background,
                comparison.difference,
                lambda old, new: (old, remove_color_cast(color_cast, old, new)),
            )
            patch.weight = _combine_resized(torch.maximum, patch.weight, background_weight)
        patch.notes.insert(0, f"Took the {_format_percent(patch.weight > 0.5)} of the image that changed")
        color_corrected = self._correct_color(
            color_cast.correct_background if comparison.background.any() else color_cast.correct_image, patch
        )

        if (recolored := self._find_recolored(changed)).any():
            target = color_cast.correct_image(comparison.after) if color_corrected else comparison.after
            patch.lighting = comparison.fit_lighting(~max_filter(comparison.new_content, 2), target)
            neighborhood = max_filter(recolored, math.ceil(self._get_feather()) + 2) & ~(changed & ~recolored)
            patch.relit_weight = neighborhood * (
                1 - seams.feather_outward(comparison.new_content, self._get_feather() / 2)
            )
            patch.notes.insert(1, "Where only the color changed, the original's detail is kept")
        return patch

    def _find_recolored(self, changed: Tensor) -> Tensor:
        """Return a mask of the large components of `changed` whose detail is preserved."""
        comparison = self.comparison
        labels = label_components(changed)
        interior = changed & min_filter(changed, 8)
        areas = sum_by_label(labels, interior)
        is_recolored = areas > thresholds.MIN_RECOLORED_AREA * changed.numel()
        is_recolored &= sum_by_label(labels, comparison.preserved * interior) > thresholds.MIN_RECOLORED_DETAIL * areas
        if is_recolored.any():
            is_recolored &= (
                sum_by_label(labels, comparison.new_content & interior) < thresholds.MAX_RECOLORED_NEW * areas
            )
        return changed & is_recolored[labels]

    def _build_part_fallback(self) -> EditPatch:
        """Build the patch for an edit with no changed region. The requested change may then be a global color shift."""
        comparison, auto = self.comparison, self.settings.mode == BlendMode.AUTO
        keep_cast = auto and not self.settings.match_color and comparison.cast_strength > thresholds.MIN_CAST
        if keep_cast or (auto and is_color_shift_intended(self.features)):
            return self._build_light()
        warning = "No part of the image changed, so this is the original. To keep a subtle edit, set take to light."
        return EditPatch(BlendMode.PART, self.edit, _ZERO_WEIGHT, warnings=[warning])

    def _build_light(self) -> EditPatch:
        """Build a patch that relights the original, and copies from the edit what the lighting fit cannot explain."""
        comparison = self.comparison
        patch = self._create_aligned_patch(BlendMode.LIGHT, _FULL_WEIGHT)
        # If light mode is forced although most content is new, the user wants the original's detail everywhere.
        ignore_new_content = compute_mean(comparison.new_content) > thresholds.MAX_NEW_AREA and not preserves_detail(
            self.features
        )
        new_content = torch.zeros_like(comparison.new_content) if ignore_new_content else comparison.new_content
        if (background := find_background(new_content)).any():
            # Where both backgrounds are untextured, the subject's outline is only a discontinuity of the gain.
            background = select_seeded_components(
                background, background | comparison.initial_lighting.find_discontinuities()
            )
        patch.lighting = lighting = comparison.fit_lighting(~new_content & ~background, comparison.after)
        new = seams.feather_outward(new_content & ~background, self._get_feather() / 2)
        if background.any():
            background_weight = self._compute_background_weight(
                background, comparison.relit_difference, lambda old, new: (lighting.relight_image(old), new)
            )
            new = _combine_resized(torch.maximum, new, background_weight)
        patch.relit_weight = 1 - new
        suffix = f", and the {_format_percent(new > 0.5)} that is new" if new_content.any() else ""
        patch.notes.insert(0, f"Took the edit's lighting and color, with the original's detail{suffix}")
        return patch

    def _build_detail(self) -> EditPatch:
        """Build a patch with the edit's high frequencies and the original's low frequencies."""
        pair, size = self.pair, get_size(self.pair.original)
        before, after = pair.resample_aligned(size)
        covered = pair.transform.compute_coverage(size)
        visible = covered & compute_opaque_mask(before) & compute_opaque_mask(after)
        sigma = max(2, _DETAIL_CUTOFF_PIXELS * math.sqrt(size.area / max(pair.original_size.area, pair.edit_size.area)))
        # A displacement of a pixel or more leaves the border uncovered. The original is kept there.
        patch = self._create_aligned_patch(
            BlendMode.DETAIL, _FULL_WEIGHT if covered.all() else seams.feather_inward(covered, 4) * covered
        )
        patch.color_offset = weighted_blur(before[..., :3] - after[..., :3], visible, sigma)
        patch.notes.insert(0, "Took the edit's detail, with the original's lighting and color")
        return patch

    def _build_alpha(self) -> EditPatch:
        """Build a patch of the edit's alpha and, in auto mode, of the changes inside the opaque region."""
        comparison = self.comparison
        before, after = self.pair.resample_aligned(get_size(self.pair.original))
        patch = self._create_aligned_patch(BlendMode.ALPHA, _ZERO_WEIGHT)
        patch.matte, patch.edit = AlphaMatte(before, after[..., 3]), self.edit[..., :3]
        patch.notes.insert(0, "Took the edit's alpha, with the original's pixels")
        if self.settings.mode == BlendMode.AUTO and (changed := comparison.changed_in_cutout).any():
            patch.weight = seams.feather_outward(changed, self._get_feather())
            patch.notes.insert(1, f"Took the {_format_percent(changed)} that changed within it")
            # Fill the transparent pixels, or their colors would bleed into the seam.
            patch.edit = fill_unknown(patch.edit, self.edit[..., 3] > 0.5)
        if self.settings.mode == BlendMode.AUTO:
            self._correct_color(comparison.color_cast.correct_image, patch)
        return patch

    def _build_whole(self) -> EditPatch:
        """Build a patch of the entire edit. It is not aligned, because a warp would only leave the border uncovered."""
        original_size, size = self.pair.original_size, self.pair.edit_size
        patch = EditPatch(BlendMode.WHOLE, self.edit, _FULL_WEIGHT, notes=["The edit is kept whole, with its colors"])
        if not has_same_aspect(original_size, size):
            patch.transform = compute_aspect_transforms(original_size, size)[1]
            patch.warnings.append(
                f"The {size} edit is cropped to the aspect ratio of the {original_size} original. "
                "To keep all of it, save the edit itself."
            )
        return patch

    def _build_from_mask(self, cropped: bool) -> tuple[EditPatch, Tensor | None]:
        """Return a patch of the masked area, and a mask of the replaced pixels, which must not be feathered."""
        comparison, pair = self.comparison, self.pair
        patch = EditPatch(BlendMode.PART, self.edit, _FULL_WEIGHT, notes=["Took what the mask covers"])
        if compute_mean(comparison.valid) < thresholds.MIN_CONTEXT_AREA:
            patch.notes.append("The area outside the mask is too small for alignment and color matching")
            return patch, None
        if not pair.aligned and compute_mean(comparison.unchanged, comparison.valid) < thresholds.MIN_UNCHANGED_CONTEXT:
            if not (cropped or has_same_aspect(pair.original_size, pair.edit_size)):
                raise ValueError(
                    f"The {pair.edit_size} edit has neither the aspect ratio nor the content of the "
                    f"{pair.original_size} original. If it was made from Plumbline Crop's image, connect region too."
                )
            patch.warnings.append(
                "Outside the mask, the edit differs from the original. It is not aligned or color matched."
            )
            return patch, None

        patch.transform, patch.notes = pair.transform, patch.notes + self._describe_alignment()
        before, after = comparison.blur_matched[..., :3], comparison.corrected[..., :3]
        inside = comparison.masked & comparison.visible
        tint = seams.estimate_mask_tint(before, after, inside, comparison.valid)
        color_cast = comparison.color_cast.fit_shading(comparison.blur_matched, comparison.after, comparison.valid)
        if self._correct_color(color_cast.correct_image, patch) and tint is not None:
            strength = compute_mean(tint.square().mean(-1), inside) ** 0.5
            if strength > thresholds.MIN_CAST:
                patch.color_offset = -tint
                patch.notes.append(f"Matched a tint of {strength / LEVEL:.1f} in 255 along the seam")
        if patch.color_offset is not None:
            after = after + patch.color_offset * comparison.masked[..., None]
        return patch, seams.find_replaced_pixels(before, after, comparison.masked, comparison.valid)

    def _compute_background_weight(
        self,
        background: Tensor,
        difference: PixelDifference,
        match_colors: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Return the weight of a new `background`, at the edit's resolution.

        `match_colors` equalizes both images' colors.
        """
        self.settings.check_interrupt()
        comparison, size = self.comparison, get_size(self.pair.original)
        before, after = self.pair.resample_aligned(size)
        before = match_blur(
            before,
            estimate_blur_variance(before, after, masks.upsample_plane(comparison.similarity * ~background, size)),
        )
        before, after = match_colors(before[..., : after.shape[-1]], after)
        coarse_mask = max_filter(background, 2)
        subject = (difference.excess < thresholds.MAX_SUBJECT_EXCESS) & (
            comparison.preserved > thresholds.MIN_SUBJECT_DETAIL
        )
        coarse_mask, subject = (masks.upsample_plane(plane.float(), size) > 0.5 for plane in (coarse_mask, subject))
        feather = self.pair.scale_edit_length(self.settings.feather, size)
        weight = compute_background_weight(before, after, coarse_mask, subject, difference, feather)
        return torch.where(coarse_mask & ~self.pair.transform.compute_coverage(size), 1, weight)

    def _correct_color(self, remove_cast: Callable[[Tensor], Tensor], patch: EditPatch) -> bool:
        """Apply `remove_cast` to `patch.edit`. Return False if color matching is disabled or does not apply."""
        strength = self.comparison.cast_strength
        if not self.settings.match_color:
            return False
        if self.comparison.exceeds_cast_limit or not self.comparison.unchanged.any():
            patch.notes.append("The lighting change is too strong for a color cast, so the edit keeps its colors")
            return False
        if strength >= thresholds.MIN_CAST:
            patch.edit = remove_cast(patch.edit)
            patch.notes.append(f"Undid a color cast of {strength / LEVEL:.1f} in 255")
        if self.settings.mode == BlendMode.AUTO and self.pair.mask is None and is_color_shift_intended(self.features):
            patch.warnings.append("A color shift over the whole image was undone. To keep it, set take to light.")
        return True

    def _create_aligned_patch(self, mode: BlendMode, weight: Tensor) -> EditPatch:
        return EditPatch(mode, self.edit, weight, self.pair.transform, notes=self._describe_alignment())

    def _describe_alignment(self) -> list[str]:
        if not self.settings.align:
            return []
        if not self.pair.aligned:
            return ["Not aligned, since the images share too little detail"]
        if self.pair.transform == IDENTITY_TRANSFORM:
            return ["The edit was already aligned"]
        (scale_x, scale_y, shift_x, shift_y), size = self.pair.transform, self.pair.original_size
        shift = f"{shift_x / scale_x * size.width:+.2f}, {shift_y / scale_y * size.height:+.2f} px"
        return [f"Undid a shift of {shift} and a zoom of {scale_x - 1:+.2%}, {scale_y - 1:+.2%}"]

    def _get_feather(self) -> float:
        return self.pair.scale_edit_length(self.settings.feather, self.comparison.size)


def _harden_mask(mask: Tensor, replaced: Tensor) -> Tensor:
    """Set anti-aliased edges of `mask` to 1 where `replaced`, or old content would show through.

    Soft edges are kept.
    """
    size = get_size(replaced)
    contrast = max_filter(masks.resize_mask(mask, size), 1) + max_filter(masks.resize_mask(-mask, size), 1)
    steep = contrast > thresholds.OPAQUE_MASK
    solid = masks.upsample_plane((steep & replaced).float(), get_size(mask)) > 0
    return mask.masked_fill(solid & (mask > 0), 1)


def _combine_resized(combine: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    small, large = sorted([first, second], key=torch.numel)
    return combine(masks.upsample_plane(small, get_size(large)), large)


def _format_percent(region: Tensor) -> str:
    return f"{100 * compute_mean(region):.2g}%".replace("1e+02", "100")
