"""Reference implementation of Tiles: the diffusers pipeline on each tile in turn, with an explicit Euler step."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify import reference_pipeline
from comfyui_plumbline.verify.controlnets import generate_controlnet_reference


class TileLayout(NamedTuple):
    tile_size: int
    overlap: int
    tile: Size  # the resulting tile size, at the image sizes that the tests use


SMALL_TILES = TileLayout(112, 32, Size(128, 96))
LARGE_TILES = TileLayout(320, 64, Size(320, 256))  # 2.1's official pipeline fails on a reference below 256x256


class SamplingFinished(Exception):
    pass


def list_tile_origins(size, tiles):
    """Return the (left, top) pixel origin of each tile, ordered by wave."""
    lefts, tops = (
        range(0, side - tiles.overlap, tile - tiles.overlap) for side, tile in zip(size, tiles.tile, strict=True)
    )
    waves = product((0, 1), repeat=2)
    return [(left, top) for row, column in waves for top in tops[row::2] for left in lefts[column::2]]


def crop_tile(image, size, origin, tile):
    """Resize `image` to `size`, pad it by repeating its edge, and return the `tile` at `origin`."""
    pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
    padded = np.pad(pixels, [(0, 32), (0, 32), (0, 0)][: pixels.ndim], mode="edge")
    return Image.fromarray(padded[origin[1] :, origin[0] :][: tile.height, : tile.width])


def compute_blend_window(size, origin, tiles, vae_scale):
    """Return the tile's blend weights: a raised cosine on each side that has a neighbor."""
    ramp = ((torch.arange(tiles.overlap // vae_scale) + 0.5) * vae_scale / tiles.overlap * math.pi / 2).sin() ** 2
    sides = []
    for start, length, end in zip(origin, tiles.tile, size, strict=True):
        sides.append(side := torch.ones(length // vae_scale))
        side[: len(ramp)] *= ramp if start else 1
        side[-len(ramp) :] *= ramp.flip(0) if start + length < end else 1
    return sides[1][:, None] * sides[0]


def sample_reference_tiles(pipeline, job, tiles, family, source, mask, first_sigma, denoise, control=None):
    """Return the tiled sampling result for `source`, a normalized (batch, channels, height, width) latent.

    Only the first reference image is cropped to the tile.
    """
    noise = torch.randn(source.shape, generator=torch.Generator().manual_seed(job.seed))
    result, accumulated_weights, vae_scale = source.clone(), torch.zeros(source.shape[-2:]), family.vae_scale
    total, tile = int(job.steps / denoise), tiles.tile
    sigmas = np.linspace(1, 1 / total, total)[-job.steps :].tolist()
    for left, top in list_tile_origins(job.size, tiles):
        region = (
            ...,
            slice(top // vae_scale, (top + tile.height) // vae_scale),
            slice(left // vae_scale, (left + tile.width) // vae_scale),
        )
        if mask is not None and not mask[region].any():
            continue
        weights = compute_blend_window(job.size, (left, top), tiles, vae_scale)
        fraction = weights / (weights + accumulated_weights[region])
        start = source[region] if mask is None else result[region].lerp(source[region], fraction)

        def blend_prediction(prediction, region=region, fraction=fraction):
            return result[region].lerp(
                prediction if mask is None else source[region].lerp(prediction, mask[region]), fraction
            )

        def crop_image(image, origin=(left, top)):
            return crop_tile(image, job.size, origin, tile) if isinstance(image, Image.Image) else image

        tile_job = replace(job, size=tile, references=[*map(crop_image, job.references[:1]), *job.references[1:]])
        tile_control = control and (control[0], type(control[1])(*map(crop_image, vars(control[1]).values())))
        result[region] = _sample_tile(
            pipeline,
            tile_job,
            tile_control,
            start.lerp(noise[region], first_sigma),
            sigmas,
            blend_prediction,
            family.patch_size,
        )
        accumulated_weights[region] += weights
    return result


def _sample_tile(pipeline, job, control, x, sigmas, blend_prediction, patch_size):
    states = [x]

    def run_euler_step(velocity, _, tokens, **__):
        sigma, next_sigma = pipeline.scheduler.sigmas[len(states) - 1 :][:2]
        if packed := tokens.ndim == 3:
            velocity = F.pixel_shuffle(velocity.mT.unflatten(2, (x.shape[2] // patch_size, -1)), patch_size)
        states.append(blend_prediction(states[-1] - sigma * velocity).lerp(states[-1], next_sigma / sigma))
        if not next_sigma:
            raise SamplingFinished
        return (F.pixel_unshuffle(states[-1], patch_size).flatten(2).mT if packed else states[-1],)

    with (
        patch.object(pipeline.scheduler, "step", run_euler_step),
        patch.object(reference_pipeline, "_draw_fp32_noise", lambda shape, *_, **__: x.reshape(shape)),
        suppress(SamplingFinished),
    ):
        if control:
            generate_controlnet_reference(pipeline, job, control, sigmas=sigmas)
        else:
            reference_pipeline.generate_reference_image(pipeline, job, sigmas=sigmas)
    return states[-1]
