"""Decodes an image file to upright RGB or RGBA pixels and its metadata."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import torch
from PIL import Image, ImageCms, UnidentifiedImageError
from PIL.ExifTags import Base

from ..utils.messages import log_info, log_warning
from . import high_bit_depth
from .exif import read_exif, split_jpeg_exif
from .source import SOURCE_TAGS, SourceMetadata, build_camera_exif, compute_content_hash, read_dpi

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".heic", ".heif", ".hif")
ORIENTATIONS = range(1, 9)

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF")
_PNG_BIT_DEPTH_OFFSET = 24  # in bytes
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_DECODE_ERRORS = (
    *(OSError, SyntaxError, ValueError, IndexError, EOFError, struct.error),
    *(av.FFmpegError, ImageCms.PyCMSError),
)
_PREMULTIPLIED = (1,)  # as a TIFF's ExtraSamples


@dataclass(frozen=True)
class Photo:
    pixels: np.ndarray  # RGB or RGBA, in uint8 or uint16
    source: SourceMetadata

    def __str__(self) -> str:
        height, width = self.pixels.shape[:2]
        traits = [", 16 bits"] * (self.source.bits == 16) + [", with transparency"] * self.source.transparent
        return f"{self.source.name}, {width}x{height}" + "".join(traits)

    def to_tensor(self) -> torch.Tensor:
        """Return the pixels as ComfyUI's IMAGE."""
        return torch.from_numpy(self.pixels.astype(np.float32, order="C")).div_(np.iinfo(self.pixels.dtype).max)[None]


def read_photo(path: Path) -> Photo:
    if not path.is_file():
        raise ValueError(f"{path.name} is missing. Upload it again, or choose another photo.")
    try:
        with path.open("rb") as file:  # given a path, Pillow memory-maps a TIFF and corrupts a rotated one
            return _decode_photo(open_photo(file), path)
    except UnidentifiedImageError:
        heic = path.suffix.lower() in (".heic", ".heif", ".hif") and "HEIF" not in Image.OPEN
        hint = "Install pillow-heif in ComfyUI's Python to read HEIC" if heic else "Export it in one of these formats"
        raise ValueError(f"{path.name} is not a JPEG, PNG, WebP or TIFF that can be read. {hint}.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path.name} is too large. Scale it down. {error}") from None
    except _DECODE_ERRORS as error:
        raise ValueError(f"{path.name} cannot be read: {str(error).rstrip('.')}. Copy or export it again.") from None


def open_photo(file: BinaryIO) -> Image.Image:
    """Open `file` without decoding its pixels. The format is detected from the content, not from the suffix."""
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        file.seek(0)
        signature = file.read(4)
        file.seek(0)
        if signature.startswith(_JPEG_SIGNATURE) and (parts := split_jpeg_exif(file.read())):
            jpeg_data, exif_data = parts  # Pillow rejects a JPEG whose EXIF resolution it cannot decode
            image = Image.open(BytesIO(jpeg_data), formats=["JPEG"])
            image.info["exif"] = exif_data
            return image
        if signature in _TIFF_SIGNATURES:  # Pillow has no mode for 16-bit grayscale with alpha, but can read its tags
            header = Image.new("LA", (1, 1))
            header.format, header.info["exif"] = "TIFF", file.read()
            header.info["icc_profile"] = header.getexif().get(Base.InterColorProfile)
            if header.getexif().get(Base.BitsPerSample) == (16, 16):
                return header
        raise


