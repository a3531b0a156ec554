"""Rotary position embedding (RoPE). `rope` holds fp32 2x2 matrices, as (B, L, 1, D/2, 2, 2)."""

import torch
import torch.nn.functional as F
from comfy.quant_ops import ck
from torch import Tensor, nn

from ..comfy_compat.layers import get_dequantized_weights
from .dispatch import Operator, can_fuse, can_overwrite


@Operator
def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Multiply each pair of adjacent channels by its matrix in fp32. After a patch, that need not be a rotation."""
    pairs = x.float().unflatten(-1, (-1, 1, 2))
    return torch.addcmul(rope[..., 0] * pairs[..., 0], rope[..., 1], pairs[..., 1]).flatten(-2).to(x.dtype)


@Operator
def rms_norm_rope(
    q: Tensor, k: Tensor, rope: Tensor, norm_q: nn.Module, norm_k: nn.Module, eps: float
) -> tuple[Tensor, Tensor]:
    """RMS-normalize each head and apply RoPE. If `can_fuse_inplace(q)`, it must overwrite `q` and `k`."""
    if q.numel() == 0:
        return q, k
    with get_dequantized_weights(norm_q, q) as (q_weight, _), get_dequantized_weights(norm_k, k) as (k_weight, _):
        q = apply_rope(F.rms_norm(q, q.shape[-1:], q_weight, eps), rope)
        return q, apply_rope(F.rms_norm(k, k.shape[-1:], k_weight, eps), rope)


@rms_norm_rope.register(lambda q, *_, **__: q.is_cpu and q.numel() > 0 and can_overwrite())
def _complex_rms_rope(
    q: Tensor, k: Tensor, rope: Tensor, norm_q: nn.Module, norm_k: nn.Module, eps: float
) -> tuple[Tensor, Tensor]:
    with get_dequantized_weights(norm_q, q) as (q_weight, _), get_dequantized_weights(norm_k, k) as (k_weight, _):
        q = _multiply_complex(F.rms_norm(q, q.shape[-1:], q_weight, eps), rope)
        return q, _multiply_complex(F.rms_norm(k, k.shape[-1:], k_weight, eps), rope)


def _multiply_complex(x: Tensor, rope: Tensor) -> Tensor:
    """Apply `rope`, which must hold pure rotations, as one complex multiplication. It may overwrite `x`."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs.mul_(torch.complex(rope[..., 0, 0], rope[..., 1, 0]))).flatten(-2).to(x.dtype)


@rms_norm_rope.register(can_fuse)
def _kitchen_rms_rope(
    q: Tensor, k: Tensor, rope: Tensor, norm_q: nn.Module, norm_k: nn.Module, eps: float
) -> tuple[Tensor, Tensor]:
    with get_dequantized_weights(norm_q, q) as (q_weight, _), get_dequantized_weights(norm_k, k) as (k_weight, _):
        return (ck.rms_rope_ if can_overwrite() else ck.rms_rope)(q, k, rope.contiguous(), q_weight, k_weight, eps)
