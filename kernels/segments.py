"""A sequence is one segment, or two that meet at `split_index` and are modulated differently."""

from collections.abc import Sequence

from torch import Tensor

PerSegment = Sequence[Tensor] | Tensor  # one (B, 1, C) tensor for each segment


def split_segments(x: Tensor, split_index: int | None) -> list[Tensor]:
    return [x] if split_index is None else [x[:, :split_index], x[:, split_index:]]
