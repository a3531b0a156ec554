"""Image registration: estimates the scale and translation that a model applied to an edited image.

A cross-correlation search over scales and shifts proposes candidates, Lucas-Kanade iterations refine them, and the best
by preserved detail and displacement is selected. All steps compare band-pass detail, which is invariant to color casts.
"""

import math
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.masks import has_same_aspect
from ..core.sizes import Size
from . import masks, thresholds
from .filters import Interval, box_filter, compute_mean, gaussian_blur, get_size, limit_area, resample, smoothstep

_MAX_SCALE_DEVIATION = 0.12  # a larger scale change is an intended change of view
_MAX_SHIFT = 0.1
_SCALE_STEP = 0.01  # moves the border of the coarsest level by one pixel
_COARSE_AREA, _MEDIUM_AREA = 192**2, 400**2
_CANDIDATE_COUNT = 4
_MAX_ITERATIONS = 8
_CONVERGENCE_PIXELS = 0.01
_NOISE_FLOOR = 0.004  # detail below one 8-bit level is noise
_WINDOW_SIZE = 13  # in pixels, for comparing detail
_MIN_SIDE = 16

_Number = TypeVar("_Number", float, Tensor)


class AffineTransform(NamedTuple):
    """Maps the original to the edit: a scale about the center, then a shift in fractions of the edit's sides."""

    scale_x: float = 1.0
    scale_y: float = 1.0
    shift_x: float = 0.0
    shift_y: float = 0.0

    @property
    def window(self) -> tuple[Interval, Interval]:
        """The x and y intervals that the original occupies in the edit."""
        return (
            Interval((1 - self.scale_x) / 2 + self.shift_x, self.scale_x),
            Interval((1 - self.scale_y) / 2 + self.shift_y, self.scale_y),
        )

    def compute_coverage(self, size: Size) -> Tensor:
        """Return a boolean mask, of `size`, of the original's pixels that lie inside the edit."""
        x, y = ((span.compute_centers(count) - 0.5).abs() <= 0.5 for span, count in zip(self.window, size, strict=True))
        return y[:, None] & x

    def compute_distance(self, other: "AffineTransform", size: Size) -> float:
        """Return the largest distance, in pixels, between the two transforms' positions of a corner."""
        scale_x, scale_y, shift_x, shift_y = (
            abs(value - other_value) for value, other_value in zip(self, other, strict=True)
        )
        return math.hypot((scale_x / 2 + shift_x) * size.width, (scale_y / 2 + shift_y) * size.height)


IDENTITY_TRANSFORM = AffineTransform()


def compute_aspect_transforms(original_size: Size, edit_size: Size) -> tuple[AffineTransform, AffineTransform]:
    """Return the transforms of a center crop and of a centered extension, for an edit of another aspect ratio."""
    aspect_ratio = (original_size.width / original_size.height) / (edit_size.width / edit_size.height)
    cropped, extended = sorted(
        [AffineTransform(scale_x=aspect_ratio), AffineTransform(scale_y=1 / aspect_ratio)], key=sum, reverse=True
    )
    return cropped, extended


def estimate_transform(original: Tensor, edit: Tensor, valid: Tensor) -> AffineTransform | None:
    """Estimate the transform between two grayscale planes, from the `valid` pixels of `original`.

    Return None if the planes share too little detail.
    """
    size = get_size(original)
    if min(limit_area(size, _COARSE_AREA)) < _MIN_SIDE:
        return None
    coarse, medium = (
        _PyramidLevel(original, edit, valid, limit_area(size, area)) for area in (_COARSE_AREA, _MEDIUM_AREA)
    )
    initial_transforms = [
        IDENTITY_TRANSFORM,
        *([] if has_same_aspect(size, get_size(edit)) else compute_aspect_transforms(size, get_size(edit))),
    ]

    def compute_score(level: _PyramidLevel, transform: AffineTransform, initial: AffineTransform) -> float:
        return (
            level.compute_fit(transform) * _compute_prior(transform.compute_distance(initial, size) / max(size))
            if _is_in_search_range(transform, initial)
            else 0
        )

    scores: dict[AffineTransform, float] = {}
    for initial in initial_transforms:
        candidates = {
            transform: compute_score(coarse, transform, initial)
            for transform in map(coarse.refine_transform, [initial, *coarse.find_candidates(initial)])
        }
        for candidate in sorted(candidates, key=candidates.__getitem__, reverse=True):
            promising = candidates[candidate] >= thresholds.CANDIDATE_SCORE_RATIO * max(candidates.values())
            distances = (candidate.compute_distance(refined, coarse.size) for refined in scores)
            if promising and all(distance > thresholds.MIN_CANDIDATE_DISTANCE_PIXELS for distance in distances):
                transform = medium.refine_transform(candidate)
                scores[transform] = compute_score(medium, transform, initial)
    if max(scores.values()) < thresholds.MIN_ALIGNMENT_FIT:
        return None
    tied = [
        transform for transform, score in scores.items() if score >= thresholds.TIED_SCORE_RATIO * max(scores.values())
    ]
    best = min(tied, key=lambda transform: transform.compute_distance(IDENTITY_TRANSFORM, size))
    return (
        best
        if medium.size == size
        else _PyramidLevel(original, edit, valid, size).refine_transform(best, max_iterations=2)
    )


def bandpass_filter(plane: Tensor) -> Tensor:
    smooth = gaussian_blur(plane, 1)
    return smooth - box_filter(smooth, 9)


def extract_detail(plane: Tensor) -> Tensor:
    """Return the band-pass response, normalized by local contrast so that no high-contrast object dominates."""
    band = bandpass_filter(plane)
    return band / (box_filter(band.square(), _WINDOW_SIZE) + _NOISE_FLOOR**2).sqrt()


