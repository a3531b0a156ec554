"""Attention over groups of keys, which implements token weights, reference weights, regions and the NAG negative.

Image queries attend to each group separately, and the outputs z are merged by their log-sum-exp L as
sum(exp(L) z) / sum(exp(L)), which equals attention over all keys. The log of a reference's weight is added to its
group's L. The texts form one small group, whose attention bias holds the logs of the token weights and region masks.
Attention between images, which is nearly all of the compute, therefore needs no mask.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention import attend
from ...kernels.grouped_attention import AttentionResult, KeyGroup, attend_by_group, to_attention_bias
from .attention import AttentionChunk, AttentionContext, AttentionFunction, NagAttention, full_attention
from .inputs import Condition
from .layout import Shard, Span, TokenLayout
from .linear import LinearExecutor


class _KeySegment(NamedTuple):
    """Contiguous keys of equal weight that the prompt and the negative share: images, and the text between them."""

    keys: slice
    log_weight: float


class _TextKeys(NamedTuple):
    """The keys of one text, with their attention bias."""

    span: Span
    log_weights: Tensor  # (1, keys), or (sequence length, keys) if it varies by query
    is_weighted: bool = True


class GuidedAttention:
    """The attention guidance of one condition, as key groups and biases for its token layout, on the model's device."""

    def __init__(self, condition: Condition, layout: TokenLayout, like: Tensor) -> None:
        self.guidance, self.layout, self.device = condition.attention_guidance, layout, like.device
        self.text_states = [text.hidden_states.to(like) for text in self.guidance.texts]
        self._lora_masks: dict[Hashable, Tensor] = {}  # per-token strength of each regional LoRA
        if self.guidance:
            self._build_key_groups(condition, like.dtype)

    @property
    def attention_fn(self) -> AttentionFunction | NagAttention:
        if self.guidance.nag:
            return NagAttention(self._compute_attention, self.guidance.nag)
        return self._compute_attention if self.guidance else full_attention

    def bind_lora_masks(self, linear: LinearExecutor, token_start: int, x: Tensor) -> LinearExecutor:
        """Return `linear` with the regional LoRA masks for `x`, whose first token has sequence index `token_start`."""
        if not self._lora_masks:
            return linear
        tokens = slice(token_start, token_start + x.shape[1])
        masks = {owner: mask[tokens].repeat(len(x), 1) for owner, mask in self._lora_masks.items()}
        return replace(linear, strengths={**linear.strengths, **masks})

    def build_text_attention(self, text: Span) -> AttentionFunction:
        """Return the attention function for self-attention within `text`.

        Token weights apply here too, because self-attention mixes each token into the others.
        """
        if not self.guidance:
            return full_attention
        mask = self.text_mask[text.start, None, text.tokens].clone()
        return lambda context, *qkv: full_attention(context._replace(mask=mask), *qkv)

    def _build_key_groups(self, condition: Condition, dtype: torch.dtype) -> None:
        guidance, layout = self.guidance, self.layout
        prompt_span, guidance_spans = layout.get_spans("text")[len(condition.slots)], layout.get_spans("guidance")
        weights = dict(zip(layout.get_spans("reference"), guidance.reference_weights, strict=False))
        shared = [
            (span, weights.get(span, 1.0))
            for span in layout.spans
            if span is not prompt_span and span not in guidance_spans
        ]
        self.shared_segments = list(_merge_adjacent_spans(shared))
        prompt = self._build_text_keys(prompt_span, guidance.weights[max(condition.slots, default=0) :])
        query_biases, regions, negatives = [self._build_text_query_bias(prompt)], [], []
        for span, text in zip(guidance_spans, guidance.texts, strict=True):
            text_keys = self._build_text_keys(span, text.weights)
            query_biases.append(self._build_text_query_bias(text_keys))
            if text.mask is None:
                negatives.append(text_keys)
                continue
            mask = self._pad_region_mask(text.mask)
            regions.append(_TextKeys(span, text_keys.log_weights + (text.strength * mask).log()))
            query_biases[-1][layout.target.tokens] += mask[layout.target.tokens, 0].log()
            if text.lora_owner is not None:
                mask[span.tokens] = 1
                self._lora_masks[text.lora_owner] = mask.to(dtype)
        # The regions lie between the prompt and the negative in the sequence, so both groups are contiguous.
        self.text_groups = [
            _build_text_group([prompt, *regions], dtype),
            *(_build_text_group([*regions, negative], dtype) for negative in negatives),
        ]
        if not layout.prefix:  # text tokens are queries too, and are few enough for a dense mask
            expanded_biases = [
                bias.expand(span.length, -1)
                for bias, span in zip(query_biases, (prompt_span, *guidance_spans), strict=True)
            ]
            self.text_mask = to_attention_bias(torch.cat(expanded_biases), dtype)

    def _build_text_keys(self, text: Span, weights: Sequence[float]) -> _TextKeys:
        padded = [*weights[: text.length], *[1.0] * (text.length - len(weights))]
        return _TextKeys(
            text, torch.tensor([padded], dtype=torch.float32, device=self.device).log(), set(padded) != {1}
        )

    def _build_text_query_bias(self, text: _TextKeys) -> Tensor:
        """Return the attention bias of the queries of `text` over every key of the sequence."""
        bias = torch.full((self.layout.length,), -math.inf, device=self.device)
        bias[text.span.tokens] = text.log_weights[0]
        for keys, log_weight in self.shared_segments:
            bias[keys] = log_weight
        return bias

    def _pad_region_mask(self, mask: Tensor) -> Tensor:
        target = self.layout.target
        if len(mask) != target.length:
            raise ValueError(
                "Another node samples the latent in parts, so Plumbline Region's mask does not match the latent size. "
                "Remove that node. For tiles, use Plumbline Tiles."
            )
        return F.pad(mask.to(self.device), (target.start, self.layout.length - target.stop))[:, None]

    @torch.compiler.disable
    def _compute_attention(
        self, context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, chunk: AttentionChunk
    ) -> Tensor:
        """Compute attention. With a negative, each head returns the positive output followed by the negative output."""
        queries = Shard(chunk.query_start, chunk.query_start + q.shape[1])
        text_query_count = queries.to_local_slice(slice(0, self.layout.target.start)).stop
        out = q.new_empty(*q.shape[:3], len(self.text_groups), q.shape[3])
        if text_query_count:
            mask = self.text_mask[queries.start : queries.start + text_query_count]
            out[:, :text_query_count] = attend(
                q[:, :text_query_count], k, v, context.options, context.module, mask
            ).view_as(out[:, :text_query_count, :, :1])
        if text_query_count < q.shape[1]:
            image_queries = slice(queries.start + text_query_count, queries.stop)
            groups = [
                *(KeyGroup(segment.keys) for segment in self.shared_segments),
                *(_slice_bias(text_group, image_queries) for text_group in self.text_groups),
            ]
            states = attend_by_group(q[:, text_query_count:], k, v, groups, context.options, context.module)
            shared_state = reduce(
                _merge_attention_states,
                (_add_log_weight(next(states), segment.log_weight) for segment in self.shared_segments),
            )
            for group_index, text_state in enumerate(states):
                _merge_attention_states(shared_state, text_state, out[:, text_query_count:, :, group_index])
        return out.flatten(2)


