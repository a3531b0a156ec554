"""Decoding and encoding of 16-bit color images with PyAV, since Pillow supports neither."""

from io import BytesIO
from typing import Any

import av
import numpy as np
from PIL import Image

_PNG_HEADER_BYTES = 33  # a PNG's signature and its IHDR chunk


def decode_pixels(data: bytes, codec: str) -> np.ndarray:
    """Return the stored samples of a 16-bit PNG or TIFF: grayscale or RGB, with an optional extra channel."""
    decoder: Any = av.CodecContext.create(codec, "r")
    frame = [*decoder.decode(av.Packet(data)), *decoder.decode(None)][0]
    dtype = ">u2" if frame.format.is_big_endian else "<u2"
    channels = len(frame.format.components) // len(frame.planes)
    rows = [
        np.frombuffer(plane, dtype).reshape(frame.height, -1)[:, : frame.width * channels] for plane in frame.planes
    ]
    planes = [row.reshape(frame.height, frame.width, channels) for row in rows]
    if frame.format.name.startswith("gbr"):
        planes[:3] = planes[2], planes[0], planes[1]
    return np.concatenate(planes, axis=-1, dtype=np.uint16)


def encode_png(pixels: np.ndarray, **metadata: Any) -> bytes:
    """Encode 16-bit `pixels` with PyAV, and insert the chunks that Pillow's `save` writes for `metadata`."""
    frame = av.VideoFrame.from_ndarray(pixels, format="rgba64be" if pixels.shape[-1] == 4 else "rgb48be")
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.options = {"pred": "up", "compression_level": "3"}
    png_data = b"".join(bytes(packet) for packet in [*encoder.encode(frame), *encoder.encode(None)])
    Image.new("RGB", (1, 1)).save(metadata_png := BytesIO(), "PNG", **metadata)
    chunks = metadata_png.getvalue()[_PNG_HEADER_BYTES : metadata_png.getvalue().rindex(b"IDAT") - 4]
    return png_data[:_PNG_HEADER_BYTES] + chunks + png_data[png_data.index(b"IDAT", _PNG_HEADER_BYTES) - 4 :]
