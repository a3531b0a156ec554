"""True classifier-free guidance (CFG). A family whose official pipeline extends the formula subclasses `CFGRule`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class CFGRule:
    def apply_limits(self, normalization: float, truncation: float, model: str) -> "CFGRule":
        if (normalization, truncation) != (0, 1):
            raise ValueError(
                f"cfg_normalization and cfg_truncation apply only to Z-Image, and this is a {model} model. "
                "Set them to 0 and 1."
            )
        return self

    @property
    def is_plain(self) -> bool:
        """True if ComfyUI's built-in CFG gives the same result."""
        return True

    def is_enabled(self, scale: float, sigmas: Tensor) -> bool:
        return scale > 1

    def combine_predictions(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        """Apply CFG to `positive` and `negative`, which are velocities or the same multiple of them."""
        return negative + scale * (positive - negative)


@dataclass
class TrueCFG:
    """An adapter from a `CFGRule` to ComfyUI's `sampler_cfg_function`."""

    rule: CFGRule
    call_count: int = 0

    def __call__(self, step: dict[str, Any]) -> Tensor:
        self.call_count += 1
        if not self.rule.is_enabled(step["cond_scale"], step["sigma"]):
            return step["cond"]
        # "cond" and "uncond" are each sigma times a velocity.
        return self.rule.combine_predictions(step["cond"], step["uncond"], step["cond_scale"])


def compute_safe_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 1)
