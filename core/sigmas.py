"""Noise schedules, computed by diffusers' own scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..utils.dependencies import import_from_diffusers
from ..utils.messages import log_info


@dataclass(frozen=True)
class Schedule:
    name: str
    scheduler: Mapping[str, Any]  # a FlowMatchEulerDiscreteScheduler config
    steps: int | None  # None if the user must set it
    cfg: float
    mu_tokens: int | None = None  # if set, mu is sqrt(token_count / mu_tokens) instead of linear in token_count
    fixed_sigmas: tuple[float, ...] | None = None  # replaces the even spacing, before the scheduler's shift
    # For other step counts, this many last `fixed_sigmas` are retained, and the rest are evenly spaced.
    fixed_tail_count: int = 0

    def compute_sigmas(self, steps: int, token_count: int) -> torch.Tensor:
        """Return `steps + 1` sigmas from 1 down to 0, for an image of `token_count` tokens."""
        if steps == 1:  # stretching one value to a terminal sigma divides by zero
            return torch.tensor([1.0, 0.0])
        scheduler = import_from_diffusers("FlowMatchEulerDiscreteScheduler").from_config(dict(self.scheduler))
        config = scheduler.config
        progress = (token_count - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        mu = config.base_shift + progress * (config.max_shift - config.base_shift)
        mu = (token_count / self.mu_tokens) ** 0.5 if self.mu_tokens else mu
        scheduler.set_timesteps(sigmas=self._compute_unshifted_sigmas(steps), mu=mu)
        return scheduler.sigmas

    def _compute_unshifted_sigmas(self, steps: int) -> np.ndarray:
        if self.fixed_sigmas is None:
            return np.linspace(1, 1 / steps, steps)
        if 0 < self.fixed_tail_count < steps:
            tail = self.fixed_sigmas[-self.fixed_tail_count :]
            return np.append(np.linspace(1, tail[0], steps - self.fixed_tail_count, endpoint=False), tail)
        count = len(self.fixed_sigmas)
        if steps != count:
            log_info(f"This model was distilled for {count} steps. Its sigmas are interpolated to {steps}.")
        return np.interp(np.arange(steps) * count / steps, np.arange(count + 1), [*self.fixed_sigmas, 0])


QWEN_SCHEDULER = {
    "use_dynamic_shifting": True,
    "base_shift": 0.5,
    "base_image_seq_len": 256,
    "max_shift": 0.9,
    "max_image_seq_len": 8192,
    "shift_terminal": 0.02,
}
QWEN_21_TURBO_SIGMAS = (1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)


def build_shifted_schedule(name: str, shift: float, steps: int | None = None) -> Schedule:
    """Return an evenly spaced schedule at CFG 1, with the same `shift` at every image size."""
    return Schedule(name, {"shift": shift}, steps, cfg=1)


def build_fixed_schedule(name: str, sigmas: tuple[float, ...]) -> Schedule:
    """Return a schedule of exactly `sigmas` at CFG 1, at every image size."""
    return Schedule(name, {"shift": 1.0}, len(sigmas), cfg=1, fixed_sigmas=sigmas)
