"""ComfyUI's handle to one worker process. Threads do the pipe I/O, so that a full pipe cannot block a prompt."""

import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, cast

import psutil
import torch

from ...comfy_compat.startup import get_comfyui_directory
from .codec import Frame, read_frame, write_frame
from .messages import MESSAGE_CODEC

WorkerMessage = tuple["WorkerProcess", object]  # the message is None once the process has exited

ENTRY_POINT = Path(__file__).resolve().parents[2] / "__main__.py"

_GPU_ERROR = re.compile(r"(?:CUDA|HIP) error: .*")  # the following lines are debugging hints
_ERROR_HINTS = {
    r"out of memory|not enough memory|allocate memory|MemoryError|ALLOC_FAILED|bad_alloc": (
        " Use a smaller image, batch or model file."
    ),
    r"illegal (memory access|instruction)|launch failure|misaligned address": (
        " That is a fault in a GPU kernel or the driver, and not a lack of memory. If it recurs, update the driver, and"
        " start ComfyUI without --fast and --use-sage-attention."
    ),
}


class WorkerProcess:
    def __init__(self, name: str, log_path: Path, replies: SimpleQueue[WorkerMessage], visible_gpu: int | None) -> None:
        """Start the process. If `visible_gpu` is not None, all other GPUs are hidden from it."""
        self.name, self.log_path = name, log_path
        self.completed_blocks, self.last_waiting_time = 0, -math.inf  # from its last heartbeat
        self.send_queue: SimpleQueue[Frame | None] = SimpleQueue()
        isolated = ["-s"] if sys.flags.no_user_site else []  # as the portable Windows build is started
        command = [sys.executable, *isolated, ENTRY_POINT, "--comfyui", get_comfyui_directory(), "worker"]
        environment = _build_environment() | ({} if visible_gpu is None else _build_visibility_environment(visible_gpu))
        with log_path.open("wb") as log_file:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file, env=environment
            )
        self._threads = [
            Thread(target=self._write_requests, daemon=True),
            Thread(target=self._read_replies, args=(replies,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _write_requests(self) -> None:
        with suppress(OSError), cast(IO[bytes], self.popen.stdin) as pipe:  # the reader thread reports an exit
            while frame := self.send_queue.get():
                write_frame(pipe, frame)

    def _read_replies(self, replies: SimpleQueue[WorkerMessage]) -> None:
        with suppress(EOFError), cast(IO[bytes], self.popen.stdout) as pipe:
            while True:
                replies.put((self, MESSAGE_CODEC.unpack(read_frame(pipe))))
        replies.put((self, None))

    def describe_exit(self) -> str:
        code, log = self.popen.wait(), self.log_path.read_text(errors="replace")
        if code == -9:  # SIGKILL
            return f"{self.name} was killed by signal 9, which is what the system does when RAM runs out."
        outcome = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        cause = match[0] if (match := _GPU_ERROR.search(log)) else " ".join(log.strip().splitlines()[-3:])
        return append_error_hint(f"{self.name} {outcome}: {cause}")

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.send_queue.put(None)
        for thread in self._threads:
            thread.join()


def append_error_hint(error: str) -> str:
    error = error[: match.end()] if (match := _GPU_ERROR.search(error)) else error
    return f"{error.rstrip('.: ')}." + next(
        (text for cause, text in _ERROR_HINTS.items() if re.search(cause, error)), ""
    )


def _build_environment() -> dict[str, str]:
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if any(entry.address == "127.0.0.1" for entry in addresses))
    loopback_only = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
    }
    allocator = {  # ComfyUI's choice of allocator is reported to break NCCL
        name: re.sub(r"backend:cudaMallocAsync,?", "", os.environ[name]).rstrip(",")
        for name in os.environ.keys() & {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}
    }
    return os.environ | loopback_only | allocator


def _build_visibility_environment(gpu: int) -> dict[str, str]:
    """Return variables that expose only `gpu`. An index beyond ComfyUI's list is a GPU that it hid by default."""
    variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
    visible = (os.environ.get(variable) or os.environ.get("CUDA_VISIBLE_DEVICES", "")).replace(",", " ").split()
    return dict.fromkeys({variable, "CUDA_VISIBLE_DEVICES"}, visible[gpu] if gpu < len(visible) else str(gpu))
