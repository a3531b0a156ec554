"""Compares an edit with its original, at a bounded resolution."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from scipy import ndimage
from torch import Tensor

from ..core.sizes import Size
from . import masks, thresholds
from .align import (
    IDENTITY_TRANSFORM,
    AffineTransform,
    bandpass_filter,
    compute_preserved_detail,
    compute_similarity,
    estimate_transform,
    extract_detail,
)
from .changes import (
    FRINGE_WIDTH,
    PixelDifference,
    add_fringe,
    compute_difference,
    compute_texture_difference,
    find_background,
    segment_changes,
)
from .color import ColorCast, estimate_color_cast, select_extreme
from .filters import (
    LEVEL,
    box_filter,
    compute_gradient_magnitude,
    compute_mean,
    compute_mean_side,
    distance_transform,
    gaussian_blur,
    get_size,
    limit_area,
    max_filter,
    min_filter,
    smoothstep,
)
from .images import compute_clipping, compute_opaque_mask, resample_image, to_grayscale
from .light import LightingTransform, estimate_lighting

# The working resolutions of comparison, alignment and edge refinement.
COARSE_AREA, FINE_AREA, FINEST_AREA = 600**2, 1024**2, 2 * 1024**2

_MAX_BLUR_SIGMA = 1.5  # pixels


@dataclass(frozen=True, eq=False)
class ImagePair:
    """An original and its edit, both downscaled, and the transform between them."""

    original: Tensor  # no larger than the edit
    edit: Tensor
    mask: Tensor | None
    transform: AffineTransform
    aligned: bool
    original_size: Size
    edit_size: Size

    @classmethod
    def from_images(cls, original: Tensor, edit: Tensor, mask: Tensor | None, align: bool) -> "ImagePair":
        """Downscale the images and, if `align`, estimate the transform from the opaque pixels outside `mask`."""
        original_size, edit_size = get_size(original), get_size(edit)
        original = resample_image(original, limit_area(original_size, min(FINEST_AREA, edit_size.area)))
        edit = resample_image(edit, limit_area(edit_size, FINEST_AREA))
        size = limit_area(get_size(original), FINE_AREA)
        before, transform = resample_image(original, size), None
        if align:
            transform = estimate_transform(
                to_grayscale(before),
                to_grayscale(edit),
                ~max_filter(_binarize_mask(mask, size), 3) & compute_opaque_mask(before),
            )
        # Resampling blurs, so an invisible displacement is ignored unless the edit must be upscaled anyway.
        min_displacement = (
            thresholds.MIN_UPSCALED_DISPLACEMENT_PIXELS
            if original_size.area > edit_size.area
            else thresholds.MIN_DISPLACEMENT_PIXELS
        )
        negligible = transform is None or transform.compute_distance(IDENTITY_TRANSFORM, size) < min_displacement
        return cls(
            original,
            edit,
            mask,
            transform if transform and not negligible else IDENTITY_TRANSFORM,
            bool(transform),
            original_size,
            edit_size,
        )

    def resample_aligned(self, size: Size) -> tuple[Tensor, Tensor]:
        """Return the original and the aligned edit, at `size`."""
        return resample_image(self.original, size), resample_image(self.edit, size, *self.transform.window)

    def scale_edit_length(self, length: float, size: Size) -> float:
        """Convert `length` from pixels of the edit to pixels of an image of `size`."""
        return length * math.sqrt(size.area / self.edit_size.area)


class ImageComparison:
    """Per-pixel and global measurements of an image pair, each computed on first access."""

    def __init__(self, pair: ImagePair, area: int = COARSE_AREA) -> None:
        self.pair, self.size = pair, limit_area(get_size(pair.original), area)
        self.before, self.after = pair.resample_aligned(self.size)
        self.masked = _binarize_mask(pair.mask, self.size)
        self.covered = pair.transform.compute_coverage(self.size)
        self.visible = self.covered & compute_opaque_mask(self.before) & compute_opaque_mask(self.after)
        self.valid = self.visible & ~max_filter(self.masked, 2)

    @cached_property
    def similarity(self) -> Tensor:
        return (
            compute_similarity(extract_detail(to_grayscale(self.before)), extract_detail(to_grayscale(self.after)))
            * self.visible
        )

    @cached_property
    def preserved(self) -> Tensor:
        """Near 1 where the detail is preserved, regardless of lighting."""
        return compute_preserved_detail(self.similarity) * self.visible

    @cached_property
    def preserved_interior(self) -> Tensor:
        return min_filter(self.preserved, 6)

    @cached_property
    def textured(self) -> Tensor:
        """A mask of the pixels where either image has detail."""
        power = torch.maximum(
            *(box_filter(bandpass_filter(to_grayscale(image)).square(), 9) for image in (self.before, self.after))
        )
        return (power > thresholds.MIN_DETAIL**2) & self.visible

    @cached_property
    def blur_variance(self) -> float:
        """The variance of the Gaussian blur that matches the original to the edit. Negative for a sharper edit."""
        return estimate_blur_variance(self.before, self.after, self.similarity)

    @cached_property
    def blur_matched(self) -> Tensor:
        """The original, blurred to the edit's sharpness."""
        return match_blur(self.before, self.blur_variance)

    @cached_property
    def color_cast(self) -> ColorCast:
        """The cast's curves, without shading."""
        # An outline is preserved even if one side of it is all new, so interior pixels get most of the weight.
        textured = smoothstep(compute_gradient_magnitude(self.before, 1) / (2 * LEVEL))
        return estimate_color_cast(
            self.blur_matched, self.after, self.valid, (self.preserved_interior + 0.05 * self.preserved) * textured
        )

    @cached_property
    def corrected(self) -> Tensor:
        return remove_color_cast(
            self.color_cast.fit_shading(self.blur_matched, self.after, self.valid), self.before, self.after
        )

    @cached_property
    def difference(self) -> PixelDifference:
        return self.compare_images(self.blur_matched, self.corrected)

    @cached_property
    def changed(self) -> Tensor:
        return segment_changes(self.difference.excess, self.covered)

    @cached_property
    def changed_in_cutout(self) -> Tensor:
        return segment_changes(self.difference.excess / 1.5 * min_filter(self.visible, 4), self.covered)

    @cached_property
    def unchanged(self) -> Tensor:
        return self.valid & ~self.changed

    @cached_property
    def unchanged_interior(self) -> Tensor:
        return compute_interior(self.unchanged)

    @cached_property
    def background(self) -> Tensor:
        """A mask of the changed background, if it surrounds an unchanged subject."""
        background = find_background(self.changed)
        textured = background.any() and compute_mean(self.textured, self.unchanged_interior) > thresholds.MIN_TEXTURED
        if textured and self.compute_fidelity(self.unchanged_interior) < thresholds.COPIED_FIDELITY:
            return torch.zeros_like(background)
        return background

    @cached_property
    def objects(self) -> Tensor:
        """A mask of the changes other than the background, including their shadows."""
        objects = self.changed & ~self.background
        if not objects.any() or self.background.any():
            return objects
        # Fit the shading far from the objects, or it would absorb their low-contrast shadows.
        far = self.valid & (distance_transform(~objects) > FRINGE_WIDTH / 2 * compute_mean_side(objects))
        corrected = remove_color_cast(
            self.color_cast.fit_shading(self.blur_matched, self.after, far), self.before, self.after
        )
        return add_fringe(objects, (corrected - self.blur_matched[..., : corrected.shape[-1]])[..., :3], self.visible)

    @cached_property
    def color_shift(self) -> Tensor:
        """The RGB offset that the cast adds to each unchanged pixel."""
        return (self.after - self.corrected)[self.unchanged][:, :3]

    @cached_property
    def cast_strength(self) -> float:
        """The RMS of `color_shift`."""
        return float(self.color_shift.square().mean().sqrt().nan_to_num())

    @cached_property
    def exceeds_cast_limit(self) -> bool:
        """Whether the shift of all or some colors is too large for an unintended cast."""
        mean_square_shift = compute_mean(
            (self.after - self.color_cast.correct_image(self.after))[..., :3].square().mean(-1), self.visible
        )
        max_shift = float(self.color_cast.limits.abs().max())
        return max(self.cast_strength, mean_square_shift**0.5, max_shift / 2.5) > thresholds.MAX_CAST

    @cached_property
    def initial_lighting(self) -> LightingTransform:
        """The lighting, fitted to all visible pixels before new content is detected."""
        return estimate_lighting(self.blur_matched, self.after, self.visible, self.similarity)

    @cached_property
    def relit(self) -> Tensor:
        return self.initial_lighting.relight_image(self.blur_matched)

    @cached_property
    def relit_difference(self) -> PixelDifference:
        return self.compare_images(self.relit, self.after)

    @cached_property
    def new_content(self) -> Tensor:
        """A mask of the changes that the lighting fit does not explain."""
        excess = torch.maximum(
            self.relit_difference.excess / 1.5, compute_texture_difference(self.relit, self.after) * self.visible
        )
        return segment_changes(excess, self.covered)

    def fit_lighting(self, valid: Tensor, edit: Tensor) -> LightingTransform:
        valid = valid & self.visible
        return estimate_lighting(self.blur_matched, edit, valid, self.similarity).add_residual(
            self.blur_matched, edit, valid
        )

    def compare_images(self, before: Tensor, after: Tensor) -> PixelDifference:
        # An edit without alpha carries no information about the original's transparent pixels.
        channels = after.shape[-1]
        visible = self.covered if channels == before.shape[-1] else self.visible
        return compute_difference(before[..., :channels], after, visible, self.preserved > 0.5)

    def compute_preserved_area(self, region: Tensor) -> float:
        """Return the fraction of the image that is in `region` and has preserved detail."""
        return compute_mean(self.preserved * region)

    def compute_fidelity(self, region: Tensor) -> float:
        """Return the fraction of the detail in `region` that is preserved."""
        return compute_mean(self.preserved, region & self.textured)


