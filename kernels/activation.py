"""Activation functions, named as in comfy-kitchen."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import Operator, can_overwrite

Activation = Literal["gelu_tanh", "swiglu"] | None


@Operator
def apply_activation(x: Tensor, activation: Activation) -> Tensor:
    """Return `activation(x)`. "gelu_tanh" may overwrite `x`, and "swiglu" combines the two halves of its channels."""
    if activation == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)
    if activation == "gelu_tanh":
        return (torch.ops.aten.gelu_ if can_overwrite() else F.gelu)(x, approximate="tanh")
    return x