class GuidedAttentionCache:
    """Caches one `GuidedAttention` per condition and layout for the duration of a sampling run."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Condition, dict[TokenLayout, GuidedAttention]] = WeakKeyDictionary()

    def __call__(self, condition: Condition, layout: TokenLayout, like: Tensor) -> GuidedAttention:
        if layout not in (by_layout := self._entries.setdefault(condition, {})):
            by_layout[layout] = GuidedAttention(condition, layout, like)
        return by_layout[layout]


def _merge_adjacent_spans(spans: Iterable[tuple[Span, float]]) -> Iterator[_KeySegment]:
    """Merge adjacent (span, weight) pairs of equal weight into key segments."""
    segments: list[tuple[int, int, float]] = []
    for span, weight in spans:
        if segments and segments[-1][1:] == (span.start, weight):
            segments[-1] = segments[-1][0], span.stop, weight
        elif span.length and weight > 0:
            segments.append((span.start, span.stop, weight))
    return (_KeySegment(slice(start, stop), math.log(weight)) for start, stop, weight in segments)


def _build_text_group(texts: Sequence[_TextKeys], dtype: torch.dtype) -> KeyGroup:
    """Build one key group from adjacent `texts`, with their weights as its bias."""
    keys, row_count = slice(texts[0].span.start, texts[-1].span.stop), max(len(text.log_weights) for text in texts)
    log_weights = torch.cat([text.log_weights.to(dtype).expand(row_count, -1) for text in texts], dim=1)
    return KeyGroup(keys, to_attention_bias(log_weights, dtype) if any(text.is_weighted for text in texts) else None)


def _slice_bias(group: KeyGroup, queries: slice) -> KeyGroup:
    return group if group.bias is None or len(group.bias) == 1 else group._replace(bias=group.bias[queries])


def _add_log_weight(state: AttentionResult, log_weight: float) -> AttentionResult:
    return state._replace(log_sum_exp=state.log_sum_exp + log_weight) if log_weight else state


def _merge_attention_states(
    first: AttentionResult, second: AttentionResult, out: Tensor | None = None
) -> AttentionResult:
    second_weight = torch.sigmoid(second.log_sum_exp - first.log_sum_exp)[..., None].to(first.output.dtype)
    return AttentionResult(
        torch.lerp(first.output, second.output, second_weight, out=out),
        torch.logaddexp(first.log_sum_exp, second.log_sum_exp),
    )
