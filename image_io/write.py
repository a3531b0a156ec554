"""Encodes a result with the metadata of its source file."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..utils.messages import log_info, log_warning
from . import high_bit_depth
from .source import SourceMetadata

FORMATS = ("auto", "png", "jpeg", "webp")

_SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
_MAX_SIDES = {"png": 2**31 - 1, "jpeg": 65500, "webp": 16383}
_QUALITY = 95


def encode_image(
    image: torch.Tensor, source: SourceMetadata, format: str, text_chunks: Mapping[str, str]
) -> tuple[bytes, str]:
    """Return the file content and suffix for an RGB or RGBA `image`. Only PNG stores `text_chunks`."""
    has_alpha = image.shape[-1] == 4
    if format == "auto":
        format = "jpeg" if source.format in ("JPEG", "HEIF") and not has_alpha else "png"
    if max(image.shape) > _MAX_SIDES[format]:
        raise ValueError(f"A side of a {format} file is at most {_MAX_SIDES[format]} pixels. Set format to png.")
    if has_alpha and format == "jpeg":
        log_warning("JPEG has no transparency, so the image is composited on white. Set format to png to keep it.")
        image = 1 + (image[..., :3] - 1) * image[..., 3:]

    options: dict[str, Any] = {"icc_profile": source.profile, "exif": source.exif}
    if source.dpi:
        options["dpi"] = source.dpi
    if format == "png":
        options |= {"pnginfo": PngInfo(), "compress_level": 4}
        for key, text in text_chunks.items():
            options["pnginfo"].add_text(key, text)
        if source.bits == 16:
            return high_bit_depth.encode_png(_quantize_pixels(image, np.uint16), **options), ".png"
    else:
        options |= {"quality": _QUALITY, "subsampling": "4:4:4"}
        if source.bits == 16:
            log_info(f"{format} stores only 8 of the photo's 16 bits")
    Image.fromarray(_quantize_pixels(image, np.uint8)).save(file := BytesIO(), format, **options)
    return file.getvalue(), _SUFFIXES[format]


def _quantize_pixels(image: torch.Tensor, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return image.clamp(0, 1).mul_(np.iinfo(dtype).max).round_().numpy().astype(dtype, order="C")
