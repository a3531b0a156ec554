"""Color matching and feathering at the boundary of a mask."""

import math

import torch
from torch import Tensor

from . import thresholds
from .changes import compute_texture_difference
from .color import compute_channel_rms, compute_weighted_median
from .filters import (
    LEVEL,
    compute_gradient_magnitude,
    compute_mean,
    distance_transform,
    fill_unknown,
    gaussian_blur,
    max_filter,
    min_filter,
    smoothstep,
    weighted_blur,
)

_BAND_WIDTH = 4  # pixels on each side of the seam


def estimate_mask_tint(original: Tensor, edit: Tensor, inside: Tensor, outside: Tensor) -> Tensor | None:
    """Return the color offset that `edit` has only `inside` the mask, as latent masking causes, or None.

    The offset is measured along the seam and interpolated inward, like the membrane of Poisson editing (Pérez et al.,
    2003).
    """
    inner, outer = inside & max_filter(outside, _BAND_WIDTH + 3), outside & max_filter(inside, _BAND_WIDTH + 2)
    if (eroded := inner & min_filter(inside, 1)).any():
        inner = eroded  # the outermost pixels mix both sides
    if not inner.any():
        return None

    def compute_seam_step(image: Tensor) -> Tensor:
        return weighted_blur(image, inner, _BAND_WIDTH) - weighted_blur(image, outer, _BAND_WIDTH)

    original_step, edit_step = compute_seam_step(original), compute_seam_step(edit)
    # Where the mask follows an object's edge, a step in the difference is the intended edit. Where the object was
    # removed and left no edge, the step in `edit` is the tint.
    redrawn = (
        weighted_blur(
            (compute_texture_difference(original, edit) > 1).float(), inner & min_filter(inside, 3), _BAND_WIDTH
        )
        > 0.5
    )
    same = ~redrawn & (compute_channel_rms(original_step) < thresholds.MAX_CAST)
    replaced = ~same & (redrawn | (compute_channel_rms(edit_step - original_step) > thresholds.MAX_CAST))
    tint = torch.where(same[..., None], edit_step - original_step, edit_step)
    informative = inner & (same | replaced) & (compute_channel_rms(tint) < thresholds.MAX_CAST)
    if not informative.any():
        return None
    median_tint = compute_weighted_median(tint[informative], torch.ones(int(informative.sum())))
    inliers = informative & (compute_channel_rms(tint - median_tint) < thresholds.SEAM_TINT_TOLERANCE)
    if compute_mean(inliers, inner) < thresholds.MIN_SEAM_AGREEMENT:
        return None
    return median_tint + fill_unknown(
        weighted_blur(tint - median_tint, inliers & same, 2 * _BAND_WIDTH), inliers & same
    )


def find_replaced_pixels(original: Tensor, edit: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """Return the pixels `inside` the mask whose error is far above that of the adjacent pixels `outside` it."""
    outer = outside & max_filter(inside, _BAND_WIDTH + 2)
    if not outer.any():
        return torch.zeros_like(inside)
    error = gaussian_blur(edit - original, 1).abs().amax(-1)
    outer_error = fill_unknown(weighted_blur(error, outer, _BAND_WIDTH)[..., None], outer)[..., 0]
    tolerance = (
        6 * LEVEL
        + 2 * outer_error
        + 0.5 * torch.minimum(compute_gradient_magnitude(original, 1), compute_gradient_magnitude(edit, 1))
    )
    return inside & max_filter(inside & (error > tolerance), 2)


def feather_inward(inside: Tensor, width: float, replaced: Tensor | None = None) -> Tensor:
    """Return a weight that rises to 1 over `width` pixels, or sooner at `replaced` or the center of a thin region."""
    distance = distance_transform(inside)
    widths = (max_filter(distance, math.ceil(2 * width)) / 2).clamp(max=width)
    if replaced is not None:
        widths = widths.minimum(distance + distance_transform(~replaced))
    fade = smoothstep(distance / widths.clamp(min=1))
    # Extend the weight by one pixel, or upsampling would attenuate the boundary again.
    return torch.where(inside, fade, max_filter(fade, 1))


def feather_outward(inside: Tensor, width: float) -> Tensor:
    return smoothstep(1 - distance_transform(~inside) / (width + 1))