def remove_color_cast(color_cast: ColorCast, before: Tensor, after: Tensor) -> Tensor:
    """Return `after` without `color_cast`. Clipped pixels take the value of `before` where that is more extreme."""
    corrected = color_cast.correct_image(after)
    rgb = corrected[..., :3]
    rgb.lerp_(select_extreme(rgb, before[..., :3]), compute_clipping(after))
    return corrected


def compute_interior(region: Tensor) -> Tensor:
    """Erode `region`, which removes its boundary and its thin structures."""
    return distance_transform(region) > max(8, 0.015 * compute_mean_side(region))


def estimate_blur_variance(before: Tensor, after: Tensor, weight: Tensor) -> float:
    """Estimate the variance of the blur from `before` to `after`.

    A small blur adds half its variance times the Laplacian, so the variance follows from a linear regression.
    """
    old, new = bandpass_filter(to_grayscale(before)), bandpass_filter(to_grayscale(after))
    terms = torch.stack([old, torch.from_numpy(ndimage.laplace(old.numpy()))]).flatten(1)
    weighted = terms * weight.flatten()
    gain, curvature = torch.linalg.solve(weighted @ terms.T + 1e-6 * torch.eye(2), weighted @ new.flatten()).tolist()
    return 2 * curvature / gain if gain > thresholds.MIN_BLUR_FIT_GAIN else 0


def match_blur(original: Tensor, variance: float) -> Tensor:
    if variance > thresholds.MIN_BLUR_VARIANCE:
        return gaussian_blur(original, min(math.sqrt(variance), _MAX_BLUR_SIGMA))
    return original


def _binarize_mask(mask: Tensor | None, size: Size) -> Tensor:
    return (torch.zeros(size[::-1]) if mask is None else masks.resize_mask(mask, size)) > 0
