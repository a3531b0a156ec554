"""Timestep embeddings, RoPE frequencies, and padding of a latent to a multiple of the patch size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_timestep_embedding(t: Tensor, scale: float = 1) -> Tensor:
    """Compute diffusers' `get_timestep_embedding` with 256 channels.

    The frequencies are rebuilt in fp32 on each call, so that casting the model cannot round them.
    """
    frequencies = torch.exp(-math.log(10000) * torch.arange(128, dtype=torch.float32, device=t.device) / 128)
    angles = scale * (t.float()[:, None] * frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def compute_rope(embedder: nn.Module, positions: Tensor) -> Tensor:
    """Convert (L, 3) or (B, L, 3) `positions` to fp32 RoPE rotation matrices of shape (B, L, 1, D/2, 2, 2)."""
    return embedder(positions.reshape(-1, *positions.shape[-2:])).transpose(1, 2)


def pad_to_patches(latent: Tensor, patch_size: int) -> Tensor:
    """Pad `latent` circularly to a multiple of `patch_size`, as the built-in models do.

    Only latents from the built-in empty latent nodes can need padding.
    """
    pad_height, pad_width = (-side % patch_size for side in latent.shape[-2:])
    if pad_height == pad_width == 0:
        return latent
    return F.pad(latent.flatten(1, -3), (0, pad_width, 0, pad_height), mode="circular").unflatten(1, latent.shape[1:-2])
