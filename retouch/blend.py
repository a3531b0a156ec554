"""Blends edited images into their originals, at the originals' resolution."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..core.masks import has_same_aspect
from ..core.sizes import Size
from ..utils.messages import WARNING_PREFIX, log_info, log_warning
from . import masks, thresholds
from .blend_modes import BlendSettings, build_patch
from .crop import CropPart, CropRegion
from .images import (
    check_batch_size,
    ensure_alpha,
    get_image_size,
    has_alpha,
    is_transparent,
    resample_image,
    to_color_batch,
)
from .masks import Box
from .mode_selection import BlendMode
from .patch import EditPatch

DEFAULT_FEATHER = 12
MAX_FEATHER = 256


def blend_edits(
    original: Tensor,
    edited: Tensor,
    region: CropRegion | None = None,
    mask: Tensor | None = None,
    align: bool = True,
    match_color: bool = True,
    feather: float = DEFAULT_FEATHER,
    take: str = BlendMode.AUTO,
    match_grain: bool = True,
    check_interrupt: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor, Tensor, str]:
    """Return the blended images, the change masks, the changes as RGBA layers, and one verdict line per image."""
    if not 0 <= feather <= MAX_FEATHER:
        raise ValueError(f"feather is {feather}. It must be from 0 to {MAX_FEATHER} pixels.")
    if take not in list(BlendMode):
        raise ValueError(f"take is {take!r}. Choose one of {', '.join(BlendMode)}.")
    settings = BlendSettings(BlendMode(take), align, match_color, match_grain, feather, check_interrupt)
    original_size, edit_size = get_image_size(original, "original"), get_image_size(edited, "edited")
    crop_count = len(region.parts) if region else 1
    if len(edited) % crop_count:
        raise ValueError(
            f"Plumbline Crop made {crop_count} crops, but edited has a batch size of {len(edited)}. "
            "Edit each crop, or set Crop's parts to together."
        )
    check_batch_size(
        max(len(original), len(edited) // crop_count, 1 if mask is None else math.prod(mask.shape[:-2]) // crop_count),
        original_size,
    )

    originals, edits = to_color_batch(original, "original"), to_color_batch(edited, "edited")
    if mask is not None and _is_alpha_inverted_mask(originals, mask):
        log_info("The original's alpha is only the inverted mask, so the result is opaque")
        originals, edits = originals[..., :3], edits[..., :3]
    parts: tuple[CropPart, ...] = ()
    if region:
        region.validate_originals(originals)
        parts = _resolve_parts(region, mask)
    elif mask is not None:
        parts = (CropPart(original_size, Box.from_corner(0, 0, original_size), masks.fit_mask(mask, original_size)),)
    batch_size = _get_batch_size(
        originals=len(originals), edits=len(edits) // crop_count, masks=len(parts[0].masks) if parts else 1
    )
    originals, edits = _match_channels(originals, edits)
    edits = edits.unflatten(0, (crop_count, -1))

    def select_item(batch: Tensor, index: int) -> Tensor:
        return batch[index * len(batch) // batch_size]

    def build_patches(index: int) -> list[EditPatch]:
        source_image = select_item(originals, index)
        if not parts:
            return [build_patch(source_image, select_item(edits[0], index), None, None, settings)]
        return [
            build_patch(
                source_image[part.box],
                select_item(part_edits, index),
                select_item(part.masks, index),
                part if region else None,
                settings,
            )
            for part, part_edits in zip(parts, edits, strict=True)
        ]

    # The first result determines the output size, because all images of a batch have one size.
    patches = build_patches(0)
    upscaling = not region and patches[0].mode == BlendMode.DETAIL and edit_size.area > original_size.area
    size = _compute_upscaled_size(original_size, edit_size) if upscaling else original_size
    check_batch_size(batch_size, size)
    images, change_masks, layers = (
        _allocate_zeros(batch_size, *size[::-1], *channel_shape) for channel_shape in (originals.shape[-1:], (), (4,))
    )
    verdicts = []
    for index, image in enumerate(images):
        patches = build_patches(index) if index else patches
        image.copy_(resample_image(select_item(originals, index), size) if upscaling else select_item(originals, index))
        boxes = [part.box for part in parts] if region else [Box.from_corner(0, 0, size)]
        for patch, box in zip(patches, boxes, strict=True):
            if upscaling and patch.mask is not None:
                patch.mask = masks.resize_mask(patch.mask, size)
            patch.composite_into(image[box], change_masks[index][box], layers[index][box], check_interrupt)
        verdicts.append(_report_patches(patches, f"Edit {index + 1}" if batch_size > 1 else ""))
    if upscaling:
        log_info(f"The result has the upscaled edit's size, {size}")
    return images, change_masks, layers, "\n".join(verdicts)


def _report_patches(patches: list[EditPatch], name: str) -> str:
    """Log the notes and warnings of `patches`, and return them as one line that starts with the blend mode."""
    sentences = []
    for crop_number, patch in enumerate(patches, 1):
        label = ", ".join(filter(None, [name, f"crop {crop_number}" * (len(patches) > 1)])).capitalize()
        prefix = f"{label}: " if label else ""
        for line in [f"take is {patch.mode}", *patch.notes]:
            log_info(prefix + line)
        for line in patch.warnings:
            log_warning(prefix + line)
        sentences += [f"{note}." for note in patch.notes] + [WARNING_PREFIX + line for line in patch.warnings]
    return f"{patches[0].mode}: {' '.join(dict.fromkeys(sentences))}"


def _is_alpha_inverted_mask(originals: Tensor, mask: Tensor) -> bool:
    """Return True if the alpha of `originals` is 1 - `mask`.

    Load Image has one output for transparency and the painted mask, so joining it as alpha makes the masked area
    transparent.
    """
    if not has_alpha(originals) or mask.shape[-2:] != originals.shape[1:3]:
        return False
    planes = mask.reshape(-1, *mask.shape[-2:]).float().cpu()
    if len(planes) not in (1, len(originals)):
        return False
    return bool((originals[..., 3] + planes).sub_(1).abs_().amax() < thresholds.ALPHA_MASK_TOLERANCE)


def _resolve_parts(region: CropRegion, mask: Tensor | None) -> tuple[CropPart, ...]:
    """Return the parts of `region`, with `mask` in place of their masks. `mask` may match the original or the crop."""
    if mask is None or torch.equal(mask.float().cpu(), region.build_crop_masks()):
        return region.parts
    log_info("The connected mask replaces the region's")
    mask_size = Size(mask.shape[-1], mask.shape[-2])
    if mask_size == region.crop_size != region.original_size or not has_same_aspect(mask_size, region.original_size):
        planes = mask.reshape(-1, *mask.shape[-2:])
        if len(planes) % len(region.parts):
            raise ValueError(
                f"Plumbline Crop made {len(region.parts)} crops. Connect one mask per crop, or one of the original."
            )
        part_masks = planes.chunk(len(region.parts))
        return tuple(
            replace(part, masks=masks.fit_mask(part_mask, part.box.size))
            for part, part_mask in zip(region.parts, part_masks, strict=True)
        )

    remaining = masks.fit_mask(mask, region.original_size)
    # A pixel inside two crop boxes is assigned to the part whose own mask covers it, and otherwise to the first.
    views = [remaining[:, part.box.rows, part.box.columns] for part in region.parts]
    assigned_masks = [part_mask * (part.masks.amax(0) > 0) for part_mask, part in zip(views, region.parts, strict=True)]
    for unassigned, assigned in zip(views, assigned_masks, strict=True):
        unassigned -= assigned
    for unassigned, assigned in zip(views, assigned_masks, strict=True):
        assigned += unassigned
        unassigned.zero_()
    if not any(assigned.any() for assigned in assigned_masks):
        raise ValueError("The mask lies outside the region, so nothing would change. Disconnect it, or crop by it.")
    if remaining.any():
        log_warning("Part of the mask lies outside the region, and is ignored. Raise context in Plumbline Crop.")
    return tuple(replace(part, masks=assigned) for part, assigned in zip(region.parts, assigned_masks, strict=True))


def _get_batch_size(**lengths: int) -> int:
    """Return the largest of `lengths`, which must be a multiple of each.

    The edits of one original are consecutive, as Plumbline Encode orders them.
    """
    count = max(lengths.values())
    if any(count % length for length in lengths.values()):
        summary = ", ".join(f"{name}: {length}" for name, length in lengths.items())
        raise ValueError(f"The batch sizes do not match ({summary}). Give each original the same number of edits.")
    return count


def _match_channels(originals: Tensor, edits: Tensor) -> tuple[Tensor, Tensor]:
    """Return both batches with the result's channels: RGBA if `originals` has alpha or `edits` has transparency."""
    if is_transparent(edits):
        return ensure_alpha(originals), edits
    if not is_transparent(originals):
        return originals, edits[..., :3]
    if not has_alpha(edits):
        log_info("The edit has no alpha, so the original's transparency is kept")
    return originals, edits


def _compute_upscaled_size(original_size: Size, edit_size: Size) -> Size:
    """Return `edit_size` or, if its aspect ratio differs, `original_size` scaled to the same area."""
    scale = math.sqrt(edit_size.area / original_size.area)
    width, height = (round(side * scale) for side in original_size)
    mismatch = max(abs(width - edit_size.width), abs(height - edit_size.height))
    return edit_size if mismatch <= thresholds.ASPECT_TOLERANCE * max(edit_size) else Size(width, height)


def _allocate_zeros(*shape: int) -> Tensor:
    """Allocate with NumPy, whose zero pages use no memory until written. Most pages of the outputs never are."""
    return torch.from_numpy(np.zeros(shape, np.float32))
