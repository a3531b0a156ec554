"""The requests that the pool sends to its workers, and their replies. `Request[T]` has a reply of type T."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ...comfy_compat.models import Precision
from ...comfy_compat.patches import WeightPatch, WeightPatches
from ...core.geometry import LatentGeometry
from ...core.nag import NagConfig
from ...core.sizes import Size
from ...loading.gguf import GgufLoaderConfig
from ...models import FAMILIES
from ...models.common.attention_guidance import AttentionGuidance, GuidanceText
from ...models.common.inputs import Condition, ControlInput, ForwardInputs
from ...models.common.job import SamplingJob, ScheduledControl
from ...models.common.layout import Span, TokenLayout
from ...utils.files import FileSignature
from ..planner import DeviceSpeed, ProcessGroup
from .codec import Codec
from .signals import SIGNAL_CODEC

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    pass


class StepStatistics(NamedTuple):
    """One worker's timing and traffic for a step."""

    seconds: float
    seconds_waited: float
    bytes_sent: int


class ForwardPass(NamedTuple):
    inputs: ForwardInputs  # without the condition and control hints, if the group has cached them
    slot: int  # the group's cache slot for the condition
    options: dict[str, Any]  # the transformer options that are plain data


class SerializedAdapter(NamedTuple):
    """One of ComfyUI's weight adapters, such as a LoRA on one layer."""

    kind: str
    weights: Any


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class MemoryUsage:
    weight_bytes: int  # on the worker's device


@dataclass(frozen=True)
class StepResult:
    velocities: list[torch.Tensor]  # one per pass; only a group's first rank sends them
    log_messages: list[str]
    statistics: StepStatistics


@dataclass(frozen=True)
class Listen(Request[str]):
    """The reply is the address of the worker's listener."""

    directory: Path
    key: str


@dataclass(frozen=True)
class ConnectSharedMemory(Request[str]):
    """The reply is the worker's device name."""

    addresses: list[str]
    key: str


@dataclass(frozen=True)
class InitDistributed(Request[str]):
    """The reply is the worker's device name."""

    store: Path
    nccl: bool


@dataclass(frozen=True)
class LoadModel(Request[MemoryUsage]):
    path: Path
    file_signatures: list[FileSignature]  # so that an overwritten file is reloaded
    variant: str
    precision: Precision  # selected in ComfyUI's process, so that different GPU models use the same one
    fp8_matmuls: bool
    gguf: GgufLoaderConfig | None = None


@dataclass(frozen=True)
class MeasureSpeed(Request[DeviceSpeed]):
    pass


@dataclass(frozen=True)
class ApplyPatches(Request[Done]):
    patches: WeightPatches
    module_configs: dict[str, torch.Tensor]  # by module path
    force_cast: bool


@dataclass(frozen=True)
class BeginRun(Request[MemoryUsage]):
    job: SamplingJob
    working_memory: list[float]  # bytes, by rank
    files: dict[str, Path] = field(default_factory=dict)  # the job's ControlNet paths on a remote node


@dataclass(frozen=True)
class RunStep(Request[StepResult]):
    group: ProcessGroup
    passes: list[ForwardPass]
    torch_settings: dict[str, Any]


@dataclass(frozen=True)
class EndRun(Request[Done]):
    pass


@dataclass(frozen=True)
class FreeMemory(Request[MemoryUsage]):
    """Free VRAM that ComfyUI needs for its text encoder or VAE."""

    byte_counts: list[float]  # by rank


_REQUEST_TYPES = Request.__subclasses__()
_REPLY_TYPES = (Done, MemoryUsage, StepResult)
_JOB_TYPES = (SamplingJob, LatentGeometry, Size, TokenLayout, Span, ScheduledControl)
_PASS_TYPES = (ForwardPass, ForwardInputs, Condition, ControlInput, AttentionGuidance, GuidanceText, NagConfig)
_OTHER_TYPES = (SerializedAdapter, GgufLoaderConfig, WeightPatch, Precision, StepStatistics, DeviceSpeed, ProcessGroup)
MESSAGE_CODEC = Codec(
    *SIGNAL_CODEC.types.values(),
    *_REQUEST_TYPES,
    *_REPLY_TYPES,
    *_JOB_TYPES,
    *_PASS_TYPES,
    *_OTHER_TYPES,
    constants=FAMILIES,
)
