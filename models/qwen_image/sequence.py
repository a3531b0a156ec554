"""Qwen-Image's token layout and RoPE positions: the text, the target, then the references."""

from collections.abc import Hashable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.positions import build_image_positions, build_text_positions
from ...core.sizes import Size, get_latent_size
from ..common.embeddings import compute_rope, pad_to_patches
from ..common.inputs import Condition
from ..common.layout import Span, SpanKind, TokenLayout, build_image_span, build_text_span
from ..common.model_patch_hooks import to_additive_mask
from .variants import FAMILY

LatentShape = tuple[int, Size]  # frame count and latent size


def build_layout(condition: Condition, x: Tensor) -> TokenLayout:
    def build_latent_span(kind: SpanKind, latent: Tensor) -> Span:
        return build_image_span(kind, get_latent_size(latent).divide_ceil(FAMILY.patch_size), latent.shape[2])

    references = (build_latent_span("reference", latent) for latent in condition.references)
    guidance_spans = (
        build_text_span(text.hidden_states.shape[1], "guidance") for text in condition.attention_guidance.texts
    )
    return TokenLayout.from_spans(
        [build_text_span(condition.text.shape[1]), *guidance_spans, build_latent_span("target", x), *references]
    )


def build_text_mask(condition: Condition) -> Tensor | None:
    """Return the additive attention mask of a padded prompt, of shape (B, 1, keys), or None."""
    return None if (mask := to_additive_mask(condition.text_mask, condition.text.dtype)) is None else mask[:, None]


def patchify(latent_BCTHW: Tensor) -> Tensor:
    x = pad_to_patches(latent_BCTHW, FAMILY.patch_size).transpose(1, 2)
    return F.pixel_unshuffle(x, FAMILY.patch_size).movedim(2, -1).flatten(1, 3)


def unpatchify(tokens: Tensor, like_BCTHW: Tensor) -> Tensor:
    latent_size = get_latent_size(like_BCTHW)
    columns, rows = latent_size.divide_ceil(FAMILY.patch_size)
    x = F.pixel_shuffle(tokens.unflatten(1, (-1, rows, columns)).movedim(-1, 2), FAMILY.patch_size)
    return x.transpose(1, 2)[..., : latent_size.height, : latent_size.width]


class RopeCache:
    """Caches position IDs and RoPE frequencies for the duration of a sampling run."""

    def __init__(self, embedder: nn.Module) -> None:
        self.embedder = embedder
        self.entries: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def __call__(self, layout: TokenLayout, latents: Sequence[Tensor], method: str) -> tuple[Tensor, Tensor]:
        text_lengths = tuple(span.length for span in layout.spans if not span.grid)
        key = text_lengths, tuple((latent.shape[2], get_latent_size(latent)) for latent in latents), method
        if key not in self.entries:
            positions = _compute_position_ids(*key, latents[0].device)
            self.entries[key] = positions, compute_rope(self.embedder, positions)
        return self.entries[key]


def get_aligned_images(layout: TokenLayout, latents: Sequence[Tensor], method: str) -> list[Span]:
    """Return the target, and each reference that has its size and its positions. `latents` starts with the target."""
    shapes = [(latent.shape[2], get_latent_size(latent)) for latent in latents]
    images = zip(
        [layout.target, *layout.get_spans("reference")], shapes, _iter_frame_offsets(shapes, method), strict=True
    )
    return [span for span, (_, latent_size), (_, offset) in images if latent_size == shapes[0][1] and not any(offset)]


def _compute_position_ids(
    text_lengths: Sequence[int], shapes: Sequence[LatentShape], method: str, device: torch.device
) -> Tensor:
    """Return the RoPE position IDs. All texts start at the same position. `method` is ComfyUI's reference method."""
    grids = [latent_size.divide_ceil(FAMILY.patch_size) for _, latent_size in shapes]
    is_official = method in ("index", "index_timestep_zero")
    start, layers = max(map(max, grids if is_official else grids[:1])) // 2, shapes[0][0]
    parts = [
        build_text_positions(max(start, layers) if layers > 1 else start, length, device) for length in text_lengths
    ]
    for (frames, _), grid, (index, offset) in zip(shapes, grids, _iter_frame_offsets(shapes, method), strict=True):
        for frame in range(frames) if frames > 1 else [index]:
            parts.append(build_image_positions(grid, frame, device))
            parts[-1][:, 1] += offset.height
            parts[-1][:, 2] += offset.width
    return torch.cat(parts)


def _iter_frame_offsets(shapes: Sequence[LatentShape], method: str) -> Iterator[tuple[int, Size]]:
    """Yield each latent's frame index and token offset. The official pipeline uses consecutive frames, no offset."""
    yield 0, Size(0, 0)
    covered = Size(0, 0)
    for index, (_, latent_size) in enumerate(shapes[1:], start=1):
        if "index" in method:
            yield -index if method == "negative_index" else index, Size(0, 0)
        else:  # the built-in `offset` method: references are packed into one frame, keeping it near square
            tall = latent_size.height + covered.height > latent_size.width + covered.width
            corner = Size(covered.width, 0) if tall else Size(0, covered.height)
            covered = Size(
                *(max(edge, start + side) for edge, start, side in zip(covered, corner, latent_size, strict=True))
            )
            yield 1, corner.divide_ceil(FAMILY.patch_size)
