"""An LRU cache of model outputs. Entries are evicted before weights, and ComfyUI's Free memory clears them."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from comfy import model_management
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..comfy_compat import memory

T = TypeVar("T")

_CPU = torch.device("cpu")
_MIN_MEMORY_FRACTION, _MAX_MEMORY_FRACTION = 1 / 32, 1 / 4  # of a device's memory, for all entries together
_MAX_SPECULATIVE_OFFLOADS = 4  # entries offloaded to RAM before any key is requested a second time
_MAX_TRACKED_KEYS = 256


class CacheNamespace(NamedTuple):
    """One type of cached result, with its maximum number of entries."""

    name: str
    max_entries: int
    holds_models: bool = False


@dataclass(eq=False)
class CacheEntry:
    value: Any  # all of its tensors are on `device`
    device: torch.device = _CPU
    compute_seconds: float = 0  # the time it took to compute `value`
    ref_count: int = 0  # runs that reference the entry; evicting it frees nothing unless this is 0

    @cached_property
    def nbytes(self) -> int:
        """The storage size of the tensors in `value`."""
        return sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(self.value) if isinstance(leaf, Tensor))

    def to(self, device: torch.device) -> "CacheEntry":
        return CacheEntry(
            tree_map_only(Tensor, lambda tensor: tensor.to(device), self.value), device, self.compute_seconds
        )


class _EntryKey(NamedTuple):
    namespace: CacheNamespace
    module_id: int  # an entry is removed when the module that computed it is garbage-collected
    input_key: Hashable
    in_ram: bool = True  # the same result may be cached both in RAM and on a GPU


class ResultCache:
    """Keeps entries on the GPU until the VRAM is needed, then offloads those that are worth it to RAM."""

    def __init__(self) -> None:
        self._entries: dict[_EntryKey, CacheEntry] = {}  # least recently used first
        self._request_counts: dict[_EntryKey, int] = {}  # calls of `acquire_entry` per key
        self._speculative_bytes = 0  # offloaded since a key was last requested a second time
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._listeners: dict[torch.device, memory.MemoryPressureListener] = {}

    def get_or_compute(
        self, namespace: CacheNamespace, module: nn.Module, input_key: Hashable | None, compute: Callable[[], T]
    ) -> T:
        """Return the value cached in RAM, or compute and cache it. An `input_key` of None bypasses the cache."""
        if input_key is None:
            return compute()
        entry = self._entries.get(key := self._build_key(namespace, module, input_key)) or CacheEntry(compute())
        self._store_entry(key, entry)
        return entry.value

    def acquire_entry(
        self, namespace: CacheNamespace, module: nn.Module, input_key: Hashable, exit_stack: ExitStack
    ) -> CacheEntry | None:
        """Return the entry, preferring its GPU copy, which cannot be evicted until `exit_stack` closes."""
        key = self._build_key(namespace, module, input_key)
        self._request_counts[key] = self._request_counts.pop(key, 0) + 1
        if self._request_counts[key] == 2:
            self._speculative_bytes = 0
        if len(self._request_counts) > _MAX_TRACKED_KEYS:
            self._request_counts.pop(next(iter(self._request_counts)))
        device_entry = self._entries.get(key._replace(in_ram=False))
        return _retain_entry(device_entry, exit_stack) if device_entry else self._entries.get(key)

    def put_entry(
        self,
        namespace: CacheNamespace,
        module: nn.Module,
        input_key: Hashable,
        entry: CacheEntry,
        exit_stack: ExitStack,
    ) -> None:
        self._store_entry(
            self._build_key(namespace, module, input_key)._replace(in_ram=entry.device == _CPU),
            _retain_entry(entry, exit_stack),
        )

    def ensure_capacity(self, device: torch.device, byte_count: float) -> None:
        """Evict unreferenced entries so that `byte_count` more bytes fit the budget without evicting weights."""
        remaining_budget = _MAX_MEMORY_FRACTION * model_management.get_total_memory(device) - self.get_cached_bytes(
            device
        )
        self.evict_entries(device, byte_count - min(memory.get_free_bytes(device), remaining_budget))

    def evict_entries(self, device: torch.device, byte_count: float) -> None:
        """Evict entries from `device` until `byte_count` bytes are freed, if possible, and enforce the RAM budget."""
        freed_bytes = 0
        for key in self._entries.copy():
            entry = None if key.in_ram else self._entries.get(key)
            if freed_bytes < byte_count and entry and entry.device == device and not entry.ref_count:
                freed_bytes += self._entries.pop(key).nbytes
                if self._should_offload(key := key._replace(in_ram=True), entry):
                    self._store_entry(key, entry.to(_CPU))
        self._enforce_ram_budget()
        if freed_bytes:
            del entry
            model_management.soft_empty_cache()  # dynamic VRAM sees only memory that was returned to the driver

    def clear(self) -> None:
        """Remove all entries except models: destroying one would change the list that ComfyUI is unloading from."""
        for key in self._entries.copy():
            if not key.namespace.holds_models:
                self._entries.pop(key, None)
        self._speculative_bytes = 0

    def get_cached_bytes(self, device: torch.device = _CPU) -> int:
        return sum(entry.nbytes for entry in self._entries.copy().values() if entry.device == device)

    def _build_key(self, namespace: CacheNamespace, module: nn.Module, input_key: Hashable) -> _EntryKey:
        if module not in self._modules:
            self._modules.add(module)
            weakref.finalize(module, self._remove_module_entries, id(module))
        return _EntryKey(namespace, id(module), input_key)

    def _remove_module_entries(self, module_id: int) -> None:
        """Remove a module's entries. The garbage collector may call this at any time, so all loops iterate a copy."""
        for key in self._entries.copy():
            if key.module_id == module_id:
                self._entries.pop(key, None)

    def _store_entry(self, key: _EntryKey, entry: CacheEntry) -> None:
        self._entries.pop(key, None)
        if key.in_ram and entry.nbytes > self._get_ram_budget():
            return
        self._entries[key] = entry
        namespace_keys = [
            other for other in self._entries.copy() if (other.namespace, other.in_ram) == (key.namespace, key.in_ram)
        ]
        for oldest in namespace_keys[: -key.namespace.max_entries]:
            self._entries.pop(oldest, None)
        # Register the default device now too: ComfyUI's list of loaded models must not change while it frees memory.
        for device in {model_management.get_torch_device(), *([] if key.in_ram else [entry.device])}:
            if device not in self._listeners or not self._listeners[device].is_registered:
                self._listeners[device] = memory.PriorityMemoryPressureListener(
                    device, partial(self.evict_entries, device), self.clear
                )
        self._enforce_ram_budget()

    def _enforce_ram_budget(self) -> None:
        """Evict from the largest namespace first: a byte of KV cache saves far less time than a byte of a latent."""
        budget = self._get_ram_budget()
        while self.get_cached_bytes() > budget:
            in_ram = {key: entry for key, entry in self._entries.copy().items() if key.in_ram}
            sizes = Counter[CacheNamespace]()
            for key, entry in in_ram.items():
                sizes[key.namespace] += entry.nbytes
            self._entries.pop(max(in_ram, key=lambda key: sizes[key.namespace]), None)

    def _get_ram_budget(self) -> float:
        total = model_management.get_total_memory(_CPU)
        return min(
            max(self.get_cached_bytes() + memory.get_available_ram(), _MIN_MEMORY_FRACTION * total),
            _MAX_MEMORY_FRACTION * total,
        )

    def _should_offload(self, key: _EntryKey, entry: CacheEntry) -> bool:
        """Return True if `entry` fits the RAM budget and uploading it is faster than recomputing it.

        Offloading takes time too, so it stops after `_MAX_SPECULATIVE_OFFLOADS` entries unless a key is reused.
        """
        is_reused = self._request_counts.get(key, 0) > 1
        if key in self._entries or entry.nbytes > self._get_ram_budget():
            return False
        if not is_reused and self._speculative_bytes >= _MAX_SPECULATIVE_OFFLOADS * entry.nbytes:
            return False
        if len(entry.value) * memory.measure_upload_seconds(next(iter(entry.value.values()))) > entry.compute_seconds:
            return False
        self._speculative_bytes += 0 if is_reused else entry.nbytes
        return True


def _retain_entry(entry: CacheEntry, exit_stack: ExitStack) -> CacheEntry:
    def release_entry() -> None:
        entry.ref_count -= 1

    if entry.device != _CPU:
        entry.ref_count += 1
        exit_stack.callback(release_entry)
    return entry


RESULT_CACHE = ResultCache()
