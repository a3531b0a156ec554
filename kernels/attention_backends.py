"""Identify the ComfyUI attention backend that a flag, a node, a model file or a LoRA selects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention as backends
import comfy_kitchen
import torch
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.exceptions import NoCapableBackendError
from torch import Tensor

from ..comfy_compat.types import Options

ATTENTION_OVERRIDE_KEY = "optimized_attention_override"  # transformer option; overrides kernel configs and CLI flags
PYTORCH_BACKEND = "attention_pytorch"
SAGE_BACKEND = "attention_sage"
INT8_BACKEND = "attention_comfy_kitchen_int8"
SPARSE_BACKEND = "attention_comfy_kitchen_sol"
# These return no log-sum-exp, and ignore low_precision_attention=False in bf16 and fp16.
KITCHEN_BACKENDS = (INT8_BACKEND, SPARSE_BACKEND)

_SPARK_METHOD = "comfy_kitchen_spark"
_SPARSE_METHODS = ("comfy_kitchen_sol", _SPARK_METHOD)
_SPARSE_NODE_MODULE = "nodes_sparse_attention"  # ComfyUI prefixes the module name with its directory
_CALL_KEYWORDS = {"transformer_options", "mask", "attn_precision", "skip_reshape", "skip_output_reshape"}


@dataclass(frozen=True)
class _BackendOverride:
    """A parallel worker's equivalent of the override that Model Attention Backend installs."""

    name: str

    def __call__(self, _: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return getattr(backends, self.name)(*args, **kwargs)


class _QueryOptions(dict[str, Any]):
    """Transformer options that reject any key that ComfyUI's attention dispatcher does not read."""

    def get(self, key: str, default: Any = None) -> Any:
        return default if key == "torus" else self[key]


def get_backend_name(options: Options, selector: Any = None) -> str | None:
    """Return the function name of the selected backend, or None if third-party code computes attention.

    `selector` is an attention module's `ComfyAttention`, which holds the selection of a model file or a LoRA.
    """
    if ATTENTION_OVERRIDE_KEY in options:
        return get_override_backend_name(options[ATTENTION_OVERRIDE_KEY])
    if getattr(selector, "function", None) is not None:
        return SPARSE_BACKEND if is_sparse(selector) else _get_builtin_name(selector.function)
    return _get_builtin_name(backends.optimized_attention)


def get_override_backend_name(override: Any) -> str | None:
    """Return the built-in backend to which `override` forwards every call unchanged, or None."""
    if isinstance(override, _BackendOverride):
        return override.name
    if getattr(override, "__module__", None) != ModelPatcher.__module__:
        return None
    # Without q, k and v, a third-party function raises TypeError before its body runs.
    return _query_backend_name(override)


def get_dense_backend_name(override: Any) -> str | None:
    """Return the built-in backend to which `override` forwards masked calls, or None.

    Block Sparse Attention forwards them to the override that was installed before it.
    """
    if (getattr(override, "__module__", None) or "").endswith(_SPARSE_NODE_MODULE):
        return _query_backend_name(override, None, None, None, None, mask=True)
    return get_override_backend_name(override)


def _query_backend_name(override: Any, *args: None, **kwargs: bool) -> str | None:
    """Call `override` with a nested override, to which a built-in backend passes its function instead of running it."""

    def return_function(function: Any, *_: Any, **keywords: Any) -> Any:
        return function if keywords.keys() - _CALL_KEYWORDS == {"_inside_attn_wrapper"} else None

    options = _QueryOptions({ATTENTION_OVERRIDE_KEY: return_function})
    try:
        return _get_builtin_name(override(lambda *_, **__: None, *args, transformer_options=options, **kwargs))
    except Exception:  # third-party code used an argument or the result
        return None


def _get_builtin_name(function: Any) -> str | None:
    return function.__name__ if getattr(function, "__module__", None) == backends.__name__ else None


def serialize_override(options: Options) -> Options:
    """Return `options` with an override that selects a built-in backend replaced by that backend's name."""
    name = get_override_backend_name(options.get(ATTENTION_OVERRIDE_KEY))
    return options if name is None else options | {ATTENTION_OVERRIDE_KEY: name}


def deserialize_override(options: Options) -> Options:
    """Invert `serialize_override`."""
    if (name := options.get(ATTENTION_OVERRIDE_KEY)) is None:
        return options
    if not (name.startswith("attention") and _get_builtin_name(getattr(backends, name, None))):
        raise ValueError(f"This ComfyUI has no attention backend {name!r}. Update it, or select another backend.")
    return options | {ATTENTION_OVERRIDE_KEY: _BackendOverride(name)}


def is_sparse(selector: Any) -> bool:
    return getattr(selector, "method", None) in _SPARSE_METHODS


@torch.compiler.disable
def supports_sparse_call(selector: Any, q_BLHD: Tensor, k_BSHD: Tensor, v_BSHD: Tensor) -> bool:
    """Return True if comfy-kitchen has a kernel for the sparse method of `selector` and these tensors."""
    is_spark = selector.method == _SPARK_METHOD
    if is_spark and q_BLHD.shape != k_BSHD.shape:  # the kernel checks this, and the registry does not
        return False
    arguments = {"q": q_BLHD, "k": k_BSHD, "v": v_BSHD, "key_order_from": 0 if is_spark else None}
    try:
        comfy_kitchen.registry.get_capable_backend("sol_attn", arguments)
    except NoCapableBackendError:
        return False
    return True
