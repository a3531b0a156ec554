"""ComfyUI integration for a model whose forward passes run in other processes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import comfy.controlnet
import comfy.model_management as manager
import comfy.sampler_helpers
import torch
from comfy.model_patcher import ModelPatcher
from torch.utils._pytree import tree_leaves

from ..cache.keys import inspect_patcher
from ..comfy_compat.patches import get_weight_patches, is_model_merge
from ..comfy_compat.sampling import override_attribute
from ..comfy_compat.types import Branches, Cond, Options
from ..kernels.attention_backends import ATTENTION_OVERRIDE_KEY, get_backend_name
from ..loading.gguf import get_model_source

_KEY_PREFIX = "plumbline"  # of this package's wrappers, and of its additional models inside the forward pass
_BATCHING_MARGIN = 1.51  # ComfyUI batches conditionings while 1.5 times their memory is free


def get_forward_wrapper_keys(model_options: Options) -> set[str | None]:
    """Return the keys of all wrappers around a forward pass."""
    wrappers = model_options["transformer_options"].get("wrappers", {})
    keys = {
        key for kind in ("apply_model", "diffusion_model") for key, entries in wrappers.get(kind, {}).items() if entries
    }
    return keys | model_options.keys() & {"model_function_wrapper", "context_handler"}


def has_third_party_code(model_options: Options, *allowed_types: type) -> bool:
    """Return True if `model_options` has a third-party wrapper, or a callable that is not one of `allowed_types`."""
    kinds = model_options["transformer_options"].get("wrappers", {}).values()
    keys = (key for kind in kinds for key, entries in kind.items() if entries)
    wrapper_options = ("transformer_options", "to_load_options")
    values = tree_leaves([value for key, value in model_options.items() if key not in wrapper_options])
    return any(not str(key).startswith(_KEY_PREFIX) for key in keys) or any(
        callable(value) and not isinstance(value, allowed_types) for value in values
    )


def find_local_code_in_model(model: ModelPatcher) -> Iterator[str]:
    """Describe each dependency of `model`'s forward pass that exists only in this process."""
    if (source := get_model_source(model)[0]) is None:
        yield "a model whose file is not known (for GGUF, connect one loader straight to Plumbline Patch Model)"
    elif not source.exists():
        yield f"a model whose file, {source.name}, no longer exists"
    if "multigpu" in model.additional_models:
        yield "MultiGPU_WorkUnits"
    patches = [patch for entries in get_weight_patches(model).values() for patch in entries]
    if inspect_patcher(model).third_party_patches:
        yield "hooks or patches on the model's layers"
    if any(patch.function is not None or is_model_merge(patch) for patch in patches):
        yield "a model merge"


def find_local_code_in_options(options: Options) -> Iterator[str]:
    yield from (f"the model patch '{name}'" for name, patches in options.get("patches", {}).items() if patches)
    if any(options.get("patches_replace", {}).values()):
        yield "replaced blocks"
    if ATTENTION_OVERRIDE_KEY in options and get_backend_name(options) is None:
        yield "an attention override (Model Attention Backend and flags such as --use-sage-attention do reach them)"


def find_local_code_in_cond(cond: Cond) -> Iterator[str]:
    if cond.get("hooks") is not None:
        yield "hooks on a conditioning"
    control = cond.get("control")
    while control is not None:
        if isinstance(control, comfy.controlnet.QwenFunControlNet):
            yield "a ControlNet that shares the model's layers"
        control = control.previous_controlnet


def has_builtin_controlnet(conds: Branches) -> bool:
    return any(cond.get("control") is not None for branch in conds.values() for cond in branch)


def get_auxiliary_models(model: ModelPatcher, conds: Branches) -> tuple[list[ModelPatcher], float]:
    """Return the models that run outside the forward pass, such as built-in ControlNets, and their memory in bytes."""
    models, activation_bytes = comfy.sampler_helpers.get_additional_models(conds, model.model_dtype())
    models += [
        auxiliary
        for key, entries in model.additional_models.items()
        if not key.startswith(_KEY_PREFIX)
        for auxiliary in entries
    ]
    return models, activation_bytes + sum(auxiliary.model_size() for auxiliary in models)


def force_cond_batching(model: ModelPatcher, shape: Sequence[int], conds: Branches) -> AbstractContextManager[None]:
    """Make ComfyUI batch two branches. It decides by this process's free memory, which is irrelevant to the workers."""
    two_branch_bytes = comfy.sampler_helpers.estimate_memory(model, shape, conds)[0]
    return override_attribute(model, "get_free_memory", lambda *_: _BATCHING_MARGIN * two_branch_bytes)


def is_device_in_use(device: torch.device) -> bool:
    """Return True if ComfyUI uses `device`.

    Querying its memory would create a CUDA context, and on Windows a process must not have one on two GPUs.
    """
    return device == manager.get_torch_device() or any(
        entry.device == device and entry.model_memory() for entry in manager.current_loaded_models if entry.model
    )
