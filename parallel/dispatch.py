"""The queue of forward passes. Its work items, from all CFG branches and tiles, go to the workers in one step.

ComfyUI calls the model synchronously, so a forward pass enqueues its item and lets the other producers run before
the queue is flushed. A CFG branch runs as a nested call, on the same thread. A tile's sampler spans many steps, and
is a coroutine.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor

from ..comfy_compat.types import Cond, Options
from ..model_patches.session import WRAPPER_KEY
from ..models import ARCHITECTURES
from ..models.common.inputs import ForwardInputs
from ..models.common.job import SamplingJob
from ..models.common.layout import Shard
from ..utils.messages import log_info
from .coroutine import get_current_coroutine
from .multi_node.cluster import Cluster
from .planner import Plan, ProcessGroup, describe_plan
from .remote_model import get_forward_wrapper_keys
from .shape import ModelShape
from .workers.messages import RunStep
from .workers.passes import PassSender, get_torch_settings


@dataclass
class WorkItem:
    """One forward pass. Its batch elements may be partitioned among several process groups."""

    inputs: ForwardInputs
    options: Options
    velocities: list[torch.Tensor] = field(default_factory=list)  # one per group; empty until the queue is flushed


Assignment = list[tuple[WorkItem, slice]]  # the batch elements that one process group computes


class Dispatcher:
    def __init__(self, job: SamplingJob, cluster: Cluster, model_shape: ModelShape) -> None:
        self.cluster, self.model_shape = cluster, model_shape
        self.build_layout = ARCHITECTURES[job.geometry.family].build_layout
        self.queue: list[WorkItem] = []
        self.pending_branches: list[Callable[[], None]] = []  # each predicts one CFG branch of the current step
        self.pass_senders: dict[tuple[int, ...], PassSender] = defaultdict(
            partial(PassSender, job.condition_cache_size)
        )
        self.logged_messages: set[str] = set()

    def wrap_calc_cond_batch(
        self,
        executor: WrapperExecutor,
        model: BaseModel,
        branches: list[list[Cond] | None],
        x: torch.Tensor,
        sigmas: torch.Tensor,
        model_options: Options,
    ) -> list[torch.Tensor]:
        """Start each CFG branch inside the previous branch's forward pass, so that all are queued before one flush.

        A third-party wrapper could observe the nesting, so if there is one, the branches run in ComfyUI's order.
        """
        if get_forward_wrapper_keys(model_options) - {WRAPPER_KEY}:
            return executor(model, branches, x, sigmas, model_options)
        predictions = [torch.zeros_like(x) for _ in branches]

        def predict_branch(index: int) -> None:
            single_branch = [branch if position == index else None for position, branch in enumerate(branches)]
            predictions[index] = executor(model, single_branch, x, sigmas, model_options)[index]

        self.pending_branches = [partial(predict_branch, index) for index, branch in enumerate(branches) if branch]
        while self.pending_branches:
            self.pending_branches.pop(0)()
        return predictions

    def forward(self, inputs: ForwardInputs, options: Options) -> torch.Tensor:
        self.queue.append(item := WorkItem(inputs, options))
        while self.pending_branches and not item.velocities:
            self.pending_branches.pop(0)()
        if not item.velocities and (tile_sampler := get_current_coroutine()):
            tile_sampler.suspend(None)
        if not item.velocities:
            self.flush()
        return torch.cat(item.velocities).to(inputs.x.device)

    def flush(self) -> None:
        items, self.queue = self.queue, []
        if not items:
            return
        replies = None
        while replies is None:  # a remote node was lost: plan the step again without it
            plan = self._plan_step(items)
            assignments = list(_partition_batch(items, plan.batch_sizes))
            replies = self.cluster.run_steps(list(map(self._build_step, plan.groups, assignments)))
        self._log_once(line for reply in replies for line in reply.log_messages)
        results = (reply.velocities for reply in replies if reply.velocities)
        for assignment, velocities in zip(assignments, results, strict=True):
            for (item, _), velocity in zip(assignment, velocities, strict=True):
                item.velocities.append(velocity)

    def _build_step(self, group: ProcessGroup, assignment: Assignment) -> RunStep:
        passes = [
            self.pass_senders[group.ranks].serialize_pass(item.inputs, item.options, batch_slice)
            for item, batch_slice in assignment
        ]
        return RunStep(group, passes, get_torch_settings())

    def _plan_step(self, items: Sequence[WorkItem]) -> Plan:
        workload = max(
            self.model_shape.get_workload(self.build_layout(item.inputs.condition, item.inputs.x)) for item in items
        )
        branch_count = sum(len(set(item.options.get("cond_or_uncond", [0]))) for item in items)
        plan = self.cluster.plan_step(workload, sum(len(item.inputs.x) for item in items), branch_count)
        if get_current_coroutine() is None:  # the plan for concurrent tiles is logged once, before they start
            self._log_once(describe_plan(plan, branch_count, self.cluster.devices, self.cluster.unavailable_ranks))
        return plan

    def _log_once(self, lines: Iterator[str]) -> None:
        for line in lines:
            if line not in self.logged_messages:
                self.logged_messages.add(line)
                log_info(line)


def _partition_batch(items: Sequence[WorkItem], batch_sizes: Sequence[int]) -> Iterator[Assignment]:
    """Split the concatenated batch of `items` into consecutive parts of `batch_sizes` elements."""
    item_bounds = list(pairwise(accumulate((len(item.inputs.x) for item in items), initial=0)))
    for group_bounds in pairwise(accumulate(batch_sizes, initial=0)):
        overlaps = (Shard(*bounds).to_local_slice(slice(*group_bounds)) for bounds in item_bounds)
        yield [
            (item, batch_slice)
            for item, batch_slice in zip(items, overlaps, strict=True)
            if batch_slice.start < batch_slice.stop
        ]
