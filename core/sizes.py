"""Sizes of outputs, latents and references."""

import math
from typing import NamedTuple

import torch

MIN_SIDE = 16
MAX_SIDE = 16384
MAX_PIXELS = 8192**2
MAX_BATCH_PIXELS = 4 * MAX_PIXELS
MAX_ASPECT = 200

_SIZE_MULTIPLE = 32  # the official pipelines round each side to a multiple of this


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def area(self) -> int:
        return self.width * self.height

    def divide_ceil(self, divisor: int) -> "Size":
        """Return each side divided by `divisor`, rounded up."""
        return Size(-(-self.width // divisor), -(-self.height // divisor))

    def scale_by(self, factor: int) -> "Size":
        return Size(self.width * factor, self.height * factor)

    def round_up(self, multiple: int) -> "Size":
        return self.divide_ceil(multiple).scale_by(multiple)


def get_latent_size(samples: torch.Tensor) -> Size:
    return Size(samples.shape[-1], samples.shape[-2])


def fit_area(size: Size, area: int) -> Size:
    """Scale `size` to `area` like diffusers' `calculate_dimensions`, but never round a side to 0."""
    aspect = size.width / size.height
    width = math.sqrt(area * aspect)
    return Size(*(max(1, round(side / _SIZE_MULTIPLE)) * _SIZE_MULTIPLE for side in (width, width / aspect)))


def matches_aspect(size: Size, other: Size) -> bool:
    """Return True if one scale factor maps `size` to `other`, within the official rounding of each side."""
    tolerance = _SIZE_MULTIPLE // 2
    not_too_tall = (other.width - tolerance) * size.height <= (other.height + tolerance) * size.width
    not_too_wide = (other.height - tolerance) * size.width <= (other.width + tolerance) * size.height
    return not_too_tall and not_too_wide


def check_aspect(size: Size, label: str) -> None:
    if max(size) > MAX_ASPECT * min(size) or min(size) == 0:
        raise ValueError(
            f"{label} is {size}, and the limit on its aspect ratio is {MAX_ASPECT}:1. Make it less narrow."
        )


def check_output_size(size: Size, batch_size: int, tiled: bool = False) -> None:
    if min(size) < MIN_SIDE or max(size) > MAX_SIDE or (size.area > MAX_PIXELS and not tiled):
        area = "" if tiled else ", and the area at most 8192x8192 unless Plumbline Tiles is connected before Encode"
        raise ValueError(
            f"The output would be {size}. Each side must be from {MIN_SIDE} to {MAX_SIDE} pixels{area}. "
            "Choose another output_size."
        )
    check_aspect(size, "The output")
    if not 1 <= batch_size <= MAX_BATCH_PIXELS // size.area:
        raise ValueError(
            f"A batch of {size} holds from 1 to {MAX_BATCH_PIXELS // size.area} images, not {batch_size}. "
            "Change batch_size, and queue the prompt several times for more."
        )


class Placement(NamedTuple):
    """The sizes of an image after resizing, and after then padding it at the right and bottom."""

    resized: Size
    padded: Size
