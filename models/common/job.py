"""The description of one sampler call, built before the model loads. It is plain data, so it can be sent to workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...core.geometry import LatentGeometry
from .layout import TokenLayout

_SIGMA_TOLERANCE = 1e-6  # rounding error of samplers that work in log-sigma


class ScheduledControl(NamedTuple):
    file: str  # the ControlNet's path
    strength: float
    steps: tuple[int, ...]


@dataclass(frozen=True)
class SamplingJob:
    geometry: LatentGeometry
    timesteps: tuple[float, ...]  # the transformer's timestep at each sigma, including the final sigma
    branches: Mapping[str, tuple[TokenLayout, ...]]  # one layout per conditioning, keyed by "positive", "negative" etc.
    controls: tuple[ScheduledControl, ...] = ()
    has_weight_hooks: bool = False  # ComfyUI's hooks may change the weights between forward passes

    @property
    def condition_cache_size(self) -> int:
        """The number of conditions to cache: one per conditioning, plus one that another node may add."""
        return 1 + sum(map(len, self.branches.values()))

    def get_step_index(self, timestep: float) -> int:
        """Return the zero-based step of `timestep`. An intermediate sigma (dpm_2) maps to the step that contains it."""
        return sum(later >= timestep - _SIGMA_TOLERANCE for later in self.timesteps[1:-1])
