"""The state of one sampler call, which Plumbline's wrappers share through `transformer_options`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher

from ..cache.keys import get_attention_override, inspect_patcher
from ..comfy_compat.models import get_diffusion_model
from ..comfy_compat.types import Options
from ..conditioning.model_config import get_model_config
from ..lora.unmerged import get_adapters
from ..models import ARCHITECTURES
from ..models.common.inputs import ForwardInputs
from ..models.common.job import SamplingJob
from ..models.common.runtime import CachePolicy, SamplingRun
from ..utils.messages import log_warning
from .checks import check_diffusion_model
from .controlnet import get_controlnets
from .input_reader import InputReader

SESSION_KEY = "plumbline_session"  # in `transformer_options`
WRAPPER_KEY = "plumbline"


class _ActiveRun(NamedTuple):
    run: SamplingRun
    attention_override: object  # `optimized_attention_override` in the run's first forward pass


@dataclass
class SamplingSession:
    job: SamplingJob
    remote_forward: Callable[[ForwardInputs, Options], torch.Tensor | None] | None = None  # returns None to run locally
    second_model: tuple[ModelPatcher, Collection[object]] | None = None  # a dual-model guider's, with its cond UUIDs
    _readers: dict[ModelPatcher, InputReader] = field(default_factory=dict)
    _warnings: set[str] = field(default_factory=set)
    _runs: dict[ModelPatcher, _ActiveRun] = field(default_factory=dict)

    def resolve_patcher(self, base_model: BaseModel, options: Options) -> ModelPatcher:
        """Return the patcher being evaluated. Clones share `base_model`, whose `current_patcher` is the last loaded."""
        if (
            self.second_model
            and base_model is self.second_model[0].model
            and options["uuids"][0] in self.second_model[1]
        ):
            return self.second_model[0]
        return base_model.current_patcher

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log_warning(message)

    def get_reader(self, model: ModelPatcher) -> InputReader:
        return self._readers.setdefault(model, InputReader(self.job))

    def get_or_start_run(self, model: ModelPatcher, options: Options) -> SamplingRun:
        """Return the run of `model`. A changed attention override invalidates its caches, so it starts a new run."""
        if model in self._runs and self._runs[model].attention_override is not get_attention_override(options):
            self._runs.pop(model).run.cleanup.close()
        if model not in self._runs:
            self._runs[model] = _ActiveRun(start_run(self.job, model, options), get_attention_override(options))
        return self._runs[model].run

    def close(self) -> None:
        self._readers.clear()
        while self._runs:
            self._runs.popitem()[1].run.cleanup.close()


def start_run(job: SamplingJob, model: ModelPatcher, options: Options) -> SamplingRun:
    """Validate `model` and create its run. `model` must be loaded, so that all object patches are applied."""
    variant, diffusion_model = get_model_config(model).sampling_config.variant, get_diffusion_model(model)
    check_diffusion_model(diffusion_model, variant.family)
    runner = ARCHITECTURES[variant.family].build_runner(diffusion_model)
    return SamplingRun(
        job,
        model,
        variant,
        runner,
        _build_cache_policy(job, model, options),
        get_adapters(model),
        get_controlnets(model),
    )


def _build_cache_policy(job: SamplingJob, model: ModelPatcher, options: Options) -> CachePolicy:
    if job.has_weight_hooks or model.hook_patches:
        return CachePolicy()
    info = inspect_patcher(model, options)
    return CachePolicy(True, info.weights_key, info.output_key)
