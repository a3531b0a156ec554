"""Qwen-Image 2.1's RGBA autoencoder for single frames, with diffusers' keys and layers that ComfyUI can offload.

The official code is written for video, and spends more time on copies than on convolutions. Here every activation is
channels-last, (B, H, W, C): convolution kernels use that layout, and it makes the per-pixel norm a single kernel.
"""

from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...comfy_compat.layers import LayerFactory, get_dequantized_weights
from ..common.vae import decode_rgba_in_tiles
from ..common.wan_state_dict import RESNETS_PER_STAGE
from .variants import FAMILY

# From diffusers' AutoencoderKLQwenImage21: each stage's width multiplier, and whether it halves a video's frame count.
_CHANNEL_MULTIPLIERS = (1, 2, 4, 8, 8)
_TEMPORAL_DOWNSAMPLE = (False, True, True, True, False)
_NORM_EPS = 1e-12  # the eps of F.normalize, which the official norm uses

_build_conv = LayerFactory(device="meta").build_conv2d


class Autoencoder(nn.Module):
    def __init__(self, encoder_width: int, decoder_width: int) -> None:
        """Build the modules on the meta device. Load the weights with `assign=True`."""
        super().__init__()
        self.encoder, self.decoder = _build_encoder(encoder_width), _build_decoder(decoder_width)
        self.quant_conv = _build_conv(2 * FAMILY.channels, 2 * FAMILY.channels, 1)
        self.post_quant_conv = _build_conv(FAMILY.channels, FAMILY.channels, 1)

    def encode(self, pixels_BCHW: Tensor) -> Tensor:
        x = _apply_conv(self.encoder.conv_in, pixels_BCHW.movedim(1, -1).contiguous())
        for stage, temporal_downsample in zip(self.encoder.down_blocks, _TEMPORAL_DOWNSAMPLE, strict=True):
            shortcut = (
                _compute_downsample_shortcut(x, stage.resnets[0].conv2.out_channels, temporal_downsample)
                if "downsampler" in stage
                else x
            )
            for block in stage.resnets:
                x = _run_resnet(block, x)
            if "downsampler" in stage:
                x = _apply_conv(stage.downsampler.resample[1], F.pad(x, (0, 0, 0, 1, 0, 1)), stride=2)
            x += shortcut
        x = _apply_conv(
            self.encoder.conv_out, _apply_norm_silu(self.encoder.norm_out, _run_mid_block(self.encoder.mid_block, x))
        )
        return _apply_conv(self.quant_conv, x)[..., : FAMILY.channels].movedim(-1, 1)  # the mean, without the variance

    def decode(self, latent_BCHW: Tensor) -> Tensor:
        x = _apply_conv(self.post_quant_conv, latent_BCHW.movedim(1, -1).contiguous())
        x = _run_mid_block(self.decoder.mid_block, _apply_conv(self.decoder.conv_in, x))
        for stage in self.decoder.up_blocks:
            shortcut = x if "upsampler" in stage else None
            for block in stage.resnets:
                x = _run_resnet(block, x)
            if shortcut is not None:
                x = _run_upsampler(stage.upsampler, x, shortcut)
        return _apply_conv(self.decoder.conv_out, _apply_norm_silu(self.decoder.norm_out, x)).movedim(-1, 1)

    def decode_tiled(self, latent: Tensor, tile_x: int = 32, tile_y: int = 32, overlap: int = 8, **_: object) -> Tensor:
        return decode_rgba_in_tiles(latent, self.decode, (tile_x, tile_y), overlap, FAMILY.vae_scale)


def _apply_conv(layer: Any, x: Tensor, stride: int = 1) -> Tensor:
    with get_dequantized_weights(layer, x) as (weight, bias):
        padding = weight.shape[-1] // 2 if stride == 1 else 0
        return F.conv2d(x.movedim(-1, 1), weight, bias, stride, padding).movedim(1, -1)


def _apply_norm(norm: Any, x: Tensor) -> Tensor:
    channels = x.shape[-1]
    return F.rms_norm(x, [channels], norm.gamma.flatten().to(x), _NORM_EPS**2 / channels)


def _apply_norm_silu(norm: Any, x: Tensor) -> Tensor:
    return F.silu(_apply_norm(norm, x), inplace=True)


def _run_resnet(block: Any, x: Tensor) -> Tensor:
    hidden = _apply_conv(
        block.conv2, _apply_norm_silu(block.norm2, _apply_conv(block.conv1, _apply_norm_silu(block.norm1, x)))
    )
    return hidden.add_(_apply_conv(block.conv_shortcut, x) if "conv_shortcut" in block else x)


def _run_mid_block(stage: Any, x: Tensor) -> Tensor:
    (first, last), (attention,) = stage.resnets, stage.attentions
    x = _run_resnet(first, x)
    q, k, v = _apply_conv(attention.to_qkv, _apply_norm(attention.norm, x)).flatten(1, 2)[:, None].chunk(3, dim=-1)
    return _run_resnet(
        last, _apply_conv(attention.proj, F.scaled_dot_product_attention(q, k, v).reshape(x.shape)).add_(x)
    )


def _compute_downsample_shortcut(x: Tensor, channels: int, temporal_downsample: bool) -> Tensor:
    """Fold each 2x2 pixel block into channels, and average groups of them down to `channels`.

    With `temporal_downsample`, the preceding frame is zero padding.
    """
    subpixels = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(-2)
    return (
        (F.pad(subpixels, (4, 0)) if temporal_downsample else subpixels)
        .flatten(-2)
        .unflatten(-1, (channels, -1))
        .mean(-1)
    )


