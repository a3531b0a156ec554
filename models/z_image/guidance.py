"""Z-Image's CFG rule, with normalization (a cap on the norm) and truncation (no CFG in the last steps)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core.guidance import CFGRule, compute_safe_ratio


@dataclass(frozen=True)
class LimitedCFGRule(CFGRule):
    normalization: float = 0
    truncation: float = 1

    def apply_limits(self, normalization: float, truncation: float, model: str) -> CFGRule:
        return LimitedCFGRule(normalization, truncation)

    @property
    def is_plain(self) -> bool:
        return self == LimitedCFGRule()

    def is_enabled(self, scale: float, sigmas: Tensor) -> bool:
        if scale <= 1 or self.truncation >= 1:  # avoids a device synchronization
            return scale > 1
        timestep = np.float32(sigmas.max().item()) * np.float32(1000)
        return float((1000 - timestep) / np.float32(1000)) <= self.truncation  # same fp32 rounding as the pipeline

    def combine_predictions(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        guided = super().combine_predictions(positive, negative, scale)
        if self.normalization <= 0:
            return guided
        return guided * compute_safe_ratio(
            self.normalization * _compute_image_norms(positive), _compute_image_norms(guided)
        ).clamp(max=1)


def _compute_image_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
