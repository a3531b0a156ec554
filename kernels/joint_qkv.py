"""The queries, keys and values of joint attention over a text stream and an image stream."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..comfy_compat.layers import is_unmodified_linear
from .attention import split_heads
from .dispatch import Operator, can_fuse_inplace
from .layer_norm import modulated_layer_norm
from .linear import LinearRunner, shared_input_linear
from .rope import rms_norm_rope

_MAX_TEXT_RATIO = 1 / 24  # text tokens per image token. Up to this, padding three matmuls costs less than `torch.cat`.


class QKVStream(NamedTuple):
    x: Tensor
    scale: Tensor
    shift: Tensor
    projections: Sequence[nn.Linear]  # of q, k and v
    norms: tuple[nn.RMSNorm, nn.RMSNorm]  # of q and k
    rope: Tensor
    linear: LinearRunner
    split_index: int | None

    def project_qkv(self, padding: int = 0) -> list[Tensor]:
        """Return q, k and v before their norms, after `padding` placeholder tokens."""
        x = modulated_layer_norm(self.x, self.scale, self.shift, self.split_index)
        x = torch.cat([x.new_zeros(len(x), padding, x.shape[2]), x], dim=1) if padding else x
        return list(map(split_heads, shared_input_linear(x, self.projections, self.linear)))

    def project_and_rotate(self, eps: float) -> list[Tensor]:
        q, k, v = self.project_qkv()
        return [*rms_norm_rope(q, k, self.rope, *self.norms, eps), v]


@Operator
def joint_qkv(text: QKVStream, image: QKVStream, eps: float) -> list[Tensor]:
    """Return q, k and v of the text followed by the image, with q and k normalized and rotated."""
    pairs = zip(text.project_and_rotate(eps), image.project_and_rotate(eps), strict=True)
    return [torch.cat(pair, dim=1) for pair in pairs]


def _supports_padding(text: QKVStream, image: QKVStream, eps: float) -> bool:
    return (
        can_fuse_inplace(image.x)
        and 0 < text.x.shape[1] <= _MAX_TEXT_RATIO * image.x.shape[1]
        and all(is_unmodified_linear(layer) and not image.linear.has_token_masks(layer) for layer in image.projections)
    )


@joint_qkv.register(_supports_padding)
def _pad_image(text: QKVStream, image: QKVStream, eps: float) -> list[Tensor]:
    """Project the image with padding in front, and copy the text's results into the padding."""
    length, text_qkv = text.x.shape[1], text.project_and_rotate(eps)
    q, k, v = image.project_qkv(length)
    rms_norm_rope(q[:, length:], k[:, length:], image.rope, *image.norms, eps)
    q[:, :length], k[:, :length], v[:, :length] = text_qkv
    return [q, k, v]
