"""The initial LATENT. It stores its geometry, because its shape does not determine the requested output size."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from comfy.sd import VAE

from ..comfy_compat.progress import create_progress_callback
from ..core.geometry import LatentGeometry
from ..core.masks import read_mask
from ..core.sizes import Size, get_latent_size, matches_aspect
from ..core.tiling import TileGrid, TilingConfig
from ..core.variants import Family
from ..models import FAMILIES
from ..models.common.vae import get_wrapped_axes
from ..utils.messages import log_info
from .encoders import encode_image_latent
from .images import SourceImage, downsample_mask, get_image_size

Latent = dict[str, Any]

GEOMETRY_KEY = "plumbline_canvas"  # in a LATENT and in a CONDITIONING
_TILING_KEY = "plumbline_tiling"  # in a LATENT, so that it is decoded in tiles too


def build_empty_latent(geometry: LatentGeometry) -> Latent:
    samples = torch.zeros(
        geometry.family.get_latent_shape(geometry.latent_size, geometry.batch_size, geometry.frame_count)
    )
    return {"samples": samples, "downscale_ratio_spacial": geometry.family.vae_scale} | serialize_geometry(geometry)


def build_image_latent(
    grid: TileGrid, vae: VAE, images: Sequence[SourceImage], mask_BHW: torch.Tensor | None
) -> Latent:
    geometry = grid.geometry
    family, copies = geometry.family, geometry.batch_size // len(images)
    if not matches_aspect(images[0].size, geometry.output_size):
        log_info(f"The {images[0].size} image is stretched to {geometry.output_size}.")
    if any(get_wrapped_axes(vae)):  # the VAE would wrap each tile around its own edges
        grid = TileGrid(geometry, None)
    samples = grid.merge_tiles(
        torch.cat([encode_image_latent(vae, family, image.fit_to_geometry(tile)) for image in images])
        for tile in iterate_with_progress(grid.tiles)
    )
    latent = {"samples": samples.repeat_interleave(copies, dim=0)}
    if mask_BHW is not None:
        latent_mask = downsample_mask(mask_BHW, geometry.placement, family.vae_scale).repeat_interleave(copies, dim=0)
        latent["noise_mask"] = latent_mask.view(-1, 1, *samples.shape[2:])
    return latent | serialize_geometry(geometry)


def iterate_with_progress(tiles: Sequence[LatentGeometry]) -> Iterator[LatentGeometry]:
    """Yield `tiles`. If there are several, update a progress bar, which also checks for an interrupt."""
    update_progress = create_progress_callback() if tiles[1:] else lambda *_: None
    for index, tile in enumerate(tiles):
        update_progress(index, len(tiles))
        yield tile


def read_batch_mask(mask: torch.Tensor, images_BHWC: torch.Tensor | None) -> torch.Tensor:
    """Validate and normalize `mask`, whose batch size must be 1 or that of `images_BHWC`."""
    if images_BHWC is None:
        raise ValueError("A mask needs an image to apply to. Connect init_image or a reference, or remove the mask.")
    if len(masks := read_mask(mask, get_image_size(images_BHWC[0]))) not in (1, len(images_BHWC)):
        raise ValueError(f"There are {len(masks)} masks for {len(images_BHWC)} images. Give one, or one for each.")
    return masks


def serialize_geometry(geometry: LatentGeometry) -> dict[str, str]:
    """Return `geometry` as a JSON entry, which survives nodes that copy, compare or save a latent or conditioning."""
    return {
        GEOMETRY_KEY: json.dumps(
            [
                geometry.family.name,
                geometry.latent_size,
                geometry.output_size,
                geometry.frame_count,
                geometry.batch_size,
            ]
        )
    }


def attach_tiling(latent: Latent, tiling: TilingConfig | None) -> Latent:
    return latent | {_TILING_KEY: json.dumps(tiling)} if tiling else latent


def read_tiling(latent: Latent) -> TilingConfig | None:
    return TilingConfig(*json.loads(latent[_TILING_KEY])) if _TILING_KEY in latent else None


def read_geometry(entries: dict[str, Any]) -> LatentGeometry | None:
    """Return the geometry stored in the `entries` of a latent or conditioning, or None if there is none."""
    if GEOMETRY_KEY not in entries:
        return None
    family, latent_size, output, frame_count, batch_size = json.loads(entries[GEOMETRY_KEY])
    return LatentGeometry(
        FAMILIES[family], Size(*latent_size), Size(*output), frame_count, batch_size, tuple(range(batch_size))
    )


def infer_geometry(family: Family, latent: Latent) -> LatentGeometry:
    """Return the geometry of `latent` after other nodes' changes. Without a stored geometry, nothing is cropped."""
    samples = latent["samples"]
    latent_size = get_latent_size(samples)
    batch_indices = tuple(map(int, latent.get("batch_index") or range(len(samples))))
    batch_indices = batch_indices if len(batch_indices) == len(samples) else tuple(range(len(samples)))
    frame_count = samples.shape[2:-2].numel()
    if (stored := read_geometry(latent)) and stored.family is family:
        return replace(
            stored.resize_latent(latent_size),
            batch_indices=batch_indices,
            frame_count=frame_count if family.supports_joint_targets else stored.frame_count,
        )
    return LatentGeometry(
        family, latent_size, latent_size.scale_by(family.vae_scale), frame_count, max(batch_indices) + 1, batch_indices
    )


def check_samples(samples: torch.Tensor) -> None:
    if not samples.numel() or not samples.isfinite().all():
        problem = "has NaN or infinite values" if samples.numel() else "is empty"
        raise ValueError(f"The latent {problem}. Check the node that made it.")
