"""The ComfyUI-specific parts of calling a sampler once for each tile."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import comfy.model_patcher
import torch
from comfy import model_management
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider
from torch import Tensor

from ...comfy_compat.sampling import SamplerCall
from ...comfy_compat.types import Branches, Options
from ...core.geometry import LatentGeometry


def attach_step_wrappers(model_options: Options, key: str, wrappers: Sequence[Callable[..., Tensor]]) -> Options:
    """Return a copy of `model_options` with `wrappers` registered for PREDICT_NOISE under `key`."""
    options = comfy.model_patcher.create_model_options_clone(model_options)
    options["transformer_options"]["wrappers"][WrappersMP.PREDICT_NOISE][key] = list(wrappers)
    return options


def sample_with_loaded_model(guider: CFGGuider, conds: Branches, options: Options, call: SamplerCall) -> Tensor:
    """Sample with a copy of `guider`, which has already loaded the model, so that several runs can be concurrent."""
    guider_copy, device = copy.copy(guider), guider.model_patcher.load_device
    guider_copy.conds, guider_copy.model_options = conds, options
    with model_management.cuda_device_context(device):
        noise, samples, sigmas = (x.to(device, torch.float32) for x in (call.noise, call.samples, call.sigmas))
        return type(guider_copy).inner_sample(
            guider_copy, noise, samples, device, call.sampler, sigmas, *call[4:], latent_shapes=[samples.shape]
        )


def crop_controlnet(control: Any, tile: LatentGeometry) -> Any:
    """Return a copy of the built-in ControlNet chain `control`, with each hint cropped to `tile`."""
    control_copy = control.copy()
    control_copy.cond_hint_original = _crop_hint(control.cond_hint_original, tile)
    control_copy.extra_concat_orig = [_crop_hint(hint, tile) for hint in control.extra_concat_orig]
    previous = control.previous_controlnet
    return control_copy.set_previous_controlnet(previous and crop_controlnet(previous, tile))


def _crop_hint(hint: Tensor, tile: LatentGeometry) -> Tensor:
    """Crop `hint` to `tile`, as if ComfyUI had first fitted it to the whole latent (center crop, nearest neighbor)."""
    vae_scale, hint_size = tile.family.vae_scale, hint.shape[:-3:-1]
    full_size = tile.root.latent_size.scale_by(vae_scale)
    scale = min(side / full_side for side, full_side in zip(hint_size, full_size, strict=True))
    columns, rows = (
        ((torch.arange(latent_side * vae_scale) + start * vae_scale + 0.5 - full_side / 2) * scale + side / 2).long()
        for latent_side, start, full_side, side in zip(tile.latent_size, tile.offset, full_size, hint_size, strict=True)
    )
    return hint[..., rows[:, None], columns]


def find_image_patches(model_options: Options) -> list[str]:
    """Return the class names of the model patches and block replacements that may stretch an image over the latent.

    A patch that runs a network from Load Model Patch reports it through `models()`, whichever attribute has its image.
    """
    options = model_options["transformer_options"]
    replacements = (blocks.values() for blocks in options.get("patches_replace", {}).values())
    return [
        type(patch).__name__
        for patch in chain(*options.get("patches", {}).values(), *replacements)
        if hasattr(patch, "encoded_image") or (hasattr(patch, "models") and patch.models())
    ]
