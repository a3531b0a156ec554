"""The sampler run of one tile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...comfy_compat.sampling import SamplerCall, override_attribute
from ...comfy_compat.types import Branches, Options
from ...model_patches.wrappers import run_job
from ...models.common.job import SamplingJob
from .comfy_sampler import attach_step_wrappers

WAVE_SAMPLER = "plumbline_wave_sampler"  # the ModelPatcher attachment in which Parallel stores its WaveSampler

_OVERLAP_BLENDER_KEY = "plumbline_hand_over"


@dataclass
class OverlapBlender:
    """A PREDICT_NOISE wrapper that blends each prediction with the earlier tiles' result in the overlap.

    Where `tile_weight` is 0 the prediction is constant, so the tile follows a straight trajectory to the earlier result
    and attends to it at every noise level. Farther from the edge, the tile's own prediction dominates. Finished latents
    are never cross-faded, so there is no ghosting.
    """

    finished_latent: Tensor  # normalized, at the last sigma
    tile_weight: Tensor  # this tile's fraction of the blend
    sigmas: Tensor
    _target: Tensor | None = None

    def __call__(self, executor: WrapperExecutor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._target is None:  # a run may stop above sigma 0, so extrapolate the trajectory to sigma 0
            first, last = self.sigmas[[0, -1]].tolist()
            self._target = (first * (1 - last) * self.finished_latent.to(x) - last * x) / (first - last)
            self.tile_weight = self.tile_weight.to(x)
        return self._target.lerp(executor(x, *args, **kwargs).to(x), self.tile_weight)


@dataclass(frozen=True)
class TileRun:
    job: SamplingJob
    conds: Branches
    call: SamplerCall
    overlap_blender: OverlapBlender | None  # None for a tile that overlaps no finished one

    def build_options(self, guider_options: Options) -> Options:
        """Return this tile's copy of `guider_options`, with its overlap blender."""
        return attach_step_wrappers(
            guider_options, _OVERLAP_BLENDER_KEY, [self.overlap_blender] if self.overlap_blender else []
        )

    def sample_tile(self, executor: WrapperExecutor) -> Tensor:
        """Call the remaining wrappers as a complete run, so that third-party wrappers reset their state per tile."""
        guider = executor.class_obj
        with (
            override_attribute(guider, "conds", self.conds),
            override_attribute(guider, "model_options", self.build_options(guider.model_options)),
        ):
            return run_job(executor, self.job, *self.call, latent_shapes=[self.call.samples.shape])


WaveSampler = Callable[[WrapperExecutor, Sequence[TileRun]], Iterator[Tensor]]


def sample_sequentially(executor: WrapperExecutor, runs: Sequence[TileRun]) -> Iterator[Tensor]:
    return (run.sample_tile(executor) for run in runs)
