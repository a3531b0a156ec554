"""Attention over groups of keys on the selected backend, returning the output and log-sum-exp (LSE) of each group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import comfy.ldm.modules.attention as backends
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..comfy_compat.types import Options
from .attention import KERNEL_MODULE_NAME, attend, attend_without_kitchen, clamp_mask
from .attention_backends import KITCHEN_BACKENDS, PYTORCH_BACKEND, SAGE_BACKEND, get_backend_name
from .dispatch import Operator

# Takes q, k and v as (B, H, L, D), and a bias or None. Returns the output, and then the log-sum-exp.
LogSumExpKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Sequence[Tensor]]

_aten = torch.ops.aten
_CUDA_KERNELS: dict[SDPBackend, LogSumExpKernel] = {
    SDPBackend.FLASH_ATTENTION: lambda q, k, v, _: _aten._scaled_dot_product_flash_attention(q, k, v),
    SDPBackend.CUDNN_ATTENTION: lambda *args: _aten._scaled_dot_product_cudnn_attention(*args, True),
    SDPBackend.EFFICIENT_ATTENTION: lambda *args: _aten._scaled_dot_product_efficient_attention(*args, True),
}
_BIAS_ALIGNMENT = 16  # the memory-efficient kernel needs a bias whose row stride is a multiple of this
_LSE_TOLERANCE = 0.05  # above the rounding error of 8-bit attention, far below that of a wrong log base or offset


class KeyGroup(NamedTuple):
    keys: slice
    bias: Tensor | None = None  # added to the scores; (queries or 1, keys), from `to_attention_bias`


class AttentionResult(NamedTuple):
    output: Tensor  # (B, L, H, D)
    log_sum_exp: Tensor  # (B, L, H) in fp32, up to an additive term common to all groups


def to_attention_bias(log_weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `log_weights` as an aligned bias in `dtype`, clamped because kernels multiply it by log2(e)."""
    key_count, finite = log_weights.shape[-1], clamp_mask(log_weights, dtype)
    return F.pad(finite, (0, -key_count % _BIAS_ALIGNMENT))[..., :key_count]


@Operator
def attend_by_group(
    q: Tensor, k: Tensor, v: Tensor, groups: Sequence[KeyGroup], options: Options, module: object
) -> Iterator[AttentionResult]:
    """Yield the attention result of each of `groups`. `len(groups)` must not exceed the head dimension."""
    for keys, bias in groups:
        scores = torch.einsum("blhd,bshd->blhs", q.float(), k[:, keys].float()) / q.shape[-1] ** 0.5
        scores = scores if bias is None else scores + bias[:, None]
        yield AttentionResult(
            torch.einsum("blhs,bshd->blhd", scores.softmax(-1).to(v), v[:, keys]), scores.logsumexp(-1)
        )


@attend_by_group.register(lambda *_, **__: True)
def _attend_on_backend(
    q: Tensor, k: Tensor, v: Tensor, groups: Sequence[KeyGroup], options: Options, module: object
) -> Iterator[AttentionResult]:
    argument_lists = [_build_kernel_arguments(q, k, v, group) for group in groups]
    backend_name = get_backend_name(options, getattr(module, KERNEL_MODULE_NAME, None))
    kernels = [_select_kernel(backend_name, *arguments) for arguments in argument_lists]
    if not all(kernels):
        yield from _attend_in_two_passes(q, k, v, groups, options, module)
        return
    for kernel, arguments in zip(filter(None, kernels), argument_lists, strict=True):
        yield _call_kernel(kernel, *arguments)


