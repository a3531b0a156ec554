"""The forward pass of one Z-Image transformer block."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import kernels
from ..common.attention import AttentionFunction, NagAttention
from ..common.linear import LinearExecutor
from ..common.runtime import Runtime
from .modules import ZAttention, ZBlock, ZFeedForward

_QK_EPS = 1e-5  # ComfyUI's modules use torch's default, which is 1.2e-7
_FP16_MAX = torch.finfo(torch.float16).max


def run_block(
    block: ZBlock,
    x: Tensor,
    rope: Tensor,
    temb: Tensor | None,
    attention_fn: AttentionFunction | NagAttention,
    linear: LinearExecutor,
    runtime: Runtime,
) -> Tensor:
    """Run attention and the MLP, each between two norms. `temb` is None for the unmodulated context refiner.

    `linear` runs the layers that take the tokens of `x`, and `runtime.linear` runs the modulation.
    """
    attention = partial(_run_attention, block.attention, rope, attention_fn, linear, runtime)
    mlp = partial(_run_mlp, block.feed_forward, linear)
    if temb is None:
        x = x + block.attention_norm2(attention(block.attention_norm1(x)))
        return x + block.ffn_norm2(mlp(block.ffn_norm1(x)))
    modulation = runtime.linear(block.adaLN_modulation[0], temb)[:, None]
    attention_scale, attention_gate, mlp_scale, mlp_gate = modulation.chunk(4, dim=-1)
    update = block.attention_norm2(attention(kernels.modulated_rms_norm(x, block.attention_norm1, attention_scale)))
    x = kernels.gated_residual(x, update, [attention_gate.tanh()])
    update = block.ffn_norm2(mlp(kernels.modulated_rms_norm(x, block.ffn_norm1, mlp_scale)))
    return kernels.gated_residual(x, update, [mlp_gate.tanh()])


def _run_attention(
    attn: ZAttention,
    rope: Tensor,
    attention_fn: AttentionFunction | NagAttention,
    linear: LinearExecutor,
    runtime: Runtime,
    x: Tensor,
) -> Tensor:
    q, k, v = kernels.split_heads(linear(attn.qkv, x)).chunk(3, dim=2)
    q, k = kernels.rms_norm_rope(q, k, rope, attn.q_norm, attn.k_norm, _QK_EPS)
    return _clamp_fp16(linear(attn.out, runtime.compute_attention(attention_fn, attn, q, k, v)))


def _run_mlp(mlp: ZFeedForward, linear: LinearExecutor, x: Tensor) -> Tensor:
    if x.dtype == torch.float16:
        hidden = F.silu(linear(mlp.w1, x), inplace=True).mul_(linear(mlp.w3, x))
        return _clamp_fp16(linear(mlp.w2, _clamp_fp16(hidden)))
    hidden, activation = kernels.swiglu_projection(x, mlp.w1, mlp.w3, mlp.w2, linear)
    return kernels.activation_linear(hidden, mlp.w2, linear, activation)


def _clamp_fp16(x: Tensor) -> Tensor:
    """Clamp fp16 overflow in place. Few activations overflow, and the following norm makes their size irrelevant."""
    return x.nan_to_num_(0, _FP16_MAX, -_FP16_MAX) if x.dtype == torch.float16 else x
