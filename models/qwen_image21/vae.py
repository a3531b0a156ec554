"""Qwen-Image 2.1's VAE loader and latent format."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from comfy.latent_formats import LatentFormat
from comfy.sd import VAE

from ...comfy_compat.later_features import get_preview_decoder_name
from ...utils.checkpoint import Checkpoint, iter_parameter_shapes, validate_checkpoint
from ..common.vae import build_rgba_vae
from ..common.wan_state_dict import to_wan_key
from .autoencoder import Autoencoder
from .variants import FAMILY

_PEAK_VALUES_PER_PIXEL = (1500, 2600)  # encoding and decoding; conservative, not measured on a GPU

# The released latents_mean and latents_std, which single files do not carry.
# fmt: off
_MEAN = (
     0.5126,  0.7721, -0.0631,  1.3506, -0.7855, -2.1025, -0.3458,  1.3722,  1.8873, -1.7177, -0.6510,
     0.2732,  0.7562, -0.6163, -1.0277,  3.8363,  2.0210,  0.0472,  0.9320,  2.0087,  2.4954, -0.1391,
    -1.4249,  1.8464, -0.5236,  1.2826,  3.7046, -1.3035,  2.7286, -1.4518, -1.9036, -1.9955, -0.0342,
    -1.0265, -0.7636,  3.0555,  0.0746, -3.0751, -0.1076,  1.7376, -1.0914, -1.9435, -0.2784, -1.3680,
     0.4809, -0.4433,  0.3764,  0.5729, -2.0595,  1.0960, -1.3260, -2.0211, -5.0179,  0.5275,  4.0162,
     1.8505,  0.3026,  1.9373,  1.4937,  0.2632,  0.5547, -1.7121, -0.1562,  0.0304,
)
_STD = (
     3.2001,  3.2936,  3.4321,  3.0091,  3.1061,  4.0379,  4.0705,  3.7910,  3.0785,  3.6500,  3.9308,
     3.0904,  2.8778,  3.7675,  3.7320,  5.0756,  3.2864,  4.0397,  3.1317,  4.0443,  2.9249,  3.9454,
     3.0988,  4.2489,  3.4896,  3.8513,  3.9323,  3.4719,  3.7498,  4.2830,  3.5694,  4.2467,  3.9037,
     3.2947,  5.0770,  3.5075,  3.2700,  3.4767,  2.8063,  5.1125,  3.5327,  4.7833,  3.1286,  4.1819,
     3.8527,  3.8312,  3.5605,  4.3875,  3.9624,  4.0168,  3.5643,  4.0550,  5.5614,  4.2963,  4.4080,
     3.4959,  3.8747,  3.7608,  3.5735,  3.1490,  3.7662,  3.6746,  3.4563,  3.8161,
)
# fmt: on


def load_vae(checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[VAE, LatentFormat]:
    is_wan = "conv2.weight" in checkpoint.tensors

    def to_checkpoint_key(key: str) -> str:
        return to_wan_key(key, nested=True) if is_wan else key

    widths = (
        checkpoint.get_out_features(to_checkpoint_key(key))
        for key in ("encoder.conv_in.weight", "decoder.norm_out.gamma")
    )
    autoencoder = Autoencoder(*widths)
    shapes = dict(iter_parameter_shapes(autoencoder))
    # Single files keep the time axis of Wan's convolutions, with length 1.
    tensors = {key: tensor.squeeze(2) if tensor.ndim == 5 else tensor for key, tensor in checkpoint.tensors.items()}
    validate_checkpoint(
        replace(checkpoint, tensors=tensors), {to_checkpoint_key(key): shape for key, shape in shapes.items()}
    )
    autoencoder.load_state_dict({key: tensors[to_checkpoint_key(key)] for key in shapes}, assign=True)
    latent_format = Qwen21LatentFormat()
    latent_format.mean = checkpoint.config.get("latents_mean", _MEAN)
    latent_format.std = checkpoint.config.get("latents_std", _STD)
    latent_format.vae = build_rgba_vae(autoencoder, dtype, FAMILY.channels, FAMILY.vae_scale, _PEAK_VALUES_PER_PIXEL)
    return latent_format.vae, latent_format


class Qwen21LatentFormat(LatentFormat):
    """Latent normalization and preview factors."""

    latent_channels = FAMILY.channels
    spacial_downscale_ratio = FAMILY.vae_scale
    mean: Sequence[float] = _MEAN
    std: Sequence[float] = _STD
    vae: VAE  # for previews

    def process_in(self, latent: torch.Tensor) -> torch.Tensor:
        mean, std = self._get_mean_and_std(latent)
        return (latent - mean) / std

    def process_out(self, latent: torch.Tensor) -> torch.Tensor:
        mean, std = self._get_mean_and_std(latent)
        return latent * std + mean

    def _get_mean_and_std(self, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        shape = -1, *[1] * (like.ndim - 2)  # a latent of joint targets has five dimensions
        return tuple(like.new_tensor(values).view(shape) for values in (self.mean, self.std))

    @property
    def taesd_decoder_name(self) -> str | None:
        return get_preview_decoder_name("QwenImage21")

    @property
    def latent_rgb_factors(self) -> list[list[float]]:
        return self._rgb_projection[:-1].tolist()

    @property
    def latent_rgb_factors_bias(self) -> list[float]:
        return self._rgb_projection[-1].tolist()

    @cached_property
    def _rgb_projection(self) -> torch.Tensor:
        """A ridge regression from latent pixels to RGB, fitted on an image of low- and high-frequency noise."""
        generator = torch.Generator().manual_seed(0)
        smooth_noise = F.interpolate(torch.rand(1, 3, 12, 12, generator=generator), size=384, mode="bicubic")
        image = (smooth_noise + 0.05 * torch.randn(smooth_noise.shape, generator=generator)).clamp(0, 1)
        latent_pixels = self.process_in(self.vae.encode(image.movedim(1, -1)).float().cpu())[0].flatten(1).T
        colors = F.avg_pool2d(image * 2 - 1, FAMILY.vae_scale)[0].flatten(1).T
        inputs = F.pad(latent_pixels, (0, 1), value=1).double()
        ridge = 0.01 * latent_pixels.var(0).sum() * torch.eye(inputs.shape[1], dtype=torch.float64)
        return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ colors.double()).float()
