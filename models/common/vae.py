"""Helpers that build and run ComfyUI's VAE class with a built-in or a Plumbline autoencoder."""

import copy
import logging
import math
from collections.abc import Callable

import comfy.diffusers_convert
import comfy.latent_formats
import comfy.model_management
import comfy.utils
import torch
import torch.nn.functional as F
from comfy.latent_formats import LatentFormat
from comfy.sd import VAE
from torch import nn

from ...comfy_compat.models import create_patcher
from ...utils.checkpoint import Checkpoint, Tensors, iter_parameter_shapes, validate_checkpoint


def load_builtin_vae(checkpoint: Checkpoint, dtype: torch.dtype | None) -> VAE:
    try:
        vae = VAE(sd=dict(checkpoint.tensors), dtype=dtype)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"{checkpoint.name} is incomplete or not the official VAE ({error}). Choose another."
        ) from error
    if vae.first_stage_model is None:
        raise ValueError(f"{checkpoint.name} lacks the weights of a VAE. Download a complete file.")
    validate_checkpoint(checkpoint, dict(iter_parameter_shapes(vae.first_stage_model)))
    return vae


def get_wrapped_axes(vae: VAE) -> tuple[bool, bool]:
    """Return (wrap_y, wrap_x), as set by Seamless Tiling (VAE)."""
    return getattr(vae, "seamless_tiling", (False, False))


def decode_images(vae: VAE, samples: torch.Tensor) -> torch.Tensor:
    """Decode `samples` to images, with a pixel shuffle if an upscaling VAE packs pixel blocks into channels."""
    channels = getattr(vae, "conv_out_channels", vae.output_channels)
    if (upscale_factor := math.isqrt(channels // vae.output_channels)) <= 1:
        return vae.decode(samples).flatten(end_dim=-4).float()
    packed_vae = copy.copy(vae)
    packed_vae.output_channels = channels  # tiled decoding sizes its output from this
    packed = packed_vae.decode(samples).flatten(end_dim=-4).float()
    return F.pixel_shuffle(packed.movedim(-1, 1), upscale_factor).movedim(1, -1)


def build_builtin_latent_format(name: str) -> LatentFormat:
    return getattr(comfy.latent_formats, name)()


def convert_to_ldm_keys(tensors: Tensors) -> Tensors:
    """Convert the keys of diffusers' AutoencoderKL to LDM keys."""
    return comfy.diffusers_convert.convert_vae_state_dict(tensors)


def build_rgba_vae(
    autoencoder: nn.Module, dtype: torch.dtype | None, channels: int, vae_scale: int, values_per_pixel: tuple[int, int]
) -> VAE:
    """Wrap an RGBA `autoencoder` in ComfyUI's VAE. `values_per_pixel` is the peak memory of (encoding, decoding)."""
    # With an empty state dict, VAE sets its defaults, logs a warning and builds no module.
    logging.root.addFilter(_filter_no_weights_warning)
    try:
        vae = VAE(sd={})
    finally:
        logging.root.removeFilter(_filter_no_weights_warning)
    vae.latent_channels, vae.output_channels, vae.pad_channel_value = channels, 4, 1.0
    vae.downscale_ratio = vae.upscale_ratio = vae_scale
    vae.handles_tiling = True
    vae.device = comfy.model_management.vae_device()
    vae.output_device = comfy.model_management.intermediate_device()
    vae.vae_dtype = dtype or comfy.model_management.vae_dtype(vae.device, vae.working_dtypes)
    source_state_dict = autoencoder.state_dict()
    vae.first_stage_model = autoencoder.to(vae.vae_dtype).eval().requires_grad_(False)
    comfy.model_management.archive_model_dtypes(autoencoder)
    vae.patcher = create_patcher(
        autoencoder, source_state_dict, devices=(vae.device, comfy.model_management.vae_offload_device())
    )
    encoding, decoding = values_per_pixel
    vae.memory_used_encode = lambda shape, dtype: encoding * shape[-2] * shape[-1] * dtype.itemsize
    vae.memory_used_decode = lambda shape, dtype: decoding * shape[-2] * shape[-1] * vae_scale**2 * dtype.itemsize
    return vae


def decode_rgba_in_tiles(
    latent: torch.Tensor,
    decode: Callable[[torch.Tensor], torch.Tensor],
    tile_size: tuple[int, int],
    overlap: int,
    vae_scale: int,
) -> torch.Tensor:
    """Decode `latent` in tiles with four output channels. The VAE class's tiling assumes three."""
    return comfy.utils.tiled_scale(
        latent, lambda latent_tile: decode(latent_tile).float(), *tile_size, overlap, vae_scale, out_channels=4
    )


def _filter_no_weights_warning(record: logging.LogRecord) -> bool:
    return "No VAE weights" not in record.getMessage()
