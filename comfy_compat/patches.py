"""A MODEL's weight patches from any node: typed access, cloning and cache keys."""

import copy
import hashlib
import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import comfy.lora
import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import WeightAdapterBase
from torch.utils.weak import WeakIdKeyDictionary

from .module_configs import get_module_configs

WeightSlice = tuple[int, int, int]  # the arguments of narrow()

_serials, _next_serial = WeakIdKeyDictionary(), itertools.count()


class WeightPatch(NamedTuple):
    """One entry of `ModelPatcher.patches`."""

    strength: float
    delta: Any  # a weight adapter, a tuple for a full weight difference, or a list for a model merge
    model_strength: float
    weight_slice: WeightSlice | None
    function: Callable[..., Any] | None
    merge: bool = False  # the user requested merging into the weights, despite the rounding error
    region_index: int | None = None  # the region that a regional LoRA applies to


WeightPatches = dict[str, list[WeightPatch]]


def _mark_for_merge(delta: torch.Tensor) -> torch.Tensor:
    """Mark an entry as `merge` by being its function, because ComfyUI's entries have no such field."""
    return delta


@dataclass(frozen=True)
class _RegionMarker:
    """Stores `region_index` as an entry's function, because ComfyUI's entries have no such field."""

    region_index: int

    def __call__(self, delta: torch.Tensor) -> NoReturn:
        raise ValueError("A region's LoRA cannot be merged into this model's weights. Remove it from Plumbline Region.")


def _from_entries(entries: Mapping[str, Sequence[Any]]) -> WeightPatches:
    def parse_entry(entry: Any) -> WeightPatch:
        patch = WeightPatch(*entry)
        if isinstance(patch.function, _RegionMarker):
            return patch._replace(function=None, region_index=patch.function.region_index)
        return patch._replace(function=None, merge=True) if patch.function is _mark_for_merge else patch

    return {key: list(map(parse_entry, key_patches)) for key, key_patches in entries.items()}


def _to_entries(patches: WeightPatches) -> dict[str, list[tuple[Any, ...]]]:
    def get_function(patch: WeightPatch) -> Any:
        if patch.region_index is not None:
            return _RegionMarker(patch.region_index)
        return _mark_for_merge if patch.merge else patch.function

    return {key: [(*patch[:4], get_function(patch)) for patch in key_patches] for key, key_patches in patches.items()}


def get_weight_patches(model: ModelPatcher) -> WeightPatches:
    return _from_entries(model.patches)


def clone_with_added_patches(model: ModelPatcher, added_patches: Iterable[tuple[str, WeightPatch]]) -> ModelPatcher:
    patches = get_weight_patches(model)
    for key, patch in added_patches:
        patches.setdefault(key, []).append(patch)
    clone = clone_with_patches(model, patches, uuid.uuid4())
    clone.parent = model  # otherwise ComfyUI loses track of the loaded weights when the clone is collected
    return clone


def mark_new_patches_for_merge(model: ModelPatcher, base: ModelPatcher) -> None:
    """Set `merge` on the patches that `model` has in addition to those of `base`."""
    patches = get_weight_patches(model)
    for key, key_patches in patches.items():
        base_count = len(base.patches.get(key, ()))
        key_patches[base_count:] = [patch._replace(merge=True) for patch in key_patches[base_count:]]
    model.patches = _to_entries(patches)


def get_hook_patches(model: ModelPatcher) -> dict[Hashable, WeightPatches]:
    """Return the weight patches of each hook that the run's conditionings carry."""
    return {hook: _from_entries(entries) for hook, entries in model.hook_patches.items()}


def set_hook_patches(model: ModelPatcher, patches: Mapping[Hashable, WeightPatches]) -> None:
    model.hook_patches = {hook: _to_entries(hook_patches) for hook, hook_patches in patches.items()}
    if patches and model.model.model_config.quant_config:
        # Before applying a hook, ComfyUI looks up every weight, and fails on the first quantized one.
        model.get_key_patches = partial(_get_unquantized_weights, model.model)


def _get_unquantized_weights(module: torch.nn.Module) -> dict[str, Any]:
    return {key: [(weight, None)] for key, weight in module.named_parameters()}


