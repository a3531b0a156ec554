"""The gated residual connection."""

import torch
from torch import Tensor

from .dispatch import Operator, can_overwrite
from .segments import PerSegment, split_segments


@Operator
def gated_residual(x: Tensor, update: Tensor, gates: PerSegment, split_index: int | None = None) -> Tensor:
    """Return `x + gate * update`. It may overwrite `update`, but not `x`, which a third-party patch may still hold."""
    segments = zip(split_segments(x, split_index), split_segments(update, split_index), strict=True)
    outputs = [
        torch.addcmul(residual, segment, gates[index], out=segment if can_overwrite() else None)
        for index, (residual, segment) in enumerate(segments)
    ]
    return update if can_overwrite() else torch.cat(outputs, dim=1)
