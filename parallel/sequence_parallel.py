"""Sequence-parallel attention: all-gather and Ulysses. One scheme object serves one attention call, chunk by chunk.

Transferred tensors are sequence-major, (L, B, ...), so that a slice of tokens is contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..models.common.attention import FULL_CHUNK, AttentionChunk, BoundAttention
from .planner import HEAD_GROUPS, ProcessGroup, partition_range
from .transport.base import PendingWaits, Transport

Spans = Mapping[int, Sequence[slice]]  # each rank's chunks, in sequence order


class GatherBuffer:
    """A full-sequence tensor that is filled asynchronously with every rank's chunks."""

    def __init__(self, transport: Transport, spans: Spans, like: Tensor) -> None:
        self.transport, self.spans, self.pending = transport, spans, PendingWaits()
        self.peers = [rank for rank in spans if rank != transport.rank]
        self.tokens = like.new_empty(spans[max(spans)][-1].stop, len(like), *like.shape[2:])

    def add_chunk(self, chunk_index: int, local: Tensor, peer_tensors: Mapping[int, Tensor] | None = None) -> None:
        """Store `local` and send it to every peer, or send each peer its entry in `peer_tensors`."""
        stored = self.tokens[self.spans[self.transport.rank][chunk_index]].copy_(local.transpose(0, 1))
        sends = [(peer, _to_sequence_major(peer_tensors[peer]) if peer_tensors else stored) for peer in self.peers]
        self.pending += self.transport.start_exchange(
            sends, [(peer, self.tokens[self.spans[peer][chunk_index]]) for peer in self.peers]
        )

    def wait_for_tensor(self) -> Tensor:
        self.transport.wait(self.pending)
        return self.tokens.transpose(0, 1)


class AttentionScheme(ABC):
    def __init__(self, transport: Transport, group: ProcessGroup, spans: Spans, attention: BoundAttention) -> None:
        self.transport, self.group, self.spans, self.attention = transport, group, spans, attention
        self.buffers: list[GatherBuffer] = []

    @abstractmethod
    def submit_chunk(self, chunk_index: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Start the transfers for one chunk's `q`, `k` and `v`."""

    @abstractmethod
    def compute_attention(self) -> None:
        """Compute the attention, after all of this rank's chunks are submitted."""

    @abstractmethod
    def pop_output(self, chunk_index: int) -> Tensor: ...


class AllGatherScheme(AttentionScheme):
    """All-gathers keys and values; queries stay local. With two ranks, this sends no more bytes than Ulysses, and
    there is only one exchange to overlap.

    Heads are sent in groups, so that attention on the first group overlaps the transfer of the others.
    """

    def submit_chunk(self, chunk_index: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        head_group_count = min(HEAD_GROUPS, k.shape[2])
        pairs = torch.stack([k, v], dim=2).tensor_split(head_group_count, dim=3)
        if chunk_index == 0:
            self.queries: list[Tensor] = []
            self.buffers = [GatherBuffer(self.transport, self.spans, pair) for pair in pairs]
        self.queries.append(q)
        for buffer, pair in zip(self.buffers, pairs, strict=True):
            buffer.add_chunk(chunk_index, pair)

    def compute_attention(self) -> None:
        head_group_count, first_token = len(self.buffers), self.spans[self.transport.rank][0].start
        sizes, attended = [q.shape[1] for q in self.queries], []
        queries, self.queries = torch.cat(self.queries, dim=1).tensor_split(head_group_count, dim=2), []
        for head_group, q in enumerate(queries):
            k, v = self.buffers.pop(0).wait_for_tensor().unbind(2)
            if q.shape[1]:
                attended.append(self.attention(q, k, v, AttentionChunk(first_token, head_group, head_group_count)))
            else:  # kernels reject an empty query, but the KV cache must still receive the keys
                attended.append(self.attention(k[:, :1], k, v, AttentionChunk(0, head_group, head_group_count))[:, :0])
        self.outputs = dict(enumerate(zip(*(x.split(sizes, dim=1) for x in attended), strict=True)))

    def pop_output(self, chunk_index: int) -> Tensor:
        return torch.cat(self.outputs.pop(chunk_index), dim=-1)


class UlyssesScheme(AttentionScheme):
    """DeepSpeed-Ulysses (Jacobs et al., 2023): during attention, each rank has all tokens and a subset of the heads.
    With three or more ranks, this sends fewer bytes than an all-gather."""

    def submit_chunk(self, chunk_index: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        rank = self.transport.rank
        if chunk_index == 0:
            self.heads = dict(
                zip(self.group.ranks, partition_range(q.shape[2], self.group.token_fractions), strict=True)
            )
            self.buffers = [GatherBuffer(self.transport, self.spans, x[:, :, self.heads[rank]]) for x in (q, k, v)]
        for buffer, x in zip(self.buffers, (q, k, v), strict=True):
            parts = {peer: x[:, :, heads] for peer, heads in self.heads.items()}
            buffer.add_chunk(chunk_index, parts[rank], parts)

    def compute_attention(self) -> None:
        q, k, v = (buffer.wait_for_tensor() for buffer in self.buffers)
        rank, peers, (batch, tokens, heads, size) = self.transport.rank, self.buffers[0].peers, q.shape
        self.buffers = []
        if heads == 0:  # more ranks than heads; kernels reject zero heads, but the KV cache still needs its entry
            q = k = v = q.new_zeros(batch, tokens, 1, size)
        attended = self.attention(q, k, v, FULL_CHUNK)
        size = attended.shape[-1] // q.shape[2]  # with NAG, each head has two outputs
        attended = _to_sequence_major(attended[..., : heads * size])
        self.outputs: dict[int, tuple[dict[int, Tensor], PendingWaits]] = {}
        for chunk_index, local_span in enumerate(self.spans[rank]):
            widths = {peer: size * (span.stop - span.start) for peer, span in self.heads.items()}
            parts = {peer: q.new_empty(local_span.stop - local_span.start, batch, widths[peer]) for peer in peers}
            sends = [(peer, attended[self.spans[peer][chunk_index]]) for peer in peers]
            self.outputs[chunk_index] = (
                parts | {rank: attended[local_span]},
                self.transport.start_exchange(sends, list(parts.items())),
            )

    def pop_output(self, chunk_index: int) -> Tensor:
        parts, pending = self.outputs.pop(chunk_index)
        self.transport.wait(pending)
        return torch.cat([parts[rank].transpose(0, 1) for rank in self.group.ranks], dim=-1)


SCHEME_CLASSES: dict[str, type[AttentionScheme]] = {"gather": AllGatherScheme, "ulysses": UlyssesScheme}


def _to_sequence_major(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()