def get_hook_strengths(model: ModelPatcher) -> dict[Hashable, float]:
    """Return the current keyframe strength of each hook that is active in this forward pass."""
    strengths: dict[Hashable, float] = defaultdict(float)
    for hook in model.current_hooks.hooks if model.current_hooks else ():
        strengths[hook.hook_ref] += hook.strength
    return dict(strengths)


def is_model_merge(patch: WeightPatch) -> bool:
    return isinstance(patch.delta, list)


def map_adapter_weights(patch: WeightPatch, transform: Callable[[Any], Any]) -> WeightPatch:
    """Return `patch` with `transform` applied to each element of its adapter's `weights`."""
    if not isinstance(patch.delta, WeightAdapterBase) or type(getattr(patch.delta, "weights", None)) is not tuple:
        return patch
    adapter = copy.copy(patch.delta)
    adapter.weights = tuple(map(transform, adapter.weights))
    return patch._replace(delta=adapter)


def apply_weight_patches(weight: torch.Tensor, patches: Sequence[WeightPatch], key: str) -> torch.Tensor:
    """Return a copy of `weight` patched by ComfyUI's `calculate_weight`, or `weight` itself if `patches` is empty."""
    if not patches:
        return weight
    return comfy.lora.calculate_weight(
        _to_entries({key: [*patches]})[key], weight.clone(), key, weight.dtype, {key: [(weight, None)]}
    )


def get_original_weight(model: ModelPatcher, key: str) -> torch.Tensor:
    """Return the unpatched weight `key` in fp32 on the load device, even if an earlier run's patches are applied."""
    weight = model.backup[key].weight if key in model.backup else model.model.get_parameter(key)
    weight = weight.to(model.load_device).to(torch.float32)
    return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight


def compute_model_key(model: ModelPatcher) -> str:
    """Return a cache key that is equal exactly when two models have the same base weights and patches.

    `patches_uuid` is unsuitable, because releases differ in what regenerates it.
    """
    patches_key = [(key, compute_value_key(key_patches)) for key, key_patches in sorted(model.patches.items())]
    configs = {path: (config.dtype, config.tolist()) for path, config in sorted(get_module_configs(model).items())}
    settings_key = compute_value_key(
        [model.force_cast_weights, model.object_patches.get("manual_cast_dtype"), repr(configs)]
    )
    return hashlib.sha256(repr((model.clone_base_uuid, patches_key, settings_key)).encode()).hexdigest()


def compute_patches_uuid(model: ModelPatcher, patches: WeightPatches) -> uuid.UUID:
    """Return a deterministic UUID for `model` with only `patches`, so that equal patches are merged only once."""
    patches_key = compute_value_key([sorted(patches.items()), model.weight_wrapper_patches, model.force_cast_weights])
    return uuid.uuid5(model.clone_base_uuid, repr(patches_key))


def compute_value_key(value: Any) -> Hashable:
    """Return a cache key that compares plain values by equality, and tensors and other objects by identity."""
    if isinstance(value, WeightAdapterBase):
        attributes = {name: attribute for name, attribute in vars(value).items() if name != "loaded_keys"}
        return type(value).__name__, compute_value_key(attributes)
    if isinstance(value, dict):
        return compute_value_key(list(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(compute_value_key, value))
    if callable(value) or hasattr(value, "__dict__"):  # id() can be reused, and a serial number cannot
        if value not in _serials:
            _serials[value] = next(_next_serial)
        return "serial", _serials[value]
    return repr(value)


def clone_with_patches(model: ModelPatcher, patches: WeightPatches, patches_uuid: uuid.UUID) -> ModelPatcher:
    """Return a clone of `model` with only `patches`. ComfyUI reloads the weights when `patches_uuid` changes."""
    base = model
    while base.patches and base.parent is not None:
        base = base.parent
    clone = model.clone()
    clone.patches = _to_entries(patches)
    # A collected patcher is replaced by its parent, which would apply its own patches to the weights it offloads.
    clone.parent = base.parent if base is model else base  # `model` may cache the clone: avoid a reference cycle
    has_same_settings = all(
        getattr(base, name) == getattr(clone, name) for name in ("weight_wrapper_patches", "force_cast_weights")
    )
    clone.patches_uuid = base.patches_uuid if has_same_settings and not patches and not base.patches else patches_uuid
    return clone
