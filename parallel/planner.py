"""The parallelism planner. A plan depends only on measured speeds and sizes, so it is the same in every run.

A step's batch (images x CFG branches) is partitioned among process groups, which do not communicate. Within a group
the sequence is sharded, and each rank processes its shard in chunks, to overlap communication with computation.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from .devices import get_device_labels, join_names

SPLITS = ("auto", "sequence", "cfg", "batch")
SCHEMES = ("gather", "ulysses")  # see sequence_parallel.py
MAX_CHUNKS = 6
HEAD_GROUPS = 4  # all-gathered keys and values are sent in this many groups of heads

# Candidate size ratios of consecutive chunks. Shrinking chunks leave little to transfer after the last is computed.
# Growing chunks start a slow link early. The values come from a search over the cases of benchmarks/projection.py,
# where more ratios gain under 1%.
_CHUNK_RATIOS = (1, 0.65, 1.6)
_ALIGNMENT = 16  # tokens; matmul kernels work in tiles
MAX_TIME_RATIO = 0.95  # another device must save 5%, so that estimation error does not make a run slower

# Constants for quantities that are too small or too noisy to measure at startup.
_BLOCK_FLOPS = 24  # per token, times width squared: 2 x (4 in the attention projections + 8 in the MLP)
_BLOCK_LINEAR_LAYERS = 6
_EXCHANGE_LATENCY_SECONDS = 3e-4
_MESSAGE_SECONDS = 0.01  # the IPC round trip of one step


class DeviceSpeed(NamedTuple):
    """The measured throughput and capacity of one device."""

    linear_flops: float  # FLOP/s
    attention_flops: float
    chunk_overhead: float  # the cost of an extra chunk, in tokens: weights are read again, and tiles partly filled
    peer_bandwidth: float  # bytes per second to a peer, in full duplex
    upload_bandwidth: float  # bytes per second from RAM
    weight_capacity: float  # bytes
    max_chunks: float = MAX_CHUNKS  # 1 if its kernels use a dynamic input scale, which the ranks must all-reduce


class StepWorkload(NamedTuple):
    """The size of one batch element's forward pass."""

    token_count: int
    key_count: int  # keys per query
    width: int
    depth: int
    itemsize: int  # of an activation
    weight_bytes: int


class ProcessGroup(NamedTuple):
    ranks: tuple[int, ...]
    token_fractions: tuple[float, ...]  # of the sequence, per rank
    chunk_fractions: tuple[float, ...] = (1.0,)  # of each rank's shard
    scheme: str = SCHEMES[0]

    def compute_spans(self, token_count: int) -> dict[int, list[slice]]:
        """Return the token slices of each rank's chunks. They are uneven and may be empty, but are never padded."""
        weights = [fraction * chunk for fraction in self.token_fractions for chunk in self.chunk_fractions]
        spans = iter(
            partition_range(token_count, weights, _ALIGNMENT if token_count * min(weights) >= 2 * _ALIGNMENT else 1)
        )
        return {rank: [next(spans) for _ in self.chunk_fractions] for rank in self.ranks}


class Plan(NamedTuple):
    groups: tuple[ProcessGroup, ...]
    batch_sizes: tuple[int, ...]  # per group
    seconds: float  # predicted

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for group in self.groups for rank in group.ranks)


def partition_range(total: int, weights: Sequence[float], unit: int = 1) -> list[slice]:
    """Split range(`total`) into slices proportional to `weights`, with inner boundaries at multiples of `unit`."""
    inner = (round(total * part / sum(weights) / unit) * unit for part in accumulate(weights[:-1]))
    return [slice(*edges) for edges in pairwise([0, *(min(edge, total) for edge in inner), total])]


