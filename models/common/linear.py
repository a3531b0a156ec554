"""Run a linear layer with its unmerged LoRAs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.linear import SharedInput

Strengths = Mapping[Hashable, float | Tensor]  # by owner: a float for a hook, a per-token mask for a region

_NOT_SHARED = SharedInput()


@dataclass(frozen=True)
class LinearExecutor:
    adapters: Mapping[nn.Module, Any]  # called instead of the layer, with the layer and its input
    strengths: Strengths = field(default_factory=dict)

    def __call__(
        self, layer: nn.Linear, x: Tensor, device_copy: nn.Module | None = None, shared: SharedInput = _NOT_SHARED
    ) -> Tensor:
        if device_copy is None:
            device_copy = self.get_device_copy(layer, x)
        if x.numel() == 0:  # a shard may hold none of a stream's tokens
            return x.new_empty(*x.shape[:-1], layer.out_features)
        if layer in self.adapters:
            return self.adapters[layer](device_copy, x, self.strengths, *shared)
        return device_copy(x) if shared.quantized is None else device_copy(shared.quantized).unflatten(0, x.shape[:-1])

    def has_lora(self, layer: nn.Module) -> bool:
        return layer in self.adapters

    def has_token_masks(self, layer: nn.Module) -> bool:
        """Return True if a regional LoRA, whose strength varies by token, may act on `layer`."""
        return layer in self.adapters and any(map(torch.is_tensor, self.strengths.values()))

    def get_lora_down(self, layer: nn.Module) -> nn.Linear | None:
        return self.adapters[layer].down if layer in self.adapters else None

    def can_share_quantized_input(self, layer: nn.Module) -> bool:
        """Return True if `layer`'s input is quantized from local tokens only. False in some parallel workers."""
        return True

    def get_device_copy(self, layer: nn.Module, x: Tensor) -> nn.Module:
        """Return the module that computes `layer`'s matmul for `x`. Only a parallel worker substitutes a copy."""
        return layer
