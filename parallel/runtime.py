"""The runtime of one rank in a process group. It overlaps communication with computation, transparently to the model.

A forward pass's `run_shard` runs once per chunk of the rank's tokens, as coroutines that switch at each attention. So
one chunk's keys and values are in flight while the next chunk finishes its previous block and starts the current one.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Event
from typing import Any

import torch
from comfy.model_management import InterruptProcessingException
from torch import Tensor, nn

from ..comfy_compat import layers
from ..comfy_compat.types import Options
from ..models.common.attention import BoundAttention
from ..models.common.layout import Shard
from ..models.common.linear import LinearExecutor
from ..models.common.modules import BlockList
from ..models.common.runtime import Runtime, SamplingRun
from . import sequence_parallel
from .coroutine import Coroutine, get_current_coroutine
from .planner import MAX_CHUNKS, ProcessGroup
from .transport.base import Transport
from .workers.weights import is_offloaded, start_upload

CANCEL_CHECK_INTERVAL = 8  # attention calls. All ranks must cancel together, or their exchanges would be mismatched.


@dataclass
class WorkerProgress:
    """State that a worker's forward pass shares with its IPC threads."""

    completed_blocks: int = 0
    cancelled: Event = field(default_factory=Event)


class RankResources:
    """Resources that a rank reuses across forward passes."""

    def __init__(self, transport: Transport, device: torch.device, progress: WorkerProgress) -> None:
        self.transport, self.progress = transport, progress
        set_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        # The threads persist, because kernel libraries keep per-thread caches.
        self.executors = [ThreadPoolExecutor(1, initializer=set_device) for _ in range(MAX_CHUNKS)]


@dataclass
class _LayerPrefetcher:
    """Device copies of offloaded layers, shared by a rank's chunks. A stage runs from one attention to the next."""

    next_block_layers: dict[nn.Module, nn.Module] = field(default_factory=dict)  # layer -> same name, next block
    device_copies: dict[nn.Module, nn.Module] = field(default_factory=dict)  # of this stage's layers
    uploads: dict[nn.Module, Callable[[], nn.Module]] = field(default_factory=dict)  # in flight, for the next stage

    def get_device_copy(self, layer: nn.Module, device: torch.device) -> nn.Module:
        """Return `layer` on `device`, and prefetch its successor. ComfyUI would upload the weights once per chunk."""
        if layer not in self.device_copies:
            if layer not in self.uploads and is_offloaded(layer, device):
                self.uploads[layer] = start_upload(layer, device)
            self.device_copies[layer] = self.uploads.pop(layer)() if layer in self.uploads else layer
            if (next_layer := self.next_block_layers.get(layer)) is not None and is_offloaded(next_layer, device):
                self.uploads[next_layer] = start_upload(next_layer, device)
        return self.device_copies[layer]


@dataclass(frozen=True, kw_only=True)
class RankLinear(LinearExecutor):
    transport: Transport
    group: ProcessGroup
    prefetcher: _LayerPrefetcher

    def get_device_copy(self, layer: nn.Module, x: Tensor) -> nn.Module:
        if get_current_coroutine() is None:
            return layer
        if self._needs_global_scale(layer):
            local_amax = x.abs().amax() if x.numel() else x.new_zeros(())
            return layers.copy_with_input_scale(layer, self.transport.all_reduce_max(local_amax, self.group.ranks))
        return (
            layer
            if len(self.group.chunk_fractions) == 1 or not x.numel()
            else self.prefetcher.get_device_copy(layer, x.device)
        )

    def can_share_quantized_input(self, layer: nn.Module) -> bool:
        return not self._needs_global_scale(layer)

    def _needs_global_scale(self, layer: nn.Module) -> bool:
        """Return True if `layer` scales by the input's maximum over all ranks. Such a group has one chunk."""
        return len(self.group.chunk_fractions) == 1 and layers.uses_dynamic_input_scale(layer)


