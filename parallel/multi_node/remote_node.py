"""ComfyUI's client for a remote node, and the node registry. Slow operations run in a background thread."""

import hashlib
import secrets
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import folder_paths

from ...utils.files import FileSignature
from ...utils.messages import log_info, log_warning
from ..workers import messages
from ..workers.codec import Frame
from ..workers.signals import FailureReply
from . import invitation
from .file_hashes import compute_file_digest, compute_source_digest
from .messages import RPC_CANCEL, RPC_CODEC, RPC_ECHO, RPC_REQUEST, RPC_STORE, PrepareNode, RunSteps
from .partition import NodeProfile

if TYPE_CHECKING:
    from .network import ClusterClient

_UPLOAD_CHUNK_BYTES = 1 << 22  # of LoRA tensors per RPC, so that no copy holds the GIL for long
_PROBE_BYTES = 1 << 20  # about one latent


class NodeUnavailableError(Exception):
    """A remote node cannot take part in a run. The message gives the cause."""


class RequiredFiles(NamedTuple):
    """The model and ControlNet files of a run."""

    load: messages.LoadModel
    controls: dict[str, list[FileSignature]]

    def is_subset_of(self, other: "RequiredFiles | None") -> bool:
        return (
            other is not None
            and self.load == other.load
            and all(item in other.controls.items() for item in self.controls.items())
        )


class RemoteNode:
    def __init__(self, name: str, call: Callable[..., Future[Any]], version: str) -> None:
        self.name, self._call, self._version = name, call, version
        self._executor = ThreadPoolExecutor(1)
        self._caller_id = secrets.token_hex(8)
        self._required_files: RequiredFiles | None = None
        self._profile_future: Future[NodeProfile] = Future()
        self.patches_key: Hashable = None  # the cache key of the node's weight patches
        self._uploaded_digest = b""  # the SHA-256 of their tensors

    def request_profile(self, required_files: RequiredFiles) -> NodeProfile | None:
        """Return the node's profile if it has loaded `required_files`. If not, request that and return None."""
        done = self._profile_future.done()
        if done and not self._profile_future.exception() and required_files.is_subset_of(self._required_files):
            return self._profile_future.result()
        if done and required_files == self._required_files:
            log_warning(
                f"{self.name} is not used, and will be retried for the next run. {self._profile_future.exception()}"
            )
        else:
            log_info(f"{self.name} is loading this model, and will be used once it is ready.")
        if done or not required_files.is_subset_of(self._required_files):
            self._profile_future.cancel()
            self._required_files, self._profile_future = (
                required_files,
                self._executor.submit(self._prepare_node, required_files),
            )
        return None

    def begin_run(
        self, patches_key: Hashable, patches: messages.ApplyPatches, request: messages.BeginRun
    ) -> Future[None]:
        def send_requests() -> None:
            if self.patches_key != patches_key:
                self._send_patches(RPC_CODEC.pack(patches))
                self.patches_key = patches_key
            self._send_request(request)

        return self._executor.submit(send_requests)

    def submit_steps(self, steps: list[messages.RunStep]) -> Future[list[messages.StepResult]]:
        frame = RPC_CODEC.pack(RunSteps(steps))  # in this thread: reading GPU tensors from another is unsafe
        return self._executor.submit(self._send_frame, *frame)

    def end_run(self) -> None:
        self._executor.submit(self._send_request, messages.EndRun())

    def cancel_step(self) -> None:
        with suppress(OSError):
            self._call(RPC_CANCEL, caller=self._caller_id)

    def _prepare_node(self, required_files: RequiredFiles) -> NodeProfile:
        self.patches_key, self._uploaded_digest = None, b""
        latency = min(self._measure_round_trip(0) for _ in range(3))
        bandwidth = 2 * _PROBE_BYTES / min(self._measure_round_trip(_PROBE_BYTES) for _ in range(2))
        controls = {name: compute_file_digest(Path(name)) for name in required_files.controls}
        ready = self._send_request(
            PrepareNode(required_files.load, compute_file_digest(required_files.load.path), controls)
        )
        return NodeProfile(
            tuple(f"{device} of {self.name}" for device in ready.devices), ready.speeds, latency, bandwidth
        )

    def _measure_round_trip(self, size: int) -> float:
        data, start = secrets.token_bytes(size), time.perf_counter()
        if self._call_rpc(RPC_ECHO, data=data)[0] != self._version:
            raise NodeUnavailableError(
                "It has another version of Plumbline. Update both, then restart ComfyUI and `join`."
            )
        return time.perf_counter() - start

    def _send_patches(self, frame: Frame) -> None:
        text, tensors = frame
        if self._uploaded_digest != (digest := hashlib.sha256(tensors).digest()):
            self._uploaded_digest = b""
            for start in range(0, len(tensors), _UPLOAD_CHUNK_BYTES):
                chunk = tensors[start : start + _UPLOAD_CHUNK_BYTES]
                self._call_rpc(RPC_STORE, caller=self._caller_id, start=start, data=chunk)
            self._uploaded_digest = digest
        self._send_frame(text, None)

    def _send_request(self, request: messages.Request[messages.Reply]) -> messages.Reply:
        return self._send_frame(*RPC_CODEC.pack(request))

    def _send_frame(self, text: bytes, tensors: bytes | None) -> Any:
        reply = RPC_CODEC.unpack(self._call_rpc(RPC_REQUEST, caller=self._caller_id, text=text, tensors=tensors))
        if isinstance(reply, FailureReply):
            raise NodeUnavailableError(reply.error)
        return reply

    def _call_rpc(self, handler: str, **arguments: object) -> Any:
        try:
            return self._call(handler, **arguments).result()
        except OSError:
            raise NodeUnavailableError(
                "It cannot be reached. Check that `join` runs there, and that no firewall blocks it."
            ) from None

    def invalidate_state(self) -> None:
        """Force the node to be prepared again, because its state is unknown after a failure."""
        self._required_files = None


class NodeRegistry:
    """The remote nodes that have joined. Dask is not imported until an invitation exists."""

    def __init__(self) -> None:
        self._client: ClusterClient | None = None
        self._nodes: dict[str, RemoteNode] = {}
        self._version = ""

    def list_nodes(self) -> list[RemoteNode]:
        if (client := self._get_client()) is None:
            return []
        self._nodes = {
            address: self._nodes.get(address) or RemoteNode(name, partial(client.submit_call, address), self._version)
            for address, name in sorted(client.node_names.items())
        }
        return list(self._nodes.values())

    def _get_client(self) -> "ClusterClient | None":
        file = invitation.get_store_path(Path(folder_paths.get_user_directory()))
        if (stored := invitation.load_stored_credentials(file)) is None:
            return None
        if self._client is None or self._client.credentials != stored.local or not self._client.is_running:
            try:
                from .network import ClusterClient
            except ImportError:
                log_warning(
                    "Remote machines are not used. Install the required packages: "
                    f"pip install {invitation.REQUIRED_PACKAGES}"
                )
                return None
            self._nodes, self._version = {}, self._version or compute_source_digest()
            self._client = ClusterClient(stored.local, lambda: invitation.load_stored_credentials(file) == stored)
        return self._client
