"""Change detection: separates an edit's real changes from the reconstruction error in every model output."""

from typing import NamedTuple

import torch
from scipy import ndimage
from torch import Tensor

from . import thresholds
from .align import bandpass_filter
from .filters import (
    LEVEL,
    box_filter,
    compute_gradient_magnitude,
    compute_mean,
    compute_mean_side,
    distance_transform,
    gaussian_blur,
    label_components,
    max_filter,
    min_filter,
    select_seeded_components,
    smoothstep,
    sum_by_label,
    weighted_blur,
)
from .images import premultiply_alpha, to_grayscale

FRINGE_WIDTH = 0.12  # fraction of the mean side: the maximum extent of a shadow or glow

_NOISE_RANGE = (4 * LEVEL, 9 * LEVEL)  # bounds on the error tolerance in untextured areas
_EDGE_JITTER_RANGE = (0.2, 1.0)  # bounds on the tolerated displacement of an edge, in pixels
_EVIDENCE_RANGE = (5, 60)  # bounds on the sum of squared excess that a component needs
_CLOSING_RADIUS = 0.012  # fraction of the mean side: nearby changes are merged
_MARGIN_PIXELS = 2


class PixelDifference(NamedTuple):
    excess: Tensor  # per-pixel error, in units of the tolerance for reconstruction error
    noise: float
    edge_jitter: float


def compute_difference(original: Tensor, edit: Tensor, visible: Tensor, preserved: Tensor) -> PixelDifference:
    """Return the error between `original` and `edit`, relative to a tolerance.

    The tolerance is estimated where detail is `preserved`, so that an accurate model's smallest changes are detected.
    """
    before, after = premultiply_alpha(original), premultiply_alpha(edit)
    error = gaussian_blur((after - before) * visible[..., None], 1.2).abs().amax(-1)
    error = box_filter(error.square(), 3).clamp(min=0).sqrt()
    # An edge in only one image is a change, so only the gradient that both share adds tolerance.
    shared_gradient = torch.minimum(
        max_filter(compute_gradient_magnitude(before, 1.2), 1), max_filter(compute_gradient_magnitude(after, 1.2), 1)
    )
    sample = visible & preserved if (visible & preserved).any() else visible
    # Most of the pixels with preserved detail may have been recolored.
    same_color = sample & (gaussian_blur(after - before, 3).abs().amax(-1) < _NOISE_RANGE[1])
    sample = (
        same_color
        if thresholds.MIN_SAME_COLOR < compute_mean(same_color, sample) < thresholds.MAX_SAME_COLOR
        else sample
    )
    noise = min(_estimate_tolerance(error[pixels], _NOISE_RANGE) for pixels in (visible, sample))
    edge_jitter = _estimate_tolerance(
        (error / shared_gradient)[sample & (shared_gradient > thresholds.MIN_EDGE_GRADIENT)], _EDGE_JITTER_RANGE
    )
    return PixelDifference(error / (noise + edge_jitter * shared_gradient), noise, edge_jitter)


def compute_texture_difference(original: Tensor, edit: Tensor) -> Tensor:
    """Return a plane that exceeds 1 where the fine detail differs, even at low contrast."""
    old, new = bandpass_filter(to_grayscale(original)), bandpass_filter(to_grayscale(edit))
    error, strength = (box_filter(band.square(), 9).relu().sqrt() for band in (new - old, new))
    return (error / (1.2 * LEVEL + 0.5 * strength)).square()


def segment_changes(excess: Tensor, covered: Tensor) -> Tensor:
    """Return a mask of the significant changes, with gaps closed and small holes filled."""
    changed = _find_significant_components(excess)
    if not changed.any():
        return changed
    if not covered.all():  # extend changes at the edit's border to the original's border
        nearest = ndimage.distance_transform_edt(~covered.numpy(), return_distances=False, return_indices=True)
        changed = changed[tuple(torch.from_numpy(nearest))]

    radius = _CLOSING_RADIUS * compute_mean_side(changed)
    closed = distance_transform(distance_transform(~changed) <= radius + _MARGIN_PIXELS) > radius
    hole_labels = label_components(~closed)
    return closed | (sum_by_label(hole_labels, ~closed) < thresholds.MAX_HOLE_AREA * changed.numel())[hole_labels]


def add_fringe(changed: Tensor, error: Tensor, visible: Tensor) -> Tensor:
    """Return `changed` with adjacent shadows and glows, whose `error` is too low to be detected separately."""
    near = distance_transform(~changed) < FRINGE_WIDTH * compute_mean_side(changed)
    smoothed_error = weighted_blur(error, visible & ~changed, 4).abs().amax(-1)
    far_error = smoothed_error[visible & ~near]
    if not len(far_error):
        return changed
    threshold = max(thresholds.MIN_FRINGE_ERROR, 3 * float(far_error.median()))
    seeds = max_filter(changed, 2) & (smoothed_error > thresholds.FRINGE_SEED_RATIO * threshold)
    return changed | select_seeded_components(seeds, near & ~changed & (smoothed_error > threshold))


