"""Partitioning of a large latent into the fewest equal, overlapping tiles."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from .geometry import LatentGeometry
from .sizes import Size, fit_area

MAX_TILES = 1024

_MAX_SIDE_RATIO = 1.5  # relative to the tile size, so that tiles have aspect ratios that the models were trained on


class TilingConfig(NamedTuple):
    """The inputs of Plumbline Tiles, in pixels."""

    size: int  # a tile has at most the area of a square with this side
    overlap: int  # the minimum overlap


class _TileAxis(NamedTuple):
    """The tiles along one axis of an image, in pixels."""

    starts: tuple[int, ...]
    length: int

    @classmethod
    def from_tile_count(cls, side: int, count: int, overlap: int, step: int) -> "_TileAxis":
        """Space `count` tiles evenly along `side`. `side` and `overlap` are in units of `step` pixels."""
        length = math.ceil((side + (count - 1) * overlap) / count)
        return cls(tuple(index * (side - length) // max(count - 1, 1) * step for index in range(count)), length * step)

    @property
    def period(self) -> int:
        """The smallest index distance at which tiles never overlap."""
        return max(sum(start <= other < start + self.length for other in self.starts) for start in self.starts)

    def compute_weights(self, start: int, stride: float) -> Tensor:
        """Return the blend weights of the tile at `start`, one per `stride` pixels. All tiles' weights sum to 1."""
        starts = torch.tensor(self.starts, dtype=torch.float64)[:, None]
        positions = start + (torch.arange(round(self.length / stride), dtype=torch.float64) + 0.5) * stride
        windows = ((starts <= positions) & (positions < starts + self.length)).double()
        for index, (first, second) in enumerate(pairwise(self.starts)):
            progress = ((positions - second) / (first + self.length - second)).clamp(0, 1)
            windows[index] *= (progress * math.pi / 2).cos().square()
            windows[index + 1] *= (progress * math.pi / 2).sin().square()
        return (windows[self.starts.index(start)] / windows.sum(0)).float()


class TileGrid:
    """The tiles of a geometry. If `tiling` is None or one tile suffices, the geometry itself is the only tile."""

    def __init__(self, geometry: LatentGeometry, tiling: TilingConfig | None) -> None:
        self.geometry, vae_scale = geometry, geometry.family.vae_scale
        self._x_axis, self._y_axis = _choose_axes(geometry, tiling)
        self.counts = Size(len(self._x_axis.starts), len(self._y_axis.starts))
        self.tile_size = Size(self._x_axis.length, self._y_axis.length)
        if self.counts.area > MAX_TILES:
            raise ValueError(
                f"{geometry.output_size} would take {self.counts.area:,} tiles, and the limit is {MAX_TILES:,}. "
                "Raise tile_size, or lower overlap."
            )
        offsets = [
            (left // vae_scale, top // vae_scale) for top, left in product(self._y_axis.starts, self._x_axis.starts)
        ]
        self.tiles = [self._build_tile(offset) for offset in offsets] if offsets[1:] else [geometry]

    def __str__(self) -> str:
        return f"{self.counts.area} tiles of {self.tile_size}"

    @property
    def waves(self) -> list[list[LatentGeometry]]:
        """All tiles, grouped so that no two in a group overlap."""
        waves, x_period, y_period = defaultdict(list), self._x_axis.period, self._y_axis.period
        for index, tile in enumerate(self.tiles):
            row, column = divmod(index, self.counts.width)
            waves[row % y_period, column % x_period].append(tile)
        return list(waves.values())

    def compute_weights(self, tile: LatentGeometry, scale: int = 1) -> Tensor:
        """Return the blend weights of `tile`, with `scale` values per latent pixel side. They fade across overlaps."""
        (left, top), vae_scale, (width, height) = tile.offset, tile.family.vae_scale, tile.latent_size.scale_by(scale)
        y_weights = self._y_axis.compute_weights(top * vae_scale, vae_scale / scale)
        x_weights = self._x_axis.compute_weights(left * vae_scale, vae_scale / scale)
        return y_weights[:height, None] * x_weights[:width]

    def merge_tiles(
        self, parts: Iterable[Tensor], memory_format: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        """Blend `parts`, one (..., H, W) tensor per tile, into a full-size tensor. `parts` is consumed lazily."""
        merged = torch.empty(0)
        for tile, part in zip(self.tiles, parts, strict=True):
            if tile is self.geometry:
                return part
            scale = part.shape[-1] // tile.latent_size.width
            if not merged.numel():
                shape = *part.shape[:-2], *self.geometry.latent_size.scale_by(scale)[::-1]
                merged = torch.empty(shape, memory_format=memory_format).zero_()
            tile.crop_tensor(merged, scale).addcmul_(part.cpu(), self.compute_weights(tile, scale))
        return merged

    def _build_tile(self, offset: tuple[int, int]) -> LatentGeometry:
        """Return the tile at `offset`.

        Another node's latent size may not be a multiple of the patch size, which leaves the last tiles one latent pixel
        short.
        """
        parent, full_size = self.geometry, self.tile_size.divide_ceil(self.geometry.family.vae_scale)
        latent_size = Size(
            *(min(side, end - start) for side, end, start in zip(full_size, parent.latent_size, offset, strict=True))
        )
        return replace(parent, latent_size=latent_size, output_size=self.tile_size, parent=parent, offset=offset)


def count_tile_tokens(geometry: LatentGeometry, tiling: TilingConfig | None) -> int:
    """Return the number of image tokens in one forward pass, which determines the schedule's shift."""
    return TileGrid(geometry, tiling).tiles[0].token_count


def _choose_axes(geometry: LatentGeometry, tiling: TilingConfig | None) -> tuple[_TileAxis, _TileAxis]:
    """Return the x and y axes that minimize the tile count, then the tile area, then the tile perimeter."""
    padded, output, step = geometry.padded_size, geometry.output_size, geometry.family.size_multiple
    # The official pipelines round each side, so their size for an area may slightly exceed that area.
    if tiling is None or output.area <= max(tiling.size**2, fit_area(output, tiling.size**2).area):
        return _TileAxis((0,), padded.width), _TileAxis((0,), padded.height)
    (width, height), size = padded.divide_ceil(step), tiling.size / step
    overlap, max_side = min(math.ceil(tiling.overlap / step), int(size) // 2), int(_MAX_SIDE_RATIO * size)

    def build_axis(side: int, max_length: int) -> _TileAxis:
        return _TileAxis.from_tile_count(
            side, 1 if side <= max_length else math.ceil((side - overlap) / (max_length - overlap)), overlap, step
        )

    def compute_cost(axes: tuple[_TileAxis, _TileAxis]) -> tuple[int, int, int]:
        x_axis, y_axis = axes
        return len(x_axis.starts) * len(y_axis.starts), x_axis.length * y_axis.length, x_axis.length + y_axis.length

    x_axes = (build_axis(width, max_length) for max_length in range(overlap + 1, max_side + 1))
    height_limits = ((x_axis, min(int(size**2 * step) // x_axis.length, max_side)) for x_axis in x_axes)
    return min(
        ((x_axis, build_axis(height, max_length)) for x_axis, max_length in height_limits if max_length > overlap),
        key=compute_cost,
    )
