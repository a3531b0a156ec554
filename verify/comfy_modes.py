"""ComfyUI internals that the self-checks use: forced offloading, progress hooks, memory estimates and VAE classes."""

import gc
from contextlib import AbstractContextManager
from typing import Any

import comfy.ldm.wan.vae
import comfy.ldm.wan.vae2_2
import comfy.memory_management
import comfy.model_management as manager
import comfy.model_prefetch
import comfy.quant_ops
import comfy.utils
import torch
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.sd import VAE

from ..comfy_compat.sampling import override_attribute

_NOVRAM_BUDGET_BYTES = 0.1  # the bytes that --novram grants a model; 0 would mean no limit


def describe_optimizations() -> str:
    backends = [name for name in ("cuda", "triton", "eager") if comfy.quant_ops.ck.registry.is_available(name)]
    dynamic = "on" if comfy.memory_management.aimdo_enabled else "off"
    return f"Dynamic VRAM {dynamic}, {manager.NUM_STREAMS} offload streams, comfy-kitchen on {', '.join(backends)}"


def force_offload(model: ModelPatcher) -> ModelPatcher:
    """Return a clone of `model` whose layers all stay in RAM and are uploaded for each call, as when VRAM is full."""
    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "plumbline_offloaded", _load_and_offload)
    return model


def _load_and_offload(executor: WrapperExecutor, model: ModelPatcher, *args: Any, **kwargs: Any) -> Any:
    prepared = executor(model, *args, **kwargs)
    for patcher in (model, *model.get_nested_additional_models()):
        if patcher.is_dynamic():
            patcher._vbar_get().set_watermark(0)  # no weight above it stays resident; the next load resets it
        else:
            patcher.detach()
            patcher.partially_load(patcher.load_device, _NOVRAM_BUDGET_BYTES)
    return prepared


def suppress_sampler_progress() -> AbstractContextManager[object]:
    """Stop samplers from updating the running node's progress bar. Progress bars created earlier still update it."""
    return override_attribute(comfy.utils, "PROGRESS_BAR_HOOK", None)


def release_mapped_files() -> None:
    """Unmap streamed weight files, which ComfyUI holds until a node ends. Windows cannot delete a mapped file."""
    if comfy.memory_management.aimdo_enabled:
        comfy.model_prefetch.cleanup_prefetch_queues()
        manager.reset_cast_buffers()
    gc.collect()


def estimate_vae_memory(vae: VAE, pixels: torch.Tensor, samples: torch.Tensor) -> tuple[float, float]:
    """Return the bytes that ComfyUI reserves to encode `pixels` and to decode `samples`."""
    batch, height, width, channels = pixels.shape
    shape = (batch, channels, *samples.shape[2:-2], height, width)
    return vae.memory_used_encode(shape, vae.vae_dtype), vae.memory_used_decode(samples.shape, vae.vae_dtype)


def build_builtin_vae(kind: str) -> torch.nn.Module:
    """Return the released "flux", "wan2.1" or "wan2.2" autoencoder, with the tensor names of its single file."""
    if kind == "flux":
        config: dict[str, Any] = {"double_z": True, "z_channels": 16, "resolution": 256, "in_channels": 3, "out_ch": 3}
        config |= {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
        return torch.nn.ModuleDict({"encoder": Encoder(**config), "decoder": Decoder(**config)})
    if kind == "wan2.1":
        return comfy.ldm.wan.vae.WanVAE(96, 16, [1, 2, 4, 4], temperal_downsample=[False, True, True])
    sizes = {"dim": 96, "dec_dim": 144, "z_dim": 64, "dim_mult": [1, 2, 4, 8, 8], "image_channels": 4}
    frames = {"temperal_downsample": [False, True, True, True], "temporal_kernel": 1}
    return comfy.ldm.wan.vae2_2.WanVAE(**sizes, **frames, patch_size=1)
