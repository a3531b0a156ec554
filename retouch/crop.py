"""Crops the area around a mask, and resizes it to a resolution that the models support."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.sizes import MAX_BATCH_PIXELS, Size, fit_area
from ..utils.messages import log_info
from . import masks
from .filters import get_size
from .images import check_batch_size, get_image_size, resample_image, to_color_batch
from .masks import Box

MEGAPIXEL = 1024**2
MAX_MEGAPIXELS = 16
MAX_CONTEXT = 100
MAX_GROW = 1024
MAX_PARTS = 8
PARTS_CHOICES = ("together", "separate")

_MAX_ASPECT = 3  # the models saw few narrower images in training
_MAX_UPSCALE = 8  # above it, the crop is too blurred for the model
_MIN_SPLIT_GAIN = 3  # each crop costs a sampling run, so splitting must reduce the cropped area by this factor
_SAMPLES_PER_SIDE = 64  # of the pixel grid that identifies an original
_MIN_MATCHING_SAMPLES = 0.25  # a fraction, since an earlier Blend may have changed the other pixels


@dataclass(frozen=True, eq=False)
class CropPart:
    """The position and masks of one crop in the original."""

    original_size: Size
    box: Box
    masks: Tensor  # cropped to `box`, at the original's resolution

    def clear_crop_border(self, inside: Tensor) -> Tensor:
        """Return `inside` without the border pixels where the crop cuts the original, so that they are feathered."""
        inside = inside.clone()
        for lines, span, side in zip((inside, inside.T), self.box, self.original_size[::-1], strict=True):
            lines[0] &= span.start == 0
            lines[-1] &= span.stop == side
        return inside


@dataclass(frozen=True, eq=False)
class CropRegion:
    """The positions of all crops. Their batch is part-major: the first part of every original, then the second."""

    original_size: Size
    crop_size: Size
    parts: tuple[CropPart, ...]
    samples: Tensor  # a pixel grid of each original

    def build_crop_masks(self) -> Tensor:
        return torch.stack([masks.resize_mask(mask, self.crop_size) for part in self.parts for mask in part.masks])

    def validate_originals(self, originals: Tensor) -> None:
        hint = "Connect the image that Plumbline Crop was given to original."
        if (size := get_size(originals[0])) != self.original_size:
            raise ValueError(
                f"The region is from another image: that was {self.original_size}, and this is {size}. {hint}"
            )
        if not all(
            any(_is_same_image(expected, _sample_grid(original)) for expected in self.samples) for original in originals
        ):
            raise ValueError(f"The region is from another image of the same size. {hint}")


def crop_image(
    image: Tensor,
    mask: Tensor,
    context: float = 1.0,
    megapixels: float = 1.0,
    grow: int = 0,
    parts: str = "separate",
    check_interrupt: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor, CropRegion]:
    """Return the crops, their masks and their region.

    A batch of masks shares one box, so that the crops have one size.
    """
    if not (0 <= context <= MAX_CONTEXT and 0 < megapixels <= MAX_MEGAPIXELS):
        raise ValueError(f"context must be from 0 to {MAX_CONTEXT}, and megapixels above 0 and up to {MAX_MEGAPIXELS}.")
    if not 0 <= grow <= MAX_GROW or parts not in PARTS_CHOICES:
        raise ValueError(f"grow must be from 0 to {MAX_GROW}, and parts {' or '.join(PARTS_CHOICES)}.")
    original_size, area = get_image_size(image, "image"), round(megapixels * MEGAPIXEL)
    counts = len(image), math.prod(mask.shape[:-2])
    if counts[0] != counts[1] and 1 not in counts:
        raise ValueError(f"There are {counts[1]} masks for {counts[0]} images. Connect one mask, or one per image.")
    check_batch_size(max(counts), original_size)
    _check_crop_count(max(counts), area)

    originals, planes = to_color_batch(image, "image"), masks.fit_mask(mask, original_size)
    if grow:
        planes = torch.stack([masks.dilate_mask(plane, grow) for plane in planes])
    mask_box = masks.find_bounding_box(planes.amax(0))
    assert mask_box, "fit_mask rejects an empty mask"
    groups = _group_components(planes[0], context, area) if parts == "separate" and len(planes) == 1 else [mask_box]
    _check_crop_count(max(counts) * len(groups), area)
    boxes, size = compute_crop_boxes(groups, original_size, context, area)
    for box in boxes:
        log_info(f"{box.size} at ({box.columns.start}, {box.rows.start}) of {original_size}, as {size}")

    crop_parts = tuple(
        CropPart(original_size, box, _extract_group_masks(planes, group, box))
        for group, box in zip(groups, boxes, strict=True)
    )
    region = CropRegion(
        original_size, size, crop_parts, torch.stack([_sample_grid(original) for original in originals])
    )
    crops = originals.new_empty(len(originals) * len(boxes), size.height, size.width, originals.shape[-1])
    for target, (box, original) in zip(crops, itertools.product(boxes, originals), strict=True):
        check_interrupt()
        target.copy_(resample_image(original[box], size))
    return (
        crops.repeat(len(planes), 1, 1, 1) if len(planes) > len(originals) else crops,
        region.build_crop_masks(),
        region,
    )


def _check_crop_count(count: int, area: int) -> None:
    if count > (max_count := MAX_BATCH_PIXELS // area):
        raise ValueError(
            f"At most {max_count} crops of {area / MEGAPIXEL:.3g} megapixels are made at once, not {count}. "
            "Lower megapixels, or use a smaller batch."
        )


def compute_crop_box(mask_box: Box, original_size: Size, context: float, area: int) -> tuple[Box, Size]:
    """Return the crop box around `mask_box`, and the size of about `area` pixels to which it is resized."""
    padded_size = _add_context(mask_box, original_size, context, area)
    size = fit_area(padded_size, area)
    return _position_box(mask_box, padded_size, size, original_size), size


def compute_crop_boxes(groups: list[Box], original_size: Size, context: float, area: int) -> tuple[list[Box], Size]:
    """Return a crop box for each of `groups`, and their common output size."""
    if len(groups) == 1:
        box, size = compute_crop_box(groups[0], original_size, context, area)
        return [box], size
    padded_sizes = [_add_context(group, original_size, context, area) for group in groups]
    aspect = statistics.geometric_mean(width / height for width, height in padded_sizes)
    # Limit the aspect ratio so that every box fits inside the original.
    aspect = min(
        max(aspect, *(padded_size.width / original_size.height for padded_size in padded_sizes)),
        *(original_size.width / h for _, h in padded_sizes),
    )
    size = fit_area(Size(round(10_000 * aspect), 10_000), area)
    return [
        _position_box(group, padded_size, size, original_size)
        for group, padded_size in zip(groups, padded_sizes, strict=True)
    ], size


def _add_context(mask_box: Box, original_size: Size, context: float, area: int) -> Size:
    padded_size = _clamp_size(original_size, *(side * (1 + context) for side in mask_box.size))
    shortest = max(max(padded_size) / _MAX_ASPECT, math.sqrt(area) / _MAX_UPSCALE)
    return _clamp_size(original_size, *(max(side, shortest) for side in padded_size))


def _position_box(mask_box: Box, padded_size: Size, shape: Size, original_size: Size) -> Box:
    """Return a box with the aspect ratio of `shape` around `mask_box`.

    At the image border it is shifted, not clipped.
    """
    scale = max(padded_size.width / shape.width, padded_size.height / shape.height)
    box_size = _clamp_size(original_size, shape.width * scale, shape.height * scale)
    left, top = (
        min(max((span.start + span.stop - side) // 2, 0), limit - side)
        for span, side, limit in zip((mask_box.columns, mask_box.rows), box_size, original_size, strict=True)
    )
    return Box.from_corner(left, top, box_size)


def _clamp_size(original_size: Size, width: float, height: float) -> Size:
    return Size(min(round(width), original_size.width), min(round(height), original_size.height))


def _group_components(mask: Tensor, context: float, area: int) -> list[Box]:
    """Merge the connected components of `mask` into disjoint boxes, each of which justifies a separate crop."""
    original_size, groups = get_size(mask), masks.find_component_boxes(mask)

    def compute_crop_area(box: Box) -> int:
        return _add_context(box, original_size, context, area).area

    def compute_merge_cost(pair: tuple[Box, Box]) -> float:
        """Return the area of one crop of both boxes, divided by the total area of separate crops."""
        first, second = pair
        merged_area = compute_crop_area(first.union(second))
        # A crop of at most `area` pixels needs no downscaling, so splitting it gains nothing.
        if first.overlaps(second) or merged_area <= min(area, original_size.area / 2):
            return 0
        return merged_area / (compute_crop_area(first) + compute_crop_area(second))

    while len(groups) > 1:
        first, second = min(itertools.combinations(groups, 2), key=compute_merge_cost)
        if compute_merge_cost((first, second)) > _MIN_SPLIT_GAIN and len(groups) <= MAX_PARTS:
            break
        groups = [first.union(second) if group == first else group for group in groups if group != second]
    return groups


def _extract_group_masks(planes: Tensor, group: Box, box: Box) -> Tensor:
    """Return `planes` cropped to `box`, and zero outside `group`."""
    result = planes.new_zeros(len(planes), *box.size[::-1])
    relative_box = Box.from_corner(
        group.columns.start - box.columns.start, group.rows.start - box.rows.start, group.size
    )
    result[:, relative_box.rows, relative_box.columns] = planes[:, group.rows, group.columns]
    return result


def _sample_grid(image: Tensor) -> Tensor:
    rows, columns = (torch.linspace(0, side - 1, _SAMPLES_PER_SIDE).long() for side in image.shape[:2])
    return image[rows[:, None], columns, :3]


def _is_same_image(expected: Tensor, actual: Tensor) -> bool:
    """Compare two sample grids. The median color is excluded, since any two images on white share most pixels."""

    def find_differences(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs().amax(-1) > 1 / 255

    informative = find_differences(expected, expected.flatten(0, 1).median(0).values)
    same = ~find_differences(expected, actual)
    return bool((same[informative] if informative.any() else same).float().mean() >= _MIN_MATCHING_SAMPLES)
