"""Partitioning of a step's batch among nodes. A network is too slow for sequence parallelism."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from ..planner import MAX_TIME_RATIO, DeviceSpeed, Plan, StepWorkload, select_plan


class NodeProfile(NamedTuple):
    """The measured devices and network connection of a remote node."""

    devices: tuple[str, ...]
    speeds: tuple[DeviceSpeed, ...]
    latency: float  # round trip, in seconds
    bandwidth: float  # bytes per second


def plan_across_nodes(
    split: str,
    speeds: tuple[DeviceSpeed, ...],
    node_profiles: Mapping[int, NodeProfile],
    bytes_per_element: float,
    workload: StepWorkload,
    batch_size: int,
    branch_count: int,
    comfyui_rank: int | None = None,
) -> Plan:
    """Assign each batch element to the node that would finish it first. The local node, with `speeds`, gets at least 1.

    `node_profiles` is keyed by each node's first rank. `bytes_per_element` is the network traffic per step.
    """
    local_plan = select_plan(split, speeds, workload, batch_size, branch_count, comfyui_rank)

    @cache
    def plan_node(first_rank: int, count: int) -> Plan:
        profile = node_profiles.get(first_rank)
        plan = select_plan(split, profile.speeds if profile else speeds, workload, count, min(branch_count, count))
        groups = tuple(group._replace(ranks=tuple(first_rank + rank for rank in group.ranks)) for group in plan.groups)
        transfer_seconds = profile.latency + count * bytes_per_element / profile.bandwidth if profile else 0
        return Plan(groups, plan.batch_sizes, plan.seconds + transfer_seconds)

    batch_sizes = {0: 1} | dict.fromkeys(node_profiles, 0)
    for _ in range(batch_size - 1):
        # With an explicit `split`, every node gets an element before any gets a second.
        idle = [first_rank for first_rank, count in batch_sizes.items() if not count and split != "auto"]
        batch_sizes[
            min(idle or batch_sizes, key=lambda first_rank: plan_node(first_rank, batch_sizes[first_rank] + 1).seconds)
        ] += 1
    groups, counts, seconds = zip(
        *(plan_node(first_rank, count) for first_rank, count in batch_sizes.items() if count), strict=True
    )
    combined_plan = Plan(sum(groups, ()), sum(counts, ()), max(seconds))
    return (
        combined_plan
        if len(groups) > 1 and (split != "auto" or combined_plan.seconds < MAX_TIME_RATIO * local_plan.seconds)
        else local_plan
    )
