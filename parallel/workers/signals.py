"""Control messages that start, monitor and cancel a worker. It decodes them before it can import ComfyUI."""

from dataclasses import dataclass
from typing import Any

from .codec import Codec

HEARTBEAT_INTERVAL_SECONDS = 0.5  # while a worker is busy


@dataclass(frozen=True)
class StartWorker:
    rank: int
    world_size: int
    device: str
    thread_count: int
    flags: dict[str, Any]  # ComfyUI's command-line flags


@dataclass(frozen=True)
class CancelStep:
    """Cancel the step in progress."""


@dataclass(frozen=True)
class WorkerHeartbeat:
    completed_blocks: int
    waiting: bool  # blocked on a peer


@dataclass(frozen=True)
class FailureReply:
    error: str


SIGNAL_CODEC = Codec(StartWorker, CancelStep, WorkerHeartbeat, FailureReply)
