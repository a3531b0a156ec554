"""CPU-resident layers: they stay in the module tree, but the patcher never loads them to the GPU."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from .layers import CPU_RESIDENT_ATTRIBUTE, is_cpu_resident


def offload_layers_to_cpu(model: ModelPatcher, layers: Sequence[nn.Module]) -> None:
    """Keep `layers` in RAM and exclude them from `model.size`. They are uploaded on each use and never patched."""
    model.size = model.model_size() - sum(map(model_management.module_size, layers))
    for layer in layers:
        vars(layer).update({"comfy_cast_weights": True, CPU_RESIDENT_ATTRIBUTE: True})
    _add_patcher_mixin(model)
    # A clone inherits its parent's class, unless it disables dynamic VRAM for hooks.
    model.add_callback(CallbacksMP.ON_CLONE, lambda _, clone: _add_patcher_mixin(clone))


def _add_patcher_mixin(model: ModelPatcher) -> None:
    if not isinstance(model, _CpuLayerMixin):
        model.__class__ = _get_patcher_subclass(model.__class__)


@cache
def _get_patcher_subclass(patcher_class: type) -> type:
    return type(patcher_class.__name__, (_CpuLayerMixin, patcher_class), {})


class _CpuLayerMixin:
    """A mixin for legacy and dynamic patchers that skips CPU-resident layers."""

    def _load_list(self, *args: Any, **kwargs: Any) -> list[tuple[Any, ...]]:
        """List what ComfyUI moves, pins, patches and streams. Each entry ends with a module and its parameters."""
        entries = cast(ModelPatcher, super())._load_list(*args, **kwargs)
        return [entry for entry in entries if not is_cpu_resident(entry[-2])]

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
        **kwargs: Any,
    ) -> None:
        """Replace `full_load`, which would move every module, with an unlimited budget for `_load_list`."""
        memory_limit = math.inf if full_load else lowvram_model_memory
        cast(ModelPatcher, super()).load(device_to, memory_limit, force_patch_weights, False, **kwargs)
