"""Attention function types. A runtime can call an attention function on a whole sequence or on a chunk of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...comfy_compat.types import Options
from ...core.nag import NagConfig
from ...kernels.attention import attend


class AttentionChunk(NamedTuple):
    """The chunk of one attention that a parallel worker computes per call: a range of queries and a group of heads."""

    query_start: int = 0  # the sequence index of the first query
    head_group: int = 0  # an index, which denotes the same heads in every forward pass of a run
    head_group_count: int = 1


FULL_CHUNK = AttentionChunk()


class AttentionContext(NamedTuple):
    """The attention module being run, with the `transformer_options` and mask that other nodes supply."""

    module: object
    options: Options
    mask: Tensor | None = None  # additive; keys beyond its length are unmasked


# Both take queries (B, L, H, D) and all keys and values (B, S, H, D), and return (B, L, H * D).
AttentionFunction = Callable[[AttentionContext, Tensor, Tensor, Tensor, AttentionChunk], Tensor]
BoundAttention = Callable[[Tensor, Tensor, Tensor, AttentionChunk], Tensor]  # bound to an AttentionContext


class NagAttention(NamedTuple):
    """An attention function that returns a positive and a negative output per head, for NAG.

    NAG normalizes over all heads of a token, so the runtime applies it after the heads are gathered.
    """

    attention_fn: AttentionFunction
    nag: NagConfig


def full_attention(context: AttentionContext, q: Tensor, k: Tensor, v: Tensor, chunk: AttentionChunk) -> Tensor:
    """Compute non-causal attention of every query over every key."""
    return attend(q, k, v, context.options, context.module, pad_mask(context.mask, k.shape[1]))


def pad_mask(mask: Tensor | None, key_count: int) -> Tensor | None:
    return mask if mask is None or mask.shape[-1] == key_count else F.pad(mask, (0, key_count - mask.shape[-1]))
