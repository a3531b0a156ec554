"""The rules by which `auto` selects a blend mode. Each compares features of the edit with named thresholds."""

from enum import Enum

from . import thresholds
from .compare import FINEST_AREA, compute_interior
from .features import EditFeatures
from .filters import LEVEL, compute_mean, gaussian_blur


class BlendMode(str, Enum):
    AUTO = "auto"
    PART = "part"
    LIGHT = "light"
    DETAIL = "detail"
    ALPHA = "alpha"
    WHOLE = "whole"

    def __str__(self) -> str:
        return self.value


def select_mode(features: EditFeatures) -> tuple[BlendMode, str]:
    """Return the mode and, if it replaces the whole image, the reason to show to the user."""
    comparison = features.comparison
    if features.cutout_area > thresholds.MIN_CUTOUT_AREA:
        mostly_unchanged = compute_mean(comparison.unchanged, comparison.visible) > thresholds.MIN_CUTOUT_UNCHANGED
        if (mostly_unchanged or _has_subject(features)) and not _is_relit(features):
            return BlendMode.ALPHA, ""
    elif _has_same_shapes(features):
        if _has_new_detail(features):
            return BlendMode.DETAIL, "The edit is the same image with new detail"
        if features.sharpness < thresholds.BLURRED_SHARPNESS and not _has_subject(features):
            return BlendMode.WHOLE, "The edit is blurred throughout"
    if (features.changed_area < thresholds.MAX_PART_AREA or _has_subject(features)) and not _is_relit(features):
        small = 0 < features.changed_area < thresholds.MINOR_CHANGE_AREA
        low_contrast = small and comparison.difference.excess.max() < thresholds.MINOR_CHANGE_EXCESS
        return BlendMode.LIGHT if low_contrast and is_color_shift_intended(features) else BlendMode.PART, ""
    if preserves_detail(features):
        return BlendMode.LIGHT, ""
    return BlendMode.WHOLE, "Little of the original's detail is left"


def is_color_shift_intended(features: EditFeatures) -> bool:
    """Return True if the cast is one that users request: warmer, cooler, brighter, darker, or strong."""
    rms, peak = features.comparison.cast_strength, features.comparison.color_cast.limits.abs().max()
    if rms >= thresholds.INTENDED_CAST_RMS or peak > thresholds.INTENDED_CAST_PEAK:
        return True
    warmth, tint, brightness = features.color_shift
    strength = max(warmth / thresholds.INTENDED_WARMTH_LEVELS, brightness / thresholds.INTENDED_BRIGHTNESS_LEVELS)
    return strength >= LEVEL and tint < thresholds.MAX_INTENDED_TINT_RATIO * max(warmth, brightness)


def preserves_detail(features: EditFeatures) -> bool:
    """Return True if the edit keeps the original's detail under new lighting.

    The required fidelity rises with the area of new content, or the result would mix two styles.
    """
    comparison, new_area = features.comparison, compute_mean(features.comparison.new_content)
    if features.textured_area < thresholds.MIN_RELIT_AREA:
        return new_area < thresholds.MAX_UNTEXTURED_NEW_AREA
    interior = compute_interior(~comparison.new_content & comparison.visible)
    large = comparison.compute_preserved_area(interior) > thresholds.MIN_RELIT_AREA / (1 + new_area)
    min_fidelity = min(thresholds.MIN_RELIT_FIDELITY + new_area, thresholds.COPIED_FIDELITY)
    return large and comparison.compute_fidelity(interior) > min_fidelity


def _has_subject(features: EditFeatures) -> bool:
    """Return True if a solid region is unchanged. A new style preserves outlines, but little between them."""
    comparison, interior = features.comparison, features.comparison.unchanged_interior
    copied = comparison.compute_fidelity(interior) > thresholds.COPIED_FIDELITY
    if copied and comparison.compute_preserved_area(interior) > thresholds.MIN_SUBJECT_AREA:
        return True
    return (  # an untextured product has no detail but its outline
        compute_mean(interior) > thresholds.MIN_SUBJECT_AREA
        and compute_mean(comparison.textured, interior) < thresholds.MIN_TEXTURED
        and features.shared_outline > thresholds.MIN_SUBJECT_OUTLINE
    )


def _is_relit(features: EditFeatures) -> bool:
    """Return True if the pixels classified as unchanged have new lighting or color too."""
    comparison = features.comparison
    if comparison.exceeds_cast_limit or _is_desaturated(features):
        return True
    # A local edit separates matching pixels from changed ones. Under new lighting, some pixels match only by chance,
    # and about as many nearly match.
    excess = comparison.difference.excess
    matches = compute_mean(excess < 1, comparison.preserved_interior)
    near_matches = compute_mean((excess >= 1) & (excess < thresholds.NEAR_MATCH_EXCESS), comparison.preserved_interior)
    if near_matches > thresholds.MAX_NEAR_MATCH_RATIO * matches and (
        features.gradual_boundary > thresholds.MAX_GRADUAL_BOUNDARY / 3 or not _has_subject(features)
    ):
        return True
    changed_detail, unchanged_detail = map(
        comparison.compute_preserved_area, (comparison.changed, comparison.unchanged)
    )
    return (
        features.changed_area > thresholds.LARGE_CHANGE_AREA
        and changed_detail > thresholds.RELIT_DETAIL_RATIO * unchanged_detail
        and features.gradual_boundary > thresholds.MAX_GRADUAL_BOUNDARY
    )


def _is_desaturated(features: EditFeatures) -> bool:
    if not features.comparison.unchanged.any():
        return False
    before, after = features.colorfulness
    return before > thresholds.DESATURATION_RATIO * after + thresholds.DESATURATION_MARGIN


def _has_same_shapes(features: EditFeatures) -> bool:
    """Return True if the images have detail, and are equal after blurring."""
    comparison = features.comparison
    if features.textured_area < thresholds.MIN_TEXTURED or comparison.exceeds_cast_limit:
        return False
    error = (
        gaussian_blur(comparison.corrected[..., :3] - comparison.before[..., :3], 4).abs().amax(-1) * comparison.visible
    )
    error_area = compute_mean(error > thresholds.SHAPE_ERROR)
    return error_area < thresholds.MAX_SHAPE_ERROR_AREA and bool(error.max() < thresholds.MAX_SHAPE_ERROR)


def _has_new_detail(features: EditFeatures) -> bool:
    comparison, pair = features.comparison, features.comparison.pair
    scale = pair.edit_size.area / pair.original_size.area
    if features.changed_area > thresholds.LARGE_CHANGE_AREA and _has_subject(features):
        return False
    if scale < thresholds.DOWNSCALED:  # the edit has lost the original's finest detail, so it must have gained much
        return features.sharpness > thresholds.SHARPENED_SHARPNESS
    if scale > thresholds.STRONGLY_UPSCALED and pair.edit_size.area > FINEST_AREA and not comparison.changed.any():
        return True
    redrawn = comparison.compute_fidelity(comparison.visible) < thresholds.MAX_REDRAWN_FIDELITY
    if redrawn and features.sharpness > thresholds.REDRAWN_SHARPNESS:
        return True
    upscaled = scale > thresholds.UPSCALED  # any model sharpens a small image slightly as it upscales it
    return features.sharpness > (thresholds.SHARPENED_SHARPNESS if upscaled else thresholds.CRISPER_SHARPNESS)
