"""Adaptive layer normalization."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from comfy.quant_ops import ck
from torch import Tensor

from .dispatch import Operator, can_fuse, can_fuse_inplace, can_overwrite
from .segments import PerSegment, split_segments

_EPS = 1e-6
_MIN_GROUP_SIZE = 8  # tokens. Below this, expanding the modulation costs what the fused kernel saves.


@Operator
def modulated_layer_norm(
    x: Tensor, scales: PerSegment, shifts: PerSegment | None = None, split_index: int | None = None
) -> Tensor:
    """Return `layer_norm(x) * (1 + scale) + shift`, with one scale and shift for each segment."""
    normalized = F.layer_norm(x, x.shape[-1:], eps=_EPS)
    segments = split_segments(normalized, split_index)
    for index, segment in enumerate(segments):
        out = segment if can_overwrite() else None
        if shifts is None:
            segments[index] = torch.mul(segment, 1 + scales[index], out=out)
        else:
            segments[index] = torch.addcmul(shifts[index], segment, 1 + scales[index], out=out)
    return normalized if can_overwrite() else torch.cat(segments, dim=1)


@modulated_layer_norm.register(lambda x, scales, shifts=None, split_index=None: split_index is None and can_fuse(x))
def _adaln(x: Tensor, scales: PerSegment, shifts: PerSegment | None = None, split_index: int | None = None) -> Tensor:
    shift = torch.zeros_like(scales[0]) if shifts is None else shifts[0]
    return ck.adaln(x, scales[0].contiguous(), shift.contiguous(), _EPS)


def _supports_groups(x: Tensor, scales: object, shifts: object = None, split_index: int | None = None) -> bool:
    return split_index is not None and can_fuse_inplace(x) and math.gcd(split_index, x.shape[1]) >= _MIN_GROUP_SIZE


@modulated_layer_norm.register(_supports_groups)
def _grouped_adaln(
    x: Tensor, scales: PerSegment, shifts: PerSegment | None = None, split_index: int | None = None
) -> Tensor:
    """Divide both segments into equal groups of tokens, for each of which the kernel takes one modulation."""
    assert split_index is not None
    size = math.gcd(split_index, x.shape[1])
    counts = split_index // size, (x.shape[1] - split_index) // size
    scales = [_expand_to_groups(scales, counts, len(x))]
    shifts = None if shifts is None else [_expand_to_groups(shifts, counts, len(x))]
    return _adaln(x.unflatten(1, (-1, size)), scales, shifts).flatten(1, 2)


def _expand_to_groups(values: PerSegment, group_counts: Sequence[int], batch_size: int) -> Tensor:
    expanded = [values[index].expand(batch_size, count, -1) for index, count in enumerate(group_counts)]
    return torch.cat(expanded, dim=1)[:, :, None]
