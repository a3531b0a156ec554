"""Resampling, blurring and morphology. An image is (height, width, channels), and a plane is (height, width).

Pillow's Lanczos filter, which reference images use, is unsuitable here: its window cannot extend beyond the image.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..core.sizes import Size

LEVEL = 1 / 255
_FULL_SLICE = slice(None)

_ROWS_PER_CHUNK = 256


class Interval(NamedTuple):
    """An interval on one image axis, in coordinates where the image spans 0 to 1."""

    start: float = 0.0
    length: float = 1.0

    def get_subinterval(self, pixels: slice, pixel_count: int) -> "Interval":
        return Interval(
            self.start + self.length * pixels.start / pixel_count,
            self.length * (pixels.stop - pixels.start) / pixel_count,
        )

    def compute_centers(self, count: int) -> Tensor:
        """Return the coordinates of the centers of `count` pixels that fill the interval."""
        return self.start + self.length * (torch.arange(count, dtype=torch.float64) + 0.5) / count


class ResampleKernel(NamedTuple):
    radius: int
    weight_function: Callable[[Tensor], Tensor]


FULL_INTERVAL = Interval()
LANCZOS = ResampleKernel(3, lambda distance: distance.sinc() * (distance / 3).sinc())
LINEAR = ResampleKernel(1, lambda distance: 1 - distance.abs())  # for weights and gains, which must not overshoot


def get_size(image: Tensor) -> Size:
    return Size(image.shape[1], image.shape[0])


def compute_mean_side(image: Tensor) -> float:
    """Return the geometric mean of the width and height of `image`."""
    return math.sqrt(get_size(image).area)


def limit_area(size: Size, max_area: int) -> Size:
    scale = min(1, math.sqrt(max_area / size.area))
    return Size(*(max(1, round(side * scale)) for side in size))


def resample(
    image: Tensor,
    size: Size,
    x: Interval = FULL_INTERVAL,
    y: Interval = FULL_INTERVAL,
    kernel: ResampleKernel = LANCZOS,
) -> Tensor:
    """Resample the window (`x`, `y`) of an image or plane to `size`, with reflection padding."""
    # The horizontal pass transposes, so run it on whichever of the input and output has fewer rows.
    if size.height < len(image):
        return _resample_columns(_resample_rows(image, size.height, y, kernel), size.width, x, kernel)
    return _resample_rows(_resample_columns(image, size.width, x, kernel), size.height, y, kernel)


class StripResampler:
    """Resamples `columns` of an image one strip of rows at a time, so that the full result is never in memory."""

    def __init__(
        self,
        image: Tensor,
        size: Size,
        columns: slice,
        x: Interval = FULL_INTERVAL,
        y: Interval = FULL_INTERVAL,
        kernel: ResampleKernel = LINEAR,
    ) -> None:
        self._resampled_columns = _resample_columns(image, size.width, x, kernel, columns)
        self._height, self._y, self._kernel = size.height, y, kernel

    def __getitem__(self, rows: slice) -> Tensor:
        return _resample_rows(self._resampled_columns, self._height, self._y, self._kernel, rows)


def _resample_columns(
    image: Tensor, count: int, interval: Interval, kernel: ResampleKernel, output_slice: slice = _FULL_SLICE
) -> Tensor:
    if count == image.shape[1] and interval == FULL_INTERVAL:
        return image[:, output_slice].contiguous()
    taps = _compute_taps(image.shape[1], count, interval, kernel, output_slice)
    result = image.new_empty(len(image), len(taps[0]), *image.shape[2:])
    for rows, target in zip(image.split(_ROWS_PER_CHUNK), result.split(_ROWS_PER_CHUNK), strict=True):
        target.copy_(_sum_weighted_rows(rows.transpose(0, 1), *taps).transpose(0, 1))
    return result


def _resample_rows(
    image: Tensor, count: int, interval: Interval, kernel: ResampleKernel, output_slice: slice = _FULL_SLICE
) -> Tensor:
    if count == len(image) and interval == FULL_INTERVAL:
        return image[output_slice].clone()
    return _sum_weighted_rows(image, *_compute_taps(len(image), count, interval, kernel, output_slice))


def _compute_taps(
    input_count: int, output_count: int, interval: Interval, kernel: ResampleKernel, output_slice: slice
) -> tuple[Tensor, Tensor]:
    """Return the input indices and filter weights for each output index in `output_slice`."""
    # Widen the filter when downscaling, to prevent aliasing.
    stretch = max(1, interval.length * input_count / output_count)
    centers = interval.compute_centers(output_count)[output_slice, None] * input_count - 0.5
    support = math.ceil(kernel.radius * stretch)
    taps = centers.floor().long() + torch.arange(1 - support, support + 1)
    distance = (taps - centers) / stretch
    weights = kernel.weight_function(distance) * (distance.abs() < kernel.radius)
    mirrored = torch.minimum(taps % (2 * input_count), (-1 - taps) % (2 * input_count))
    return mirrored, (weights / weights.sum(1, keepdim=True)).float()


def _sum_weighted_rows(image: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    # embedding_bag computes a weighted sum of selected rows without a copy per tap.
    summed = F.embedding_bag(taps, image.flatten(1).contiguous(), per_sample_weights=weights, mode="sum")
    return summed.view(len(taps), *image.shape[1:])


def gaussian_blur(image: Tensor, sigma: float) -> Tensor:
    """Blur `image` with a Gaussian of `sigma` pixels. A `sigma` of 4 or more is applied at a lower resolution."""
    if sigma >= 4:
        size = get_size(image)
        small = resample(image, size.divide_ceil(int(sigma / 2)), kernel=LINEAR)
        return resample(gaussian_blur(small, 0.96 * sigma / int(sigma / 2)), size, kernel=LINEAR)
    sigmas = (sigma, sigma, 0)[: image.ndim]
    return torch.from_numpy(ndimage.gaussian_filter(image.numpy(), sigmas, truncate=3))


def weighted_blur(image: Tensor, weight: Tensor, sigma: float, floor: float = 1e-6) -> Tensor:
    """Return the normalized convolution of `image` with `weight`.

    It tends to 0 where the local weight is below `floor`.
    """
    weight = weight.float().reshape(*weight.shape, *[1] * (image.ndim - 2))
    return gaussian_blur(image * weight, sigma) / (gaussian_blur(weight, sigma) + floor)


def fill_unknown(image: Tensor, known: Tensor) -> Tensor:
    """Interpolate the pixels of `image` outside `known`, with the pull-push algorithm (Gortler et al., 1996)."""
    size, weight = get_size(image), known.float()[..., None]
    if size.area == 1 or known.all():
        return image * (weight > 0)
    half = size.divide_ceil(2)
    sums, weights = (resample(part, half, kernel=LINEAR) for part in (image * weight, weight))
    coarse = fill_unknown(sums / weights.clamp(min=1e-12), (4 * weights[..., 0]).clamp(max=1))
    return torch.lerp(resample(coarse, size, kernel=LINEAR), image, weight.clamp(max=1))


def box_filter(image: Tensor, width: int) -> Tensor:
    return torch.from_numpy(ndimage.uniform_filter(image.numpy(), (width, width, 1)[: image.ndim]))


def max_filter(plane: Tensor, radius: int) -> Tensor:
    """Return the maximum in a square around each pixel. For a boolean `plane`, this is dilation."""
    return dilate_along_line(dilate_along_line(plane, radius, 0, 1), radius, 1, 0)


def min_filter(plane: Tensor, radius: int) -> Tensor:
    """Return the minimum in a square around each pixel. For a boolean `plane`, this is erosion."""
    return ~max_filter(~plane, radius) if plane.dtype == torch.bool else -max_filter(-plane, radius)


def dilate_along_line(plane: Tensor, radius: int, step_y: int, step_x: int) -> Tensor:
    """Return the maximum within `radius` steps of ±(`step_y`, `step_x`). Each pass doubles the covered radius."""

    def get_overlap(shift: int) -> slice:
        return slice(shift, None) if shift >= 0 else slice(None, shift)

    current_radius = 0
    while current_radius < radius:
        steps, source, plane = min(current_radius + 1, radius - current_radius), plane, plane.clone()
        for y, x in ((steps * step_y, steps * step_x), (-steps * step_y, -steps * step_x)):
            plane[get_overlap(y), get_overlap(x)].clamp_(min=source[get_overlap(-y), get_overlap(-x)])
        current_radius += steps
    return plane


def compute_gradient_magnitude(image: Tensor, sigma: float) -> Tensor:
    """Return the largest gradient magnitude among the channels of `image`, after a blur of `sigma`."""
    if min(image.shape[:2]) < 2:
        return torch.zeros(image.shape[:2])
    return torch.hypot(*torch.gradient(gaussian_blur(image, sigma), dim=(0, 1))).amax(-1)


def distance_transform(inside: Tensor) -> Tensor:
    """Return each pixel's distance to the nearest False pixel of `inside`. The image border does not count as False."""
    if inside.all():
        return torch.full(inside.shape, math.inf)
    return torch.from_numpy(ndimage.distance_transform_edt(inside.numpy())).float()


def label_components(plane: Tensor) -> Tensor:
    """Return the label of each pixel's connected component, counted from 1. The background is 0."""
    return torch.from_numpy(ndimage.label(plane.numpy())[0]).long()


def sum_by_label(labels: Tensor, values: Tensor) -> Tensor:
    """Return the sum of `values` for each label in `labels`."""
    return torch.bincount(labels.flatten(), values.flatten().float())


def select_seeded_components(seeds: Tensor, plane: Tensor) -> Tensor:
    """Return the connected components of `plane` that contain a pixel of `seeds`."""
    labels = label_components(plane)
    return plane & (sum_by_label(labels, seeds) > 0)[labels]


def smoothstep(ramp: Tensor) -> Tensor:
    ramp = ramp.clamp(0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def compute_mean(plane: Tensor, weight: Tensor | None = None) -> float:
    """Return the mean of `plane`, weighted by `weight` if given. Return 0 if `weight` is all zero."""
    return float(plane.float().mean() if weight is None else (plane * weight).sum() / weight.sum().clamp(min=1e-6))
