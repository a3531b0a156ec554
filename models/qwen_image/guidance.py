"""Qwen-Image's CFG rule, which rescales each token to the norm of its positive prediction."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ...core.guidance import CFGRule, compute_safe_ratio


@dataclass(frozen=True)
class RescaledCFGRule(CFGRule):
    patch_size: int

    @property
    def is_plain(self) -> bool:
        return False

    def combine_predictions(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        guided = super().combine_predictions(positive, negative, scale)
        return guided * compute_safe_ratio(self._compute_token_norms(positive), self._compute_token_norms(guided))

    def _compute_token_norms(self, x_BCTHW: Tensor) -> Tensor:
        """Return, for each latent pixel, the norm of the token that contains it."""
        (height, width), patch = x_BCTHW.shape[-2:], self.patch_size
        squares = F.avg_pool2d(x_BCTHW.square().sum(1), patch, ceil_mode=True, divisor_override=1)
        return squares.sqrt().repeat_interleave(patch, -2).repeat_interleave(patch, -1)[:, None, :, :height, :width]
