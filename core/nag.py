"""Normalized Attention Guidance (Chen et al. 2025, arXiv:2505.21179): a negative prompt without a second pass."""

from typing import NamedTuple

import torch
from torch import Tensor


class NagConfig(NamedTuple):
    """NAG parameters. The defaults are those of the authors' ComfyUI-NAG."""

    scale: float = 5
    tau: float = 2.5
    alpha: float = 0.25
    end: float = 1  # the fraction of the steps that are guided

    def apply_guidance(self, positive_BLHD: Tensor, negative_BLHD: Tensor) -> Tensor:
        """Extrapolate from the negative, clamp each token's L1 norm to `tau` times the positive's, blend by `alpha`."""
        guided = torch.lerp(negative_BLHD, positive_BLHD, self.scale)
        positive_norm, guided_norm = (
            torch.linalg.vector_norm(x, 1, (-2, -1), keepdim=True, dtype=torch.float32).clamp_min(1e-6)
            for x in (positive_BLHD, guided)
        )
        guided_weight = self.alpha * (self.tau * positive_norm / guided_norm).clamp(max=1)
        return guided.mul_(guided_weight.to(guided.dtype)).add_(positive_BLHD, alpha=1 - self.alpha)
