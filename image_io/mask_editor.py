"""Integration with ComfyUI's mask editor.

The editor saves an 8-bit copy of its preview with the mask as alpha, and the color strokes in a second file. It is
therefore given an upright, opaque preview, and only the mask and the strokes are read from its files.
"""

import re
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.ExifTags import Base

from ..utils.messages import log_warning
from .exif import EXIF_ERRORS
from .paths import RootDirectories
from .read import ORIENTATIONS, Photo, apply_orientation, open_photo, read_photo

_EDITOR_COPY_PATTERN = re.compile(r"clipspace-painted-masked-(\d+)\.png")
_BACKGROUND_COLOR = (204, 204, 204, 255)  # the editor's background behind transparent pixels
_SAMPLES_PER_SIDE = 256  # for matching the editor's copy to its photo
_MAX_MEAN_DIFFERENCE = 1.0  # in 8-bit levels. Some browsers add noise to a canvas to prevent fingerprinting.


def load_photo_and_mask(roots: RootDirectories, image: str, painted_on: str = "") -> tuple[Photo, torch.Tensor]:
    """Return a photo and its painted MASK. `image` names the photo, or the editor's copy of `painted_on`."""
    path = roots.resolve_read_path(image)
    editor_copy = read_photo(path)
    if not (match := _EDITOR_COPY_PATTERN.fullmatch(path.name)):
        return editor_copy, torch.zeros(1, *editor_copy.pixels.shape[:2])
    mask = (
        1 - editor_copy.to_tensor()[..., 3]
        if editor_copy.source.transparent
        else torch.zeros(1, *editor_copy.pixels.shape[:2])
    )
    strokes = _load_strokes(roots.validate_path(path.with_name(f"clipspace-paint-{match[1]}.png")), editor_copy)
    original = roots.resolve_read_path(painted_on)
    if original.is_file() and (photo := _match_orientation(read_photo(original), editor_copy, strokes)):
        return _composite_strokes(photo, strokes), mask
    log_warning(
        "The photo that this mask was painted on is missing or has changed, so the mask editor's copy is used, without "
        "the photo's name, transparency, ICC profile and bit depth. To keep them, select the photo and repaint."
    )
    return Photo(editor_copy.pixels[..., :3], replace(editor_copy.source, transparent=False)), mask


def get_preview_media_type(path: Path) -> str | None:
    """Return the media type of `path` if it can be its own preview.

    Browsers agree on EXIF orientation only for JPEG.
    """
    with suppress(*EXIF_ERRORS, Image.DecompressionBombError), path.open("rb") as file:
        image = open_photo(file)
        if image.format in ("JPEG", "MPO"):
            return "image/jpeg"
        if image.format in ("PNG", "WEBP") and image.getexif().get(Base.Orientation, 1) == 1:
            return Image.MIME[image.format]
    return None


def render_preview(path: Path, channel: str, alpha_is_mask: bool = False) -> bytes:
    """Return an upright PNG of `path`. As with ComfyUI's /view, `channel` is `rgb`, or `a` for the initial mask.

    `alpha_is_mask` treats the file's alpha as a mask, as the built-in Load Image does.
    """
    pixels = read_photo(path).pixels
    if channel == "rgb":
        preview = _flatten_alpha(pixels[..., :3] if alpha_is_mask else pixels)
    elif channel == "a" and not (alpha_is_mask and pixels.shape[-1] == 4):
        preview = Image.new("LA", pixels.shape[1::-1], (0, 255))
    else:
        preview = _to_8bit_image(pixels)
    preview.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _to_8bit_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels >> 8 * (pixels.itemsize - 1), dtype=np.uint8))


def _flatten_alpha(pixels: np.ndarray) -> Image.Image:
    image = _to_8bit_image(pixels)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND_COLOR), image).convert("RGB")


def _load_strokes(path: Path, editor_copy: Photo) -> np.ndarray:
    """Return the editor's color layer as RGBA, or a transparent layer if it is missing or has another size."""
    shape = (*editor_copy.pixels.shape[:2], 4)
    if path.is_file() and (layer := read_photo(path).pixels).shape == shape:
        return layer
    return np.zeros(shape, np.uint8)


def _match_orientation(photo: Photo, editor_copy: Photo, strokes: np.ndarray) -> Photo | None:
    """Return `photo` rotated and mirrored to match `editor_copy`, or None if no orientation matches."""
    step = 1 + max(editor_copy.pixels.shape) // _SAMPLES_PER_SIDE
    unpainted = strokes[::step, ::step, 3] == 0
    expected = editor_copy.pixels[::step, ::step, :3][unpainted].astype(np.int16)

    def compute_difference(pixels: np.ndarray) -> float:
        return np.abs(np.asarray(_flatten_alpha(pixels[::step, ::step]))[unpainted] - expected).sum() / max(
            expected.size, 1
        )

    views = (apply_orientation(photo.pixels, orientation) for orientation in ORIENTATIONS)
    best = min(
        (view for view in views if view.shape[:2] == editor_copy.pixels.shape[:2]), key=compute_difference, default=None
    )
    return replace(photo, pixels=best) if best is not None and compute_difference(best) < _MAX_MEAN_DIFFERENCE else None


def _composite_strokes(photo: Photo, strokes: np.ndarray) -> Photo:
    """Composite `strokes` over `photo`. Unpainted pixels are unchanged."""
    painted = strokes[..., 3] > 0
    if not painted.any():
        return photo
    pixels, white = photo.pixels.copy(), np.iinfo(photo.pixels.dtype).max
    above, below = strokes[painted] / np.float32(255), pixels[painted] / np.float32(white)
    below_weight = (below[:, 3:] if photo.source.transparent else 1) * (1 - above[:, 3:])
    alpha = above[:, 3:] + below_weight
    color = (above[:, :3] * above[:, 3:] + below[:, :3] * below_weight) / alpha
    pixels[painted] = (white * np.hstack([color, alpha])[:, : pixels.shape[-1]]).round()
    return replace(photo, pixels=pixels)
