"""The scalar features of an edit, from which mode_selection.py selects a blend mode."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from . import thresholds
from .align import bandpass_filter
from .compare import ImageComparison, remove_color_cast
from .filters import (
    compute_gradient_magnitude,
    compute_mean,
    gaussian_blur,
    get_size,
    max_filter,
    min_filter,
    weighted_blur,
)
from .images import compute_opaque_mask, has_alpha, to_grayscale
from .masks import upsample_plane


@dataclass(frozen=True)
class EditFeatures:
    """Each feature is computed on first access, since some need a lighting fit that most edits do not."""

    comparison: ImageComparison

    @cached_property
    def changed_area(self) -> float:
        return compute_mean(self.comparison.changed)

    @cached_property
    def textured_area(self) -> float:
        return compute_mean(self.comparison.textured)

    @cached_property
    def cutout_area(self) -> float:
        """The fraction of the image that the edit made transparent."""
        before, after = self.comparison.before, self.comparison.after
        return compute_mean(compute_opaque_mask(before) & (after[..., 3] < 0.5)) if has_alpha(after) else 0

    @cached_property
    def shared_outline(self) -> float:
        """The fraction of the change's boundary that is near an edge in both images."""
        comparison = self.comparison
        shared_edges = (
            torch.minimum(
                compute_gradient_magnitude(comparison.before, 1), compute_gradient_magnitude(comparison.after, 1)
            )
            > thresholds.OUTLINE_GRADIENT
        )
        return compute_mean(max_filter(shared_edges, 8), comparison.unchanged & max_filter(comparison.changed, 1))

    @cached_property
    def gradual_boundary(self) -> float:
        """The fraction of the change's boundary that is no edge, but where a smooth change exceeds the tolerance."""
        comparison, changed = self.comparison, self.comparison.changed
        corrected = remove_color_cast(comparison.color_cast, comparison.before, comparison.after)
        error = gaussian_blur(corrected[..., :3] - comparison.blur_matched[..., :3], 1.5).abs().amax(-1)
        inside = comparison.visible & min_filter(changed, 5) & max_filter(~changed, 9)
        outside = comparison.visible & ~changed & max_filter(changed, 5)
        step = weighted_blur(error, inside, 5) - weighted_blur(error, outside, 5)
        return compute_mean(
            (step < max(comparison.difference.noise, thresholds.MIN_BOUNDARY_STEP)) & ~comparison.new_content, inside
        )

    @cached_property
    def color_shift(self) -> tuple[float, float, float]:
        """The magnitude of the cast's mean warmth, tint and brightness."""
        red, green, blue = self.comparison.color_shift.mean(0).nan_to_num().tolist()
        return abs(red - blue) / 2, abs(green - (red + blue) / 2), abs(red + green + blue) / 3

    @cached_property
    def colorfulness(self) -> list[float]:
        """The RMS color that brightness does not explain, in the unchanged pixels of the original and of the edit."""
        images, unchanged = (self.comparison.before, self.comparison.after), self.comparison.unchanged
        return [_measure_colorfulness(gaussian_blur(image[..., :3], 2)[unchanged]) for image in images]

    @cached_property
    def sharpness(self) -> float:
        """The edit's finest detail over the original's, at the edit's resolution, each relative to its contrast."""
        comparison, size = self.comparison, get_size(self.comparison.pair.edit)
        weight = upsample_plane((comparison.textured & min_filter(comparison.visible, 4)).float(), size)
        before, after = (
            _measure_fine_detail(to_grayscale(image), weight) for image in comparison.pair.resample_aligned(size)
        )
        return float((after / (before + 1e-9)) ** 0.5)


def _measure_colorfulness(pixels: Tensor) -> float:
    """Return the residual of a quadratic fit of color to brightness. It is 0 for grayscale and for sepia."""
    pixels = pixels[:: 1 + len(pixels) // 20_000].double()
    powers = to_grayscale(pixels)[:, None] ** torch.arange(3)
    toned = powers @ torch.linalg.lstsq(powers, pixels, driver="gelsd").solution
    return float((pixels - toned).square().mean().sqrt())


def _measure_fine_detail(plane: Tensor, weight: Tensor) -> float:
    """Return high-pass power over band-pass power. Power is dominated by edges, so grain and noise count little."""
    return compute_mean((plane - gaussian_blur(plane, 0.8)).square(), weight) / (
        compute_mean(bandpass_filter(plane).square(), weight) + 1e-9
    )
