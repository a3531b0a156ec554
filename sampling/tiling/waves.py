"""Sampling of one latent with one noise tensor, in waves: groups of tiles that do not overlap.

Each tile is sampled to completion before the next, so only one tile's references are on the device at a time.
"""

import torch
from comfy import model_management
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider
from torch import Tensor

from ...comfy_compat.sampling import SamplerCall
from ...core.geometry import LatentGeometry
from ...core.sizes import check_output_size
from ...core.tiling import TileGrid
from ...model_patches.job_builder import build_job
from ...utils.messages import log_info, log_warning
from .conditioning import check_model_options, crop_branches, has_image_conditioning
from .progress import TileProgress
from .run import WAVE_SAMPLER, OverlapBlender, TileRun, WaveSampler, sample_sequentially

_LAYOUT_SIGMA = 0.8  # above this sigma, too little of the initial image remains to determine a tile's content


def sample_tiles(executor: WrapperExecutor, grid: TileGrid, call: SamplerCall) -> Tensor:
    """Run the sampler once for each tile of `grid`, and return the whole latent."""
    guider, geometry = executor.class_obj, grid.geometry
    model = guider.model_patcher
    check_output_size(geometry.output_size, len(call.samples), tiled=True)
    check_model_options(guider.model_options)
    if call.sigmas[0] > _LAYOUT_SIGMA and not has_image_conditioning(model, guider.conds, grid.tiles[0]):
        log_warning(
            f"Tiles start from sigma {call.sigmas[0]:.2g}, where noise hides the image, so the prompt's subject "
            "may repeat in each. Lower denoise, or add a reference or a Tile ControlNet."
        )
    mask = call.denoise_mask
    waves = [[tile for tile in wave if mask is None or tile.crop_tensor(mask).any()] for wave in grid.waves]
    tile_count = sum(map(len, waves))
    log_info(f"{grid}" + (f", of which the mask touches {tile_count}" if tile_count < len(grid.tiles) else ""))
    tiled_latent = _TiledLatent(guider, grid, call, tile_count)
    sample_wave: WaveSampler = model.get_attachment(WAVE_SAMPLER) or sample_sequentially
    for wave in filter(None, waves):
        # Encode all tiles first, so that a GPU with little VRAM swaps models only once per wave.
        runs = list(map(tiled_latent.build_run, wave))
        for tile, result in zip(wave, sample_wave(executor, runs), strict=True):
            tiled_latent.store_result(tile, result)
    tiled_latent.progress.finalize_preview()
    return tiled_latent.result


class _TiledLatent:
    """The whole latent in CPU memory, which accumulates the tiles' results."""

    def __init__(self, guider: CFGGuider, grid: TileGrid, call: SamplerCall, tile_count: int) -> None:
        self.guider, self.grid, self.call = guider, grid, call
        self.latent_format = guider.model_patcher.get_model_object("latent_format")
        self.result = call.samples.to("cpu", torch.float32, copy=True)
        self.finished_weights = torch.zeros(self.result.shape[-2:])  # the sum of the finished tiles' blend weights
        self.progress = TileProgress(call.callback, tile_count, self.latent_format.process_in(self.result.clone()))

    def build_run(self, tile: LatentGeometry) -> TileRun:
        model_management.throw_exception_if_processing_interrupted()
        full_call, noise = self.call, tile.crop_tensor(self.call.noise).contiguous()
        job, conds = build_job(self.guider, crop_branches(tile, self.guider.conds), tile, noise, full_call.sigmas)
        weights = self.grid.compute_weights(tile)
        finished_weights = tile.crop_tensor(self.finished_weights)
        current_latent = tile.crop_tensor(self.result)
        tile_weight = weights / (weights + finished_weights)
        samples = tile.crop_tensor(full_call.samples).to(current_latent).contiguous()
        call = full_call._replace(noise=noise, samples=samples, callback=self.progress.build_callback(tile))
        if full_call.seed is not None:  # with one seed, an ancestral sampler would add the same noise to every tile
            call = call._replace(seed=(full_call.seed + self.grid.tiles.index(tile)) % 2**64)
        # A soft mask blends toward `samples`, so they must include the earlier tiles' results.
        if full_call.denoise_mask is not None:
            call = call._replace(
                denoise_mask=tile.crop_tensor(full_call.denoise_mask), samples=current_latent.lerp(samples, tile_weight)
            )
        overlap_blender = (
            OverlapBlender(self.latent_format.process_in(current_latent), tile_weight, full_call.sigmas)
            if finished_weights.any()
            else None
        )
        return TileRun(job, conds, call, overlap_blender)

    def store_result(self, tile: LatentGeometry, result: Tensor) -> None:
        tile.crop_tensor(self.result).copy_(result)
        tile.crop_tensor(self.finished_weights).add_(self.grid.compute_weights(tile))