@dataclass(kw_only=True)
class RankRuntime(Runtime):
    resources: RankResources
    group: ProcessGroup
    prefetcher: _LayerPrefetcher

    @classmethod
    def from_run(
        cls, run: SamplingRun, options: Options, resources: RankResources, group: ProcessGroup
    ) -> "RankRuntime":
        linear = RankLinear(
            run.adapters, transport=resources.transport, group=group, prefetcher=(prefetcher := _LayerPrefetcher())
        )
        split_key = (group, resources.transport.rank) if len(group.ranks) > 1 else None
        return cls(run, options, linear, split_key, resources=resources, group=group, prefetcher=prefetcher)

    def __post_init__(self) -> None:
        self.transport, self.scheme = self.resources.transport, sequence_parallel.SCHEME_CLASSES[self.group.scheme]
        self.is_single_rank = len(self.group.ranks) == 1

    def is_true_on_all_ranks(self, value: bool) -> bool:
        return not self.transport.all_reduce_max(
            torch.tensor(int(not value), device=self.transport.scalar_device), self.group.ranks
        )

    def run_sharded(self, token_count: int, run_shard: Callable[[Shard], Tensor], output_tokens: slice) -> Tensor:
        if self.is_single_rank:
            return super().run_sharded(token_count, run_shard, output_tokens)
        spans = self.group.compute_spans(token_count)
        with ExitStack() as stack:
            chunks = [
                stack.enter_context(closing(Coroutine(partial(run_shard, Shard(span.start, span.stop)), executor)))
                for span, executor in zip(spans[self.transport.rank], self.resources.executors, strict=False)
            ]
            output_spans = {
                rank: list(map(Shard(output_tokens.start, output_tokens.stop).to_local_slice, rank_spans))
                for rank, rank_spans in spans.items()
            }
            return self._run_chunks(chunks, spans, output_spans)

    def _run_chunks(
        self, chunks: Sequence[Coroutine], spans: sequence_parallel.Spans, output_spans: sequence_parallel.Spans
    ) -> Tensor:
        previous: sequence_parallel.AttentionScheme | None = None
        for stage in count(1):
            for index, chunk in enumerate(chunks):
                yielded = chunk.send(previous.pop_output(index) if previous else None)
                if chunk.finished:
                    if index == 0:
                        result = sequence_parallel.GatherBuffer(self.transport, output_spans, yielded)
                    result.add_chunk(index, yielded)
                else:
                    if index == 0:
                        current = self.scheme(self.transport, self.group, spans, yielded[0])
                    current.submit_chunk(index, *yielded[1:])
            self.prefetcher.device_copies.clear()
            if chunks[0].finished:
                break
            previous = current
            if stage % CANCEL_CHECK_INTERVAL == 0:
                self._stop_if_cancelled(previous)
            previous.compute_attention()
        return result.wait_for_tensor().contiguous()

    def _stop_if_cancelled(self, scheme: sequence_parallel.AttentionScheme) -> None:
        if not self.is_true_on_all_ranks(not self.resources.progress.cancelled.is_set()):
            for buffer in scheme.buffers:  # complete all pending transfers
                buffer.wait_for_tensor()
            raise InterruptProcessingException

    def _dispatch_attention(self, attention: BoundAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (chunk := get_current_coroutine()) is None:
            return super()._dispatch_attention(attention, q, k, v)
        return chunk.suspend((attention, q, k, v))

    def iter_blocks(self, blocks: BlockList[Any], *args: Any, **kwargs: Any) -> Iterator[tuple[int, Any]]:
        for index, block in super().iter_blocks(blocks, *args, **kwargs):
            if self.is_single_rank and self.resources.progress.cancelled.is_set():
                raise InterruptProcessingException
            if (
                len(self.group.chunk_fractions) > 1
                and index + 1 < len(blocks)
                and block not in self.prefetcher.next_block_layers
            ):
                next_layers = dict(blocks[index + 1].named_modules())
                self.prefetcher.next_block_layers |= {
                    layer: next_layers[name] for name, layer in block.named_modules() if name in next_layers
                }
            yield index, block
            self.resources.progress.completed_blocks += 1
