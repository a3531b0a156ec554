"""Reads EXIF blocks that may be damaged. Pillow decodes each tag on first access, so any access can raise."""

import re
import struct
from collections.abc import Iterable

from PIL import Image
from PIL.ExifTags import TAGS

from ..utils.messages import log_warning

EXIF_ERRORS = (struct.error, SyntaxError, TypeError, ValueError, LookupError, AttributeError, OSError)

_JPEG_EXIF_SEGMENT = re.compile(rb"\xff\xe1(?P<length>..)Exif\0\0", re.DOTALL)  # APP1; the length includes itself


def read_exif(image: Image.Image, tags: Iterable[int], file_name: str) -> Image.Exif:
    """Return the EXIF of `image`, in which each of `tags` is decoded or absent. Warn about what was dropped."""
    try:
        exif = image.getexif()
    except EXIF_ERRORS:
        log_warning(f"The EXIF header of {file_name} is damaged. Its orientation and camera data are ignored.")
        return Image.Exif()
    damaged_names = []
    for tag in tags:
        try:
            exif.get(tag)
        except EXIF_ERRORS:
            del exif[tag]
            damaged_names.append(TAGS[tag])
    if damaged_names:
        log_warning(f"These EXIF tags of {file_name} are damaged, and are ignored: {', '.join(damaged_names)}.")
    return exif


def split_jpeg_exif(data: bytes) -> tuple[bytes, bytes] | None:
    """Return the JPEG `data` without its EXIF segment, and that segment's payload. Return None if there is none."""
    if not (match := _JPEG_EXIF_SEGMENT.search(data)):
        return None
    end = match.start("length") + int.from_bytes(match["length"], "big")
    return data[: match.start()] + data[end:], data[match.end("length") : end]
