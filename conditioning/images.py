"""Resizing of images and masks as in the official pipelines, and padding to the family's size multiple."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..cache.digest import hash_tensors
from ..core.geometry import LatentGeometry
from ..core.sizes import Placement, Size

_LARGE_PIXELS = 4096**2
_STRIP_PIXELS = 1024**2
_LANCZOS_RADIUS = 4  # in pixels: three lobes, plus one for rounding


class SourceImage:
    """One image of an IMAGE batch. It is identified by a content hash, because nodes may modify a tensor in place."""

    def __init__(self, image_HWC: torch.Tensor) -> None:
        self.pixels, self.size = image_HWC, get_image_size(image_HWC)

    @cached_property
    def digest(self) -> bytes:
        return hash_tensors(self.pixels)

    def resize_lazily(self, placement: Placement) -> "ResizedImage":
        return ResizedImage(self, placement)

    def crop_to_tile(self, geometry: LatentGeometry) -> "SourceImage":
        """Return the region of the tile `geometry`, at the tile's size. The image must align with the output."""
        return SourceImage(to_image_tensor(_resize_tile_region(self.pixels, geometry))[0]) if geometry.parent else self

    def fit_to_geometry(self, geometry: LatentGeometry) -> "ResizedImage":
        return self.crop_to_tile(geometry).resize_lazily(geometry.placement)


@dataclass
class ResizedImage:
    """An image at an encoder's input size. It is resized lazily, so a cache hit skips the resize."""

    source: SourceImage
    placement: Placement

    @property
    def cache_key(self) -> Hashable:
        return self.source.digest, self.placement

    @cached_property
    def image(self) -> Image.Image:
        return resize_and_pad(self.source.pixels, self.placement)


def get_image_size(image_HWC: torch.Tensor) -> Size:
    return Size(image_HWC.shape[1], image_HWC.shape[0])


def resize_and_pad(image_HWC: torch.Tensor, placement: Placement) -> Image.Image:
    """Resize with Lanczos, then pad the right and bottom by replicating the edge."""
    return _pad_image(_resize_image(image_HWC, placement.resized), placement.padded)


def _pad_image(image: Image.Image, size: Size) -> Image.Image:
    right, bottom = np.subtract(size, image.size)
    return Image.fromarray(np.pad(np.asarray(image), [(0, bottom), (0, right), (0, 0)], mode="edge"))


def _resize_tile_region(image_HWC: torch.Tensor, tile: LatentGeometry) -> Image.Image:
    """Return the region `tile` of the image resized to the whole output, reading only the source pixels needed."""
    output = np.array(tile.root.output_size)
    start = np.minimum(np.multiply(tile.offset, tile.family.vae_scale), output - 1)
    stop, scale = np.minimum(start + tile.padded_size, output), get_image_size(image_HWC) / output
    radius = _LANCZOS_RADIUS * np.maximum(scale, 1) * (scale != 1)
    first, last = np.maximum(start * scale - radius, 0).astype(int), np.ceil(stop * scale + radius).astype(int)
    source = _to_pil_image(image_HWC[first[1] : last[1], first[0] : last[0]])
    box = np.concatenate([start * scale - first, np.minimum(stop * scale - first, source.size)])
    return _pad_image(
        source.resize(Size(*(stop - start).tolist()), Image.Resampling.LANCZOS, tuple(box)), tile.padded_size
    )


def _to_pil_image(image_HWC: torch.Tensor) -> Image.Image:
    levels = image_HWC.float().mul(255).round_().clamp_(0, 255).byte().cpu()
    return Image.fromarray(levels.expand(-1, -1, max(3, levels.shape[-1])).numpy())


def _resize_image(image_HWC: torch.Tensor, size: Size) -> Image.Image:
    """Resize with Lanczos. The horizontal pass runs in strips, so that a large image is never copied whole."""
    width, height = get_image_size(image_HWC)
    strip_width = size.width if width * height > _LARGE_PIXELS else width
    mode = "RGBA" if image_HWC.shape[-1] == 4 else "RGB"
    working_mode = mode if size == (width, height) else mode.replace("A", "a")  # Pillow filters premultiplied
    intermediate = Image.new(working_mode, (strip_width, height))
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = _to_pil_image(image_HWC[top : top + rows]).convert(working_mode)
        intermediate.paste(strip.resize((strip_width, strip.height), Image.Resampling.LANCZOS), (0, top))
    return intermediate.resize(size, Image.Resampling.LANCZOS).convert(mode)


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to RGB or RGBA. If `mode` has no alpha, composite the image over white."""
    if "A" in mode or "A" not in image.mode:
        return image.convert(mode)
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def to_image_tensor(image: Image.Image) -> torch.Tensor:
    """Convert `image` to a ComfyUI IMAGE tensor, (1, H, W, C) in [0, 1]."""
    return torch.from_numpy(np.array(image))[None] / 255


def downsample_mask(mask_BHW: torch.Tensor, placement: Placement, vae_scale: int) -> torch.Tensor:
    """Max-pool `mask_BHW` to the latent size, so that no edge moves inward and no thin stroke is lost."""
    resized = F.adaptive_max_pool2d(mask_BHW[:, None].float(), placement.resized[::-1])
    right, bottom = np.subtract(placement.padded, placement.resized).tolist()
    return F.max_pool2d(F.pad(resized, (0, right, 0, bottom), mode="replicate"), vae_scale).clamp_(0, 1)
