"""VAE decoding of a latent to an image of the requested size."""

import numpy as np
import torch
from comfy.sd import VAE
from scipy import ndimage

from ..conditioning.encoders import check_vae
from ..conditioning.images import get_image_size
from ..conditioning.latent import (
    Latent,
    check_samples,
    infer_geometry,
    iterate_with_progress,
    read_geometry,
    read_tiling,
)
from ..core.tiling import TileGrid
from ..models.common.vae import decode_images, get_wrapped_axes
from ..utils.messages import log_info, log_warning

ALPHA_RULES = ("auto", "keep", "over_white", "drop")

_OPAQUE_THRESHOLD = 0.9  # opaque pixels decode to an alpha of about 1, and tinted glass to much less
_TRANSPARENT_FRACTION = 0.01
_MIN_AREA_TRANSPARENCY = 12  # the sum of 1 - alpha over a connected area; less is decoding noise


def decode_latent(latent: Latent, vae: VAE, alpha: str = "auto") -> tuple[torch.Tensor, torch.Tensor]:
    """Return the decoded image, and a mask that is 1 where the image is transparent."""
    samples, geometry = latent["samples"], read_geometry(latent)
    check_samples(samples)
    if geometry:
        check_vae(vae, geometry.family)
        samples = geometry.family.select_output_frames(samples, geometry.frame_count)
    elif samples.shape[1] != vae.latent_channels:
        raise ValueError("This VAE does not match the latent. Connect the VAE that was loaded with the model.")
    if samples.ndim == 5 and vae.latent_dim == 2:  # joint targets: each is an image
        samples = samples.transpose(1, 2).flatten(0, 1)
    if is_layered := samples.ndim == 5 and vae.output_channels == 4:  # each frame is a separate image
        samples = samples.transpose(1, 2).flatten(0, 1)[:, :, None]
    if geometry:
        pixels = _decode_tiles(TileGrid(infer_geometry(geometry.family, latent), read_tiling(latent)), vae, samples)
    else:
        pixels = decode_images(vae, samples)
    if not pixels.sum().isfinite():  # unlike an elementwise test, the sum allocates no full-size tensor
        raise FloatingPointError(
            "Decoding gave NaN or infinite values, so the image would be black: the VAE overflowed. Start ComfyUI with "
            "--fp32-vae."
        )
    color = pixels[..., :3]
    opacity = pixels[..., 3:] if pixels.shape[-1] == 4 else pixels.new_ones(()).expand_as(pixels[..., :1])
    if alpha == "auto":
        alpha = "keep" if is_layered or any(map(_has_transparency, opacity[..., 0])) else "drop"
    if alpha == "keep":
        color = pixels if pixels.shape[-1] == 4 else torch.cat([color, opacity], dim=-1)
    elif alpha == "over_white":
        color = color * opacity + (1 - opacity)
    log_info(f"{get_image_size(color[0])}, {'RGBA' if alpha == 'keep' else 'RGB'}")
    return color.contiguous(), 1 - opacity[..., 0]


def _has_transparency(opacity_HW: torch.Tensor) -> bool:
    """Return True if a connected area is transparent, or if over `_TRANSPARENT_FRACTION` of all pixels are."""
    is_transparent = opacity_HW < _OPAQUE_THRESHOLD
    if not (pixel_count := int(is_transparent.count_nonzero())):
        return False
    if pixel_count > _TRANSPARENT_FRACTION * opacity_HW.numel():
        return True
    mask = is_transparent.cpu().numpy()
    labels, _ = ndimage.label(mask, structure=np.ones((3, 3)))
    area_transparency = np.bincount(labels[mask], 1 - opacity_HW[is_transparent].cpu().numpy())
    return bool(area_transparency.max() >= _MIN_AREA_TRANSPARENCY)


def _decode_tiles(grid: TileGrid, vae: VAE, samples: torch.Tensor) -> torch.Tensor:
    """Decode `samples` per tile and crop to the output size. On out of memory, ComfyUI retries with smaller tiles."""
    wrap_y, wrap_x = get_wrapped_axes(vae)
    if wrap_y or wrap_x:  # the VAE would wrap each tile around its own edges
        grid = TileGrid(grid.geometry, None)
    output, padded = grid.geometry.output_size, grid.geometry.latent_size.scale_by(grid.geometry.family.vae_scale)
    if (wrap_x and output.width != padded.width) or (wrap_y and output.height != padded.height):
        log_warning(
            f"The {padded} seamless image is cropped to {output}, so it does not tile. Set the size to {padded}."
        )
    geometry = grid.geometry
    parts = (decode_images(vae, tile.crop_tensor(samples)) for tile in iterate_with_progress(grid.tiles))
    # channels_last is the memory layout of an IMAGE, which avoids a copy.
    planes = grid.merge_tiles((part.movedim(-1, 1) for part in parts), torch.channels_last)
    width, height = geometry.output_size.scale_by(
        max(1, planes.shape[-1] // (geometry.latent_size.width * geometry.family.vae_scale))
    )
    return planes[..., :height, :width].movedim(1, -1)