def find_background(changed: Tensor) -> Tensor:
    """Return the components of `changed` that form a background: large ones along the image border."""
    labels = label_components(changed)
    border = torch.ones_like(changed)
    border[1:-1, 1:-1] = False
    at_border = changed & (sum_by_label(labels, border) > thresholds.MIN_COMPONENT_BORDER * border.sum())[labels]
    large = at_border.sum() > thresholds.MIN_BACKGROUND_AREA * changed.numel()
    return at_border & large & ((at_border & border).sum() > thresholds.MIN_BACKGROUND_BORDER * border.sum())


def compute_background_weight(
    original: Tensor, edit: Tensor, coarse_mask: Tensor, subject: Tensor, difference: PixelDifference, feather: float
) -> Tensor:
    """Return the edit's weight, which ends just inside the subject's edge. All inputs have the edit's resolution.

    `coarse_mask` is a superset of the background, and `subject` marks the pixels in it whose detail is preserved.
    """
    before, after = premultiply_alpha(original), premultiply_alpha(edit)
    error = gaussian_blur(after - before, 0.7).abs().amax(-1)
    gradients = compute_gradient_magnitude(before, 0.7), compute_gradient_magnitude(after, 0.7)
    tolerance = 1.5 * difference.noise + 1.5 * difference.edge_jitter * max_filter(torch.minimum(*gradients), 1)
    # A step edge lies at half its height, whatever the blur.
    differs = coarse_mask & (error > torch.maximum(tolerance, thresholds.STEP_ERROR_RATIO * max_filter(error, 2)))
    # The edge tolerance hides low-contrast changes in a textured background. A coarser scale detects them.
    coarse_error = gaussian_blur(after - before, 2).abs().amax(-1)
    coarse_tolerance = torch.maximum(
        2 * difference.noise + tolerance / 4, thresholds.COARSE_ERROR_RATIO * max_filter(coarse_error, 5)
    )
    differs |= coarse_mask & (coarse_error > coarse_tolerance)
    labels = label_components(differs)
    interior = min_filter(coarse_mask, 10)
    differs &= (sum_by_label(labels, interior) + (sum_by_label(labels, differs) > thresholds.MIN_COMPONENT_PIXELS) > 0)[
        labels
    ]
    # Next to a strong edge, a small background change is within the tolerance. Excluding it would leave a halo.
    nearby_error = max_filter(error * differs, 4)
    halo = (tolerance > thresholds.HALO_TOLERANCE_RATIO * nearby_error) & (
        error > thresholds.HALO_ERROR_RATIO * nearby_error
    )
    for _ in range(2):
        differs |= max_filter(differs, 1) & halo

    seeds = ~coarse_mask | (subject & (max_filter(coarse_error, 2) < difference.noise))
    preserved = select_seeded_components(seeds, distance_transform(~differs) > thresholds.MIN_SUBJECT_DEPTH_PIXELS)
    near_edge = max_filter(
        torch.maximum(*gradients) > thresholds.MIN_SEAM_GRADIENT + difference.noise / 4, 2
    ) & max_filter(preserved, 1)
    # Feather on the background side, and only where no edge hides the seam.
    soft_seam = max_filter(preserved, 1) & ~preserved & ~max_filter(near_edge, 3)
    low_error = 1 - smoothstep(max_filter(error, 1) / difference.noise - 2)
    fade = 1 - low_error * smoothstep(1 - distance_transform(~soft_seam) / (feather + 1))
    return torch.where(preserved, 0, fade)


def _find_significant_components(excess: Tensor) -> Tensor:
    """Return the components with enough `excess`. The threshold adapts to the strongest, since a change is expected."""
    differs = excess > 1
    labels = label_components(max_filter(differs, _MARGIN_PIXELS))  # the strokes of a new word form one component
    evidence = sum_by_label(labels, (excess - 1).relu().square())
    has_peak = sum_by_label(labels, excess > min(thresholds.MIN_PEAK_EXCESS, float(excess.max()) / 2)) > 0
    pixel_counts = sum_by_label(labels, excess > thresholds.LARGE_COMPONENT_EXCESS)
    large = pixel_counts > thresholds.LARGE_COMPONENT_AREA * excess.numel()
    has_evidence = evidence > (evidence.max() / 4).clamp(*_EVIDENCE_RANGE)
    return differs & ((has_peak | large) & has_evidence)[labels]


def _estimate_tolerance(errors: Tensor, limits: tuple[float, float]) -> float:
    return float((3 * errors.quantile(0.25)).clamp(*limits)) if len(errors) else limits[0]
