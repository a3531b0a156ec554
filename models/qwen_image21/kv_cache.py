"""The KV cache of Qwen-Image 2.1's prefix."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ...cache.store import CacheEntry
from ...comfy_compat.memory import AsyncUpload
from ..common.attention import AttentionChunk, AttentionContext, AttentionFunction, NagAttention


class KVCache:
    """The keys and values of prefix segments. Segments offloaded to the CPU are uploaded block by block."""

    def __init__(self, segments: Sequence[CacheEntry], device: torch.device) -> None:
        self.segments, self.device = list(segments), device
        self._offloaded = [segment for segment in segments if segment.device != device]
        self._next_layer = dict(pairwise(self._offloaded[0].value)) if self._offloaded else {}
        self._uploads: dict[Hashable, AsyncUpload] = {}

    def bind_attention(
        self, attention_fn: AttentionFunction | NagAttention, block_key: Hashable
    ) -> AttentionFunction | NagAttention:
        """Return `attention_fn` with the cached keys and values of `block_key` prepended to those that it receives."""
        if isinstance(attention_fn, NagAttention):
            return attention_fn._replace(
                attention_fn=partial(self.compute_attention, attention_fn.attention_fn, block_key)
            )
        return partial(self.compute_attention, attention_fn, block_key)

    def compute_attention(
        self,
        attention_fn: AttentionFunction,
        block_key: Hashable,
        context: AttentionContext,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        chunk: AttentionChunk,
    ) -> Tensor:
        keys, values = self._concat_kv((block_key, chunk.head_group), k, v)
        return attention_fn(
            context,
            q,
            keys,
            values,
            AttentionChunk(chunk.query_start + keys.shape[1] - k.shape[1], chunk.head_group, chunk.head_group_count),
        )

    def _concat_kv(self, layer_key: Hashable, k: Tensor, v: Tensor) -> list[Tensor]:
        pairs = (
            self._fetch_kv(layer_key) if self._offloaded else [segment.value[layer_key] for segment in self.segments]
        )
        return [
            torch.cat([*(pair[index].expand(len(new), -1, -1, -1) for pair in pairs), new], dim=1)
            for index, new in enumerate((k, v))
        ]

    @torch.compiler.disable
    def _fetch_kv(self, layer_key: Hashable) -> list[list[Tensor]]:
        """Return each segment's keys and values for `layer_key` on the device, and prefetch those of the next block."""
        uploaded = iter((self._uploads.pop(layer_key, None) or self._start_upload(layer_key))())
        if layer_key in self._next_layer:
            self._uploads[self._next_layer[layer_key]] = self._start_upload(self._next_layer[layer_key])
        return [
            [next(uploaded) if segment in self._offloaded else x for x in segment.value[layer_key]]
            for segment in self.segments
        ]

    def _start_upload(self, layer_key: Hashable) -> AsyncUpload:
        return AsyncUpload([x for segment in self._offloaded for x in segment.value[layer_key]], self.device)


class RecordingKVCache(KVCache):
    """Reads the preceding `segments`, and stores the keys and values of the next segment in `entry`."""

    def __init__(
        self, segments: Sequence[CacheEntry], device: torch.device, block_count: int, fits_device: Callable[[int], bool]
    ) -> None:
        super().__init__(segments, device)
        self.entry, self.block_count, self.fits_device = CacheEntry({}, device), block_count, fits_device

    def compute_attention(
        self,
        attention_fn: AttentionFunction,
        block_key: Hashable,
        context: AttentionContext,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        chunk: AttentionChunk,
    ) -> Tensor:
        entry = self.entry
        if not entry.value and not self.fits_device(self.block_count * chunk.head_group_count * (k.nbytes + v.nbytes)):
            entry.device = torch.device("cpu")
        # Copy, because a kernel or a transport may overwrite its buffers.
        entry.value[block_key, chunk.head_group] = [x.new_empty(x.shape, device=entry.device).copy_(x) for x in (k, v)]
        return super().compute_attention(attention_fn, block_key, context, q, k, v, chunk)
