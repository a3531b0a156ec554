"""Z-Image's token layout and RoPE positions: the caption, followed by the image patches.

Both are padded to a multiple of 32 with learned pad tokens, which are not masked in attention.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.sizes import get_latent_size
from ..common.inputs import Condition
from ..common.layout import Span, SpanKind, TokenLayout, build_image_span, build_text_span
from .variants import FAMILY

PAD_MULTIPLE = 32  # diffusers' SEQ_MULTI_OF


def build_layout(condition: Condition, x: Tensor) -> TokenLayout:
    def build_caption_span(kind: SpanKind, text: Tensor) -> Span:
        return build_text_span(text.shape[1] + -text.shape[1] % PAD_MULTIPLE, kind)

    guidance_texts = (text.hidden_states for text in condition.attention_guidance.texts)
    grid = get_latent_size(x).divide_ceil(FAMILY.patch_size)
    captions = (
        build_caption_span("text", condition.text),
        *(build_caption_span("guidance", text) for text in guidance_texts),
    )
    return TokenLayout.from_spans(
        [*captions, build_image_span("target", grid), Span("padding", 0, -grid.area % PAD_MULTIPLE)]
    )


def compute_position_ids(layout: TokenLayout, rope_options: Mapping[str, float], device: torch.device) -> Tensor:
    """Return the (L, 3) RoPE position IDs of `layout`.

    Caption tokens count up from frame 1, the image has the next frame, and the image's padding is at position 0. Each
    guidance caption also ends at the frame before the image, as it would if it were the only caption.
    """
    *captions, target, padding = layout.spans
    assert target.grid
    frame = captions[0].length + 1
    frames = [torch.arange(frame - span.length, frame, dtype=torch.float32, device=device) for span in captions]
    columns, rows = (
        torch.arange(n, dtype=torch.float32, device=device) * rope_options.get(f"scale_{axis}", 1)
        + rope_options.get(f"shift_{axis}", 0)
        for n, axis in zip(target.grid, "xy", strict=True)
    )
    image = torch.cartesian_prod(rows.new_full((1,), frame), rows, columns)
    return torch.cat([F.pad(torch.cat(frames)[:, None], (0, 2)), F.pad(image, (0, 0, 0, padding.length))])


def pad_tokens(x: Tensor, pad_token: Tensor) -> Tensor:
    pad_count = -x.shape[1] % PAD_MULTIPLE
    return torch.cat([x, pad_token.to(x).expand(len(x), pad_count, -1)], dim=1) if pad_count else x


def patchify(latent_BCHW: Tensor) -> Tensor:
    """Convert a latent to (B, L, patch_size**2 * C) tokens, in which the channel index varies fastest."""
    x = latent_BCHW.unflatten(3, (-1, FAMILY.patch_size)).unflatten(2, (-1, FAMILY.patch_size))
    return x.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(tokens: Tensor, like_BCHW: Tensor) -> Tensor:
    latent_size = get_latent_size(like_BCHW)
    columns, rows = latent_size.divide_ceil(FAMILY.patch_size)
    x = tokens.reshape(len(tokens), rows, columns, FAMILY.patch_size, FAMILY.patch_size, -1).permute(0, 5, 1, 3, 2, 4)
    return x.flatten(4).flatten(2, 3)[..., : latent_size.height, : latent_size.width]
