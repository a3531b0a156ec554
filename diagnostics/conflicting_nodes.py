"""Warnings for nodes from ComfyUI's templates that override an official setting when they remain in a workflow.

A value that differs from the templates' is assumed to be deliberate, and gets no warning.
"""

from itertools import chain

import torch
from comfy.samplers import CFGGuider

from ..comfy_compat.graph import PromptNode, get_executing_node
from ..comfy_compat.sampling import CFG_FUNCTION, compute_simple_sigmas, overrides_predict_noise
from ..conditioning.latent import read_geometry
from ..conditioning.model_config import get_model_config
from ..core.geometry import LatentGeometry
from ..core.guidance import TrueCFG
from ..core.tiling import count_tile_tokens
from ..utils.messages import capture_messages, log_warning

TEMPLATE_SHIFTS = (3.0, 3.1)
_SIGMA_TOLERANCE = 0.01  # exceeds the difference between the sigmas of shifts 3 and 3.1
_EMPTY_LATENT_NODES = ("EmptyLatentImage", "EmptySD3LatentImage")
_CONVERT_HINT = "Convert to Plumbline, in the Edit menu, does that for you."


def check_conflicting_nodes(guider: CFGGuider, geometry: LatentGeometry, sigmas: torch.Tensor) -> None:
    """Warn about nodes that override the schedule, CFG or size. Outside a prompt there is no graph to check."""
    if sampler := get_executing_node():
        _check_schedule(sampler, guider, geometry, sigmas.cpu())
        _check_cfg_function(sampler, guider, geometry)
        _check_latent_size(sampler, guider, geometry)


def _check_schedule(sampler: PromptNode, guider: CFGGuider, geometry: LatentGeometry, sigmas: torch.Tensor) -> None:
    model, steps, scheduler = guider.model_patcher, len(sigmas) - 1, sampler.input_nodes.get("sigmas", sampler)
    config = get_model_config(model)
    sampling_config, is_shifted = config.sampling_config, "model_sampling" in model.object_patches
    shift = getattr(model.get_model_object("model_sampling"), "shift", 0)
    if scheduler.constant_inputs.get("schedule") == "model" or (is_shifted and round(shift, 6) not in TEMPLATE_SHIFTS):
        return
    if steps < 1 or not _is_same_schedule(sigmas, compute_simple_sigmas(model, steps)):
        return
    # A third-party LoRA at CFG 1, on a model that needs CFG, is assumed to be distilled and to need other sigmas.
    if not sampling_config.distilled and model.patches and guider.cfg == 1 < sampling_config.official.cfg:
        return
    schedule = sampling_config.distilled or sampling_config.official
    with capture_messages():  # discard messages about these sigmas, which are not used for sampling
        official_sigmas = schedule.compute_sigmas(steps, count_tile_tokens(geometry, config.tiling))
    if _is_same_schedule(sigmas, official_sigmas):
        return
    cause = (
        f"The ModelSampling node's shift of {shift:g}" if is_shifted else f"{scheduler.class_type}'s simple scheduler"
    )
    hint = "Remove that node, or set schedule to model to keep it."
    if not scheduler.class_type.startswith("Plumbline"):
        hint = f"Use Plumbline Sampler or Scheduler{', without that node' * is_shifted}. {_CONVERT_HINT}"
    log_warning(f"{cause} replaces the {schedule.name} schedule. {hint}")


def _is_same_schedule(sigmas: torch.Tensor, other_sigmas: torch.Tensor) -> bool:
    return sigmas.shape == other_sigmas.shape and bool((sigmas - other_sigmas).abs().max() < _SIGMA_TOLERANCE)


def _check_cfg_function(sampler: PromptNode, guider: CFGGuider, geometry: LatentGeometry) -> None:
    options = guider.model_options
    if overrides_predict_noise(guider) or guider.cfg <= 1 or geometry.family.cfg_rule.is_plain:
        return
    has_norm = options.get("sampler_post_cfg_function") and any(
        node.class_type == "CFGNorm" and node.constant_inputs.get("strength") == 1 for node in sampler.iter_ancestors()
    )
    if CFG_FUNCTION not in options:
        cause = "CFGNorm" if has_norm else f"{sampler.class_type}'s plain CFG"
        hint = "Replace it with Plumbline True CFG." if has_norm else "Add Plumbline True CFG before the sampler."
        log_warning(f"{cause} replaces {geometry.family.name}'s official CFG rule. {hint}")
    elif has_norm and isinstance(options[CFG_FUNCTION], TrueCFG):
        log_warning(
            f"CFGNorm rescales the result of {geometry.family.name}'s official CFG rule a second time. Remove it."
        )


def _check_latent_size(sampler: PromptNode, guider: CFGGuider, geometry: LatentGeometry) -> None:
    latent = sampler.find_input_node("latent_image", "latent")
    encoded_sizes = [
        cond_geometry.output_size for cond in chain(*guider.conds.values()) if (cond_geometry := read_geometry(cond))
    ]
    if latent is None or not encoded_sizes:
        return
    # Decode does not crop a latent from a built-in node.
    size = geometry.latent_size.scale_by(geometry.family.vae_scale)
    is_crop_assumed = geometry.output_size != size and latent.class_type.startswith("VAEEncode")
    if (latent.class_type in _EMPTY_LATENT_NODES or is_crop_assumed) and size not in encoded_sizes:
        log_warning(
            f"{latent.class_type} makes the image {size} instead of Plumbline Encode's {encoded_sizes[0]}. Set "
            "output_size in Encode, and connect its LATENT to the sampler."
        )
