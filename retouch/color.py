"""Estimates and removes the color cast that a model adds to an image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import thresholds
from .filters import LEVEL, LINEAR, compute_mean, gaussian_blur, get_size, resample, smoothstep, weighted_blur
from .images import compute_clipping

_BLOCK_SIZE = 4  # pixels are averaged in blocks, or a loss of sharpness would be fitted as a loss of contrast
_TOLERANCES = (0.04, 0.035, 0.03, 0.025, 0.02, 0.015)  # of a block's error, per iteration
_RIDGE = torch.tensor([1e-6, 1e-5, 3e-5, 2e-4, 2e-4])  # ridge penalty of each basis term
_TONE_ONLY_RIDGE = torch.tensor([1e-6, 1e-5, 3e-5, 1, 1])
_GOOD_FIT_ERROR = 0.0006  # the ridge penalty grows with errors above this
_UNTEXTURED_CONFIDENCE = 0.02  # low, because an untextured area may be a new sky or wall
_EXTRAPOLATION_MARGIN = 4 * LEVEL  # by which a correction may exceed the observed range
_SHADING_TOLERANCE = 0.02
_SHADING_WIDTH = 0.06  # fraction of the mean side


@dataclass(frozen=True, eq=False)
class ColorCast:
    curves: Tensor  # (channel, basis term) coefficients
    limits: Tensor  # minimum and maximum correction per channel, which bound extrapolation to new colors
    quartile_limits: Tensor  # the interquartile range of the observed corrections
    shading: Tensor | None = None  # low-resolution image of the smooth residual, which a seam would reveal

    def correct_image(self, edit: Tensor) -> Tensor:
        change = torch.zeros_like(edit[..., :3])
        for term, weights in zip(_iter_basis_terms(edit), self.curves.T, strict=True):
            change.addcmul_(term, weights)
        change.clamp_(*self.limits)
        if self.shading is not None:
            change.add_(resample(self.shading, get_size(edit), kernel=LINEAR))
        corrected = edit.clone()
        corrected[..., :3] += change
        return corrected.clamp_(0, 1)

    def correct_background(self, edit: Tensor) -> Tensor:
        """Correct `edit` within `quartile_limits`, and preserve white and black.

        Curves that were fitted to a subject's few colors extrapolate poorly to a background.
        """
        corrected = replace(self, limits=self.quartile_limits, shading=None).correct_image(edit)
        old, new = edit[..., :3], corrected[..., :3]
        full = replace(self, shading=None).correct_image(edit)[..., :3]
        new.lerp_(select_extreme(old, full), smoothstep(((old - 0.5).abs() - 0.34) / 0.13))
        # A model's white is noisy, and a few levels below 255.
        new.lerp_(torch.ones(()), smoothstep((new.amin(-1, keepdim=True) / LEVEL - 246) / 5))
        return corrected

    def fit_shading(self, original: Tensor, edit: Tensor, unchanged: Tensor) -> "ColorCast":
        """Return a copy whose `shading` is the smoothed residual of the curves over the `unchanged` pixels."""
        error = _average_blocks(
            (original[..., :3] - replace(self, shading=None).correct_image(edit)[..., :3])
            * (1 - compute_clipping(edit))
        )
        weight = (_average_blocks(unchanged.float()[..., None])[..., 0] == 1) * _compute_inlier_weights(
            error, _SHADING_TOLERANCE
        )
        return replace(self, shading=weighted_blur(error, weight, _SHADING_WIDTH * weight.numel() ** 0.5, floor=0.05))


def estimate_color_cast(original: Tensor, edit: Tensor, valid: Tensor, preserved: Tensor) -> ColorCast:
    """Fit a color cast to the `valid` pixels of two aligned images, weighted by their `preserved` detail.

    If the pixels form two groups with different color shifts, the smaller shift is the cast and the larger is the edit.
    """
    regression = _BlockRegression(original, edit)
    usable = _average_blocks(valid.float()[..., None])[..., 0] == 1
    confidence = _average_blocks(preserved[..., None])[..., 0] * usable
    if confidence.sum() < 4:
        confidence = usable.float()
    confidence = regression.select_least_changed(confidence)
    fit = regression.fit_curves(
        confidence, regression.targets - compute_weighted_median(regression.targets, confidence)
    )
    # Untextured areas that nearly fit extend the curves to colors that occur only without detail.
    fit = regression.fit_curves(confidence + _UNTEXTURED_CONFIDENCE * usable, fit.error, _TOLERANCES[-3:])
    observed = (regression.terms * fit.curves).sum(-1)[usable & (fit.inliers > 0.5)]
    quantiles = torch.tensor([0.005, 0.25, 0.75, 0.995])
    minimum, low, high, maximum = observed.quantile(quantiles, dim=0) if len(observed) else torch.zeros(4, 3)
    return ColorCast(
        fit.curves,
        torch.stack([minimum - _EXTRAPOLATION_MARGIN, maximum + _EXTRAPOLATION_MARGIN]),
        torch.stack([low, high]),
    )


def compute_channel_rms(shifts: Tensor) -> Tensor:
    return shifts.square().mean(-1).sqrt()


def select_extreme(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise maximum where `first` exceeds 0.5, and the minimum elsewhere."""
    return torch.where(first > 0.5, torch.maximum(first, second), torch.minimum(first, second))


