"""Qwen-Image's modulation layers and the cache of their outputs.

These layers hold a third of the weights and depend only on the timestep, so they run once per schedule and stay on the
CPU.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...cache.store import RESULT_CACHE, CacheNamespace
from ...comfy_compat import cpu_layers
from ...comfy_compat.layers import copy_layer_to_device, is_cpu_resident
from ...comfy_compat.memory import get_reclaimable_bytes
from ..common.embeddings import compute_timestep_embedding
from ..common.inputs import ForwardInputs
from ..common.linear import LinearExecutor
from ..common.runtime import Runtime, SamplingRun
from .modules import QwenBackbone, QwenBlock, QwenModules

MODULATION_LAYERS = ("txt_mod", "img_mod")
WINDOW_SIZE = 64  # timesteps computed together; each takes 4.4 MB at full size in bf16

DeviceCopies = Mapping[nn.Module, nn.Module]

MODULATION_CACHE = CacheNamespace("modulation tables", 8)


def keep_modulation_on_cpu(model: ModelPatcher) -> None:
    """Keep the modulation layers on the CPU. Only for models that Plumbline built: a built-in loader's is shared."""
    cpu_layers.offload_layers_to_cpu(model, _list_modulation_layers(model.model.diffusion_model))


def embed_timestep(
    diffusion_model: QwenBackbone, timesteps: Tensor, dtype: torch.dtype, linear: LinearExecutor
) -> Tensor:
    embedders = diffusion_model.time_text_embed
    mlp = embedders.timestep_embedder
    temb = linear(mlp.linear_2, F.silu(linear(mlp.linear_1, compute_timestep_embedding(timesteps, 1000).to(dtype))))
    if not hasattr(embedders, "addition_t_embedding"):  # only Layered has it
        return temb
    is_rgb = temb.new_zeros(1, dtype=torch.long)  # always 0 in the official pipeline
    return temb + embedders.addition_t_embedding(is_rgb, out_dtype=dtype)


def compute_modulation(
    block: QwenBlock, temb: Tensor, batch_size: int, linear: LinearExecutor, device_copies: DeviceCopies | None = None
) -> Tensor:
    """Return the modulation of `block`, of shape (stream, segment, B, 1, 6 * width). The streams are text and image.

    `temb` holds `batch_size` embeddings per segment: the current timestep, optionally followed by timestep 0.
    """
    outputs = [linear(layer, F.silu(temb), (device_copies or {}).get(layer)) for layer in _get_modulation_layers(block)]
    return torch.stack(outputs).unflatten(1, (-1, batch_size, 1))


class ModulationCache:
    """Caches every block's modulation for one window of the schedule and for the latest off-schedule timestep."""

    def __init__(self, diffusion_model: QwenModules) -> None:
        self.diffusion_model = diffusion_model
        self.latest: dict[bool, tuple[tuple[float, ...], Tensor]] = {}  # keyed by `in_schedule`
        self.device_copies: DeviceCopies | None = None

    def get_modulation(self, inputs: ForwardInputs, runtime: Runtime) -> Tensor | None:
        """Return each block's `compute_modulation` output for a batch size of 1, or None if it cannot be cached."""
        run, timestep, like = runtime.run, inputs.scalar_timestep, inputs.x
        if timestep is None or not run.cache_policy.across_steps:
            return None
        in_schedule = timestep in run.job.timesteps
        start = run.job.timesteps.index(timestep) // WINDOW_SIZE * WINDOW_SIZE if in_schedule else 0
        window = run.job.timesteps[start : start + WINDOW_SIZE] if in_schedule else (timestep,)
        if self.latest.get(in_schedule, [None])[0] != window:
            if not in_schedule and self.device_copies is None:
                self.device_copies = _build_device_copies(self.diffusion_model, run.model)
            compute = partial(self._compute_window, window, like, runtime.linear)
            if in_schedule and run.cache_policy.weights_key:
                key = _build_weights_key(self.diffusion_model, run), like.dtype, window
                modulation = RESULT_CACHE.get_or_compute(
                    MODULATION_CACHE, cast(nn.Module, self.diffusion_model), key, lambda: compute().cpu()
                )
            else:
                modulation = compute()
            self.latest[in_schedule] = window, modulation.to(like.device)
        modulation = self.latest[in_schedule][1]
        return torch.stack([modulation[:, :, window.index(timestep)], modulation[:, :, -1]], dim=2)

    def _compute_window(self, timesteps: Sequence[float], like: Tensor, linear: LinearExecutor) -> Tensor:
        temb = embed_timestep(
            self.diffusion_model, like.new_tensor([*timesteps, 0], dtype=torch.float32), like.dtype, linear
        )
        return torch.stack(
            [
                compute_modulation(block, temb, 1, linear, self.device_copies)
                for block in self.diffusion_model.transformer_blocks
            ]
        )


def _build_weights_key(diffusion_model: QwenModules, run: SamplingRun) -> Hashable:
    """Return the cache key of the modulation weights. LoRAs affect it only if they patch a layer that it depends on."""
    root = cast(nn.Module, diffusion_model)
    layers = {*cast(nn.Module, diffusion_model.time_text_embed).modules(), *_list_modulation_layers(diffusion_model)}
    paths = tuple(f"diffusion_model.{path}." for path, layer in root.named_modules() if layer in layers)
    is_patched = any(layer in run.adapters for layer in layers) or any(
        key.startswith(paths) for key in run.model.patches
    )
    return run.cache_policy.weights_key if is_patched else run.model.force_cast_weights


def _build_device_copies(diffusion_model: QwenModules, model: ModelPatcher) -> DeviceCopies:
    """Copy the modulation layers to the GPU if they fit. Intermediate sigmas (dpm_2) run them at every step."""
    layers = list(filter(is_cpu_resident, _list_modulation_layers(diffusion_model)))
    block_bytes = model.model_size() - (0 if model.is_dynamic() else model.loaded_size())
    fits = sum(map(model_management.module_size, layers)) + block_bytes < get_reclaimable_bytes(
        model, model.load_device
    )
    return {layer: copy_layer_to_device(layer, model.load_device) for layer in layers} if fits else {}


def _list_modulation_layers(diffusion_model: QwenModules) -> list[nn.Linear]:
    return [layer for block in diffusion_model.transformer_blocks for layer in _get_modulation_layers(block)]


def _get_modulation_layers(block: QwenBlock) -> list[nn.Linear]:
    return [block.txt_mod[1], block.img_mod[1]]
