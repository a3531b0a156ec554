"""The forward pass of one Qwen-Image block: a text stream and an image stream with joint attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...kernels.joint_qkv import QKVStream
from ..common.attention import AttentionFunction, NagAttention
from ..common.linear import LinearExecutor
from ..common.model_patch_hooks import apply_attention_patches
from ..common.runtime import Runtime
from .modules import QwenAttention, QwenBlock, QwenMLP

EPS = 1e-6


class StreamContext(NamedTuple):
    """The inputs of one stream of a shard that are the same for every block."""

    rope: Tensor
    linear: LinearExecutor
    split_index: int | None = None  # the index of the first token that is modulated at timestep 0


class DualStreamContext(NamedTuple):
    text: StreamContext
    image: StreamContext
    attention_fn: AttentionFunction | NagAttention
    mask: Tensor | None = None


class QwenModulation(NamedTuple):
    shift: Tensor
    scale: Tensor
    gate: Tensor


def run_block(
    block: QwenBlock, text: Tensor, image: Tensor, modulation: Tensor, context: DualStreamContext, runtime: Runtime
) -> tuple[Tensor, Tensor]:
    """Run `block`. `modulation` holds, per stream (text, image), a shift, scale and gate for attention and the MLP."""
    (text_attention, text_mlp), (image_attention, image_mlp) = (
        [QwenModulation(*half.chunk(3, dim=-1)) for half in stream.chunk(2, dim=-1)] for stream in modulation
    )
    attn, text_length = block.attn, text.shape[1]
    attended = _run_attention(attn, text, image, text_attention, image_attention, context, runtime)
    text = kernels.linear_gated_residual(
        attended[:, :text_length], attn.to_add_out, context.text.linear, text, text_attention.gate
    )
    image = kernels.linear_gated_residual(
        attended[:, text_length:],
        attn.to_out[0],
        context.image.linear,
        image,
        image_attention.gate,
        context.image.split_index,
    )
    del attended
    return _run_mlp(block.txt_mlp, text, text_mlp, context.text), _run_mlp(
        block.img_mlp, image, image_mlp, context.image
    )


def _run_attention(
    attn: QwenAttention,
    text: Tensor,
    image: Tensor,
    text_mod: QwenModulation,
    image_mod: QwenModulation,
    context: DualStreamContext,
    runtime: Runtime,
) -> Tensor:
    text_layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.norm_added_q, attn.norm_added_k)
    image_layers = (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k)
    text_stream = QKVStream(
        text, text_mod.scale, text_mod.shift, *text_layers, context.text.rope, context.text.linear, None
    )
    image_stream = QKVStream(
        image,
        image_mod.scale,
        image_mod.shift,
        *image_layers,
        context.image.rope,
        context.image.linear,
        context.image.split_index,
    )
    if runtime.get_patches("attn1_patch"):
        q, k, v = _project_qkv_without_rope(text_stream, image_stream)
        rope = torch.cat([context.text.rope, context.image.rope], dim=1)
        q, k, v, mask = apply_attention_patches(q, k, v, rope, text.shape[1], context.mask, runtime)
    else:
        (q, k, v), mask = kernels.joint_qkv(text_stream, image_stream, EPS), context.mask
    return runtime.compute_attention(context.attention_fn, attn, q, k, v, mask)


def _project_qkv_without_rope(*streams: QKVStream) -> list[Tensor]:
    """Return the joint q, k and v as `attn1_patch` takes them: normalized, and before RoPE."""
    outputs = []
    for stream in streams:
        q, k, v = stream.project_qkv()
        q, k = stream.norms[0](q), stream.norms[1](k)
        outputs.append((q, k, v))
    return [torch.cat(pair, dim=1) for pair in zip(*outputs, strict=True)]


def _run_mlp(mlp: QwenMLP, x: Tensor, mod: QwenModulation, context: StreamContext) -> Tensor:
    hidden = context.linear(mlp.net[0].proj, kernels.modulated_layer_norm(x, mod.scale, mod.shift, context.split_index))
    return kernels.linear_gated_residual(
        hidden, mlp.net[2], context.linear, x, mod.gate, context.split_index, "gelu_tanh"
    )
