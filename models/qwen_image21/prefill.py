"""Prefill of Qwen-Image 2.1's prefix KV cache. A reference's keys and values are also cached across prompts.

Each prefix segment is computed in a separate forward pass, so the result does not depend on which were cache hits.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

from torch import Tensor, nn

from ...cache.digest import hash_tensors
from ...cache.store import RESULT_CACHE, CacheEntry, CacheNamespace
from ...comfy_compat.memory import get_reclaimable_bytes, get_synchronized_time, pin_tensors
from ...core.variants import MAX_REFERENCES
from ...utils.messages import log_info, log_warning
from ..common.inputs import Condition, ControlInput, ForwardInputs
from ..common.layout import TokenLayout
from ..common.runtime import Runtime
from .kv_cache import KVCache, RecordingKVCache
from .modules import Qwen21Modules
from .sequence import build_layout, split_prefix

CACHE_OPTION = "qwen_image21_cache"  # set by the built-in QwenImage21Cache node
PREFIX_CACHE = CacheNamespace("2.1's prefix", 3 * MAX_REFERENCES)  # a megapixel takes 2.1 GB in bf16


def build_controlnet_key(controls: Sequence[ControlInput], runtime: Runtime) -> Hashable:
    """Return the cache key of `controls`: their weights and strengths. Hints do not affect the prefix."""
    return tuple((runtime.run.controlnets[control.file].file_signature, control.strength) for control in controls)


@dataclass(frozen=True)
class Prefill:
    diffusion_model: Qwen21Modules
    forward: Callable[[ForwardInputs, Runtime, TokenLayout, Tensor, KVCache], None]  # runs one segment
    inputs: ForwardInputs
    runtime: Runtime
    layout: TokenLayout
    rope: Tensor
    active_segments: MutableMapping[Hashable, CacheEntry]  # in use by this run's other CFG branches
    lora_owner: int | None = None  # ID of a regional LoRA, which applies to the last segment

    def get_segments(self) -> list[CacheEntry]:
        runtime, run, device = self.runtime, self.runtime.run, self.inputs.x.device
        self._apply_cache_options(persistent=run.cache_policy.blocks_key is not None)
        # Tiles are not cached across prompts: they would only evict each other.
        persistent = run.cache_policy.blocks_key is not None and not run.job.geometry.parent
        base_key = (
            run.cache_policy.blocks_key,
            build_controlnet_key(self.inputs.controls, runtime),
            runtime.split_key,
            device,
        )
        hashed_segments = list(_hash_segments(split_prefix(self.inputs.condition)))
        lora_owners = [None] * (len(hashed_segments) - 1) + [self.lora_owner]
        segments = {
            (base_key, digests, lora_owner): segment
            for (digests, segment), lora_owner in zip(hashed_segments, lora_owners, strict=False)
        }
        # Look up all segments first: storing an earlier segment could evict a later one.
        lookup_keys = [key for key in segments if persistent and key not in self.active_segments]
        hits = {
            key: RESULT_CACHE.acquire_entry(PREFIX_CACHE, cast(nn.Module, self.diffusion_model), key, run.cleanup)
            for key in lookup_keys
        }
        entries, start = list[CacheEntry](), 0
        for key, segment in segments.items():
            entry = self.active_segments.get(key) or hits.pop(key, None)
            length = build_layout(segment, self.inputs.x).prefix
            if not runtime.is_true_on_all_ranks(entry is not None) or entry is None:
                entry = self._compute_segment(segment, self.rope[:, start : start + length], entries, key[-1])
            elif key not in self.active_segments and entry.device != device and self._fits_device(entry.nbytes):
                entry = entry.to(device)
            if persistent and self.active_segments.get(key) is not entry:
                RESULT_CACHE.put_entry(PREFIX_CACHE, cast(nn.Module, self.diffusion_model), key, entry, run.cleanup)
            if entry.device != device:
                pin_tensors(chain(*entry.value.values()), run.cleanup)
            entries.append(self.active_segments.setdefault(key, entry))
            start += length
        return entries

    def _get_cache_option(self, name: str, default: str) -> str:
        return self.runtime.options.get(CACHE_OPTION, {}).get(name, default)

    def _apply_cache_options(self, persistent: bool) -> None:
        if (dtype := self._get_cache_option("dtype", "default")) != "default":
            log_warning(
                f"Plumbline cannot store the KV cache as {dtype}, so it stays unquantized. To save VRAM, set the "
                "cache's device to cpu."
            )
        if self.inputs.condition.references and not persistent:
            log_info("Another node's patch may change the references, so they are computed again for each image.")
        if self._get_cache_option("device", "auto") == "cpu":  # an earlier prompt may have left segments on the GPU
            RESULT_CACHE.evict_entries(self.inputs.x.device, math.inf)

    def _compute_segment(
        self, segment: Condition, rope: Tensor, previous_segments: Sequence[CacheEntry], lora_owner: int | None
    ) -> CacheEntry:
        controlnets, controls, batch_size = self.runtime.run.controlnets, self.inputs.controls, len(segment.text)
        start = get_synchronized_time(rope.device)
        depth = len(self.diffusion_model.transformer_blocks) + sum(
            controlnets[control.file].depth for control in controls
        )
        kv_cache = RecordingKVCache(previous_segments, rope.device, depth, self._fits_device)
        empty_target = self.inputs.x[:batch_size, ..., :0, :0]
        empty_controls = tuple(control._replace(hint=control.hint[:batch_size, :, :0, :0]) for control in controls)
        prefix_inputs = ForwardInputs(empty_target, self.inputs.timestep.new_zeros(1), 0, segment, empty_controls)
        linear = self.runtime.linear
        runtime = replace(self.runtime, linear=replace(linear, strengths={**linear.strengths, lora_owner: 1}))
        self.forward(prefix_inputs, self.runtime if lora_owner is None else runtime, self.layout, rope, kv_cache)
        kv_cache.entry.compute_seconds = get_synchronized_time(rope.device) - start
        return kv_cache.entry

    def _fits_device(self, byte_count: int) -> bool:
        """Return True if `byte_count` bytes of KV cache fit on the device, with enough memory left for a step."""
        target, model, device_option = self.inputs.x, self.runtime.run.model, self._get_cache_option("device", "auto")
        if target.is_cpu or target.is_meta or device_option == "cpu":
            return target.is_cpu or target.is_meta
        block_kv_bytes = 2 * self.layout.prefix * self.diffusion_model.img_in.out_features * target.element_size()
        # A step also holds one block's concatenated KV per batch element, and two uploads.
        byte_count += model.model.memory_required(target.shape) + (len(target) + 2) * block_kv_bytes
        RESULT_CACHE.ensure_capacity(target.device, byte_count)
        return device_option == "gpu" or byte_count < get_reclaimable_bytes(model, target.device)


def _hash_segments(segments: Iterable[Condition]) -> Iterator[tuple[Hashable, Condition]]:
    """Yield (digests, segment), where the digests cover the segment and all segments before it.

    While all batch elements are identical, a segment is reduced to the first element.
    """
    digests: list[bytes] = []
    for segment in segments:
        elements = list(zip(segment.text, *segment.references, strict=True))
        digests = [
            hash_tensors(*element, prefix=parent)
            for element, parent in zip(elements, digests or [b""] * len(elements), strict=True)
        ]
        batch_slice = slice(1 if len(set(digests)) == 1 else None)
        yield (
            tuple(digests[batch_slice]),
            Condition(segment.text[batch_slice], tuple(latent[batch_slice] for latent in segment.references)),
        )
