"""The metadata that a result inherits from its source file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from ..utils.messages import log_warning
from .exif import EXIF_ERRORS

Dpi = tuple[float, float]

_SUBJECT_AREA = 0x9214
_DESCRIPTIVE_TAGS = (Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright, Base.ImageDescription)
SOURCE_TAGS = (*_DESCRIPTIVE_TAGS, Base.XResolution, Base.YResolution, Base.ResolutionUnit)  # read from the first IFD
_EXCLUDED_TAGS = (
    *(Base.MakerNote, Base.UserComment),  # these may hold the location, a preview or an old workflow
    *(Base.ExifImageWidth, Base.ExifImageHeight, Base.SubjectLocation, _SUBJECT_AREA),  # these describe the old pixels
    IFD.Interop,
)
_WORKFLOW_PREFIXES = ("prompt:", "workflow:")  # ComfyUI stores these in a WebP's Make and Model tags
_MAX_VALUE_LENGTH = 4096  # a JPEG's whole EXIF segment is limited to 64 KB
_INCH, _CENTIMETER = 2, 3
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class SourceMetadata:
    """A source file's name, format and metadata. The defaults describe an image that has no source file."""

    name: str = "photo"
    content_hash: str = ""
    format: str = "PNG"
    bits: int = 8
    transparent: bool = False
    profile: bytes | None = None
    dpi: Dpi | None = None
    exif: bytes = b""


def compute_content_hash(path: Path) -> str:
    """Hash the size and a middle block of `path`, to distinguish photos of the same name on any machine."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size // 2)
        return hashlib.sha256(b"%d " % size + file.read(_SAMPLE_BYTES)).hexdigest()[:16]


def read_dpi(image: Image.Image, exif: Image.Exif) -> Dpi | None:
    """Return the file's horizontal and vertical DPI before EXIF orientation, or None if it is missing or invalid."""
    per_inch = {_INCH: 1, _CENTIMETER: 2.54}.get(exif.get(Base.ResolutionUnit, _INCH), 0)
    try:
        x, y = image.info.get("dpi") or (per_inch * exif.get(tag, 0) for tag in (Base.XResolution, Base.YResolution))
        return (round(float(x), 1), round(float(y), 1)) if 1 < x < 2**16 and 1 < y < 2**16 else None
    except (TypeError, ValueError):
        return None


def build_camera_exif(exif: Image.Exif, dpi: Dpi | None, file_name: str) -> bytes:
    """Build a result's EXIF: camera, lens, exposure, time and author, without location, orientation or thumbnail."""
    filtered = Image.Exif()
    filtered.update({tag: exif[tag] for tag in _DESCRIPTIVE_TAGS if tag in exif and _is_camera_data(exif[tag])})
    if dpi:
        filtered.update({Base.XResolution: dpi[0], Base.YResolution: dpi[1], Base.ResolutionUnit: _INCH})
    try:
        if capture_tags := _filter_exif_ifd(exif):
            filtered[IFD.Exif] = capture_tags
        for tag, text in list(filtered.items()):
            if isinstance(text, str):  # Pillow reads text as Latin-1, and would write a ? for each byte of a ©
                filtered[tag] = text.encode("latin-1", "replace")
        return filtered.tobytes() if filtered else b""
    except EXIF_ERRORS:
        log_warning(f"The camera data of {file_name} is damaged, and will not be saved.")
        return b""


def _is_camera_data(value: Any) -> bool:
    return len(text := str(value)) <= _MAX_VALUE_LENGTH and not text.lower().startswith(_WORKFLOW_PREFIXES)


def _filter_exif_ifd(exif: Image.Exif) -> dict[int, Any]:
    ifd = exif.get_ifd(IFD.Exif)
    capture_tags = {tag: value for tag, value in ifd.items() if tag not in _EXCLUDED_TAGS and _is_camera_data(value)}
    if IFD.Interop in ifd and (index := exif.get_ifd(IFD.Interop).get(Base.InteropIndex)):
        capture_tags[IFD.Interop] = {Base.InteropIndex: index}  # cameras mark Adobe RGB here, without an ICC profile
    return capture_tags
