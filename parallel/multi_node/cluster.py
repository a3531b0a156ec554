"""The devices of one run: the local ranks first, then those of each remote node that has the run's model files."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from comfy import model_management
from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher

from ...comfy_compat.patches import compute_model_key
from ...models.common.job import SamplingJob
from ...utils.messages import log_info, log_warning
from ..planner import DeviceSpeed, Plan, StepWorkload
from ..workers.messages import BeginRun, RunStep, StepResult
from ..workers.pool import WorkerPool
from ..workers.transfer import serialize_patches
from .partition import NodeProfile, plan_across_nodes
from .remote_node import RemoteNode

REMOTE_STEP_TIMEOUT_SECONDS = 12  # the minimum; it is extended if the step is slow locally too

_BEGIN_TIMEOUT_SECONDS = 0.25  # a node that needs longer to begin a run joins at a later step
_MAX_SLOW_STEPS = 2  # consecutive steps that a node slows before it is excluded; the first may be a cold start
_POLL_SECONDS = 0.05


@dataclass
class _ClusterMember:
    node: RemoteNode
    profile: NodeProfile
    ranks: range
    begin_future: Future[None] | None = None
    slow_step_count: int = 0
    excluded: bool = False

    def to_local_ranks(self, step: RunStep) -> RunStep:
        """Return `step` with its cluster-wide ranks converted to this node's local ranks."""
        ranks = tuple(rank - self.ranks.start for rank in step.group.ranks)
        return replace(step, group=step.group._replace(ranks=ranks))


@dataclass
class Cluster:
    local_devices: tuple[str, ...]
    speeds: tuple[DeviceSpeed, ...]
    split: str
    comfyui_rank: int | None  # the rank on ComfyUI's device
    node_profiles: Mapping[RemoteNode, NodeProfile]
    bytes_per_element: float
    pool: WorkerPool = field(init=False)

    def __post_init__(self) -> None:
        first_ranks = accumulate(
            (len(node_profile.devices) for node_profile in self.node_profiles.values()), initial=len(self.local_devices)
        )
        self.members = [
            _ClusterMember(node, profile, range(first_rank, first_rank + len(profile.devices)))
            for (node, profile), first_rank in zip(self.node_profiles.items(), first_ranks, strict=False)
        ]
        self.devices = sum((member.profile.devices for member in self.members), self.local_devices)
        self.available_members = self.members  # those that the planner may use

    @property
    def unavailable_ranks(self) -> set[int]:
        return {rank for member in self.members if member not in self.available_members for rank in member.ranks}

    def plan_step(self, workload: StepWorkload, batch_size: int, branch_count: int) -> Plan:
        for member in self.members:
            if member.begin_future and member.begin_future.done() and (error := member.begin_future.exception()):
                self._mark_lost(member, str(error))
        self.available_members = [
            member
            for member in self.members
            if not member.excluded and (not member.begin_future or member.begin_future.done())
        ]
        node_profiles = {member.ranks.start: member.profile for member in self.available_members}
        return plan_across_nodes(
            self.split,
            self.speeds,
            node_profiles,
            self.bytes_per_element,
            workload,
            batch_size,
            branch_count,
            self.comfyui_rank,
        )

    @contextmanager
    def open_remote_runs(self, job: SamplingJob, model: ModelPatcher, working_bytes: float) -> Iterator[None]:
        """Begin `job` on the remote nodes asynchronously, while the local workers are prepared. End it on exit."""
        for member in self.members:
            request = BeginRun(job, [working_bytes] * len(member.ranks))
            member.begin_future = member.node.begin_run(compute_model_key(model), serialize_patches(model), request)
        try:
            yield
        finally:
            for member in self.members:
                if member.begin_future and not member.begin_future.cancel():
                    member.node.end_run()

    def attach_pool(self, pool: WorkerPool) -> None:
        self.pool = pool
        wait([member.begin_future for member in self.members if member.begin_future], _BEGIN_TIMEOUT_SECONDS)
        for member in self.members:
            if member.begin_future and not member.begin_future.done():
                log_info(f"{member.node.name} is loading its weights and LoRAs, and will be used once they are loaded.")

    def run_steps(self, steps: Sequence[RunStep]) -> list[StepResult] | None:
        """Return the replies in the order of `steps`, or None if a node was lost and the step must be repeated."""
        start, local_steps = time.monotonic(), [step for step in steps if step.group.ranks[0] < len(self.local_devices)]
        steps_by_member = (
            (member, [step for step in steps if step.group.ranks[0] in member.ranks]) for member in self.members
        )
        pending = [
            (member, node_steps, member.node.submit_steps(list(map(member.to_local_ranks, node_steps))))
            for member, node_steps in steps_by_member
            if node_steps
        ]
        try:
            replies = self.pool.run_steps(local_steps)
            seconds_per_element = (time.monotonic() - start) / _count_batch_elements(local_steps)
            deadline = start + max(REMOTE_STEP_TIMEOUT_SECONDS, 2 * seconds_per_element * _count_batch_elements(steps))
            for member, node_steps, reply in pending:
                replies += self._wait_for_reply(member, reply, deadline)
                is_slow = time.monotonic() - start > seconds_per_element * _count_batch_elements(
                    [*local_steps, *node_steps]
                )
                member.slow_step_count = (member.slow_step_count + 1) * is_slow
        except InterruptProcessingException:
            for member, *_ in pending:
                member.node.cancel_step()
            raise
        if any(member.excluded for member, *_ in pending):
            return None
        for member, *_ in pending:
            if member.slow_step_count >= _MAX_SLOW_STEPS and self.split == "auto":
                member.excluded = True
                log_info(f"{member.node.name} is slower than measured, so this run continues without it.")
        return replies

    def _wait_for_reply(self, member: _ClusterMember, reply: Future[Any], deadline: float) -> list[StepResult]:
        while not wait([reply], _POLL_SECONDS).done:
            model_management.throw_exception_if_processing_interrupted()
            if time.monotonic() > deadline:
                self._mark_lost(member, "The step timed out.")
                return []
        if error := reply.exception():
            self._mark_lost(member, str(error))
            return []
        return reply.result()

    @staticmethod
    def _mark_lost(member: _ClusterMember, cause: str) -> None:
        if not member.excluded:
            member.excluded = True
            member.node.invalidate_state()
            log_warning(f"{member.node.name} was lost, so its work is computed on the other devices. {cause}")


def _count_batch_elements(steps: Sequence[RunStep]) -> int:
    return sum(len(forward_pass.inputs.x) for step in steps for forward_pass in step.passes)
