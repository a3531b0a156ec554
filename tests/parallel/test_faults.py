"""Parallel's messages when a worker fails, and concurrent saves of device speeds. A short script is the fake worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from comfyui_plumbline.parallel import residency, speeds
from comfyui_plumbline.parallel.planner import DeviceSpeed
from comfyui_plumbline.parallel.workers import codec, pool, process
from comfyui_plumbline.parallel.workers.signals import SIGNAL_CODEC, FailureReply
from comfyui_plumbline.utils.messages import capture_messages

ILLEGAL_ACCESS_ERROR = "CUDA error: an illegal memory access was encountered"
CUDA_DEBUG_HINTS = (
    "\nCUDA kernel errors might be asynchronously reported.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)


@pytest.fixture
def get_worker_error(tmp_path, monkeypatch):
    def run_worker_script(script):
        monkeypatch.setattr(process, "ENTRY_POINT", tmp_path / "worker.py")
        process.ENTRY_POINT.write_text(f"import os, resource, sys\n{script}")
        with pytest.raises(pool.WorkerError) as raised:
            pool.WorkerPool(("cpu",), "shared_memory")
        return str(raised.value)

    return run_worker_script


@pytest.mark.parametrize(
    ("error", "too_large"),
    [
        (f"AcceleratorError: {ILLEGAL_ACCESS_ERROR}{CUDA_DEBUG_HINTS}", False),
        ("OutOfResources: out of resource: shared memory, Required: 131072", False),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
    ],
)
def test_only_out_of_memory_errors_suggest_a_smaller_image(get_worker_error, tmp_path, error, too_large):
    with (reply := tmp_path / "reply").open("wb") as file:
        codec.write_frame(file, SIGNAL_CODEC.pack(FailureReply(error)))
    messages = get_worker_error(f"os.write(1, open({str(reply)!r}, 'rb').read()); sys.stdin.buffer.read()")
    assert error.splitlines()[0].rstrip(".") in messages and "CUDA_LAUNCH_BLOCKING" not in messages
    assert ("smaller image" in messages) == too_large
    assert ("driver" in messages) == (ILLEGAL_ACCESS_ERROR in error)


@pytest.mark.parametrize(
    "exit_statement", ["resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()", "os._exit(3)"]
)
def test_cuda_abort_reports_cause_from_worker_log(get_worker_error, exit_statement):
    log = (
        f"terminate called after throwing 'c10::Error'\n  what():  {ILLEGAL_ACCESS_ERROR}{CUDA_DEBUG_HINTS}"
        + "\nframe #0: c10::Error" * 5
    )
    messages = get_worker_error(f"os.write(2, {log.encode()!r}); {exit_statement}")
    assert ILLEGAL_ACCESS_ERROR in messages and "driver" in messages and "frame #" not in messages


def test_worker_startup_is_logged_before_pool_creation(monkeypatch):
    monkeypatch.setattr(residency, "WorkerPool", Mock(side_effect=TimeoutError))
    with (
        capture_messages() as messages,
        pytest.raises(TimeoutError),
        residency.PoolManager().acquire_pool(("cpu", "cpu"), "auto"),
    ):
        pass
    assert messages == ["Starting workers on CPU 0 and CPU 1. This can take a minute; later runs reuse them."]


def test_concurrent_speed_saves_preserve_all_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "get_speeds_path", lambda: tmp_path / "speeds.json")
    pair, barrier = (DeviceSpeed(1, 1, 1, 1, 1, 1),) * 2, threading.Barrier(2)

    def save_entry(key):
        barrier.wait(10)
        speeds.save_speeds(key, pair)

    with ThreadPoolExecutor(2) as servers:
        list(servers.map(save_entry, keys := [f"model {number}" for number in range(20)]))
    assert all(speeds.load_speeds(key, 2) == pair for key in keys)
