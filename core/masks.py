"""Validation and normalization of MASK inputs, shared by all nodes."""

import torch.nn.functional as F
from torch import Tensor

from ..utils.messages import log_info, log_warning
from .sizes import Size, matches_aspect

_MIN_MASK_VALUE = 0.5 / 255  # segmenters and blurs leave small values everywhere, which round to 0 in 8 bits
_BRUSH_OPACITY = 0.7  # the opacity of a stroke in ComfyUI's mask editor, at its defaults and with WebGPU


def has_same_aspect(first: Size, second: Size) -> bool:
    """Return True if the smaller size is the larger one scaled down, within the models' size rounding."""
    return matches_aspect(*sorted([first, second], key=lambda size: size.area, reverse=True))


def read_mask(mask: Tensor, image_size: Size) -> Tensor:
    """Validate `mask` against `image_size`, and return a (B, H, W) copy in [0, 1] at the mask's own size."""
    if not mask.numel() or not mask.sum().isfinite():
        problem = "has NaN or infinite values" if mask.numel() else "is an empty batch"
        raise ValueError(f"The mask {problem}. Check the node that made it.")
    masks = F.threshold(mask.reshape(-1, *mask.shape[-2:]).float().cpu(), _MIN_MASK_VALUE, 0).clamp_(max=1)
    if not masks.amax() > 0:
        raise ValueError(
            "The mask is empty, so nothing would change. Paint it: right-click the image's node, and open the mask "
            "editor."
        )
    if _has_default_brush_opacity(masks):
        log_info(f"The mask editor's {_BRUSH_OPACITY:.0%} brush counts as solid")
        masks.div_(_BRUSH_OPACITY - 1 / 255).clamp_(max=1)
    if not has_same_aspect(mask_size := Size(masks.shape[2], masks.shape[1]), image_size):
        if mask_size.width != mask_size.height:  # many segmenters return a square mask for any input size
            raise ValueError(
                f"A {mask_size} mask does not fit the {image_size} image. Connect the mask that was made for it."
            )
        log_warning(f"The {mask_size} mask is stretched over the {image_size} image.")
    return masks


def _has_default_brush_opacity(masks: Tensor) -> bool:
    """Return True if `masks` was painted at `_BRUSH_OPACITY`, which would only partly remove the masked content."""
    rows = masks[:, :: 1 + masks.shape[1] // 512]
    return bool(((rows - _BRUSH_OPACITY).abs_() < 1 / 255).count_nonzero() > 0.05 * rows.count_nonzero())
