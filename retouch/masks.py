"""Resizing, bounding boxes and dilation of masks."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..core.masks import read_mask
from ..core.sizes import Size
from .filters import dilate_along_line, get_size, label_components, max_filter

_COMPONENT_GRID_SIZE = 512
_MAX_COMPONENTS = 32


class Box(NamedTuple):
    """A rectangle that can index an image or a plane."""

    rows: slice
    columns: slice

    @classmethod
    def from_corner(cls, left: int, top: int, size: Size) -> "Box":
        return cls(slice(top, top + size.height), slice(left, left + size.width))

    @property
    def size(self) -> Size:
        return Size(self.columns.stop - self.columns.start, self.rows.stop - self.rows.start)

    def union(self, other: "Box") -> "Box":
        """Return the smallest box that contains this box and `other`."""
        return Box(*(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    def overlaps(self, other: "Box") -> bool:
        return all(a.start < b.stop and b.start < a.stop for a, b in zip(self, other, strict=True))


def fit_mask(mask: Tensor, size: Size) -> Tensor:
    """Convert ComfyUI's MASK to a new batch of planes of `size`."""
    masks = read_mask(mask, size)
    return masks if get_size(masks[0]) == size else torch.stack([resize_mask(plane, size) for plane in masks])


def resize_mask(mask: Tensor, size: Size) -> Tensor:
    """Resize `mask` to `size`. Downscaling preserves thin strokes, and upscaling does not extend the nonzero area."""
    if size.area <= mask.numel():
        return F.adaptive_max_pool2d(mask[None], size[::-1])[0]
    return upsample_plane(mask, size).mul_(F.interpolate(mask[None, None], size[::-1], mode="nearest-exact")[0, 0] > 0)


def upsample_plane(plane: Tensor, size: Size) -> Tensor:
    return F.interpolate(plane[None, None], size[::-1], mode="bilinear")[0, 0]


def find_bounding_box(mask: Tensor) -> Box | None:
    """Return the smallest box that contains the nonzero pixels of `mask`, or None if there are none."""
    rows, columns = (mask.amax(axis).nonzero().flatten().tolist() for axis in (1, 0))
    return Box(slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)) if rows else None


def find_scaled_bounding_box(plane: Tensor, size: Size) -> Box | None:
    """Return a box that contains the nonzero pixels of `plane` after upsampling to `size`."""
    if (box := find_bounding_box(plane)) is None:
        return None
    spans = zip(box, plane.shape, size[::-1], strict=True)
    return Box(
        *(slice(max(0, (s.start - 1) * new // old), min(new, (s.stop + 1) * new // old + 1)) for s, old, new in spans)
    )


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Dilate `mask` by `radius`, preserving soft edges. The structuring element is an octagon, within 9% of a disk."""
    if not radius or (box := find_bounding_box(mask)) is None:
        return mask
    box = Box(*(slice(max(0, span.start - radius), span.stop + radius) for span in box))
    diagonal = int(radius * (1 - math.sqrt(0.5)))
    dilated = max_filter(
        dilate_along_line(dilate_along_line(mask[box], diagonal, 1, 1), diagonal, 1, -1), radius - 2 * diagonal
    )
    result = torch.zeros_like(mask)
    result[box] = dilated
    return result


def find_component_boxes(mask: Tensor) -> list[Box]:
    """Return a bounding box per connected component of `mask`. Above _MAX_COMPONENTS, nearby ones are merged."""
    stride = math.ceil(max(mask.shape) / _COMPONENT_GRID_SIZE)
    pooled = F.max_pool2d(mask[None], stride, ceil_mode=True)[0] > 0
    while (labels := label_components(pooled)).max() > _MAX_COMPONENTS:
        stride, pooled = 2 * stride, F.max_pool2d(pooled[None].float(), 2, ceil_mode=True)[0] > 0
    boxes = []
    for rows, columns in ndimage.find_objects(labels.numpy()):
        top, left = rows.start * stride, columns.start * stride
        exact = find_bounding_box(mask[top : rows.stop * stride, left : columns.stop * stride])
        assert exact
        boxes.append(Box.from_corner(left + exact.columns.start, top + exact.rows.start, exact.size))
    return [box for index, box in enumerate(boxes) if box not in boxes[:index]]
