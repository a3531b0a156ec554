"""Operators that dispatch between a PyTorch reference and optimized implementations. See `dispatch.Operator`.

Activations are (B, L, C), and attention heads are (B, L, H, D).
"""

from .activation import apply_activation
from .attention import HEAD_SIZE, attend, split_heads
from .grouped_attention import attend_by_group
from .joint_qkv import joint_qkv
from .layer_norm import modulated_layer_norm
from .linear import activation_linear, linear_gated_residual, shared_input_linear, swiglu_projection
from .residual import gated_residual
from .rms_norm import modulated_rms_norm
from .rope import apply_rope, rms_norm_rope

__all__ = [
    "HEAD_SIZE",
    "activation_linear",
    "apply_activation",
    "apply_rope",
    "attend",
    "attend_by_group",
    "gated_residual",
    "joint_qkv",
    "linear_gated_residual",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "rms_norm_rope",
    "shared_input_linear",
    "split_heads",
    "swiglu_projection",
]
