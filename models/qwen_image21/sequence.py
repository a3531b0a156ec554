"""Qwen-Image 2.1's token layout, RoPE positions and block-causal attention.

The sequence is the text, with each reference spliced in at its slot, followed by the target.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...core.positions import build_image_positions, build_text_positions
from ...core.sizes import get_latent_size
from ...kernels.attention import attend
from ..common.attention import AttentionChunk, AttentionContext
from ..common.inputs import Condition
from ..common.layout import TokenLayout, build_image_span, build_text_span


def build_layout(condition: Condition, x: Tensor) -> TokenLayout:
    text_spans = [
        build_text_span(stop - start)
        for start, stop in pairwise([0, *_get_reference_slots(condition), condition.text.shape[1]])
    ]
    reference_spans = [build_image_span("reference", get_latent_size(latent)) for latent in condition.references]
    guidance_spans = (
        build_text_span(text.hidden_states.shape[1], "guidance") for text in condition.attention_guidance.texts
    )
    interleaved = (span for pair in zip(text_spans, reference_spans, strict=False) for span in pair)
    return TokenLayout.from_spans(
        [
            *interleaved,
            text_spans[-1],
            *guidance_spans,
            build_image_span("target", get_latent_size(x), count_targets(x)),
        ],
        has_prefix=True,
    )


def count_targets(x: Tensor) -> int:
    """Return the number of images that are denoised jointly. Several are stacked as (B, C, targets, H, W)."""
    return x.shape[2] if x.ndim == 5 else 1


def _get_reference_slots(condition: Condition) -> list[int]:
    slots, token_count, reference_count = list(condition.slots), condition.text.shape[1], len(condition.references)
    if len(slots) > reference_count or max(slots, default=0) > token_count:
        raise ValueError(
            "A node truncated this conditioning or removed its references, so the reference slots no longer fit. "
            "Connect Plumbline Encode to the sampler without that node."
        )
    return slots + [token_count] * (reference_count - len(slots))  # references added by ReferenceLatent follow the text


def split_prefix(condition: Condition) -> Iterator[Condition]:
    """Yield the prefix segments: each reference with its preceding text, then the remaining text.

    No segment attends to a later one.
    """
    for index, text in enumerate(condition.text.tensor_split(_get_reference_slots(condition), dim=1)):
        if (references := condition.references[index : index + 1]) or text.shape[1]:
            yield Condition(text, references)


def splice_references(text: Tensor, references: Sequence[Tensor], layout: TokenLayout) -> Tensor:
    first, *later = text.split([span.length for span in layout.get_spans("text")], dim=1)
    return torch.cat([first, *(part for pair in zip(references, later, strict=True) for part in pair)], dim=1)


def to_tokens(latent_BCHW: Tensor) -> Tensor:
    return latent_BCHW.flatten(2).transpose(1, 2)


def compute_position_ids(layout: TokenLayout, device: torch.device) -> Tensor:
    """Return the RoPE position IDs. An image occupies one frame, and advances the position by its longer side."""
    parts, frame = [], 0
    for span in layout.spans:
        if grid := span.grid:
            for _ in range(0, span.length, grid.area):
                parts.append(build_image_positions(grid, frame, device))
                frame += max(grid)
        else:
            parts.append(build_text_positions(frame, span.length, device))
            frame += span.length
    return torch.cat(parts)


def get_target_frame(layout: TokenLayout) -> int:
    return sum(max(span.grid) if span.grid else span.length for span in layout.spans[:-1])


def block_causal_attention(
    layout: TokenLayout, context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, chunk: AttentionChunk
) -> Tensor:
    """Compute block-causal attention: text is causal, and an image attends to all of itself and all earlier tokens."""
    outputs = []
    for span in layout.spans:
        start, stop = max(span.start, chunk.query_start), min(span.stop, chunk.query_start + q.shape[1])
        if start < stop:
            queries = q[:, start - chunk.query_start : stop - chunk.query_start]
            key_count = span.stop if span.grid else stop
            mask = None if span.grid else _build_causal_mask(queries, key_count)
            if context.mask is not None:  # set by a model patch; covers the whole sequence
                patch_mask = context.mask.expand(*context.mask.shape[:-2], k.shape[1], -1)[..., start:stop, :key_count]
                mask = patch_mask if mask is None else patch_mask + mask
            outputs.append(attend(queries, k[:, :key_count], v[:, :key_count], context.options, context.module, mask))
    return torch.cat(outputs, dim=1)


def _build_causal_mask(queries: Tensor, key_count: int) -> Tensor:
    """Return a causal mask for `queries` that are the last of `key_count` tokens. Additive, as all backends accept."""
    query_count = queries.shape[1]
    return queries.new_full((query_count, key_count), torch.finfo(queries.dtype).min).triu_(key_count - query_count + 1)
