"""The worker pool's lifetime, and its integration with ComfyUI's memory manager, which cannot see other processes."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ..comfy_compat import memory
from ..comfy_compat.patches import compute_model_key
from ..models.common.job import SamplingJob
from ..utils.messages import log_info, log_warning
from . import speeds
from .devices import get_device_labels, join_names
from .multi_node.remote_node import NodeRegistry
from .planner import DeviceSpeed
from .remote_model import is_device_in_use
from .workers.messages import BeginRun, FreeMemory
from .workers.pool import WorkerPool
from .workers.transfer import serialize_model, serialize_patches


class PoolManager:
    """Owns the state that outlives a prompt. It is a singleton, because two pools would compete for the same GPUs."""

    def __init__(self) -> None:
        self.pool: WorkerPool | None = None
        self.node_registry = NodeRegistry()
        self.memory_listeners: list[memory.MemoryPressureListener] = []
        self.speed_keys: dict[Hashable, str] = {}  # they contain GPU names, which only a worker can query
        self.unsaved_speeds: dict[Hashable, tuple[DeviceSpeed, ...]] = {}  # those that could not be written

    @contextmanager
    def acquire_pool(self, devices: tuple[str, ...], transport: str) -> Iterator[WorkerPool]:
        """Yield the pool, starting it if necessary. ComfyUI cannot reclaim its memory until the context exits."""
        self._remove_memory_listeners()
        if (pool := self.pool) is None or (pool.devices, pool.transport) != (devices, transport) or not pool.is_alive:
            log_info(
                f"Starting workers on {join_names(get_device_labels(devices))}. "
                "This can take a minute; later runs reuse them."
            )
            self.release_pool()
            _free_device_memory(devices, [0] * len(devices), [0] * len(devices))  # a CUDA context needs VRAM too
            pool = self.pool = WorkerPool(devices, transport)
        try:
            yield pool
        finally:
            for device in {*filter(is_device_in_use, map(torch.device, devices)), model_management.get_torch_device()}:
                self.memory_listeners.append(
                    memory.MemoryPressureListener(device, partial(_free_worker_memory, pool, str(device)), pool.close)
                )

    def release_pool(self) -> None:
        self._remove_memory_listeners()
        if self.pool is not None:
            self.pool.close()

    def _remove_memory_listeners(self) -> None:
        while self.memory_listeners:
            self.memory_listeners.pop().unregister_listener()


pool_manager = PoolManager()
release_pool = pool_manager.release_pool


def get_device_speeds(
    model: ModelPatcher, label: str, devices: tuple[str, ...], transport: str
) -> tuple[DeviceSpeed, ...]:
    """Return the speed of each of `devices`, measured once per ComfyUI start. `label` identifies the model type."""
    if unsaved := pool_manager.unsaved_speeds.get(setup := (label, devices, transport)):
        return unsaved
    if (key := pool_manager.speed_keys.get(setup)) and (saved := speeds.load_speeds(key, len(devices))):
        return saved
    with pool_manager.acquire_pool(devices, transport) as pool:
        _free_device_memory(devices, [0] * len(devices), [0] * len(devices))
        pool.load_model(serialize_model(model))
        measured = pool.measure_speeds()
    pool_manager.speed_keys[setup] = key = speeds.build_key(devices, pool.device_names, transport, label)
    if (saved := speeds.load_speeds(key, len(devices))) and not speeds.is_underestimated(saved, measured):
        return saved
    try:
        speeds.save_speeds(key, measured)
    except OSError as error:
        pool_manager.unsaved_speeds[setup] = measured
        log_warning(
            f"The devices' speeds could not be saved in {speeds.get_speeds_path()} "
            f"({error.strerror or 'it is in use'}), so after a restart a seed may give a slightly different image. "
            "Give ComfyUI write access to that file."
        )
    else:
        log_info(f"The devices' speeds {'have increased' if saved else 'were measured'}, and are saved for later runs.")
    return measured


@contextmanager
def open_run(
    job: SamplingJob, model: ModelPatcher, devices: tuple[str, ...], transport: str, working_memory: Sequence[float]
) -> Iterator[WorkerPool]:
    """Yield a pool on which `job` has begun. The model and its patches are sent only if they have changed."""
    model_management.unload_model_and_clones(model)
    with pool_manager.acquire_pool(devices, transport) as pool:
        pool.load_model(serialize_model(model))
        if pool.patches_key != (patches_key := compute_model_key(model)):
            pool.broadcast_request(serialize_patches(model))
            pool.patches_key = patches_key
        size = sum(patcher.model_size() for patcher in (model, *model.get_nested_additional_models()))
        _free_device_memory(devices, [size - loaded_bytes for loaded_bytes in pool.loaded_bytes], working_memory)
        pool.broadcast_request(BeginRun(job, list(working_memory)))
        try:
            yield pool
        finally:
            if pool.is_alive:
                pool.end_run()


def release_if_unused() -> None:
    """Release a pool that has only measured speeds. One that has sampled may be needed by another sampler."""
    if pool_manager.pool is not None and pool_manager.pool.patches_key is None:
        release_pool()


def _free_device_memory(devices: Sequence[str], weights: Sequence[float], working: Sequence[float]) -> None:
    for device, weight_bytes, working_bytes in zip(map(torch.device, devices), weights, working, strict=True):
        if device.type != "cpu" and is_device_in_use(device):
            memory.free_memory_for_worker(device, weight_bytes, working_bytes)


def _free_worker_memory(pool: WorkerPool, target_device: str, byte_count: float) -> None:
    if pool.is_alive and pool.patches_key is not None:  # it has sampled, so it has weights loaded
        pool.broadcast_request(FreeMemory([byte_count * (device == target_device) for device in pool.devices]))
