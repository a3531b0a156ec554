"""Build a `SamplingJob` and its conditionings from a sampler's inputs, before the model is loaded."""

from itertools import chain
from typing import NamedTuple

import torch
from comfy.samplers import CFGGuider
from torch import Tensor

from ..comfy_compat.graph import get_executing_node
from ..comfy_compat.sampling import UNCOND_MODEL_ATTRIBUTE
from ..comfy_compat.types import Branches, Cond
from ..conditioning.latent import Latent, infer_geometry, read_geometry
from ..conditioning.model_config import ModelConfig, get_model_config
from ..conditioning.prompt import reencode_cond
from ..conditioning.regions import REGIONS_KEY
from ..conditioning.variety import Variety
from ..core.geometry import LatentGeometry
from ..core.sizes import get_latent_size
from ..diagnostics.missing_patches import check_missing_patches
from ..models import ARCHITECTURES
from ..models.common.inputs import Condition
from ..models.common.job import SamplingJob, ScheduledControl
from ..utils.messages import log_info, log_warning
from .attention_guidance import attach_attention_guidance, get_initial_guidance
from .checks import build_no_text_error, check_conditioning
from .controlnet import attach_control_hint, get_control_requests

SAMPLER_INPUTS_KEY = "plumbline_sampler_inputs"  # in the model options

_COND_INPUTS = ("positive", "guider")
_LATENT_INPUTS = ("latent_image", "latent", "samples")


class SamplerInputs(NamedTuple):
    """The inputs of Plumbline Sampler that ComfyUI does not pass to a model. Other samplers leave the defaults."""

    latent: Latent | None = None
    variety: Variety | None = None


def resolve_geometry(guider: CFGGuider, samples: Tensor) -> LatentGeometry:
    """Return the geometry of `samples`: from Plumbline Sampler's LATENT, else from a conditioning that fits them."""
    config = get_model_config(guider.model_patcher)
    family = config.sampling_config.variant.family
    if (latent := guider.model_options.get(SAMPLER_INPUTS_KEY, SamplerInputs()).latent) is not None:
        return infer_geometry(family, latent | {"samples": samples})
    conds, latent_size = list(chain(*guider.conds.values())), get_latent_size(samples)
    labeled = [(cond, encoded) for cond in conds if (encoded := read_geometry(cond))]
    source: Cond = next((cond for cond, encoded in labeled if encoded.latent_size == latent_size), {})
    if labeled and not source and _is_latent_from_same_encode():  # another node has resized it
        source = labeled[0][0]
    geometry = infer_geometry(family, source | {"samples": samples})
    if labeled:
        _check_inferred_geometry(geometry, read_geometry(source) or labeled[0][1], config, conds)
    return geometry


def _is_latent_from_same_encode() -> bool:
    """Return True if the executing sampler's latent derives from the Plumbline Encode that made its conditioning."""
    if (sampler := get_executing_node()) is None or (conditioning := sampler.find_input_node(*_COND_INPUTS)) is None:
        return False
    origin = sampler
    while upstream := origin.find_input_node(*_LATENT_INPUTS):
        origin = upstream
    nodes = chain([conditioning], conditioning.iter_ancestors())
    return origin.id == next((node.id for node in nodes if node.class_type == "PlumblineEncode"), None)


def _check_inferred_geometry(
    geometry: LatentGeometry, encoded: LatentGeometry, config: ModelConfig, conds: list[Cond]
) -> None:
    """Raise ValueError if the result depends on the unknown batch indices, and report the size that is assumed."""
    controls = [request.images for request in config.control_requests if request.strength]
    batches = [batch for control in controls for batch in (control.image, control.inpaint_image) if batch is not None]
    if any(len(batch) > 1 for batch in batches):
        if (batch_size := len(geometry.batch_indices)) < encoded.batch_size:
            raise ValueError(
                f"The latent has {batch_size} of Plumbline Encode's {encoded.batch_size} batch elements, and this "
                "sampler does not pass their indices, which select the control images. Use Plumbline Sampler, or one "
                "image."
            )
        log_info("Control images are assigned in batch order, because this sampler does not pass batch indices.")
    if not (controls or any(cond.get("reference_latents") or cond.get(REGIONS_KEY) for cond in conds)):
        return
    log = log_warning if encoded.is_padded and not geometry.is_padded else log_info
    log(
        f"References, control images and regions are aligned to {geometry.output_size}, because this sampler does not "
        "pass the latent's own output size. If Decode gives another size, use Plumbline Sampler."
    )


def build_job(
    guider: CFGGuider, branches: Branches, geometry: LatentGeometry, x: Tensor, sigmas: Tensor
) -> tuple[SamplingJob, Branches]:
    """Return the job for `geometry`, and `branches` with the tensors that its forward passes read."""
    model, options, architecture = guider.model_patcher, guider.model_options, ARCHITECTURES[geometry.family]
    models = dict.fromkeys(branches, model) | {"negative": getattr(guider, UNCOND_MODEL_ATTRIBUTE, None) or model}
    # Empty Conditioning has no text. It needs no preparation, and `wrap_apply_model` raises if it is evaluated.
    without_text = {name: [c for c in conds if "cross_attn" not in c] for name, conds in branches.items()}
    branches = {name: [c for c in conds if "cross_attn" in c] for name, conds in branches.items()}
    if not any(branches.values()):
        raise build_no_text_error(geometry.family)
    for cond in chain(*branches.values()):
        check_conditioning(cond, model, get_model_config(model).sampling_config.variant)
    check_missing_patches(model, branches.get("positive", ()))
    branches = {
        name: [_adapt_cond_area(x, reencode_cond(cond, geometry)) for cond in conds] for name, conds in branches.items()
    }
    variety = options.get(SAMPLER_INPUTS_KEY, SamplerInputs()).variety
    branches = attach_attention_guidance(branches, model, geometry, x, len(sigmas) - 1, variety)
    controls: list[ScheduledControl] = []
    for branch_model in dict.fromkeys(models.values()):
        for request in get_control_requests(branch_model):
            controls.append(request.to_scheduled_control(len(sigmas) - 1))
            if controls[-1].steps:
                branch_names = [name for name in branches if models[name] is branch_model]
                branches |= attach_control_hint(
                    branches, branch_names, request, len(controls) - 1, branch_model, geometry
                )
    layouts = {
        name: tuple(architecture.build_layout(_build_condition(c), x) for c in conds)
        for name, conds in branches.items()
    }
    branches = {name: conds + without_text[name] for name, conds in branches.items()}
    timesteps = model.get_model_object("model_sampling").timestep(torch.tensor(sigmas.tolist())).float().tolist()
    return SamplingJob(geometry, tuple(timesteps), layouts, tuple(controls), "registered_hooks" in options), branches


def _build_condition(cond: Cond) -> Condition:
    references, slots = (tuple(cond.get(name) or ()) for name in ("reference_latents", "image_slots"))
    return Condition(cond["cross_attn"], references, slots=slots, attention_guidance=get_initial_guidance(cond))


def _adapt_cond_area(x: Tensor, cond: Cond) -> Cond:
    """Add a frame axis to a percentage area if `x` has one. ComfyUI's areas are 2-D, and fail on such a latent."""
    if x.ndim == 4:
        return cond
    if cond.get("set_area_to_bounds"):
        raise ValueError("ComfyUI cannot find a mask's bounds in this model's latent. Set set_cond_area to default.")
    match cond.get("area"):
        case ("percentage", height, width, top, left):
            return cond | {"area": ("percentage", 1, height, width, 0, top, left)}
    return cond