def apply_orientation(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """Return a view of `pixels` with the EXIF `orientation` applied."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _decode_photo(image: Image.Image, path: Path) -> Photo:
    file_format = "JPEG" if image.format == "MPO" else str(image.format)  # MPO: a JPEG with a depth map or gain map
    if file_format == "TIFF" and path.suffix.lower() not in SUFFIXES:  # Pillow would read only its thumbnail
        raise ValueError("it seems to be a camera's raw file, which must be developed first")
    if file_format != "JPEG" and getattr(image, "is_animated", False):
        log_warning(f"{path.name} has several frames or pages. Only the first is used.")
    exif = read_exif(image, (Base.Orientation, *SOURCE_TAGS), path.name)
    orientation = exif.get(Base.Orientation)
    dpi = read_dpi(image, exif)
    dpi = dpi[::-1] if dpi and orientation in (5, 6, 7, 8) else dpi
    camera_exif = build_camera_exif(exif, dpi, path.name)
    profile = image.info.get("icc_profile") or None

    pixels = _decode_16bit_pixels(image, path, exif)
    if pixels is None:
        pixels = _decode_with_pillow(image, profile)
        orientation = None if file_format == "TIFF" else orientation  # Pillow orients a TIFF on load
    if pixels.shape[-1] in (2, 4) and pixels[..., -1].min() == np.iinfo(pixels.dtype).max:
        pixels = pixels[..., :-1]
    if pixels.shape[-1] < 3:
        pixels = _convert_gray_to_rgb(pixels, profile)
    profile = profile if _get_color_space(profile) == b"RGB " else None
    source = SourceMetadata(
        path.name,
        compute_content_hash(path),
        file_format,
        8 * pixels.itemsize,
        pixels.shape[-1] == 4,
        profile,
        dpi,
        camera_exif,
    )
    return Photo(apply_orientation(pixels, orientation), source)


def _decode_16bit_pixels(image: Image.Image, path: Path, exif: Image.Exif) -> np.ndarray | None:
    """Return the samples of a 16-bit file, or None if Pillow must decode it."""
    if image.format == "PNG":
        with path.open("rb") as file:
            is_16bit = file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
        return high_bit_depth.decode_pixels(path.read_bytes(), "png") if is_16bit else None
    bits = np.max(exif.get(Base.BitsPerSample, 1)) if image.format == "TIFF" else 8
    if bits <= 8 or image.mode == "CMYK":
        return None
    if bits != 16 or image.mode in ("I", "F"):
        raise ValueError(f"its {bits}-bit samples are not 8-bit or 16-bit unsigned integers")
    data = path.read_bytes()
    if Base.TileWidth in exif or not data.startswith(_TIFF_SIGNATURES):  # PyAV reads neither tiles nor BigTIFF
        if image.mode == "LA":
            raise ValueError("it is stored in tiles")
        if not image.mode.startswith("I;16"):
            log_warning(
                f"{path.name} is read at 8 bits. To keep 16, export it as a PNG, or as a plain TIFF without tiles."
            )
        return None
    pixels = high_bit_depth.decode_pixels(data, "tiff")
    if np.array_equal(np.ravel(exif.get(Base.ExtraSamples, ())), _PREMULTIPLIED):
        pixels[..., :-1] = (pixels[..., :-1] * (np.float32(65535) / pixels[..., -1:].clip(1))).round().clip(0, 65535)
    return pixels[..., :3] if image.mode in ("RGB", "RGBX") else pixels  # an extra channel is then a saved selection


def _decode_with_pillow(image: Image.Image, profile: bytes | None) -> np.ndarray:
    if image.mode == "CMYK":
        log_info("CMYK is converted to sRGB")
        if _get_color_space(profile) == b"CMYK":
            return np.asarray(_convert_to_srgb(image, profile))
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)[..., None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.atleast_3d(np.asarray(image.convert(mode + "A" * image.has_transparency_data)))


def _convert_gray_to_rgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert grayscale `pixels` to RGB.

    An RGB file cannot embed a grayscale `profile`, so its tone curve is applied.
    """
    pixels = pixels[..., [0, 0, 0, 1][: pixels.shape[-1] + 2]]
    if _get_color_space(profile) == b"GRAY":
        white = np.iinfo(pixels.dtype).max
        curve = np.asarray(_convert_to_srgb(Image.linear_gradient("L"), profile))[:, 0, 1] / 255
        levels = np.interp(np.arange(white + 1), np.linspace(0, white, len(curve)), white * curve)
        pixels[..., :3] = levels.round().astype(pixels.dtype)[pixels[..., :1]]
    return pixels


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image | None:
    return ImageCms.profileToProfile(
        image,
        ImageCms.ImageCmsProfile(BytesIO(profile or b"")),
        ImageCms.createProfile("sRGB"),
        ImageCms.Intent.RELATIVE_COLORIMETRIC,
        "RGB",
        flags=ImageCms.Flags.BLACKPOINTCOMPENSATION,
    )


def _get_color_space(profile: bytes | None) -> bytes:
    """Return the color space signature from the header of the ICC `profile`."""
    return (profile or b"")[16:20]
