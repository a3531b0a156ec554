"""Data-parallel tile sampling. Each tile's sampler is a coroutine, and their forward passes form one step."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import torch
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider
from torch import Tensor

from ..comfy_compat.sampling import override_attribute
from ..sampling.tiling.comfy_sampler import sample_with_loaded_model
from ..sampling.tiling.run import TileRun
from ..utils.messages import log_info
from .coroutine import Coroutine
from .devices import get_device_labels, join_names
from .planner import Plan

_MAX_TILES_PER_DEVICE = 2  # on average; a device caches the reference images of all its tiles
_MIN_SPEEDUP = 1.03  # required of a higher concurrency


def select_tile_concurrency(plan_step: Callable[[int], Plan], tile_count: int, devices: Sequence[str]) -> int:
    """Return how many of `tile_count` tiles to sample concurrently. A faster device may get more than one."""

    def estimate_seconds(count: int) -> float:
        groups, remainder = divmod(tile_count, count)
        return groups * plan_step(count).seconds + (plan_step(remainder).seconds if remainder else 0)

    counts = range(min(tile_count, len(devices)), min(tile_count, _MAX_TILES_PER_DEVICE * len(devices)) + 1)
    min_seconds = min(map(estimate_seconds, counts))
    count = next(count for count in counts if estimate_seconds(count) <= _MIN_SPEEDUP * min_seconds)
    if count == 1 or len((plan := plan_step(count)).groups) == 1:
        return 1
    labels = get_device_labels(devices)
    log_info(f"Tiles are sampled side by side, on {join_names([labels[rank] for rank in plan.ranks])}.")
    return count


def sample_concurrently(executor: WrapperExecutor, runs: Sequence[TileRun]) -> Sequence[Tensor]:
    """Sample `runs` within one combined run, which prepares the workers and whose sampler is replaced by theirs."""
    if len(runs) == 1:
        return [runs[0].sample_tile(executor)]
    guider, job = executor.class_obj, runs[0].job
    layouts = {name: tuple(layout for run in runs for layout in run.job.branches[name]) for name in job.branches}
    combined_job = replace(
        job, geometry=replace(job.geometry, batch_indices=job.geometry.batch_indices * len(runs)), branches=layouts
    )
    # A tile omits the conditionings whose masks miss it. The run must load the ControlNets of all of them.
    conds = {
        name: list({cond["uuid"]: cond for run in runs for cond in run.conds[name]}.values()) for name in runs[0].conds
    }
    results: list[Tensor] = []

    def sample_all(*_: object, **__: object) -> Tensor:
        results.extend(_run_round_robin(guider, runs))
        return torch.cat([result.flatten() for result in results])  # the caller checks it for NaN

    with override_attribute(guider, "inner_sample", sample_all):
        replace(runs[0], job=combined_job, conds=conds, overlap_blender=None).sample_tile(executor)
    return results


def _run_round_robin(guider: CFGGuider, runs: Sequence[TileRun]) -> list[Tensor]:
    """Resume the samplers in a fixed order, so that each tile is assigned to the same device at every step."""
    with ThreadPoolExecutor(len(runs)) as threads, ExitStack() as stack:
        functions = (
            partial(sample_with_loaded_model, guider, run.conds, run.build_options(guider.model_options), run.call)
            for run in runs
        )
        samplers = [stack.enter_context(closing(Coroutine(function, threads))) for function in functions]
        results: dict[Coroutine, Tensor] = {}
        while unfinished := [sampler for sampler in samplers if not sampler.finished]:
            results |= {sampler: sampler.send(None) for sampler in unfinished}
        return [results[sampler] for sampler in samplers]