@lru_cache(maxsize=64)
def select_plan(
    split: str,
    speeds: tuple[DeviceSpeed, ...],
    workload: StepWorkload,
    batch_size: int,
    branch_count: int,
    comfyui_rank: int | None = None,
) -> Plan:
    """Return the fastest plan. `comfyui_rank` is on ComfyUI's device, so it has no IPC cost if it samples alone."""
    by_speed = sorted(
        range(len(speeds)),
        key=lambda rank: (_estimate_single_device_seconds(speeds[rank], workload), rank != comfyui_rank),
    )
    if split != "auto":  # every device is used
        group_count = {"sequence": 1, "cfg": min(branch_count, 2), "batch": batch_size}[split]
        return _build_plan(by_speed, min(group_count, len(speeds)), speeds, workload, batch_size)
    # The second ordering lets a plan exclude a fast GPU on a slow link.
    by_bandwidth = sorted(by_speed, key=lambda rank: -speeds[rank].peer_bandwidth)
    single_device_plan = _build_plan(
        [by_speed[0] if comfyui_rank is None else comfyui_rank], 1, speeds, workload, batch_size
    )
    best = single_device_plan._replace(
        seconds=single_device_plan.seconds - _MESSAGE_SECONDS * (comfyui_rank is not None)
    )
    for count in range(1, len(speeds) + 1):
        plans = (
            _build_plan(order[:count], group_count, speeds, workload, batch_size)
            for order in (by_speed, by_bandwidth)
            for group_count in range(min(batch_size, count), 0, -1)
        )
        if (fastest := min(plans, key=lambda plan: plan.seconds)).seconds < MAX_TIME_RATIO * best.seconds:
            best = fastest
    return best


def describe_plan(
    plan: Plan, branch_count: int, devices: Sequence[str], unavailable_ranks: Collection[int] = ()
) -> Iterator[str]:
    """Yield the user-facing description of `plan`. `unavailable_ranks` are not reported as unused."""
    labels = get_device_labels(devices)

    def format_ranks(group: ProcessGroup) -> list[str]:
        label = "{} ({:.0%})" if len(set(group.token_fractions)) > 1 else "{}"
        return [
            label.format(labels[rank], fraction)
            for rank, fraction in zip(group.ranks, group.token_fractions, strict=True)
        ]

    if len(plan.groups) > 1:
        subject = "The prompt and the negative" if len(plan.groups) <= branch_count else "The images of the batch"
        locations = ["on " + " with ".join(format_ranks(group)) for group in sorted(plan.groups)]
        yield f"{subject} are computed in parallel, {join_names(locations)}."
    elif len(plan.ranks) > 1:
        yield f"Each image is divided between {join_names(format_ranks(plan.groups[0]))}."
    if idle := [label for rank, label in enumerate(labels) if rank not in (*plan.ranks, *unavailable_ranks)]:
        yield f"{join_names(idle)} {'are' if idle[1:] else 'is'} not used, since this run would be no faster."


def _build_plan(
    ranks: Sequence[int], group_count: int, speeds: tuple[DeviceSpeed, ...], workload: StepWorkload, batch_size: int
) -> Plan:
    """Form `group_count` groups of similar speed, and assign each batch element to the one that would finish first."""
    members: list[list[int]] = [[] for _ in range(group_count)]
    for rank in ranks:
        min(
            members,
            key=lambda group: sum(1 / _estimate_single_device_seconds(speeds[member], workload) for member in group),
        ).append(rank)
    rank_groups, batch_sizes = [tuple(sorted(group)) for group in members], [1] * group_count
    seconds_per_element = [_select_group_config(group, speeds, workload, 1)[0] for group in rank_groups]
    for _ in range(batch_size - group_count):
        batch_sizes[
            min(range(group_count), key=lambda group: (batch_sizes[group] + 1) * seconds_per_element[group])
        ] += 1
    seconds, groups = zip(
        *(
            _select_group_config(group_ranks, speeds, workload, size)
            for group_ranks, size in zip(rank_groups, batch_sizes, strict=True)
        ),
        strict=True,
    )
    return Plan(groups, tuple(batch_sizes), max(seconds) + _MESSAGE_SECONDS)


@lru_cache(maxsize=1024)
def _select_group_config(
    ranks: tuple[int, ...], speeds: tuple[DeviceSpeed, ...], workload: StepWorkload, batch_size: int
) -> tuple[float, ProcessGroup]:
    fractions = _normalize_weights([1 / _estimate_single_device_seconds(speeds[rank], workload) for rank in ranks])
    max_chunks = min(MAX_CHUNKS, *(int(speeds[rank].max_chunks) for rank in ranks)) if len(ranks) > 1 else 1
    counts = range(1, 1 + max(max_chunks, 1))
    chunkings = dict.fromkeys(
        _normalize_weights([ratio**i for i in range(count)]) for count in counts for ratio in _CHUNK_RATIOS
    )
    groups = (ProcessGroup(ranks, fractions, chunks, scheme) for scheme in SCHEMES for chunks in chunkings)
    return min(
        ((workload.depth * estimate_block_seconds(group, speeds, workload, batch_size), group) for group in groups),
        key=lambda x: x[0],
    )


