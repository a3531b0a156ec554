"""Schedule selection and sigma computation."""

import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.sampling import compute_simple_sigmas
from ..conditioning.latent import Latent, attach_tiling, check_samples, infer_geometry, read_geometry
from ..conditioning.model_config import get_model_config
from ..core.distilled import find_schedule_by_name
from ..core.geometry import LatentGeometry
from ..core.sigmas import Schedule, build_shifted_schedule
from ..core.tiling import count_tile_tokens
from ..loading.detection.distilled import resolve_sampling_config
from ..model_patches.attach import get_sampling_config
from ..models import ARCHITECTURES
from ..utils.messages import log_info, log_warning

SCHEDULES = ("auto", "official", "lightning", "model")
MAX_STEPS = 10_000

_MAX_SCHEDULE_LENGTH = 100 * MAX_STEPS  # the limit on steps / denoise
_LIGHTNING_SHIFT = 3  # Qwen-Image's value, used for a family without a Lightning schedule


def prepare_latent(model: ModelPatcher, latent: Latent) -> Latent:
    """Validate `latent` and adapt it to `model`. Built-in empty latents have another model's channels and scale."""
    family, geometry = get_sampling_config(model).variant.family, read_geometry(latent)
    check_samples(latent["samples"])
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], latent.get("downscale_ratio_spacial"))
    if not family.accepts_latent(samples) or (geometry and geometry.family is not family):
        raise ValueError(f"This latent was not made for {family.name}. Make it with this model and its VAE.")
    entries = {key: value for key, value in latent.items() if not key.startswith("downscale_ratio")}
    return attach_tiling(entries | {"samples": samples}, get_model_config(model).tiling)


def resolve_schedule(model: ModelPatcher, choice: str) -> tuple[str, Schedule]:
    """Return the schedule name that `choice` resolves to, and the schedule that gives the default steps and CFG."""
    sampling_config = get_sampling_config(model) if choice == "official" else resolve_sampling_config(model)
    if choice == "auto" and sampling_config.distilled:
        return sampling_config.distilled.name, sampling_config.distilled
    if choice == "lightning":
        if sampling_config.distilled and sampling_config.distilled.name.lower().startswith(choice):
            return sampling_config.distilled.name, sampling_config.distilled
        rules = ARCHITECTURES[sampling_config.variant.family].file_name_rules
        steps = sampling_config.distilled.steps if sampling_config.distilled else None
        return choice, find_schedule_by_name(rules, choice, steps) or build_shifted_schedule(
            choice, _LIGHTNING_SHIFT, steps
        )
    if choice == "model" or (choice == "auto" and "model_sampling" in model.object_patches):
        return "model", sampling_config.distilled or sampling_config.official
    return "official", sampling_config.official


def compute_latent_sigmas(
    model: ModelPatcher, latent: Latent, steps: int = 0, denoise: float = 1, choice: str = "auto"
) -> torch.Tensor:
    geometry = infer_geometry(get_sampling_config(model).variant.family, prepare_latent(model, latent))
    return compute_schedule_sigmas(resolve_schedule(model, choice), model, geometry, steps, denoise)


def compute_schedule_sigmas(
    resolved: tuple[str, Schedule], model: ModelPatcher, geometry: LatentGeometry, steps: int, denoise: float
) -> torch.Tensor:
    name, schedule = resolved
    if not (steps := steps or schedule.steps or 0):
        raise ValueError(
            "The step count of this distilled model is unknown. Set steps, usually to 4 or 8. "
            "If the model is not distilled, set schedule to official."
        )
    if denoise <= 0:
        log_info("denoise is 0, so nothing is sampled.")
        return torch.empty(0)
    if (total_steps := int(steps / denoise)) > _MAX_SCHEDULE_LENGTH:
        raise ValueError(
            f"steps / denoise is {total_steps:,}, and the limit is {_MAX_SCHEDULE_LENGTH:,}. Raise denoise."
        )
    if name == "model":
        sigmas = compute_simple_sigmas(model, total_steps)
    else:
        sigmas = schedule.compute_sigmas(total_steps, count_tile_tokens(geometry, get_model_config(model).tiling))
        if "model_sampling" in model.object_patches:
            log_warning(
                f"The ModelSampling node's shift is unused: the schedule is {name}. Set schedule to model to use it."
            )
    sigmas = sigmas[-(steps + 1) :]
    log_info(f"{name} schedule, {steps} steps from sigma {sigmas[0]:.4g}")
    return sigmas
