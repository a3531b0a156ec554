"""Queries, eviction, pinning and asynchronous uploads on top of ComfyUI's memory manager."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import comfy.model_management as manager
import torch
from comfy.model_patcher import ModelPatcher

_UNLOAD_ALL_THRESHOLD_BYTES = 1e20  # ComfyUI requests 1e30 bytes to unload all models


def get_reclaimable_bytes(model: ModelPatcher, device: torch.device) -> float:
    """Return the free and evictable bytes on `device`, minus ComfyUI's inference reserve."""
    return model.get_free_memory(device) - manager.minimum_inference_memory()


def get_free_bytes(device: torch.device) -> float:
    """Return the bytes that are free on `device` without eviction, minus ComfyUI's inference reserve."""
    return manager.get_free_memory(device) - manager.minimum_inference_memory()


def get_available_ram() -> float:
    """Return available RAM minus ComfyUI's headroom and the model weights, whose mapped pages count as available."""
    cpu = torch.device("cpu")
    headroom = min(max(0.1 * manager.get_total_memory(cpu), 2 << 30), 10 << 30)  # the default of --cache-ram
    weight_bytes = sum(model.model_size() - model.loaded_ram_size() for model in manager.loaded_models() if model)
    return manager.get_free_memory(cpu) - headroom - weight_bytes


def load_to_device(model: ModelPatcher, working_bytes: float) -> None:
    manager.load_models_gpu([model, *model.get_nested_additional_models()], working_bytes)


def unregister_model(model: ModelPatcher) -> None:
    """Remove `model` from ComfyUI's list of loaded models without moving its weights."""
    manager.current_loaded_models[:] = [entry for entry in manager.current_loaded_models if entry.model is not model]


def free_memory_for_worker(device: torch.device, weight_bytes: float, working_bytes: float) -> None:
    """Free memory on `device` and return it to the driver, so that a worker process can allocate it."""
    working_bytes = max(working_bytes, manager.minimum_inference_memory()) + manager.extra_reserved_memory()
    manager.free_memory(weight_bytes + working_bytes, device)
    manager.soft_empty_cache()


def evict_bytes(device: torch.device, byte_count: float) -> None:
    manager.free_memory(manager.get_free_memory(device) + byte_count, device)
    manager.soft_empty_cache()


def get_synchronized_time(device: torch.device) -> float:
    """Synchronize `device` and return `time.perf_counter()`."""
    with manager.cuda_device_context(device):
        manager.synchronize()
    return time.perf_counter()


def measure_upload_seconds(tensors: Sequence[torch.Tensor]) -> float:
    """Measure the time to upload CPU copies of `tensors` to their device."""
    device, copies = tensors[0].device, [tensor.cpu() for tensor in tensors]
    start = get_synchronized_time(device)
    for copy in copies:
        copy.to(device)
    return get_synchronized_time(device) - start


def pin_tensors(tensors: Iterable[torch.Tensor], exit_stack: ExitStack) -> None:
    """Pin `tensors`, up to ComfyUI's pinned memory limit, until `exit_stack` closes."""
    for tensor in tensors:
        if manager.pin_memory(tensor):
            exit_stack.callback(manager.unpin_memory, tensor)


class AsyncUpload:
    """An upload that overlaps the compute queued next. Calling it makes later compute wait, and returns the copies."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._done_event: torch.Event | None = None
        self._compute_stream: Any = manager.current_stream(device) if manager.NUM_STREAMS else None
        self._copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
        stream = None if self._compute_stream is None else _get_upload_stream(device)
        if stream is not None:
            stream.wait_stream(self._compute_stream)  # queued compute may still use the copies' memory
        for tensor, copy in zip(tensors, self._copies, strict=True):
            manager.cast_to(tensor, None, device, manager.device_supports_non_blocking(device), stream=stream, r=copy)
        if stream is not None:
            self._done_event = stream.record_event()

    def __call__(self) -> list[torch.Tensor]:
        if self._done_event is not None:
            self._compute_stream.wait_event(self._done_event)
            self._done_event = None
        return self._copies

    def __del__(self) -> None:
        """Wait for an unconsumed upload, so that its memory is not reused while the copy is in flight."""
        if self._done_event is not None:
            self()


@cache
def _get_upload_stream(device: torch.device) -> Any:
    """Return a dedicated upload stream for `device`.

    ComfyUI's two offload streams must alternate between its weights. Borrowing one would end the overlap with compute,
    and weights would overwrite each other.
    """
    device_module = torch.get_device_module(device)
    stream = device_module.Stream(device)
    stream.as_context = device_module.stream  # ComfyUI's `cast_to` reads this attribute
    return stream


class _EmptyPatcher(ModelPatcher):
    def __del__(self) -> None:
        """Skip ComfyUI's cleanup, which cannot run at interpreter exit, when this patcher is destroyed."""


class MemoryPressureListener(manager.LoadedModel):
    """An empty entry in ComfyUI's loaded models that receives eviction requests for memory outside any model."""

    def __init__(self, device: torch.device, shrink: Callable[[float], object], release: Callable[[], object]) -> None:
        """`shrink` receives the bytes to free on `device`. `release` is called when all models are unloaded."""
        self.shrink, self.release = shrink, release
        self.empty_model = _EmptyPatcher(torch.nn.Module(), device, torch.device("cpu"))
        super().__init__(self.empty_model)
        self.model_load()
        self.currently_used = False
        manager.current_loaded_models.insert(0, self)

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is not None and memory_to_free < _UNLOAD_ALL_THRESHOLD_BYTES:
            self.shrink(memory_to_free)
            return False
        self.release()
        return True

    @property
    def is_registered(self) -> bool:
        return any(entry is self for entry in manager.current_loaded_models)

    def unregister_listener(self) -> None:
        unregister_model(self.empty_model)


class PriorityMemoryPressureListener(MemoryPressureListener):
    def model_offloaded_memory(self) -> float:
        """Return infinity, because ComfyUI first evicts the model with the most offloaded memory."""
        return math.inf
