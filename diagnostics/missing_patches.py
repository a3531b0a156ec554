"""A warning for a sampler whose MODEL lacks a patch that Plumbline Encode's MODEL has."""

import json
from collections import Counter
from collections.abc import Iterable

from comfy.model_patcher import ModelPatcher

from ..comfy_compat.types import Cond
from ..conditioning.model_config import get_model_config
from ..conditioning.prompt import Conditioning, PromptRecord
from ..utils.messages import log_warning


def record_applied_patches(conditioning: Conditioning, model: ModelPatcher) -> Conditioning:
    options = PromptRecord(additions=json.dumps(_count_applied_patches(model))).to_options()
    return [[states, extras | options] for states, extras in conditioning]


def check_missing_patches(model: ModelPatcher, conds: Iterable[Cond]) -> None:
    applied = _count_applied_patches(model)
    recorded = (PromptRecord.from_options(cond).additions or "{}" for cond in conds)
    missing = [name for patches_json in recorded for name in Counter(json.loads(patches_json)) - applied]
    if missing:  # named patches come first, and are the most specific
        log_warning(
            f"Plumbline Encode's model has {missing[0]}, and this sampler's does not. To sample with it, connect "
            "Encode's MODEL output to the sampler."
        )


def _count_applied_patches(model: ModelPatcher) -> Counter[str]:
    """Count the patches on `model` by description. Third-party patches have no names, so they share generic keys."""
    config, options = get_model_config(model), model.model_options["transformer_options"]
    descriptions = [f"the LoRA {name}" for name in config.sampling_config.loras]
    descriptions += [f"the ControlNet {request.path.name}" for request in config.control_requests if request.strength]
    descriptions += ["Plumbline Tiles"] if config.tiling else []
    groups = (*options.get("patches", {}).values(), *options.get("patches_replace", {}).values())
    patch_count = sum(map(len, (model.object_patches, model.model_options, options, *groups, *model.wrappers.values())))
    patch_count += config.nag is not None  # saved conditionings count Plumbline Negative here
    return Counter(descriptions) + Counter(
        {"a LoRA": sum(map(len, model.patches.values())), "another node's patch": patch_count}
    )
