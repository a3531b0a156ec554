"""The low-resolution description of a blend, and its compositing onto the full-resolution original."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import masks
from .align import IDENTITY_TRANSFORM, AffineTransform
from .cutout import AlphaMatte
from .filters import LANCZOS, StripResampler, get_size
from .grain import Grain
from .images import has_alpha, premultiply_alpha, unpremultiply_alpha
from .light import LightingTransform
from .masks import Box
from .mode_selection import BlendMode

_STRIP_PIXELS = 2**18  # so that a strip's temporaries fit in the CPU cache


@dataclass(eq=False)
class EditPatch:
    mode: BlendMode
    edit: Tensor
    weight: Tensor  # blend weight: a plane of any resolution that spans the original
    transform: AffineTransform = IDENTITY_TRANSFORM
    mask: Tensor | None = None  # upper bound on `weight`, at the original's resolution
    color_offset: Tensor | None = None  # a low-resolution image that is added to `edit`
    grain: Grain | None = None
    lighting: LightingTransform | None = None
    relit_weight: Tensor | None = None  # with `lighting`: the weight of the relit original relative to `edit`
    matte: AlphaMatte | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def composite_into(
        self, image: Tensor, changed: Tensor, layer: Tensor, check_interrupt: Callable[[], None]
    ) -> None:
        """Update `image`, `changed` and `layer` in place, only where the patch has nonzero weight."""
        size = get_size(image)
        if self.matte:
            check_interrupt()
            self.matte.apply_alpha(image, _split_into_strips(Box.from_corner(0, 0, size)), changed, self.mask)
        if box := masks.find_scaled_bounding_box(self.weight, size):
            renderer, weights = _PatchRenderer(self, image, box), StripResampler(self.weight, size, box.columns)
            for strip in _split_into_strips(box):
                check_interrupt()
                weight = weights[strip.rows].mul_(1 + 1e-6).clamp_(max=1)  # round sums of filter taps up to exactly 1
                if self.mask is not None:
                    weight.clamp_(max=self.mask[strip])
                if weight.any():
                    _composite_strip(renderer.render_strip(strip), weight, image[strip], changed[strip], layer[strip])
        if self.matte:
            layer.copy_(image)


class _PatchRenderer:
    """Renders a patch's pixels at the original's resolution, one strip at a time."""

    def __init__(self, patch: EditPatch, image: Tensor, box: Box) -> None:
        self.patch, self.image = patch, image
        size = get_size(image)

        def build_resampler(small: Tensor | None) -> StripResampler | None:
            return None if small is None else StripResampler(small, size, box.columns)

        self.color_offset, self.relit_weight = build_resampler(patch.color_offset), build_resampler(patch.relit_weight)
        self.gain, self.offset = map(
            build_resampler, (patch.lighting.gain, patch.lighting.offset) if patch.lighting else (None, None)
        )
        self.edit = StripResampler(
            premultiply_alpha(patch.edit), size, box.columns, *patch.transform.window, kernel=LANCZOS
        )

    def render_strip(self, strip: Box) -> Tensor:
        if not (self.patch.lighting and self.relit_weight and self.gain and self.offset):
            return self._render_edit(strip)
        relit_weight = self.relit_weight[strip.rows][..., None]
        if not relit_weight.any():
            return self._render_edit(strip)
        old = self.image[strip]
        relit = self.patch.lighting.relight_pixels(old, self.gain[strip.rows], self.offset[strip.rows])
        if relit_weight.min() > 1 - 1e-6:
            return relit
        new = self._render_edit(strip)
        return new.lerp_(torch.cat([relit, old[..., 3:]], dim=-1) if has_alpha(new) else relit, relit_weight)

    def _render_edit(self, strip: Box) -> Tensor:
        new = unpremultiply_alpha(self.edit[strip.rows])
        if self.color_offset:
            new[..., :3].add_(self.color_offset[strip.rows])
        if self.patch.grain:
            self.patch.grain.add_noise(new[..., :3], strip)
        return new.clamp_(0, 1)


def _split_into_strips(box: Box) -> list[Box]:
    row_count = max(1, _STRIP_PIXELS // box.size.width)
    tops = range(box.rows.start, box.rows.stop, row_count)
    return [Box(slice(top, min(top + row_count, box.rows.stop)), box.columns) for top in tops]


def _composite_strip(new: Tensor, weight: Tensor, image: Tensor, changed: Tensor, layer: Tensor) -> None:
    """Composite `new` in place. Pixels with zero `weight` are preserved, since another crop may have written them."""
    pixel_weight = weight[..., None]
    opacity = pixel_weight * (new if has_alpha(new) else image)[..., 3:] if has_alpha(image) else pixel_weight
    rgba = torch.cat([new[..., :3], opacity], dim=-1)
    layer.copy_(torch.where(pixel_weight > 0, rgba, layer) if changed.any() else rgba)
    changed.clamp_(min=weight)
    if has_alpha(new):
        mixed = unpremultiply_alpha(premultiply_alpha(image).lerp_(premultiply_alpha(new), pixel_weight)).clamp_(0, 1)
        image.copy_(torch.where(pixel_weight > 0, mixed, image))
    else:
        image[..., :3].lerp_(new, pixel_weight)
