"""The forward pass of one Qwen-Image 2.1 transformer block."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...kernels.activation import Activation
from ..common.attention import AttentionFunction, NagAttention
from ..common.linear import LinearExecutor
from ..common.model_patch_hooks import apply_attention_patches
from ..common.runtime import Runtime
from .modules import Qwen21Attention, Qwen21Block, Qwen21MLP

EPS = 1e-6

_FP16_MAX = torch.finfo(torch.float16).max


class Qwen21Modulation(NamedTuple):
    """The modulation shared by all blocks. Each field holds one (B, 1, width) tensor per segment: prefix and target."""

    attention_scale: Sequence[Tensor]
    attention_gate: Sequence[Tensor]
    mlp_scale: Sequence[Tensor]
    mlp_gate: Sequence[Tensor]


class SingleStreamContext(NamedTuple):
    """The inputs of a shard that are the same for every block."""

    rope: Tensor
    linear: LinearExecutor
    modulation: Qwen21Modulation
    split_index: int | None  # the index of the first target token, if the pass includes a prefix


def run_block(
    block: Qwen21Block,
    x: Tensor,
    context: SingleStreamContext,
    attention_fn: AttentionFunction | NagAttention,
    runtime: Runtime,
) -> Tensor:
    rope, linear, modulation, split_index = context
    attn, mlp, mask = block.attn, block.img_mlp, None
    q, k, v = _project_qkv(attn, kernels.modulated_layer_norm(x, modulation.attention_scale, None, split_index), linear)
    if runtime.get_patches("attn1_patch"):
        q, k, v, mask = apply_attention_patches(
            attn.norm_q(q), attn.norm_k(k), v, rope, split_index or 0, None, runtime
        )
    else:
        q, k = kernels.rms_norm_rope(q, k, rope, attn.norm_q, attn.norm_k, EPS)
    attended = runtime.compute_attention(attention_fn, attn, q, k, v, mask)
    del q, k, v
    x = kernels.linear_gated_residual(attended, attn.to_out[0], linear, x, modulation.attention_gate, split_index)
    del attended
    hidden, activation = _project_gate_up(
        mlp, kernels.modulated_layer_norm(x, modulation.mlp_scale, None, split_index), linear
    )
    x = kernels.linear_gated_residual(hidden, mlp.out, linear, x, modulation.mlp_gate, split_index, activation)
    return x.clamp_(-_FP16_MAX, _FP16_MAX) if x.dtype == torch.float16 else x


def _project_qkv(attn: Qwen21Attention, x: Tensor, linear: LinearExecutor) -> list[Tensor]:
    return [
        kernels.split_heads(out) for out in kernels.shared_input_linear(x, [attn.to_q, attn.to_k, attn.to_v], linear)
    ]


def _project_gate_up(mlp: Qwen21MLP, x: Tensor, linear: LinearExecutor) -> tuple[Tensor, Activation]:
    """Run the MLP's gate and up projections. Single files fuse them, and a quantized fused weight cannot be split."""
    if hasattr(mlp, "gate_up"):
        return linear(mlp.gate_up, x), "swiglu"
    return kernels.swiglu_projection(x, mlp.gate_layer, mlp.proj, mlp.out, linear)
