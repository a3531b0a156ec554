"""Cache keys of models, and detection of the third-party patches that make a model uncacheable (key None)."""

import inspect
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import comfy.ldm.modules.attention as backends
import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import nn

from ..comfy_compat.files import copy_mapped_loras
from ..comfy_compat.layers import is_hooked, is_method_replaced
from ..comfy_compat.models import get_diffusion_model, is_compiled
from ..comfy_compat.module_configs import get_module_configs
from ..comfy_compat.patches import compute_model_key, compute_value_key
from ..comfy_compat.types import Options
from ..kernels.attention import KERNEL_MODULE_NAME
from ..kernels.attention_backends import ATTENTION_OVERRIDE_KEY, get_backend_name

WEIGHTS_KEY = "plumbline_weights_key"  # attachment of a patcher with unmerged LoRAs: its model key including them

_PACKAGE_NAME = __name__.rsplit(".", 2)[0]


# The patcher's key covers the first two, and ComfyUI fills in `size` lazily.
_UNKEYED_VAE_ATTRIBUTES = ("patcher", "first_stage_model", "size")


class PatcherInfo(NamedTuple):
    third_party_patches: list[str]  # code that exists only in this process, by attribute name or module path
    weights_key: str | None  # None if a third-party patch on the patcher can change the weights
    output_key: Hashable | None  # also covers the attention backend, torch hooks and matmul settings


def inspect_patcher(model: ModelPatcher, options: Options | None = None) -> PatcherInfo:
    """Return the third-party patches and cache keys of a diffusion model that runs with these transformer `options`."""
    diffusion_model = get_diffusion_model(model)
    patcher_patches = _find_patcher_patches(model, prefix="diffusion_model")
    hooked_modules = [
        path
        for path, module in diffusion_model.named_modules(prefix="diffusion_model")
        if module is not diffusion_model and not is_compiled(module) and is_hooked(module)
    ]
    patches = [*patcher_patches, *hooked_modules, *find_replaced_methods(diffusion_model)]
    weights_key = None if patcher_patches else model.get_attachment(WEIGHTS_KEY) or compute_model_key(model)
    return PatcherInfo(
        patches, weights_key, _combine_keys(weights_key, get_forward_key(diffusion_model, options or {}))
    )


def find_replaced_methods(diffusion_model: nn.Module) -> Iterator[str]:
    """Yield the non-leaf modules and methods of `diffusion_model` that third-party code has replaced."""
    for path, module in diffusion_model.named_modules(prefix="diffusion_model"):
        module_type = type(module)
        if (
            not module._modules
            or hasattr(module, "in_features")
            or is_compiled(module)
            or path.endswith(KERNEL_MODULE_NAME)
        ):
            continue
        if not module_type.__module__.startswith(("comfy.", "torch.", _PACKAGE_NAME)):
            yield f"{path}, by the class {module_type.__name__}"
        methods = (name for name in vars(module) if inspect.isfunction(getattr(module_type, name, None)))
        yield from (f"{path}.{name}" for name in methods if is_method_replaced(module, name))


def get_clip_key(clip: CLIP) -> Hashable | None:
    """Return the cache key of `clip`. Unmerged LoRAs use a second patcher and round differently from merged ones."""
    copy_mapped_loras(clip.patcher)
    unmerged_clip = getattr(clip, "unmerged_clip", None)
    return _combine_keys(
        _get_encoder_key(clip.patcher), compute_model_key(unmerged_clip.patcher) if unmerged_clip else "merged"
    )


def get_loaded_encoder_key(model: nn.Module) -> Hashable | None:
    """Return the cache key of a loaded text encoder `model`, which has no reference to its patcher."""
    patchers = (patcher for patcher in comfy.model_management.loaded_models() if patcher and patcher.model is model)
    return _combine_keys(_get_encoder_key(patcher), "merged") if (patcher := next(patchers, None)) else None


def get_vae_key(vae: VAE) -> Hashable | None:
    """Return a key that covers every attribute, since copies of a VAE share its weights and differ only in those."""
    if type(vae).encode is not VAE.encode or "encode" in vars(vae):
        return None
    # An attribute that equals its class default, as a clone's `seamless_tiling` may, does not change the key.
    attributes = {
        name: key
        for name, value in vars(vae).items()
        if name not in _UNKEYED_VAE_ATTRIBUTES
        and (key := compute_value_key(value)) != compute_value_key(getattr(type(vae), name, None))
    }
    return _combine_keys(_get_encoder_key(vae.patcher), compute_value_key(type(vae)), frozenset(attributes.items()))


def get_forward_key(diffusion_model: nn.Module, options: Options) -> Hashable | None:
    """Return a key for what the patcher's key omits: the attention backend, torch hooks and matmul settings."""
    backend_name = get_backend_name(options)
    if backend_name is None or any(is_method_replaced(module, "forward") for module in diffusion_model.modules()):
        return None
    return backend_name, backends.optimized_attention, _get_hook_ids(diffusion_model), _get_matmul_settings()


def get_attention_override(options: Options) -> Any:
    return options.get(ATTENTION_OVERRIDE_KEY)


def _get_encoder_key(patcher: ModelPatcher) -> Hashable | None:
    """Return the cache key of a text encoder's or VAE's patcher."""
    if _find_patcher_patches(patcher):
        return None
    return compute_model_key(patcher), patcher.load_device, _get_hook_ids(patcher.model), _get_matmul_settings()


def _find_patcher_patches(patcher: ModelPatcher, prefix: str = "") -> list[str]:
    """Return the patches that `compute_model_key` does not cover. Object patches count only if under `prefix`."""
    object_patches = patcher.object_patches.keys() - {"manual_cast_dtype", *get_module_configs(patcher)}
    attributes = [name for name in ("hook_patches", "weight_wrapper_patches", "injections") if getattr(patcher, name)]
    return attributes + sorted(path for path in object_patches if path.startswith(prefix))


def _get_hook_ids(model: nn.Module) -> tuple[int, ...]:
    """Return the ids of all forward hooks in `model`. torch never reuses a hook id."""
    return tuple(
        hook_id for module in model.modules() for hook_id in (*module._forward_pre_hooks, *module._forward_hooks)
    )


def _get_matmul_settings() -> Hashable:
    """Return torch's global matmul precision settings, which some nodes change during sampling."""
    return torch.get_float32_matmul_precision(), getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


def _combine_keys(*parts: Hashable | None) -> Hashable | None:
    return None if None in parts else parts
