"""Fits an edit's lighting and color as a transform that applies to the original at any resolution.

A matrix mixes the channels, and a smooth gain and offset follow. These are the guided filter's (He, Sun and Tang,
2010), with a prior on the gain: in untextured areas lighting is multiplicative, so it scales the grain too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import thresholds
from .filters import (
    LEVEL,
    LINEAR,
    box_filter,
    compute_gradient_magnitude,
    fill_unknown,
    gaussian_blur,
    get_size,
    max_filter,
    resample,
    weighted_blur,
)
from .images import compute_clipping

_WINDOW_SIZE = 9
_PRIOR_VARIANCE = (3 * LEVEL) ** 2  # in a window with less variance, the prior determines the gain
_BLACK_OFFSET = 0.04  # bounds the ratio of two near-black values
_MAX_CONTRAST_RATIO = 2.5  # between the gain and its prior, in either direction
_MAX_GAIN_GRADIENT = 0.04  # relative change of the gain per pixel
_RESIDUAL_SIGMA = 2.5  # in pixels: finer structure is detail, not lighting


@dataclass(frozen=True, eq=False)
class LightingTransform:
    matrix: Tensor
    gain: Tensor
    offset: Tensor

    def relight_image(self, image: Tensor) -> Tensor:
        gain, offset = (resample(field, get_size(image), kernel=LINEAR) for field in (self.gain, self.offset))
        return torch.cat([self.relight_pixels(image, gain, offset), image[..., 3:]], dim=-1)

    def find_discontinuities(self) -> Tensor:
        """Return a mask of the pixels where the gain changes too abruptly to be lighting."""
        return max_filter(compute_gradient_magnitude((self.gain + 0.2).log(), 1) > _MAX_GAIN_GRADIENT, 1)

    def add_residual(self, original: Tensor, edit: Tensor, valid: Tensor) -> "LightingTransform":
        """Return a copy whose offset includes the soft shadows and highlights that are smaller than the window."""
        residual = weighted_blur(
            edit[..., :3] - self.relight_image(original)[..., :3], valid, _RESIDUAL_SIGMA, floor=0.01
        )
        return LightingTransform(self.matrix, self.gain, self.offset + residual)

    def relight_pixels(self, pixels: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
        """Return the relit RGB of `pixels`, given the `gain` and `offset` at those pixels."""
        return torch.addcmul(offset, pixels[..., :3] @ self.matrix, gain).clamp_(0, 1)


def estimate_lighting(original: Tensor, edit: Tensor, valid: Tensor, similarity: Tensor) -> LightingTransform:
    """Fit the lighting to the `valid` pixels of two aligned images of equal sharpness, weighted by `similarity`."""
    before, after = gaussian_blur(original[..., :3], 1), gaussian_blur(edit[..., :3], 1)
    weight = valid.float()[..., None]
    coverage = box_filter(weight, _WINDOW_SIZE)

    def compute_local_mean(image: Tensor) -> Tensor:
        return box_filter(image * weight, _WINDOW_SIZE) / coverage.clamp(min=1e-3)

    mean_before, mean_after = compute_local_mean(before), compute_local_mean(after)
    confidence = (similarity * valid)[..., None] * (1 - compute_clipping(edit).amax(-1, keepdim=True))
    matrix = _fit_color_matrix(before - mean_before, after - mean_after, confidence)
    mixed, mean_mixed = before @ matrix, mean_before @ matrix

    lift = ((after - mixed) * confidence).sum((0, 1)) / confidence.sum().clamp(min=1)
    prior = ((mean_after + _BLACK_OFFSET) / ((mean_mixed + lift).relu() + _BLACK_OFFSET)) * (
        1 - compute_local_mean(compute_clipping(edit))
    )
    covariance = compute_local_mean(mixed * after) - mean_mixed * mean_after
    variance, variance_after = (
        compute_local_mean(x.square()) - m.square() for x, m in ((mixed, mean_mixed), (after, mean_after))
    )
    # Use a window's own gain only if its contents correlate. Otherwise a gain of 0 would fit any content.
    correlation_weight = (covariance.relu().square() / (variance * variance_after + LEVEL**4)).clamp(0, 1).square()
    gain = (correlation_weight * covariance + _PRIOR_VARIANCE * prior) / (
        correlation_weight * variance.relu() + _PRIOR_VARIANCE
    )
    gain = gain.clamp(prior / _MAX_CONTRAST_RATIO, prior * _MAX_CONTRAST_RATIO)

    known = coverage[..., 0] > thresholds.MIN_LIGHT_COVERAGE
    fields = fill_unknown(torch.cat([gain, mean_after - gain * mean_mixed], dim=-1), known)
    gain, offset = box_filter(fields, _WINDOW_SIZE).split(3, dim=-1)
    return LightingTransform(matrix, gain.contiguous(), offset.contiguous())


def _fit_color_matrix(before: Tensor, after: Tensor, confidence: Tensor) -> Tensor:
    """Return the matrix that maps local contrasts from `before` to `after`, regularized toward a diagonal matrix."""
    weighted = (before * confidence / (before.square().sum(-1, keepdim=True) + 0.01)).flatten(0, 1).T
    normal, moments = weighted @ before.flatten(0, 1), weighted @ after.flatten(0, 1)
    gains = (moments.diag() + 1e-3) / (normal.diag() + 1e-3)
    ridge = (0.003 * normal.trace() + 1e-3) * torch.eye(3)
    return torch.linalg.solve(normal + ridge, moments + ridge * gains)
