"""Move LoRAs from a model's weight patches to unmerged adapters during sampling, whichever node added them.

The MODEL that nodes pass around keeps all its patches, so that saving and model merging work as usual.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ..cache.keys import WEIGHTS_KEY
from ..comfy_compat.layers import is_cpu_resident
from ..comfy_compat.models import create_patcher, get_diffusion_model, get_precision, set_reload_function
from ..comfy_compat.patches import (
    WeightPatches,
    clone_with_patches,
    compute_model_key,
    compute_patches_uuid,
    compute_value_key,
    get_hook_patches,
    get_weight_patches,
    set_hook_patches,
)
from ..utils.messages import log_info
from .adapters import UnmergedAdapter
from .updates import LayerUpdate, OwnedPatch, extract_patches

ADAPTERS_KEY = "plumbline_unmerged"

_PARTITION_ATTRIBUTE = "plumbline_division"  # an attribute of a patcher, which its clones do not inherit


@dataclass
class _PatchPartition:
    cache_key: Hashable  # of the patches that were partitioned
    merged: dict[Hashable, WeightPatches]  # merged by ComfyUI: the model's patches under None, and each hook's
    adapters: ModelPatcher | None
    dense_weight_count: int  # weights that are recomputed at each step
    latest_patcher: ModelPatcher | None = None  # kept alive, since ComfyUI holds loaded models weakly


def unmerge_loras(model: ModelPatcher) -> ModelPatcher:
    """Return the patcher to sample with. Its adapters are an additional model, so that ComfyUI manages their memory."""
    if not (model.patches or model.hook_patches) or model.get_attachment(WEIGHTS_KEY):
        return model
    weights_key = compute_model_key(model)
    cache_key, partition = (weights_key, compute_value_key(model.hook_patches)), vars(model).get(_PARTITION_ATTRIBUTE)
    if partition is None or partition.cache_key != cache_key:
        partition = vars(model)[_PARTITION_ATTRIBUTE] = _partition_patches(model, cache_key)
    if partition.adapters is None and not model.hook_patches:
        return model
    if partition.dense_weight_count:
        log_info(
            f"An adapter type such as LoHa or OFT recomputes {partition.dense_weight_count} weights at each step, "
            "which can take 2 to 3 times as long. For full speed with some precision loss, turn on merge in Plumbline "
            "Load LoRA."
        )
    merged = partition.merged[None]
    patcher = partition.latest_patcher = clone_with_patches(model, merged, compute_patches_uuid(model, merged))
    set_hook_patches(patcher, {hook: partition.merged[hook] for hook in model.hook_patches})
    patcher.set_attachments(WEIGHTS_KEY, weights_key)
    patcher.set_additional_models(ADAPTERS_KEY, [] if partition.adapters is None else [partition.adapters])
    return patcher


class _AdapterMap(Mapping[nn.Module, UnmergedAdapter]):
    """Maps layers to adapters by id. torch.compile does not guard on a module key, and would confuse the adapters."""

    def __init__(self, adapters: dict[nn.Module, UnmergedAdapter]) -> None:
        self._layers, self._by_id = list(adapters), {id(layer): adapter for layer, adapter in adapters.items()}

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __contains__(self, layer: object) -> bool:
        return bool(self._by_id) and id(layer) in self._by_id

    def __getitem__(self, layer: nn.Module) -> UnmergedAdapter:
        return self._by_id[id(layer)]


def get_adapters(model: ModelPatcher) -> Mapping[nn.Module, UnmergedAdapter]:
    patchers, diffusion_model = model.get_additional_models_with_key(ADAPTERS_KEY), get_diffusion_model(model)
    return _AdapterMap(
        {diffusion_model.get_submodule(adapter.path): adapter for patcher in patchers for adapter in patcher.model}
    )


def _partition_patches(model: ModelPatcher, cache_key: Hashable) -> _PatchPartition:
    by_key: dict[str, list[OwnedPatch]] = defaultdict(list)
    for owner, patches in ({None: get_weight_patches(model)} | get_hook_patches(model)).items():
        for key, key_patches in patches.items():
            by_key[key] += [
                OwnedPatch(patch, owner if patch.region_index is None else patch.region_index) for patch in key_patches
            ]
    diffusion_model, updates = get_diffusion_model(model), dict[str, LayerUpdate]()
    merged: dict[Hashable, WeightPatches] = defaultdict(dict)
    for key, owned_patches in by_key.items():
        path, _, name = key.removeprefix("diffusion_model.").rpartition(".")
        layer = diffusion_model.get_submodule(path) if key.startswith("diffusion_model.") else None
        if layer is not None and hasattr(layer, "in_features") and name in ("weight", "bias"):
            empty = LayerUpdate(path, (layer.out_features, layer.in_features), layer.bias is not None)
            owned_patches = extract_patches(updates.setdefault(path, empty), model, layer, name, owned_patches)
        for patch, owner in owned_patches:
            merged[owner].setdefault(key, []).append(patch)
    unmerged_updates = [update for update in updates.values() if update]
    devices = (model.load_device, model.offload_device)
    adapters = (
        _build_adapter_patcher(unmerged_updates, get_precision(model).compute, devices, not model.is_dynamic())
        if unmerged_updates
        else None
    )
    dense_weight_count = sum(
        "weight" in update.dense_patches and not is_cpu_resident(diffusion_model.get_submodule(update.path))
        for update in unmerged_updates
    )
    return _PatchPartition(cache_key, merged, adapters, dense_weight_count)


def _build_adapter_patcher(
    updates: list[LayerUpdate],
    dtype: torch.dtype,
    devices: tuple[torch.device, torch.device],
    disable_dynamic: bool = False,
) -> ModelPatcher:
    adapters = nn.ModuleList(UnmergedAdapter(update, dtype) for update in updates)
    patcher = create_patcher(adapters, dynamic=not disable_dynamic, devices=devices)
    set_reload_function(patcher, _build_adapter_patcher, updates, dtype, devices)
    return patcher
