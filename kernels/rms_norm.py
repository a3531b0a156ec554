"""Adaptive RMS normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comfy_compat.layers import get_dequantized_weights, is_hooked
from .dispatch import Operator, can_fuse


@Operator
def modulated_rms_norm(x: Tensor, norm: nn.RMSNorm, scale: Tensor) -> Tensor:
    """Return `norm(x) * (1 + scale)`."""
    return norm(x).mul_(1 + scale)


@modulated_rms_norm.register(lambda x, norm, scale: len(scale) == 1 and can_fuse(x) and not is_hooked(norm))
def _fold_scale_into_weight(x: Tensor, norm: nn.RMSNorm, scale: Tensor) -> Tensor:
    """Fold `scale` into the norm weight, without comfy-kitchen's `rms_adaln`.

    That kernel takes the folded weight minus 1, which in 16 bits rounds a small weight to 0.
    """
    with get_dequantized_weights(norm, x) as (weight, _):
        return F.rms_norm(x, x.shape[-1:], torch.addcmul(weight, weight, scale.flatten()), norm.eps)
