"""Calls to the model patches that several families support, with the arguments that the built-in models pass."""

import torch
from torch import Tensor

from ...kernels import apply_rope
from .attention import pad_mask
from .runtime import Runtime


def apply_attention_patches(
    q: Tensor, k: Tensor, v: Tensor, rope: Tensor, image_start: int, mask: Tensor | None, runtime: Runtime
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Call each `attn1_patch` on normalized heads before RoPE. Return q, k and v after RoPE, and the mask."""
    tensors = {name: x.transpose(1, 2) for name, x in zip(("q", "k", "v", "pe"), (q, k, v, rope), strict=True)}
    options, mask = runtime.options | {"img_slice": [image_start, q.shape[1]]}, pad_mask(mask, k.shape[1])
    for patch in runtime.get_patches("attn1_patch"):
        outputs = patch(
            tensors["q"], tensors["k"], tensors["v"], pe=tensors["pe"], attn_mask=mask, extra_options=options
        )
        tensors, mask = {name: outputs.get(name, x) for name, x in tensors.items()}, outputs.get("attn_mask", mask)
    q, k, v, rope = (x.transpose(1, 2).contiguous() for x in tensors.values())
    # A patch that caches the references' keys leaves fewer queries than positions.
    return apply_rope(q, rope[:, : q.shape[1]]), apply_rope(k, rope), v, to_additive_mask(mask, q.dtype)


def reject_patches_with_guidance(runtime: Runtime, *patch_names: str) -> None:
    """Raise if any of `patch_names` is set. They rearrange tokens or attention, and do not handle guidance texts."""
    if conflicts := [
        name
        for name in patch_names
        if runtime.get_patches(name) or any(name == kind for kind, _ in runtime.block_replacements)
    ]:
        raise ValueError(
            f"Weights, regions and Plumbline Negative cannot run with the model patch '{conflicts[0]}'. Remove the "
            "node that adds it."
        )


def to_additive_mask(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Convert a binary `mask` to an additive one, which every attention backend accepts."""
    return mask if mask is None or mask.is_floating_point() else (mask.to(dtype) - 1) * torch.finfo(dtype).max
