"""Enabling tiled sampling, by adding a `TilingConfig` to a MODEL's config."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher

from ...conditioning.model_config import attach_model_config, get_model_config
from ...core.tiling import TilingConfig
from .waves import sample_tiles


def enable_tiling(model: ModelPatcher, tile_size: int = 1024, overlap: int = 128) -> ModelPatcher:
    config = get_model_config(model)
    min_tile_size = 2 * config.sampling_config.variant.family.size_multiple
    if tile_size < min_tile_size:
        raise ValueError(f"tile_size is {tile_size}, and this model's tiles need at least {min_tile_size}. Raise it.")
    if not 0 < overlap <= tile_size // 2:
        raise ValueError(f"overlap is {overlap}, and must be from 1 to half of tile_size, {tile_size // 2}. Change it.")
    return attach_model_config(
        model, replace(config, tiling=TilingConfig(tile_size, overlap), sample_tiles=sample_tiles)
    )
