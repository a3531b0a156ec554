"""The worker pool, with one process per device. Any failure closes the pool, and the next prompt starts a new one."""

import math
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch
from comfy import model_management
from comfy.model_management import InterruptProcessingException

from ...comfy_compat.startup import get_worker_flags
from ...loading.model_files import get_temp_directory
from ...utils.messages import log_warning
from ..planner import DeviceSpeed
from ..speeds import equalize_speeds
from ..transport import distributed
from . import messages
from .codec import Frame
from .messages import MESSAGE_CODEC, Reply, Request
from .process import WorkerMessage, WorkerProcess, append_error_hint
from .signals import HEARTBEAT_INTERVAL_SECONDS, CancelStep, FailureReply, StartWorker, WorkerHeartbeat

STEP_TIMEOUT_SECONDS = 120  # without any worker completing a block
LOAD_TIMEOUT_SECONDS = 900
CANCEL_TIMEOUT_SECONDS = 3  # workers that abort their step within this time stay loaded

_POLL_SECONDS = 0.05


class WorkerError(RuntimeError):
    pass


class WorkerPool:
    def __init__(self, devices: tuple[str, ...], transport: str) -> None:
        self.devices, self.transport, self.workers = devices, transport, list[WorkerProcess]()
        self.model: messages.LoadModel | None = None  # the loaded model
        self.patches_key: object = None  # the cache key of the applied weight patches
        self.device_names: list[str] = []  # empty until the workers are connected
        self.loaded_bytes = [0] * len(devices)  # of weights, per device
        self.step_statistics: list[messages.StepStatistics] = []  # of the last step
        self._replies: SimpleQueue[WorkerMessage] = SimpleQueue()
        self._directory = Path(tempfile.mkdtemp(prefix="plumbline-", dir=get_temp_directory()))
        nccl = transport == "distributed" and distributed.uses_nccl(devices)
        try:
            for rank, device in enumerate(devices):
                self._start_worker(rank, device, isolate_gpu=device != "cpu" and not nccl)
            self.device_names = self._connect_workers(nccl)
        except BaseException:
            self.close()
            raise

    def _start_worker(self, rank: int, device: str, isolate_gpu: bool) -> None:
        """Start a worker. `isolate_gpu` hides the other GPUs from it, as Windows requires; NCCL needs them visible."""
        visible_gpu = torch.device(device).index if isolate_gpu else None
        self.workers.append(
            WorkerProcess(f"Worker {rank} ({device})", self._directory / f"{rank}.log", self._replies, visible_gpu)
        )
        thread_count = max(1, torch.get_num_threads() // len(self.devices))
        start = StartWorker(
            rank, len(self.devices), "cuda:0" if isolate_gpu else device, thread_count, get_worker_flags()
        )
        self.workers[-1].send_queue.put(MESSAGE_CODEC.pack(start))

    def _connect_workers(self, nccl: bool) -> list[str]:
        if self.transport == "distributed":
            return self.broadcast_request(messages.InitDistributed(self._directory / "store", nccl))
        key = secrets.token_hex(32)
        with tempfile.TemporaryDirectory(prefix="plumbline-") as directory:  # a socket's path must be short
            addresses = self.broadcast_request(messages.Listen(Path(directory), key))
            return self.broadcast_request(messages.ConnectSharedMemory(addresses, key))

    @property
    def is_alive(self) -> bool:
        return bool(self.workers) and all(worker.popen.poll() is None for worker in self.workers)

    def broadcast_request(self, request: Request[Reply]) -> list[Reply]:
        """Send `request` to every worker, and return their replies. An interrupt during the call closes the pool."""
        replies = self._send_requests(
            dict.fromkeys(self.workers, MESSAGE_CODEC.pack(request)), LOAD_TIMEOUT_SECONDS, cancel_timeout=0
        )
        if isinstance(replies[0], messages.MemoryUsage):
            self.loaded_bytes = [reply.weight_bytes for reply in replies]
        return replies

    def load_model(self, request: messages.LoadModel) -> None:
        """Load the model on every worker, unless it is already loaded."""
        if self.model != request:
            self.broadcast_request(request)
            self.model, self.patches_key = request, None

    def measure_speeds(self) -> tuple[DeviceSpeed, ...]:
        return equalize_speeds(self.broadcast_request(messages.MeasureSpeed()), self.device_names)

    def end_run(self) -> None:
        self._send_requests(
            dict.fromkeys(self.workers, MESSAGE_CODEC.pack(messages.EndRun())),
            STEP_TIMEOUT_SECONDS,
            CANCEL_TIMEOUT_SECONDS,
        )

    def run_steps(self, steps: Sequence[messages.RunStep]) -> list[messages.StepResult]:
        """Send each of `steps` to the ranks of its group, and return their replies in that order."""
        frames = {step.group.ranks: MESSAGE_CODEC.pack(step) for step in steps}
        requests = {self.workers[rank]: frame for ranks, frame in frames.items() for rank in ranks}
        replies = self._send_requests(requests, STEP_TIMEOUT_SECONDS, CANCEL_TIMEOUT_SECONDS)
        self.step_statistics = [reply.statistics for reply in replies]
        return replies

    def close(self) -> None:
        for worker in self.workers:  # kill all before waiting, so that none reports its peer's death as a failure
            worker.popen.kill()
        while self.workers:
            self.workers.pop().kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _send_requests(
        self, requests: Mapping[WorkerProcess, Frame], timeout: float, cancel_timeout: float
    ) -> list[Any]:
        replies: dict[WorkerProcess, object] = {}
        for worker, request in requests.items():
            worker.send_queue.put(request)
        try:
            try:
                if not self._gather_replies(requests, replies, timeout):
                    raise self._build_error(
                        f"{self._format_unresponsive(requests, replies)} made no progress for {timeout} s."
                    )
            except InterruptProcessingException:
                self._cancel_requests(requests, replies, cancel_timeout)
                raise
        finally:
            if len(replies) < len(requests):
                self.close()
        return [replies[worker] for worker in requests]

    def _cancel_requests(
        self, workers: Collection[WorkerProcess], replies: dict[WorkerProcess, object], cancel_timeout: float
    ) -> None:
        for worker in workers:
            worker.send_queue.put(MESSAGE_CODEC.pack(CancelStep()))
        if cancel_timeout and not self._gather_replies(workers, replies, cancel_timeout, cancelling=True):
            log_warning(f"{self._format_unresponsive(workers, replies)} did not stop, so the workers were killed.")

    def _gather_replies(
        self,
        workers: Collection[WorkerProcess],
        replies: dict[WorkerProcess, object],
        timeout: float,
        cancelling: bool = False,
    ) -> bool:
        """Fill `replies`, and return False on timeout. Progress resets `timeout`, unless `cancelling` is set."""
        deadline = time.monotonic() + timeout
        while len(replies) < len(workers):
            if time.monotonic() > deadline:
                return False
            if not cancelling:
                model_management.throw_exception_if_processing_interrupted()
            try:
                worker, reply = self._replies.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if reply is None or isinstance(reply, FailureReply):
                raise self._build_error(self._describe_failure(worker, reply))
            if isinstance(reply, WorkerHeartbeat):
                progressed = reply.completed_blocks != worker.completed_blocks
                worker.completed_blocks = reply.completed_blocks
                worker.last_waiting_time = time.monotonic() if reply.waiting else -math.inf
            else:
                progressed, replies[worker], worker.last_waiting_time = True, reply, -math.inf
            if progressed and not cancelling:
                deadline = time.monotonic() + timeout
        return True

    @staticmethod
    def _format_unresponsive(workers: Collection[WorkerProcess], replies: Collection[WorkerProcess]) -> str:
        """Return the names of the `workers` that have not replied, excluding those that are blocked on a peer."""
        pending = [worker for worker in workers if worker not in replies]
        stalled = [
            worker for worker in pending if worker.last_waiting_time < time.monotonic() - 4 * HEARTBEAT_INTERVAL_SECONDS
        ]
        return ", ".join(worker.name for worker in stalled or pending)

    def _describe_failure(self, worker: WorkerProcess, reply: FailureReply | None) -> str:
        """Return the root cause. A dead worker's peers also fail and may report first, so check for an exit."""
        if reply is None:
            return worker.describe_exit()
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)
        if dead := next((other for other in self.workers if other.popen.poll() is not None), None):
            return dead.describe_exit()
        hint = " Set transport to shared_memory." if self.transport == "distributed" and not self.device_names else ""
        return append_error_hint(f"{worker.name} failed with {reply.error}") + hint

    @staticmethod
    def _build_error(cause: str) -> WorkerError:
        return WorkerError(f"{cause} The workers were stopped; queue the prompt again to start new ones.")
