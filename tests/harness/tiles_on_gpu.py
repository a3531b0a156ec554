"""Print the fake GPU's peak VRAM for an edit in 4 and 16 tiles: `python -m harness.tiles_on_gpu COMFYUI DIRECTORY`."""

import json
import sys
from collections import Counter
from pathlib import Path

import torch

from comfyui_plumbline.comfy_compat.startup import initialize_comfyui

from . import fake_gpu

SIDE_BY_TILE_COUNT = {4: 448, 16: 832}  # image side in pixels, for 256x256 tiles


class PeakCounter(Counter):
    peak = 0

    def __setitem__(self, device, size):
        self.peak = max(self.peak, size)
        super().__setitem__(device, size)


def measure_peak_memory(directory):
    """Yield (tile count, peak bytes), excluding the weights, which would hide any growth on a tiny model."""
    from comfyui_plumbline.conditioning.encode import encode_conditioning
    from comfyui_plumbline.core.tiling import TilingConfig
    from comfyui_plumbline.loading.pipeline import load_pipeline
    from comfyui_plumbline.model_patches.attach import get_sampling_config
    from comfyui_plumbline.sampling.decode import decode_latent
    from comfyui_plumbline.sampling.sample import run_sampling
    from comfyui_plumbline.sampling.tiling.attach import enable_tiling

    model, clip, vae = load_pipeline(directory, "fp32")
    tiling = TilingConfig(256, 64)
    used = fake_gpu.GPU_STATE.used_bytes
    model = enable_tiling(model, *tiling)
    for count, side in SIDE_BY_TILE_COUNT.items():
        encode_inputs = {"images": {1: (image := torch.rand(1, side, side, 3))}, "init_image": image, "tiling": tiling}
        inputs = encode_conditioning(
            get_sampling_config(model).variant, clip, vae, "sharp", "", "same_as_image", **encode_inputs
        )
        decode_latent(run_sampling(model, *inputs, 0, 1, 1, denoise=0.5), vae)
        yield count, used.peak - sum(patcher.loaded_size() for patcher in (model, clip.patcher, vae.patcher))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    fake_gpu.install_fakes()
    fake_gpu.GPU_STATE.used_bytes = PeakCounter()
    initialize_comfyui(use_pytorch_cross_attention=True, disable_dynamic_vram=True)
    with fake_gpu.FakeCudaMode(), torch.inference_mode():
        print(json.dumps(dict(measure_peak_memory(Path(sys.argv[2])))))