def compute_weighted_median(image: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted median of each channel of `image`."""
    values, order = image.flatten(0, -2).sort(0)
    totals = weight.flatten()[order].cumsum(0)
    return values.gather(0, (totals < totals[-1] / 2).sum(0, keepdim=True))[0]


class _CurveFit(NamedTuple):
    curves: Tensor
    error: Tensor

    @property
    def inliers(self) -> Tensor:
        return _compute_inlier_weights(self.error, 2 * _TOLERANCES[-1])


class _BlockRegression:
    """Regression of the color difference between two images, on block averages."""

    def __init__(self, original: Tensor, edit: Tensor) -> None:
        # The original's terms are instrumental variables. Otherwise the fit would mix channels to average the edit's
        # noise.
        self.terms, self.instruments = (
            torch.stack([_average_blocks(term) for term in _iter_basis_terms(image)], dim=-1)
            for image in (edit, original)
        )
        self.targets = _average_blocks(original[..., :3] - edit[..., :3])
        self.unclipped = _average_blocks(compute_clipping(edit)) < thresholds.MAX_CLIPPED_BLOCK

    def select_least_changed(self, confidence: Tensor) -> Tensor:
        """Return `confidence`, restricted to a minority of blocks that shifted less than the rest, if there is one."""
        # Exclude the hue terms, which could explain a warmer background by its color difference from the subject.
        majority_fit = self.fit_curves(
            confidence, self.targets - compute_weighted_median(self.targets, confidence), ridge=_TONE_ONLY_RIDGE
        )
        majority_shift = self.compute_rms_shift(majority_fit, confidence)
        minority = confidence * (
            (compute_channel_rms(majority_fit.error) > thresholds.MIN_GROUP_DISTANCE)
            & (compute_channel_rms(self.targets) < majority_shift)
        )
        if compute_mean(minority > 0, confidence) < thresholds.MIN_MINORITY:
            return confidence
        minority_fit = self.fit_curves(
            minority, self.targets - compute_weighted_median(self.targets, minority), ridge=_TONE_ONLY_RIDGE
        )
        consistent = compute_mean(minority_fit.inliers * (minority > 0), confidence) > thresholds.MIN_MINORITY
        return (
            minority
            if consistent
            and self.compute_rms_shift(minority_fit, minority) < thresholds.MAX_MINORITY_SHIFT_RATIO * majority_shift
            else confidence
        )

    def fit_curves(
        self, confidence: Tensor, error: Tensor, tolerances: tuple[float, ...] = _TOLERANCES, ridge: Tensor = _RIDGE
    ) -> _CurveFit:
        """Fit by iteratively reweighted least squares, starting from the blocks whose `error` is small."""
        for tolerance in tolerances:
            weight = (confidence * _compute_inlier_weights(error, tolerance))[..., None] * self.unclipped
            weight /= weight.mean(-1).sum().clamp(min=1e-12)
            # Increase the ridge penalty for a poor fit. Otherwise the curves would overfit a recolored object or uneven
            # lighting, and extrapolate badly to new content.
            local = gaussian_blur(weight, 2)
            local_error = gaussian_blur(error * weight, 2) / local.clamp(min=1e-12)
            misfit = ((local_error - (error * weight).sum((0, 1))).square() * local).mean(-1).sum()
            weighted = self.instruments * weight[..., None]
            normal = (
                torch.einsum("yxci,yxcj->cij", weighted, self.terms)
                + (ridge * (1 + misfit / _GOOD_FIT_ERROR**2)).diag()
            )
            curves = torch.linalg.solve(normal, torch.einsum("yxci,yxc->ci", weighted, self.targets))
            error = (self.targets - (self.terms * curves).sum(-1)) * self.unclipped
        return _CurveFit(curves, error)

    def compute_rms_shift(self, fit: _CurveFit, confidence: Tensor) -> float:
        """Return the RMS color shift of the inliers of `fit`."""
        return compute_mean(self.targets.square().mean(-1), confidence * fit.inliers) ** 0.5


def _compute_inlier_weights(error: Tensor, tolerance: float) -> Tensor:
    return (1 + error.square().mean(-1) / tolerance**2) ** -3


def _iter_basis_terms(image: Tensor) -> Iterator[Tensor]:
    rgb = image[..., :3].clamp(0, 1)
    yield torch.ones(()).expand_as(rgb)  # offset
    yield rgb - 0.5  # gain
    yield rgb * rgb.clamp(min=1e-6).log() + 0.25  # gamma: the derivative of x ** gamma, at 1
    yield rgb.roll(1, -1) - rgb  # saturation and hue
    yield rgb.roll(2, -1) - rgb


def _average_blocks(image: Tensor) -> Tensor:
    return F.avg_pool2d(image.permute(2, 0, 1), _BLOCK_SIZE, ceil_mode=True).permute(1, 2, 0)
