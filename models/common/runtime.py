"""The single-device runtime of a forward pass, and the state of a sampling run. Parallel workers subclass `Runtime`."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...comfy_compat import layers
from ...comfy_compat.types import Options
from ...core.variants import Variant
from .attention import FULL_CHUNK, AttentionContext, AttentionFunction, BoundAttention, NagAttention
from .inputs import ForwardInputs
from .job import SamplingJob
from .layout import Shard
from .linear import LinearExecutor
from .modules import BlockList, T


class CachePolicy(NamedTuple):
    """What may be cached, and for how long. A key is None if a third-party patch can affect the result."""

    across_steps: bool = False
    weights_key: Hashable | None = None  # cache key, across prompts, for outputs of linear layers
    blocks_key: Hashable | None = None  # cache key for outputs that also depend on attention


class ModelRunner(Protocol):
    """A family's forward pass for one diffusion model. It lives for one sampling run and holds its caches."""

    def prepare_forward(self, inputs: ForwardInputs, runtime: "Runtime") -> Callable[[], Tensor]:
        """Look up cached tensors, and return a function that computes the velocity. Only that function is compiled."""


@dataclass(frozen=True)
class SamplingRun:
    """The state of one loaded model while it samples one job."""

    job: SamplingJob
    model: ModelPatcher
    variant: Variant
    runner: ModelRunner
    cache_policy: CachePolicy
    adapters: Mapping[nn.Module, Any]  # unmerged LoRAs, by layer
    controlnets: Mapping[str, Any]  # by file path
    prefetch_units: dict[Hashable, list[nn.Module]] = field(default_factory=dict)
    cleanup: ExitStack = field(default_factory=ExitStack)


@dataclass
class Runtime:
    run: SamplingRun
    options: Options  # a copy that is private to this forward pass
    linear: LinearExecutor
    split_key: Hashable = None  # identifies this rank's partition, which determines its heads and rounding

    def is_true_on_all_ranks(self, value: bool) -> bool:
        """Return True if `value` is True on every rank. A collective: call it on all ranks, outside `run_sharded`."""
        return value

    def run_sharded(self, token_count: int, run_shard: Callable[[Shard], Tensor], output_tokens: slice) -> Tensor:
        """Call `run_shard` on shards that cover `token_count` tokens. Each call returns its part of `output_tokens`.

        Tokens may interact only in `compute_attention`, and every shard must call the same layers in the same order.
        """
        return run_shard(Shard(0, token_count))

    def compute_attention(
        self,
        attention_fn: AttentionFunction | NagAttention,
        module: object,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Compute attention of this shard's queries over the keys and values of all shards."""
        if isinstance(attention_fn, NagAttention):
            outputs = self.compute_attention(attention_fn.attention_fn, module, q, k, v, mask).unflatten(
                -1, (q.shape[2], 2, q.shape[3])
            )
            return attention_fn.nag.apply_guidance(*outputs.unbind(-2)).flatten(2)
        return self._dispatch_attention(partial(attention_fn, AttentionContext(module, self.options, mask)), q, k, v)

    def _dispatch_attention(self, attention: BoundAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, FULL_CHUNK)

    def iter_blocks(
        self, blocks: BlockList[T], block_type: str | None = None, unused: tuple[str, ...] = ()
    ) -> Iterator[tuple[int, T]]:
        """Yield (index, block), prefetching each block's weights except those of its `unused` children.

        If `block_type` is set, also record it and the block index in `options`, where model patches read them.
        """
        if block_type:
            self.options.update(total_blocks=len(blocks), block_type=block_type)
        indices: Iterable[int] = range(len(blocks))
        # A third-party patch may upload weights inside a block, which would overwrite the block's prefetched weights.
        if self.options.get("prefetch_dynamic_vbars") and not (
            self.block_replacements or self.get_patches("attn1_patch")
        ):
            units = self.run.prefetch_units
            if (blocks, unused) not in units:
                units[blocks, unused] = [self._build_prefetch_unit(cast(nn.Module, block), unused) for block in blocks]
            indices = layers.iter_with_prefetch(units[blocks, unused], self.run.model.load_device, self.options)
        for index in indices:
            if block_type:
                self.options["block_index"] = index
            yield index, blocks[index]

    def _build_prefetch_unit(self, block: nn.Module, unused: Collection[str]) -> nn.Module:
        used = nn.ModuleList(child for name, child in block.named_children() if name not in unused)
        return used.extend([self.run.adapters[layer] for layer in used.modules() if layer in self.run.adapters])

    def get_patches(self, name: str) -> Sequence[Callable[..., Any]]:
        return self.options.get("patches", {}).get(name, ())

    @property
    def block_replacements(self) -> Mapping[tuple[str, int], Callable[..., Any]]:
        return self.options.get("patches_replace", {}).get("dit", {})