def compute_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return the local similarity of two detail planes: near 1 where they match, 0 where they differ or are flat."""
    energy = box_filter(first.square() + second.square(), _WINDOW_SIZE)
    return (2 * box_filter(first * second, _WINDOW_SIZE) / (energy + 0.1)).clamp(min=0) ** 4


def compute_preserved_detail(similarity: Tensor) -> Tensor:
    """Return a plane that is near 1 in areas of high `similarity`. Isolated matches are suppressed as coincidental."""
    return smoothstep((box_filter(similarity, _WINDOW_SIZE) - 0.25) / 0.4)


def _compute_prior(distance: _Number) -> _Number:
    """Return a prior that falls with `distance`.

    Models displace little, and periodic textures match at many offsets.
    """
    return 1 / (1 + 8 * distance)


def _is_in_search_range(transform: AffineTransform, initial: AffineTransform) -> bool:
    scale_deviation = max(abs(transform.scale_x / initial.scale_x - 1), abs(transform.scale_y / initial.scale_y - 1))
    return scale_deviation <= _MAX_SCALE_DEVIATION and max(abs(transform.shift_x), abs(transform.shift_y)) <= _MAX_SHIFT


class _PyramidLevel:
    """The original and the edit at one resolution."""

    def __init__(self, original: Tensor, edit: Tensor, valid: Tensor, size: Size) -> None:
        self.size = size
        self.original = extract_detail(resample(original, size))
        self.edit = resample(edit, limit_area(get_size(edit), 4 * size.area))
        self.valid = masks.resize_mask((~valid).float(), size) == 0

    def warp_edit(self, transform: AffineTransform) -> Tensor:
        """Return the edit's detail, aligned to the original by `transform`."""
        return extract_detail(resample(self.edit, self.size, *transform.window))

    def compute_fit(self, transform: AffineTransform) -> float:
        return compute_mean(
            compute_preserved_detail(compute_similarity(self.original, self.warp_edit(transform))),
            self.valid & transform.compute_coverage(self.size),
        )

    def find_candidates(self, initial: AffineTransform) -> list[AffineTransform]:
        """Return the transforms at the highest cross-correlation peaks near `initial`, weighted by the prior."""
        width, height = self.size
        steps = round(_MAX_SCALE_DEVIATION / _SCALE_STEP)
        scales = 1 + _SCALE_STEP * torch.arange(-steps, steps + 1)
        xs, ys = (torch.arange(-int(side * _MAX_SHIFT), int(side * _MAX_SHIFT) + 1) for side in self.size)
        transforms = [AffineTransform(initial.scale_x * scale, initial.scale_y * scale) for scale in scales.tolist()]
        fft_size = Size(width + len(xs) // 2, height + len(ys) // 2).round_up(32)[::-1]
        spectra = torch.fft.rfft2(torch.stack([self.warp_edit(transform) for transform in transforms]), fft_size)
        scores = torch.fft.irfft2(spectra * torch.fft.rfft2(self.original * self.valid, fft_size).conj(), fft_size)
        scores = scores[:, ys[:, None], xs]

        distances = (scales[:, None, None] - 1).abs() / 2 + torch.hypot(ys[:, None] / height, xs / width)
        peaks = scores == F.max_pool3d(scores[None], 3, stride=1, padding=1)[0]
        top_indices = (peaks * scores * _compute_prior(distances)).flatten().topk(_CANDIDATE_COUNT).indices

        def get_transform(index: Tensor) -> AffineTransform:
            scale, row, column = map(int, torch.unravel_index(index, scores.shape))
            scale_x, scale_y, *_ = transforms[scale]
            return AffineTransform(scale_x, scale_y, scale_x * int(xs[column]) / width, scale_y * int(ys[row]) / height)

        return [get_transform(index) for index in top_indices]

    def refine_transform(self, transform: AffineTransform, max_iterations: int = _MAX_ITERATIONS) -> AffineTransform:
        for _ in range(max_iterations):
            previous, transform = transform, self._run_iteration(transform)
            if transform.compute_distance(previous, self.size) < _CONVERGENCE_PIXELS:
                break
        return transform

    def _run_iteration(self, transform: AffineTransform) -> AffineTransform:
        """Run one weighted least-squares step. Pixels that the edit changed get almost no weight."""
        warped = self.warp_edit(transform)
        error = self.original - warped
        weight = compute_similarity(self.original, warped) / (box_filter(error.square(), _WINDOW_SIZE) + 0.02)
        weight *= self.valid & transform.compute_coverage(self.size)
        gradient_y, gradient_x = torch.gradient((self.original + warped) / 2)
        x, y = (Interval(-0.5).compute_centers(side).float() for side in self.size)
        # Derivatives per pixel of displacement.
        jacobian = torch.stack([gradient_x * x, gradient_y * y[:, None], gradient_x, gradient_y]).flatten(1)
        weighted = jacobian * weight.flatten()
        normal = (weighted @ jacobian.T).double()
        # The pseudo-inverse leaves unobservable parameters unchanged, such as a shift along stripes.
        inverse = torch.linalg.pinv(normal, atol=1, rtol=1e-4, hermitian=True)
        pixel_deltas = (inverse @ (weighted @ error.flatten()).double()).clamp(-2, 2).tolist()
        per_pixel = 2 * (transform.scale_x / self.size.width, transform.scale_y / self.size.height)
        return AffineTransform(
            *(value + delta * unit for value, delta, unit in zip(transform, pixel_deltas, per_pixel, strict=True))
        )
