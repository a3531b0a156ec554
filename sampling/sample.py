"""Sampling with the model's schedule, its CFG rule and ComfyUI's Euler sampler."""

from dataclasses import replace
from functools import cache, partial

import comfy.sample
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.models import get_precision
from ..comfy_compat.sampling import CFG_FUNCTION, sample_euler
from ..conditioning.latent import Latent, infer_geometry, serialize_geometry
from ..conditioning.model_config import attach_model_config, get_model_config
from ..conditioning.prompt import Conditioning, has_prompt_text
from ..conditioning.variety import Variety
from ..core.guidance import TrueCFG
from ..core.nag import NagConfig
from ..model_patches.attach import get_sampling_config
from ..model_patches.job_builder import SAMPLER_INPUTS_KEY, SamplerInputs
from ..utils.messages import log_info, log_warning
from .schedule import compute_schedule_sigmas, prepare_latent, resolve_schedule

NOISE_DEVICES = ("cpu", "gpu")


def run_sampling(
    model: ModelPatcher,
    positive: Conditioning,
    negative: Conditioning,
    latent: Latent,
    seed: int,
    steps: int = 0,
    true_cfg_scale: float = 0,
    denoise: float = 1,
    schedule: str = "auto",
    sigmas: torch.Tensor | None = None,
    noise_device: str = "cpu",
    variety: float = 0,
) -> Latent:
    """Sample `latent` and return the result. If `steps` or `true_cfg_scale` is 0, the schedule's default is used."""
    family, latent = get_sampling_config(model).variant.family, prepare_latent(model, latent)
    geometry = infer_geometry(family, latent)
    # Resolved lazily, because it is not needed if both `sigmas` and `true_cfg_scale` are set.
    get_schedule = cache(partial(resolve_schedule, model, schedule))
    if sigmas is None:
        sigmas = compute_schedule_sigmas(get_schedule(), model, geometry, steps, denoise)
    else:
        log_info(
            f"{max(len(sigmas) - 1, 0)} steps from the connected sigmas, which replace steps, denoise and schedule"
        )
    if len(sigmas) < 2:
        return latent
    scale = max(1, true_cfg_scale or get_schedule()[1].cfg)
    log_info(f"true CFG {scale:g}" if scale > 1 else "true CFG off")
    if scale == 1 and has_prompt_text(negative) and not get_model_config(model).nag:
        log_warning("The negative prompt is unused. To use it, add Plumbline Negative, or set true_cfg_scale above 1.")
    if sigmas[0] >= 1 and "noise_mask" not in latent and latent["samples"].any():
        log_warning("The starting image has no effect at denoise 1 with no mask. Lower denoise to keep some of it.")

    inputs = SamplerInputs(latent, Variety(variety, seed) if variety else None)
    options = {CFG_FUNCTION: TrueCFG(family.cfg_rule), SAMPLER_INPUTS_KEY: inputs}
    noise = family.arrange_noise(_generate_noise(model, latent, seed, noise_device))
    samples = sample_euler(model, (positive, negative), scale, noise, latent, sigmas, seed, options)
    return serialize_geometry(geometry) | latent | {"samples": samples.to(model_management.intermediate_device())}


def attach_true_cfg(model: ModelPatcher, normalization: float = 0, truncation: float = 1) -> ModelPatcher:
    family = get_sampling_config(model).variant.family
    rule = TrueCFG(family.cfg_rule.apply_limits(normalization, truncation, family.name))
    if not isinstance(model.model_options.get(CFG_FUNCTION, rule), TrueCFG):
        log_warning("This replaces the CFG function that an earlier node set.")
    model = model.clone()
    model.set_model_sampler_cfg_function(rule)
    return model


def attach_nag(
    model: ModelPatcher, scale: float = 0, tau: float = 0, alpha: float = 0, end_percent: float = 0
) -> ModelPatcher:
    """Return a clone of `model` with Normalized Attention Guidance. A parameter of 0 selects the family's default."""
    config = get_model_config(model)
    defaults = config.sampling_config.variant.family.nag
    nag = NagConfig(scale or defaults.scale, tau or defaults.tau, alpha or defaults.alpha, end_percent or defaults.end)
    log_info(f"scale {nag.scale:g}, tau {nag.tau:g}, alpha {nag.alpha:g}, for the first {nag.end:.0%} of the steps")
    return attach_model_config(model, replace(config, nag=nag))


def _generate_noise(model: ModelPatcher, latent: Latent, seed: int, noise_device: str) -> torch.Tensor:
    samples, batch_indices = latent["samples"].float(), latent.get("batch_index")
    if noise_device == "cpu":
        return comfy.sample.prepare_noise(samples, seed, batch_indices)
    device = model.load_device
    if device.type == "cpu":
        raise ValueError("noise_device is gpu, but ComfyUI is running on the CPU. Set it to cpu.")
    dtype = get_sampling_config(model).variant.family.get_noise_dtype(get_precision(model).compute)
    batch_indices = list(range(len(samples))) if batch_indices is None else batch_indices
    shape, generator = (max(batch_indices) + 1, *samples.shape[1:]), torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device, dtype=dtype)[batch_indices].float().cpu()
