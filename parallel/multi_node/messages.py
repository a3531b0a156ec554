"""RPC methods and message types for remote nodes, in addition to the worker messages."""

from dataclasses import dataclass

from ...models import FAMILIES
from ..planner import DeviceSpeed
from ..workers.codec import Codec
from ..workers.messages import MESSAGE_CODEC, LoadModel, Request, RunStep, StepResult
from .file_hashes import FileDigest

# RPC method names. These and the handlers' parameter names are the wire protocol. RPC_ECHO must never change: it is
# how two different releases detect their version mismatch.
RPC_ECHO, RPC_STORE, RPC_REQUEST, RPC_CANCEL = "plumbline_echo", "plumbline_store", "plumbline_ask", "plumbline_cancel"


@dataclass(frozen=True)
class NodeReady:
    devices: tuple[str, ...]
    speeds: tuple[DeviceSpeed, ...]


@dataclass(frozen=True)
class PrepareNode(Request[NodeReady]):
    """Locate the files by digest, and load the model."""

    load: LoadModel
    model: FileDigest
    controls: dict[str, FileDigest]  # keyed by path on the ComfyUI node, as in the job


@dataclass(frozen=True)
class RunSteps(Request[list[StepResult]]):
    steps: list[RunStep]


RPC_CODEC = Codec(*MESSAGE_CODEC.types.values(), NodeReady, PrepareNode, RunSteps, FileDigest, constants=FAMILIES)
