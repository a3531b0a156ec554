"""A benchmark of a worker's device and transport with the model's kernels. It takes about one second."""

import time
from collections.abc import Callable
from itertools import combinations

import torch
from comfy.model_patcher import ModelPatcher

from ...comfy_compat.layers import copy_layer_to_device
from ...comfy_compat.models import get_precision
from ...kernels.attention import HEAD_SIZE, attend
from ...loading.gguf import is_gguf_layer
from ..planner import MAX_CHUNKS, DeviceSpeed
from ..shape import get_representative_layer, list_linear_layers
from ..transport.base import Transport
from .weights import get_weight_capacity, needs_global_input_scale, start_upload

_CHUNK_SIZES = (480, 288, 160, 96)  # tokens; compared with one unchunked call to measure the chunk overhead
_TOKEN_COUNT = sum(_CHUNK_SIZES)
_MIN_CHUNK_OVERHEAD = 16  # tokens; a lower value is noise
_BENCHMARK_SECONDS = 1
_EXCHANGE_COUNT = 4  # the first is slow, since it touches new memory


def measure_device_speed(model: ModelPatcher, transport: Transport, world_size: int) -> DeviceSpeed:
    device, layer = model.load_device, get_representative_layer(model)
    in_features, out_features = layer.in_features, layer.out_features
    layer = copy_layer_to_device(layer, device) if is_gguf_layer(layer) else start_upload(layer, device)()
    x = torch.randn(1, _TOKEN_COUNT, in_features, device=device, dtype=get_precision(model).compute)
    heads, pair = x.unflatten(-1, (-1, HEAD_SIZE)), torch.stack([x, x])
    received, cpu_tensor = torch.empty_like(pair), torch.empty(pair.shape, dtype=x.dtype, pin_memory=x.is_cuda)

    def measure_exchange(peer: int) -> float:
        exchange = lambda: transport.wait(transport.start_exchange([(peer, pair)], [(peer, received)]))  # noqa: E731
        return min(_measure_seconds(exchange, device) for _ in range(_EXCHANGE_COUNT))

    exchange_seconds = [
        measure_exchange(sum(rank_pair) - transport.rank)
        for rank_pair in combinations(range(world_size), 2)
        if transport.rank in rank_pair
    ]
    unchunked, chunked, attention, upload = _measure_best_times(
        device,
        lambda: layer(x),
        lambda: list(map(layer, x.split(_CHUNK_SIZES, dim=1))),
        lambda: attend(heads, heads, heads, {}),
        lambda: received.copy_(cpu_tensor),
    )
    return DeviceSpeed(
        linear_flops=2 * x.numel() * out_features / unchunked,
        attention_flops=4 * x.numel() * _TOKEN_COUNT / attention,
        chunk_overhead=max(_MIN_CHUNK_OVERHEAD, _TOKEN_COUNT * (chunked / unchunked - 1) / (len(_CHUNK_SIZES) - 1)),
        peer_bandwidth=pair.nbytes / min(exchange_seconds, default=1),
        upload_bandwidth=pair.nbytes / upload,
        weight_capacity=get_weight_capacity(device),
        max_chunks=1 if any(map(needs_global_input_scale, list_linear_layers(model))) else MAX_CHUNKS,
    )


def _measure_best_times(device: torch.device, *actions: Callable[[], object]) -> list[float]:
    """Return the minimum time of each of `actions`. They are interleaved, so that a load spike biases none."""
    repeats = 16 if device.type == "cuda" else 1  # one call on a GPU is too short to time
    deadline, rounds = time.monotonic() + _BENCHMARK_SECONDS, list[list[float]]()
    while len(rounds) < 3 or time.monotonic() < deadline:
        rounds.append([_measure_seconds(action, device, repeats) for action in actions])
    return list(map(min, zip(*rounds, strict=True)))


def _measure_seconds(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats
