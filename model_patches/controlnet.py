"""ControlNets on a MODEL. Hints are stored in the conditioning, so ComfyUI batches and crops them with the latent."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from comfy.conds import CONDNoiseShape, CONDRegular
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.types import Branches, Cond
from ..conditioning.model_config import ControlRequest, attach_model_config, find_model_config, get_model_config
from ..core.geometry import LatentGeometry
from ..models.common.inputs import ControlInput
from ..models.common.job import SamplingJob

# Keys of `model_conds`, formatted with the control index.
HINT_KEY, POSITIVE_TEXT_KEY = "plumbline_hint_{}", "plumbline_positive_{}"

_CONTROLNET_KEY_PREFIX = "plumbline_control "  # with the file path appended, a key of `ModelPatcher.additional_models`


def get_control_requests(model: ModelPatcher) -> tuple[ControlRequest, ...]:
    return config.control_requests if (config := find_model_config(model)) else ()


def attach_control_request(model: ModelPatcher, request: ControlRequest) -> ModelPatcher:
    config = get_model_config(model)
    return attach_model_config(model, replace(config, control_requests=(*config.control_requests, request)))


def attach_controlnet(model: ModelPatcher, file: str, controlnet: ModelPatcher) -> ModelPatcher:
    model = model.clone()
    model.set_additional_models(_CONTROLNET_KEY_PREFIX + file, [controlnet])
    return model


def get_controlnets(model: ModelPatcher) -> dict[str, Any]:
    """Return the ControlNet modules attached to `model`, by file path."""
    models = model.additional_models.items()
    return {
        key.removeprefix(_CONTROLNET_KEY_PREFIX): patchers[0].model
        for key, patchers in models
        if key.startswith(_CONTROLNET_KEY_PREFIX)
    }


def get_first_control_image(model: ModelPatcher) -> torch.Tensor | None:
    """Return the first ControlNet's image, which sets the output's aspect ratio if no other input does."""
    return next((request.images.primary_image for request in get_control_requests(model)), None)


def attach_control_hint(
    branches: Branches,
    branch_names: Iterable[str],
    request: ControlRequest,
    control_index: int,
    model: ModelPatcher,
    geometry: LatentGeometry,
) -> Branches:
    """Return the branches in `branch_names`, with the input tensors of `job.controls[control_index]` attached."""
    controlnet = get_controlnets(model)[str(request.path)]
    hint = CONDNoiseShape(
        request.images.encode_hint(controlnet.hint_format, geometry, model.get_model_object("latent_format"))
    )

    def attach_to_cond(name: str, cond: Cond) -> Cond:
        positive = cond if name == "positive" else next(iter(branches.get("positive", ())), cond)
        text = (
            {POSITIVE_TEXT_KEY.format(control_index): CONDRegular(positive["cross_attn"])}
            if controlnet.uses_positive_prompt
            else {}
        )
        return cond | {"model_conds": cond["model_conds"] | {HINT_KEY.format(control_index): hint} | text}

    return {name: [attach_to_cond(name, cond) for cond in branches[name]] for name in branch_names}


def iterate_active_controls(
    job: SamplingJob, timestep: float, x: torch.Tensor, arguments: Mapping[str, Any]
) -> Iterator[ControlInput]:
    """Yield the controls that are active at `timestep` and have a hint in the forward pass's `arguments`."""
    for control_index, control in enumerate(job.controls):
        hint = arguments.get(HINT_KEY.format(control_index))
        if hint is None or job.get_step_index(timestep) not in control.steps:
            continue
        if hint.shape[2:] != x.shape[2 - hint.ndim :] or len(hint) != len(x):
            raise ValueError(
                f"Another node samples the latent in tiles or frames, which {Path(control.file).name}'s image cannot "
                "follow. Remove that node, or split the image into the same tiles and sample each separately."
            )
        yield ControlInput(control.file, control.strength, hint, arguments.get(POSITIVE_TEXT_KEY.format(control_index)))
