"""`crop` and `blend` on ComfyUI's lists. The nodes between them run once per item, so each crop is edited alone."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .blend import blend_edits
from .crop import CropRegion


def split_by_part(crops: Tensor, masks: Tensor, region: CropRegion) -> tuple[list[Tensor], list[Tensor], CropRegion]:
    """Split the outputs of `crop` into one batch per part of `region`."""
    return list(crops.chunk(len(region.parts))), list(masks.chunk(len(region.parts))), region


def blend_lists(
    originals: Sequence[Tensor],
    edits: Sequence[Tensor],
    regions: Sequence[CropRegion | None],
    masks: Sequence[Tensor | None],
    *options: Sequence[object],
) -> tuple[list[Any], ...]:
    """Map `blend` over one list per argument. As in ComfyUI, a shorter list repeats its last item."""
    lists = originals, _concatenate_parts(edits, regions), regions, _concatenate_parts(masks, regions), *options
    calls: list[list[Any]] = [
        [items[min(index, len(items) - 1)] for items in lists] for index in range(max(map(len, lists)))
    ]
    return tuple(map(list, zip(*[blend_edits(*arguments) for arguments in calls], strict=True)))


def _concatenate_parts(batches: Sequence[Any], regions: Sequence[CropRegion | None]) -> Sequence[Any]:
    """Return one batch per region if `batches` has one per part, and otherwise `batches` itself."""
    part_counts = [len(region.parts) for region in regions if region]
    if not len(batches) == sum(part_counts) > len(part_counts):
        return batches
    remaining = iter(batches)
    return [torch.cat(list(islice(remaining, count))) for count in part_counts]
