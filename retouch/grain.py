"""Grain matching: measures the noise power spectrum that an edit lacks, and synthesizes it from white noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.sizes import Size
from . import thresholds
from .align import AffineTransform
from .filters import LEVEL, get_size, resample, smoothstep
from .images import compute_clipping, compute_opaque_mask, to_grayscale
from .masks import Box

_TILE_SIZE = 16  # in pixels: small enough to fit between an image's details
_ORIGINAL_TILE_COUNT, _EDIT_TILE_COUNT, _MIN_TILE_COUNT = 1500, 150, 8
_MAX_ROUGHNESS_RATIO = 1.6  # a tile this much rougher than the flattest ones contains detail
_ANISOTROPY_RANGE = (0.17, 0.25)  # of a tile's roughness: grain is below this range, and texture above
_RADIAL_BIN_COUNT = _TILE_SIZE // 2 + 2  # the last bin holds the corners of the spectrum
_TEXTURE_PERIOD = 768  # in pixels, after which the synthesized grain repeats
# Luminance and two chrominance axes, along which sensor noise is nearly independent.
_COLOR_AXES = torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)


@dataclass(frozen=True, eq=False)
class Grain:
    texture: Tensor

    @property
    def strength(self) -> float:
        return float(self.texture.std())

    def add_noise(self, pixels: Tensor, box: Box) -> None:
        """Add grain in place to `pixels`, which lie at `box` in the image.

        Pure black and white get none, as in a photo.
        """
        rows, columns = (torch.arange(span.start, span.stop) % len(self.texture) for span in box)
        headroom = torch.minimum(pixels, 1 - pixels).mul_(1 / (4 * LEVEL)).clamp_(0, 1)
        pixels.addcmul_(self.texture[rows].index_select(1, columns), headroom)


def synthesize_missing_grain(
    original: Tensor, edit: Tensor, transform: AffineTransform, weight: Tensor, masked: bool
) -> Grain | None:
    """Synthesize the grain that `edit` lacks where the low-resolution `weight` is high. The result is deterministic."""
    size = get_size(original)
    if min(size) < _TILE_SIZE or not weight.any():
        return None
    generator = torch.Generator().manual_seed(0)
    (x, y), rgb = transform.window, edit[..., :3].contiguous()
    edit_tiles = torch.stack(
        [
            resample(
                rgb,
                Size(_TILE_SIZE, _TILE_SIZE),
                x.get_subinterval(box.columns, size.width),
                y.get_subinterval(box.rows, size.height),
            )
            for box in _sample_tiles(weight**4, size, _EDIT_TILE_COUNT, generator)
        ]
    )
    # A masked area may be padding or paint, so it is sampled only if little else is available.
    original_tiles = torch.stack(
        [original[box] for box in _sample_tiles(1.002 - masked * weight, size, _ORIGINAL_TILE_COUNT, generator)]
    )
    original_tiles = original_tiles[
        (compute_clipping(original_tiles).mean((1, 2, 3)) < thresholds.MAX_CLIPPED_TILE)
        & compute_opaque_mask(original_tiles).all(2).all(1)
    ][..., :3]
    if len(original_tiles) < _MIN_TILE_COUNT:
        return None
    # Noise depends on brightness, so tiles are weighted by their similarity in brightness to the new content.
    brightness_weight = (
        0.02
        + (-((to_grayscale(original_tiles).mean((1, 2)) - to_grayscale(edit_tiles).median()) / 0.15).square()).exp()
    )
    flat = _find_flat_tiles(original_tiles)
    target_spectrum = _compute_radial_spectrum(original_tiles[flat], brightness_weight[flat]) * _compute_isotropy(
        original_tiles[flat]
    )
    # Higher power at low frequencies is image content, not grain.
    target_spectrum = target_spectrum.minimum(1.5 * target_spectrum[_TILE_SIZE // 5])
    edit_tiles = edit_tiles[_find_flat_tiles(edit_tiles)]
    missing_spectrum = (target_spectrum - _compute_radial_spectrum(edit_tiles, torch.ones(len(edit_tiles)))).relu()

    period = min(_TEXTURE_PERIOD, max(size))
    noise = torch.fft.fft2(torch.randn(period, period, 3, generator=generator), dim=(0, 1))
    texture = (
        torch.fft.ifft2(noise * missing_spectrum.sqrt()[_compute_radial_bins(period)], dim=(0, 1)).real @ _COLOR_AXES
    )
    grain = Grain(texture)
    return grain if thresholds.MIN_GRAIN < grain.strength < thresholds.MAX_GRAIN else None


def _sample_tiles(probabilities: Tensor, size: Size, count: int, generator: torch.Generator) -> list[Box]:
    """Sample `count` tiles of an image of `size`, according to the low-resolution plane `probabilities`."""
    flat_indices = torch.multinomial(probabilities.flatten(), count, replacement=True, generator=generator)
    coordinates = torch.stack(torch.unravel_index(flat_indices, probabilities.shape), dim=1)
    sides = torch.tensor(size[::-1])
    centers = (coordinates + torch.rand(count, 2, generator=generator)) / torch.tensor(probabilities.shape) * sides
    corners = (centers.long() - _TILE_SIZE // 2).clamp(min=0).minimum(sides - _TILE_SIZE)
    return [Box.from_corner(left, top, Size(_TILE_SIZE, _TILE_SIZE)) for top, left in corners.tolist()]


def _find_flat_tiles(tiles: Tensor) -> Tensor:
    """Return a mask of the `tiles` whose roughness is close to the lowest."""
    roughness = sum(tiles.diff(dim=axis).var((1, 2)).sum(-1) for axis in (1, 2))
    assert isinstance(roughness, Tensor)
    return roughness <= _MAX_ROUGHNESS_RATIO * roughness.quantile(0.05)


def _compute_isotropy(tiles: Tensor) -> Tensor:
    """Return 1 for isotropic grain, and 0 for directional texture (fur, grass, cloth), which can fill an image."""

    def compute_imbalance(first: Tensor, second: Tensor) -> Tensor:
        first_variance, second_variance = first.var((1, 2)), second.var((1, 2))
        return (first_variance - second_variance) / (first_variance + second_variance + 1e-12)

    plane = to_grayscale(tiles)
    axial = compute_imbalance(plane.diff(dim=1), plane.diff(dim=2))
    diagonal = compute_imbalance(plane[:, 1:, 1:] - plane[:, :-1, :-1], plane[:, 1:, :-1] - plane[:, :-1, 1:])
    return 1 - smoothstep(
        (torch.hypot(axial, diagonal).median() - _ANISOTROPY_RANGE[0]) / (_ANISOTROPY_RANGE[1] - _ANISOTROPY_RANGE[0])
    )


def _compute_radial_spectrum(tiles: Tensor, weight: Tensor) -> Tensor:
    """Return the mean power of `tiles` in each radial frequency bin, for each color axis."""
    ramp = torch.linspace(-1, 1, _TILE_SIZE)
    tiles = tiles @ _COLOR_AXES.T
    # Remove the mean and linear trends.
    for basis in (torch.ones(_TILE_SIZE, 1, 1), ramp[:, None, None], ramp[:, None]):
        tiles = tiles - basis * (tiles * basis).mean((1, 2), keepdim=True) / basis.square().mean()
    taper = torch.hann_window(_TILE_SIZE + 2, periodic=False)[1:-1]
    window = taper.outer(taper)
    power = torch.fft.fft2(tiles * window[..., None], dim=(1, 2)).abs().square() / window.square().sum()
    power = torch.einsum("tyxc,t->yxc", power, weight / weight.sum())
    bins = _compute_radial_bins(_TILE_SIZE)
    return torch.stack([power[bins == bin_index].mean(0) * (bin_index > 0) for bin_index in range(_RADIAL_BIN_COUNT)])


def _compute_radial_bins(side: int) -> Tensor:
    frequencies = torch.fft.fftfreq(side)
    return (torch.hypot(frequencies[:, None], frequencies) * _TILE_SIZE).round().long().clamp(max=_RADIAL_BIN_COUNT - 1)