def _build_kernel_arguments(
    q: Tensor, k: Tensor, v: Tensor, group: KeyGroup
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v = (x.transpose(1, 2) for x in (q, k[:, group.keys], v[:, group.keys]))
    return q, k, v, None if group.bias is None else group.bias.expand(*q.shape[:3], -1)


def _call_kernel(kernel: LogSumExpKernel, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> AttentionResult:
    output, log_sum_exp, *_ = kernel(q, k, v, bias)
    # Some kernels pad the query axis of the log-sum-exp.
    return AttentionResult(output.transpose(1, 2), log_sum_exp.flatten(2)[..., : q.shape[2]].transpose(1, 2))


def _attend_in_two_passes(
    q: Tensor, k: Tensor, v: Tensor, groups: Sequence[KeyGroup], options: Options, module: object
) -> Iterator[AttentionResult]:
    """Yield each group's result on a backend that returns no log-sum-exp, which an extra pass recovers."""

    def compute_log_fractions(k: Tensor, spans: Sequence[slice], bias: Tensor | None = None) -> Sequence[Tensor]:
        """Return the log of each span's attention mass, by attending to one-hot values that identify the span."""
        indicators = torch.zeros_like(k)
        for channel, keys in enumerate(spans):
            indicators[:, keys, :, channel] = 1
        output = attend_without_kitchen(q, k, indicators, options, module, bias)
        fractions = output.unflatten(-1, q.shape[2:])[..., : len(spans)].float()
        return fractions.clamp_min(torch.finfo(fractions.dtype).tiny).log().unbind(-1)

    for (keys, bias), log_sum_exp in zip(
        groups, compute_log_fractions(k, [group.keys for group in groups]), strict=True
    ):
        if bias is not None:  # measure its effect on the LSE by attending to a biased and an unbiased copy of the keys
            key_count, repeated_keys = bias.shape[-1], k[:, keys].repeat(1, 2, 1, 1)
            biased, unbiased = compute_log_fractions(
                repeated_keys, [slice(key_count), slice(key_count, None)], F.pad(bias, (0, key_count))
            )
            log_sum_exp = log_sum_exp + biased - unbiased
        output = attend(q, k[:, keys], v[:, keys], options, module, bias)
        yield AttentionResult(output.unflatten(-1, q.shape[2:]), log_sum_exp)


def _select_kernel(
    backend_name: str | None, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> LogSumExpKernel | None:
    """Return the kernel that computes the output and the log-sum-exp for `backend_name` in one call, or None.

    comfy-kitchen's backends use PyTorch's kernel: the log-sum-exp must be exact, and that call also gives the output.
    """
    if backend_name not in (PYTORCH_BACKEND, SAGE_BACKEND, *KITCHEN_BACKENDS):
        return None
    use_sage = backend_name == SAGE_BACKEND and bias is None  # ComfyUI routes masked Sage calls to PyTorch
    kernel = _attend_with_sage if use_sage else _select_torch_kernel(q, k, v, bias)
    return kernel if kernel and _validate_kernel(kernel, q.device, q.dtype, bias is not None) else None


def _select_torch_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> LogSumExpKernel | None:
    if not q.is_cuda:
        return _attend_on_cpu if q.is_cpu else None
    priority = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", None)
    if bias is not None:  # only text keys have a bias, so the kernel that supports any shape is fast enough
        priority = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(priority, set_priority=True) if priority else nullcontext():
        return _CUDA_KERNELS.get(SDPBackend(torch._fused_sdp_choice(q, k, v, bias)))


def _attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
    return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)


def _attend_with_sage(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Sequence[Tensor]:
    return backends.sageattn(q, k, v, tensor_layout="HND", smooth_k=False, return_lse=True)


@cache
def _validate_kernel(kernel: LogSumExpKernel, device: torch.device, dtype: torch.dtype, has_bias: bool) -> bool:
    """Return True if `kernel` computes the correct log-sum-exp on random inputs.

    Some releases use another log base or offset: pytorch#156012, thu-ml/SageAttention#120.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v = (0.5 + torch.randn(1, tokens, 2, 128, generator=generator).to(dtype) for tokens in (200, 150, 150))
    log_weights = has_bias * torch.randn(200, 150, generator=generator).to(dtype)
    scores = torch.einsum("blhd,bshd->blhs", q.float(), k.float()) / 128**0.5 + log_weights[:, None]
    group = KeyGroup(slice(None), to_attention_bias(log_weights.to(device), dtype) if has_bias else None)
    try:
        result = _call_kernel(kernel, *_build_kernel_arguments(q.to(device), k.to(device), v.to(device), group))
    except (RuntimeError, ValueError, AssertionError):  # Sage 1 returns no LSE, and Sage 2 does not support every GPU
        return False
    return torch.allclose(result.log_sum_exp.float().cpu(), scores.logsumexp(-1), rtol=0, atol=_LSE_TOLERANCE)