def estimate_block_seconds(
    group: ProcessGroup, speeds: Sequence[DeviceSpeed], workload: StepWorkload, batch_size: int
) -> float:
    """Estimate the time of one transformer block on the slowest rank of `group`."""
    return max(
        _estimate_rank_seconds(group, fraction, speeds[rank], workload, batch_size)
        for rank, fraction in zip(group.ranks, group.token_fractions, strict=True)
    )


def _estimate_rank_seconds(
    group: ProcessGroup, fraction: float, speed: DeviceSpeed, workload: StepWorkload, batch_size: int
) -> float:
    linear, attention = (batch_size * fraction * seconds for seconds in _estimate_compute_seconds(speed, workload))
    chunk_overhead = speed.chunk_overhead * _BLOCK_FLOPS * workload.width**2 / speed.linear_flops
    # The time to transfer one tensor of the full sequence.
    sequence_seconds = batch_size * workload.token_count * workload.width * workload.itemsize / speed.peer_bandwidth
    if len(group.ranks) == 1:
        transfer_seconds, seconds = 0.0, linear + attention + chunk_overhead
    elif group.scheme == "gather":
        transfer_seconds = 2 * sequence_seconds * max(1 - fraction, fraction * (len(group.ranks) - 1))
        compute_end, transfer_end = _simulate_pipeline(group.chunk_fractions, linear, transfer_seconds, chunk_overhead)
        first_head_group_end = transfer_end - group.chunk_fractions[-1] * transfer_seconds * (1 - 1 / HEAD_GROUPS)
        seconds = (
            max(max(compute_end, first_head_group_end) + attention, transfer_end + attention / HEAD_GROUPS)
            + _EXCHANGE_LATENCY_SECONDS
        )
    else:
        transfer_seconds = 4 * sequence_seconds * fraction * (1 - fraction)
        non_attention_seconds = (
            transfer_seconds / 4 * group.chunk_fractions[0]
            + _simulate_pipeline(group.chunk_fractions, linear, transfer_seconds * 3 / 4, chunk_overhead)[1]
        )
        seconds = attention + max(non_attention_seconds, transfer_seconds) + 2 * _EXCHANGE_LATENCY_SECONDS
    if len(group.ranks) > 1 and speed.max_chunks == 1:
        seconds += _BLOCK_LINEAR_LAYERS * _EXCHANGE_LATENCY_SECONDS
    # Uploads of offloaded weights share the bus with peer transfers.
    upload_seconds = max(0, workload.weight_bytes - speed.weight_capacity) / workload.depth / speed.upload_bandwidth
    return max(seconds, upload_seconds + transfer_seconds)


def _simulate_pipeline(
    chunks: Sequence[float], compute_seconds: float, transfer_seconds: float, chunk_overhead: float
) -> tuple[float, float]:
    """Return when the last chunk is computed and when it arrives, if each is sent as soon as the link is free."""
    compute_end = transfer_end = 0.0
    for chunk in chunks:
        compute_end += chunk * compute_seconds + chunk_overhead
        transfer_end = max(transfer_end, compute_end) + chunk * transfer_seconds
    return compute_end, transfer_end


def _estimate_compute_seconds(speed: DeviceSpeed, workload: StepWorkload) -> tuple[float, float]:
    """Estimate one device's seconds for a block's linear layers and for its attention."""
    channels = workload.token_count * workload.width
    return (
        _BLOCK_FLOPS * workload.width * channels / speed.linear_flops,
        4 * workload.key_count * channels / speed.attention_flops,
    )


def _estimate_single_device_seconds(speed: DeviceSpeed, workload: StepWorkload) -> float:
    return sum(_estimate_compute_seconds(speed, workload))


def _normalize_weights(weights: Sequence[float]) -> tuple[float, ...]:
    return tuple(weight / sum(weights) for weight in weights)
