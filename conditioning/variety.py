"""Noise on a prompt's embedding, for distilled models that generate nearly the same image from every seed."""

from typing import NamedTuple

import numpy as np
import torch

from ..comfy_compat.types import Cond
from ..core.geometry import LatentGeometry
from .prompt import PromptRecord


class Variety(NamedTuple):
    amount: float  # relative to each token's standard deviation, because a few tokens are far larger than the rest
    seed: int

    def generate_noise(self, cond: Cond, geometry: LatentGeometry) -> torch.Tensor:
        """Return noise for `cond`, seeded by batch index so that an element selected from a batch keeps its noise."""
        states = cond["cross_attn"].float().cpu()
        draws = (
            np.random.default_rng([self.seed, index]).standard_normal(states.shape[1:], np.float32)
            for index in geometry.batch_indices
        )
        noise = self.amount * states.std(-1, keepdim=True) * torch.from_numpy(np.stack(list(draws)))
        noise[:, : max(cond.get("image_slots") or [0])] = (
            0  # otherwise 2.1's prefix KV cache of the references would miss
        )
        variable = PromptRecord.from_options(cond).variable
        if variable is not None:  # another node may have changed the token count
            noise[:, : len(variable)] *= variable[: noise.shape[1], None]
        return noise
