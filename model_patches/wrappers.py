"""Plumbline's OUTER_SAMPLE, SAMPLER_SAMPLE and PREDICT_NOISE wrappers."""

from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from ..comfy_compat.files import copy_mapped_loras
from ..comfy_compat.sampling import UNCOND_MODEL_ATTRIBUTE, Callback, SamplerCall, override_attribute
from ..comfy_compat.types import Options
from ..conditioning.latent import check_samples
from ..conditioning.model_config import find_model_config, get_model_config
from ..core.tiling import TileGrid
from ..diagnostics.conflicting_nodes import check_conflicting_nodes
from ..lora.unmerged import unmerge_loras
from ..models.common.job import SamplingJob
from ..utils.messages import log_info, log_warning
from .attention_guidance import apply_region_loras
from .checks import build_non_finite_error
from .input_reader import NonFiniteLatentError
from .job_builder import build_job, resolve_geometry
from .reused_noise import replace_reused_noise
from .session import SESSION_KEY, SamplingSession
from .true_cfg import check_guider, get_effective_cfg_scale

_MAX_TRAINED_AREA = 2304**2  # well above the largest size in any model card, 2752x1536


def wrap_outer_sample(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Build the job and sample it. This runs before the model is loaded, so the encoders can still use the GPU."""
    guider, call = executor.class_obj, SamplerCall.from_arguments(*args, **kwargs)
    config = get_model_config(guider.model_patcher)
    check_samples(call.samples)
    geometry = resolve_geometry(guider, call.samples)
    check_conflicting_nodes(guider, geometry, call.sigmas)
    if config.sample_tiles:
        if len((grid := TileGrid(geometry, config.tiling)).tiles) > 1:
            return config.sample_tiles(executor, grid, call)
        log_info(f"{geometry.output_size} fits in one tile")
    elif geometry.output_size.area > _MAX_TRAINED_AREA:
        log_warning(
            f"{geometry.output_size} is far larger than the model was trained for, so it is slow, and subjects may "
            "repeat or lose coherence. Add Plumbline Tiles before Encode."
        )
    job, guider.conds = build_job(guider, guider.conds, geometry, call.noise, call.sigmas)
    return run_job(executor, job, *args, **kwargs)


def run_job(executor: WrapperExecutor, job: SamplingJob, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Sample `job` in a new session. `guider.conds` must be the branches that `build_job` returned with it."""
    guider = executor.class_obj
    model = guider.model_patcher
    copy_mapped_loras(model)
    regional_model = apply_region_loras(model, guider.conds)
    session = guider.model_options["transformer_options"][SESSION_KEY] = SamplingSession(job)
    try:
        with closing(session), check_guider(guider), override_attribute(guider, "model_patcher", regional_model):
            result = executor(*args, **kwargs)
    except NonFiniteLatentError as error:
        raise build_non_finite_error(error.step, model) from None
    if not result.isfinite().all():
        raise build_non_finite_error(len(job.timesteps) - 1, model)
    return result


def sample_with_unmerged_loras(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> torch.Tensor:
    guider = executor.class_obj
    with ExitStack() as stack:
        stack.enter_context(override_attribute(guider, "model_patcher", unmerge_loras(guider.model_patcher)))
        if (second_model := getattr(guider, UNCOND_MODEL_ATTRIBUTE, None)) is not None:
            if find_model_config(second_model):
                stack.enter_context(
                    override_attribute(guider, UNCOND_MODEL_ATTRIBUTE, second_model := unmerge_loras(second_model))
                )
            negative_uuids = {cond["uuid"] for cond in guider.conds.get("negative", ())}
            guider.model_options["transformer_options"][SESSION_KEY].second_model = second_model, negative_uuids
        return executor(*args, **kwargs)


def replace_initial_noise(
    executor: WrapperExecutor,
    guider: CFGGuider,
    sigmas: torch.Tensor,
    extra_args: dict[str, Any],
    callback: Callback | None,
    noise: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """Prevent a sampler from starting an edit on the noise that generated a reference.

    It wraps the sampler itself, where each tile has its own noise and references, also when tiles run concurrently.
    """
    geometry = extra_args["model_options"]["transformer_options"][SESSION_KEY].job.geometry
    if geometry.family.reused_noise_effect:
        conds = chain(*guider.conds.values())
        references = dict.fromkeys(latent for cond in conds for latent in cond.get("reference_latents") or ())
        noise = replace_reused_noise(noise, references, extra_args["seed"] or 0, geometry.batch_indices)
    return executor(guider, sigmas, extra_args, callback, noise, *args, **kwargs)


def wrap_predict_noise(
    executor: WrapperExecutor, x: torch.Tensor, sigmas: torch.Tensor, model_options: Options, *args: Any, **kwargs: Any
) -> torch.Tensor:
    guider = executor.class_obj
    with override_attribute(guider, "cfg", get_effective_cfg_scale(model_options, guider.cfg, sigmas)):
        return executor(x, sigmas, model_options, *args, **kwargs)