def _run_upsampler(upsampler: Any, x: Tensor, shortcut: Tensor) -> Tensor:
    """Upsample `x` by 2 and add the upsampled `shortcut`.

    The official code applies nearest-neighbor upsampling and then a 3x3 convolution. That kernel covers only 2x2
    distinct pixels, so each of the four subpixels is a 2x2 convolution of the input, at 4/9 of the FLOPs.
    """
    batch_size, height, width, channels = x.shape
    # The shortcut's channels are repeated, then reshaped to frames and subpixels. An image is the last frame.
    repeated_channels = channels * (8 if "time_conv" in upsampler else 4)
    shortcut_indices = torch.arange(repeated_channels, device=x.device).view(channels, -1, 2, 2)[:, -1] // (
        repeated_channels // shortcut.shape[-1]
    )
    upsampled = x.new_empty(batch_size, height, 2, width, 2, channels)
    with get_dequantized_weights(upsampler.resample[1], x) as (weight, bias):
        for row, column in product(range(2), repeat=2):
            kernel = _merge_taps(_merge_taps(weight.float(), row, dim=2), column, dim=3).to(x.dtype)
            padded = F.conv2d(x.movedim(-1, 1), kernel, bias, padding=1).movedim(1, -1)
            subpixel = padded[:, row : row + height, column : column + width]
            torch.add(subpixel, shortcut[..., shortcut_indices[:, row, column]], out=upsampled[:, :, row, :, column])
    return upsampled.view(batch_size, 2 * height, 2 * width, channels)


def _merge_taps(kernel: Tensor, phase: int, dim: int) -> Tensor:
    """Reduce three taps along `dim` to two, by summing the two that read the same input pixel at subpixel `phase`."""
    before, center, after = kernel.unbind(dim)
    return torch.stack([before + center, after] if phase else [before, center + after], dim)


def _build_encoder(width: int) -> Any:
    widths = [width * multiplier for multiplier in (1, *_CHANNEL_MULTIPLIERS)]
    stages = [nn.ModuleDict({"resnets": _build_resnets(*pair, RESNETS_PER_STAGE)}) for pair in pairwise(widths)]
    for stage, channels, temporal_downsample in zip(stages[:-1], widths[1:], _TEMPORAL_DOWNSAMPLE, strict=False):
        stage["downsampler"] = _build_resampler(channels, channels * temporal_downsample)
    return _build_conv_stack(
        4, widths[0], widths[-1], 2 * FAMILY.channels, mid_block=_build_mid_block(widths[-1]), down_blocks=stages
    )


def _build_decoder(width: int) -> Any:
    widths = [width * multiplier for multiplier in (_CHANNEL_MULTIPLIERS[-1], *reversed(_CHANNEL_MULTIPLIERS))]
    stages = [nn.ModuleDict({"resnets": _build_resnets(*pair, RESNETS_PER_STAGE + 1)}) for pair in pairwise(widths)]
    for stage, channels, temporal_upsample in zip(stages, widths[1:], _TEMPORAL_DOWNSAMPLE[-2::-1], strict=False):
        stage["upsampler"] = _build_resampler(channels, 2 * channels * temporal_upsample)
    return _build_conv_stack(
        FAMILY.channels, widths[0], widths[-1], 4, mid_block=_build_mid_block(widths[0]), up_blocks=stages
    )


def _build_conv_stack(
    in_channels: int, first_width: int, last_width: int, out_channels: int, mid_block: nn.Module, **stages: Any
) -> nn.ModuleDict:
    outer_layers = {
        "conv_in": _build_conv(in_channels, first_width, 3),
        "norm_out": _build_norm(last_width),
        "conv_out": _build_conv(last_width, out_channels, 3),
    }
    return nn.ModuleDict(
        outer_layers | {"mid_block": mid_block} | {name: nn.ModuleList(modules) for name, modules in stages.items()}
    )


def _build_resnets(in_channels: int, out_channels: int, count: int) -> nn.ModuleList:
    def build_resnet(channels: int) -> nn.ModuleDict:
        layers = {"norm1": _build_norm(channels), "conv1": _build_conv(channels, out_channels, 3)}
        layers |= {"norm2": _build_norm(out_channels), "conv2": _build_conv(out_channels, out_channels, 3)}
        return nn.ModuleDict(
            layers | ({} if channels == out_channels else {"conv_shortcut": _build_conv(channels, out_channels, 1)})
        )

    return nn.ModuleList(map(build_resnet, [in_channels] + [out_channels] * (count - 1)))


def _build_mid_block(width: int) -> nn.ModuleDict:
    layers = {"to_qkv": _build_conv(width, 3 * width, 1), "proj": _build_conv(width, width, 1)}
    attention = nn.ModuleDict({"norm": _build_norm(width, axes=2), **layers})
    return nn.ModuleDict({"resnets": _build_resnets(width, width, 2), "attentions": nn.ModuleList([attention])})


def _build_resampler(width: int, time_conv_channels: int) -> nn.ModuleDict:
    """Build a resampler. A single frame never uses `time_conv`, but every checkpoint has its weights."""
    temporal_layers = {"time_conv": _build_conv(width, time_conv_channels, 1)} if time_conv_channels else {}
    return nn.ModuleDict({"resample": nn.Sequential(nn.Identity(), _build_conv(width, width, 3)), **temporal_layers})


def _build_norm(width: int, axes: int = 3) -> nn.Module:
    return nn.ParameterDict({"gamma": torch.empty(width, *[1] * axes, device="meta")})
