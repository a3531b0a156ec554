"""Attention through ComfyUI's backends, so that CLI flags, third-party overrides and kernel configs all apply."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as backends
import torch
import torch.nn.functional as F
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from torch import nn

from ..comfy_compat.types import Options
from .attention_backends import (
    ATTENTION_OVERRIDE_KEY,
    INT8_BACKEND,
    KITCHEN_BACKENDS,
    PYTORCH_BACKEND,
    get_backend_name,
    get_dense_backend_name,
    is_sparse,
    supports_sparse_call,
)
from .dispatch import Operator

HEAD_SIZE = 128  # in every released model
KERNEL_MODULE_NAME = "comfy_attention"  # child of an attention module that selects its kernel
KERNEL_CONFIG_SUFFIX = f".{KERNEL_MODULE_NAME}.config"  # key of the selector's JSON, stored as a uint8 tensor


def split_heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, HEAD_SIZE))


@Operator
def attend(
    q_BLHD: torch.Tensor,
    k_BSHD: torch.Tensor,
    v_BSHD: torch.Tensor,
    options: Options,
    module: object = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return attention as (B, L, H * D). `options` and `module`, which projected q, k and v, select the backend."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q_BLHD, k_BSHD, v_BSHD))
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


@attend.register(lambda q, k, v, options, module=None, mask=None: mask is None)
def _attend_unmasked(
    q_BLHD: torch.Tensor,
    k_BSHD: torch.Tensor,
    v_BSHD: torch.Tensor,
    options: Options,
    module: object = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    selector = getattr(module, KERNEL_MODULE_NAME, None)
    if is_sparse(selector) and not supports_sparse_call(selector, q_BLHD, k_BSHD, v_BSHD):
        selector = None
    keywords = {} if selector is None else {"preferred_attention": selector}
    return _call_backend(backends.optimized_attention, q_BLHD, k_BSHD, v_BSHD, None, options, **keywords)


@attend.register(lambda q, k, v, options, module=None, mask=None: mask is not None)
def attend_without_kitchen(
    q_BLHD: torch.Tensor,
    k_BSHD: torch.Tensor,
    v_BSHD: torch.Tensor,
    options: Options,
    module: object = None,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Like `attend`, with PyTorch attention instead of comfy-kitchen's int8 and sparse kernels.

    A third-party override still runs, and receives the replacement as the function to delegate to.
    """
    backend, keywords = backends.optimized_attention, {}
    if get_dense_backend_name(options.get(ATTENTION_OVERRIDE_KEY)) == INT8_BACKEND:
        backend = backends.attention_pytorch
        options = {key: options[key] for key in options if key != ATTENTION_OVERRIDE_KEY}
    elif any(
        get_backend_name({}, selector) in KITCHEN_BACKENDS
        for selector in (None, getattr(module, KERNEL_MODULE_NAME, None))
    ):
        backend = backends.attention_pytorch
    if mask is not None:
        keywords["low_precision_attention"] = False  # some low-precision kernels drop a mask silently
        mask = clamp_mask(mask, mask.dtype) if mask.is_floating_point() else mask
    return _call_backend(backend, q_BLHD, k_BSHD, v_BSHD, mask, options, **keywords)


def clamp_mask(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return an additive `mask` in `dtype` that stays finite when a kernel multiplies it by log2(e)."""
    return mask.clamp_min(torch.finfo(dtype).min / 2).to(dtype)


def _call_backend(
    backend: Callable[..., torch.Tensor],
    q_BLHD: torch.Tensor,
    k_BSHD: torch.Tensor,
    v_BSHD: torch.Tensor,
    mask: torch.Tensor | None,
    options: Options,
    **keywords: Any,
) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q_BLHD, k_BSHD, v_BSHD))
    return backend(q, k, v, q.shape[1], mask, skip_reshape=True, transformer_options=options, **keywords)


def add_kernel_selector(module: nn.Module) -> None:
    """Add the child through which model files and LoRAs select the kernel of `module`, if ComfyUI supports it."""
    if hasattr(backends, "ComfyAttention"):
        module.add_module(KERNEL_MODULE_NAME, backends.ComfyAttention())


def unwrap_tensor(value: Any) -> torch.Tensor:
    """Return the tensor in `value`. Newer ComfyUI releases pass q, k and v in containers."""
    return value if isinstance(value, torch.Tensor) else value.take()


def find_low_precision_source(model: ModelPatcher) -> str | None:
    """Return a user-facing description of what selects attention in 8 bits or fewer for `model`, or None."""
    if ATTENTION_OVERRIDE_KEY in (options := model.model_options["transformer_options"]):
        return None if get_backend_name(options) == PYTORCH_BACKEND else "the node that patches attention"
    modules = [*model.model.modules(), *model.object_patches.values()]
    if any(getattr(module, "function", None) for module in modules if type(module).__name__ == "ComfyAttention"):
        return "the model file or LoRA that chooses a fast attention kernel"
    flags = (flag for flag in ("use_ck_attention", "use_sage_attention") if getattr(args, flag, False))
    return next((f"--{flag.replace('_', '-')}" for flag in flags), None)
