"""Pads an image for outpainting."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.sizes import Size
from ..utils.messages import log_info

ASPECTS = ("16:9", "9:16", "1:1", "4:3", "3:4", "3:2", "2:3", "5:4", "4:5", "2:1", "21:9", "none")
# The padding on the left and at the top, in halves of the added width and height.
ANCHORS = {
    "center": (1, 1),
    "left": (0, 1),
    "right": (2, 1),
    "top": (1, 0),
    "bottom": (1, 2),
    "top_left": (0, 0),
    "top_right": (2, 0),
    "bottom_left": (0, 2),
    "bottom_right": (2, 2),
}
MAX_MARGIN = 16384

_MAX_MEGAPIXELS = 200
_PADDING_GRAY = 128 / 255  # #808080, which outpainting LoRAs are trained to replace


class Margins(NamedTuple):
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    def pad_size(self, size: Size) -> Size:
        return Size(self.left + size.width + self.right, self.top + size.height + self.bottom)


def compute_margins(size: Size, aspect: str, anchor: str, min_margins: Margins) -> Margins:
    """Return `min_margins` plus the smallest padding that gives `aspect`, to the nearest pixel."""
    if aspect == "none":
        return min_margins
    width, height = min_margins.pad_size(size)
    aspect_width, aspect_height = map(int, aspect.split(":"))
    extra_width = round(height * aspect_width / aspect_height) - width
    extra_height = round(width * aspect_height / aspect_width) - height
    extra_width, extra_height = (max(extra_width, 0), max(extra_height, 0)) if extra_width and extra_height else (0, 0)
    left, top = (
        added * halves // 2 for added, halves in zip((extra_width, extra_height), ANCHORS[anchor], strict=True)
    )
    return Margins(
        min_margins.left + left,
        min_margins.top + top,
        min_margins.right + extra_width - left,
        min_margins.bottom + extra_height - top,
    )


def extend_images(images: Tensor, aspect: str, anchor: str, min_margins: Margins) -> tuple[Tensor, Tensor]:
    """Return the RGB or RGBA `images` padded with opaque gray, and a MASK of the padding."""
    batch_size, height, width, channels = images.shape
    size = Size(width, height)
    margins = compute_margins(size, aspect, anchor, min_margins)
    extended_size = margins.pad_size(size)
    if extended_size == size:
        raise ValueError(f"Nothing would be added to the {size} image. Choose another aspect, or set a margin above 0.")
    if batch_size * extended_size.area > _MAX_MEGAPIXELS * 10**6:
        raise ValueError(
            f"A batch of {batch_size} at {extended_size} would be over {_MAX_MEGAPIXELS} megapixels. "
            "Use smaller margins, or scale the image down first."
        )
    log_info(f"{size} at ({margins.left}, {margins.top}) of {extended_size}")
    extended = torch.full((batch_size, extended_size.height, extended_size.width, channels), _PADDING_GRAY)
    extended[..., 3:] = 1
    mask = torch.ones(extended.shape[:3])
    rows, columns = slice(margins.top, margins.top + height), slice(margins.left, margins.left + width)
    extended[:, rows, columns], mask[:, rows, columns] = images, 0
    return extended, mask
