"""The RPC server of a remote node. It runs the same worker pool as ComfyUI, on local copies of the model files."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

from comfy.model_management import InterruptProcessingException, interrupt_current_processing

from ...loading.gguf import find_gguf_package
from ...utils.files import FileSignature
from ..devices import select_transport
from ..workers import messages
from ..workers.codec import Frame
from ..workers.pool import WorkerPool
from ..workers.signals import FailureReply
from ..workers.transfer import get_file_signatures
from .file_hashes import FileDigest, compute_source_digest, find_by_digest
from .messages import RPC_CANCEL, RPC_CODEC, RPC_ECHO, RPC_REQUEST, RPC_STORE, NodeReady, PrepareNode, RunSteps


class RemoteWorker:
    def __init__(self, devices: tuple[str, ...], print_line: Callable[[str], object]) -> None:
        self.devices, self.print_line, self.version = devices, print_line, compute_source_digest()
        self.pool: WorkerPool | None = None
        self.ready: NodeReady | None = None  # for the loaded model
        self.caller_id: str | None = None  # who loaded it; two ComfyUI servers may share one invitation
        self.controls: dict[str, Path] = {}
        self.file_signatures: dict[Path, list[FileSignature]] = {}  # at the time of hashing
        self.uploaded_tensors = bytearray()  # of the last LoRAs, so that a strength change needs no upload
        self.is_stepping = False
        self.executor = ThreadPoolExecutor(1)  # Dask's event loop must stay free to send heartbeats

    @property
    def handlers(self) -> dict[str, Callable[..., Awaitable[Any]]]:
        return {
            RPC_ECHO: self.handle_echo,
            RPC_STORE: self.handle_store,
            RPC_REQUEST: self.handle_request,
            RPC_CANCEL: self.handle_cancel,
        }

    async def handle_echo(self, data: bytes) -> tuple[str, bytes]:
        return self.version, data

    async def handle_store(self, caller: str, start: int, data: bytes) -> None:
        if caller == self.caller_id:
            self.uploaded_tensors[start:] = data

    async def handle_request(self, caller: str, text: bytes, tensors: bytes | None) -> Frame:
        """Handle the request frame (`text`, `tensors`). If `tensors` is None, use the uploaded tensors."""
        frame = text, bytes(self.uploaded_tensors) if tensors is None else tensors
        return await asyncio.wrap_future(self.executor.submit(self._process_frame, caller, frame))

    async def handle_cancel(self, caller: str) -> None:
        if self.is_stepping and caller == self.caller_id:
            interrupt_current_processing(True)

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    def _process_frame(self, caller: str, frame: Frame) -> Frame:
        interrupt_current_processing(False)
        try:
            if isinstance(request := RPC_CODEC.unpack(frame), PrepareNode):
                self.caller_id = caller
            elif caller != self.caller_id:
                raise ValueError("Another ComfyUI is using it.")
            return RPC_CODEC.pack(self._dispatch_request(request))
        except InterruptProcessingException:
            return RPC_CODEC.pack([])
        except Exception as error:  # ComfyUI reports it, and falls back to other devices
            self.print_line(f"Request failed: {error}")
            return RPC_CODEC.pack(FailureReply(str(error)))

    @property
    def _running_pool(self) -> WorkerPool:
        if self.pool is None or not self.pool.is_alive:
            raise ValueError("Its workers have exited.")
        return self.pool

    @singledispatchmethod
    def _dispatch_request(self, request: object) -> object:
        raise TypeError(f"A remote node has no handler for {type(request).__name__}.")

    @_dispatch_request.register
    def _prepare_node(self, request: PrepareNode) -> NodeReady:
        path = _find_local_copy(request.model)
        self.controls = {name: _find_local_copy(digest) for name, digest in request.controls.items()}
        self.file_signatures = {source: get_file_signatures(source) for source in (path, *self.controls.values())}
        if gguf := request.load.gguf:
            if (package_directory := find_gguf_package()) is None:
                raise ValueError("It lacks ComfyUI-GGUF. Install that there.")
            gguf = gguf._replace(package_directory=package_directory)
        load = replace(request.load, path=path, file_signatures=self.file_signatures[path], gguf=gguf)
        if self.pool is None or not self.pool.is_alive:
            self.close()
            self.pool = WorkerPool(self.devices, select_transport(self.devices))
        elif self.pool.model:
            self.pool.end_run()  # a lost connection may have left a run open
        if self.ready is None or self.pool.model != load:
            self.print_line(f"Loading {request.model.name}.")
            self.ready = None
            self.pool.load_model(load)
            self.ready = NodeReady(self.devices, self.pool.measure_speeds())
        return self.ready

    @_dispatch_request.register
    def _apply_patches(self, request: messages.ApplyPatches) -> object:
        return self._running_pool.broadcast_request(request)[0]

    @_dispatch_request.register
    def _begin_run(self, request: messages.BeginRun) -> object:
        for path, signatures in self.file_signatures.items():
            if get_file_signatures(path) != signatures:
                raise ValueError(f"Its {path.name} has changed.")
        return self._running_pool.broadcast_request(replace(request, files=self.controls))[0]

    @_dispatch_request.register
    def _run_steps(self, request: RunSteps) -> list[messages.StepResult]:
        self.is_stepping = True
        try:
            return self._running_pool.run_steps(request.steps)
        finally:
            self.is_stepping = False

    @_dispatch_request.register
    def _end_run(self, _: messages.EndRun) -> None:
        self._running_pool.end_run()


def _find_local_copy(digest: FileDigest) -> Path:
    if (path := find_by_digest(digest)) is None:
        raise ValueError(f"It lacks {digest.name}. Copy that into its models directory, under any name.")
    return path
