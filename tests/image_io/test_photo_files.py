"""Loading and saving image files in the formats that cameras and editors write."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import GPS, IFD, Base

from comfyui_plumbline.image_io import high_bit_depth
from comfyui_plumbline.image_io.mask_editor import get_preview_media_type, load_photo_and_mask, render_preview
from comfyui_plumbline.image_io.paths import RootDirectories
from comfyui_plumbline.image_io.read import read_photo
from comfyui_plumbline.image_io.source import SourceMetadata
from comfyui_plumbline.image_io.write import encode_image
from comfyui_plumbline.utils.messages import capture_messages

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MODES = {
    "JPEG": ["RGB", "L", "CMYK"],
    "PNG": ["RGB", "RGBA", "L", "LA", "P", "1"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK"],
}
SUFFIXES = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp", "TIFF": "tif"}


def generate_noise(channels, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max + 1, size=(21, 35, channels), dtype=dtype)


def build_orientation_exif(orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    return exif


def apply_reference_orientation(pixels, orientation):
    """Apply the EXIF `orientation` with Pillow, one channel at a time."""
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, -1, 0)]
    for plane in planes:
        plane.getexif()[Base.Orientation] = orientation
    return np.stack([ImageOps.exif_transpose(plane) for plane in planes], axis=-1)


def write_16bit_png(path, pixels, **chunks):
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = [name.encode() + data for name, data in {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}.items()]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def build_icc_profile(device_class, space, connection, tags):
    """Build the smallest ICC profile that Little CMS accepts."""
    table, data = b"", b""
    for name, value in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(data), len(value))
        data += value
    body = struct.pack(">I", len(tags)) + table + data
    header = struct.pack(">I4xI4s4s4s12x4s", 128 + len(body), 0x02100000, device_class, space, connection, b"acsp")
    return header.ljust(128, b"\0") + body


def reencode_photo(path, format="png", texts=None):
    photo = read_photo(path)
    return encode_image(photo.to_tensor()[0], photo.source, format, texts or {})


@pytest.mark.parametrize(("format", "mode"), [(format, mode) for format in MODES for mode in MODES[format]])
def test_formats_and_modes_round_trip_in_all_orientations(tmp_path, format, mode):
    image = Image.fromarray(generate_noise(4 if "A" in mode else 3)).convert(mode)
    path, options = tmp_path / f"a.{SUFFIXES[format]}", {"lossless": True} if format == "WEBP" else {}
    image.save(path, **options)
    with Image.open(path) as plain:
        stored = np.asarray(plain.convert("RGBA" if "A" in mode else "RGB"))
    for orientation in range(1, 9):
        image.save(path, exif=build_orientation_exif(orientation), **options)
        expected = apply_reference_orientation(stored, orientation)
        assert torch.equal(read_photo(path).to_tensor()[0], torch.tensor(expected) / 255), orientation
        reloaded = Image.open(BytesIO(reencode_photo(path)[0]))
        assert np.array_equal(reloaded, expected) and Base.Orientation not in reloaded.getexif()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["png", "tiff", "big-endian", "deflate", "planar"])
def test_16bit_files_round_trip_in_all_orientations(tmp_path, kind, channels):
    stored, path = generate_noise(channels, np.uint16), tmp_path / ("a.png" if kind == "png" else "a.tif")
    options = {"big-endian": {"byteorder": ">"}, "deflate": {"compression": "zlib", "predictor": True}}.get(kind, {})
    options |= {"photometric": "rgb" if channels > 2 else "minisblack", "extrasamples": [2] * (channels % 2 == 0)}
    planar = kind == "planar" and channels > 2
    for orientation in range(1, 9):
        if kind == "png":
            write_16bit_png(path, stored, eXIf=build_orientation_exif(orientation).tobytes()[6:])
        else:
            options |= {"extratags": [(Base.Orientation, "H", 1, orientation)], "planarconfig": 1 + planar}
            tifffile.imwrite(path, np.moveaxis(stored, -1, 0) if planar else stored.squeeze(), **options)
        expected = apply_reference_orientation(
            stored if channels > 2 else stored[..., [0, 0, 0, 1][: channels + 2]], orientation
        )
        assert np.array_equal(read_photo(path).pixels, expected), orientation
        data, suffix = reencode_photo(path, "auto")
        assert suffix == ".png" and np.array_equal(high_bit_depth.decode_pixels(data, "png"), expected)
        assert np.array_equal(Image.open(BytesIO(data)), expected >> 8)


def test_16bit_tiff_extra_samples_and_layouts(tmp_path):
    stored, path = generate_noise(4, np.uint16), tmp_path / "a.tif"
    tifffile.imwrite(path, stored, photometric="rgb", extrasamples=["unspecified"])
    assert np.array_equal(read_photo(path).pixels, stored[..., :3])
    tifffile.imwrite(path, np.full_like(stored, 20000), photometric="rgb", extrasamples=["assocalpha"])
    assert read_photo(path).pixels[0, 0].tolist() == [65535, 65535, 65535, 20000]
    tifffile.imwrite(path, stored[..., 0], photometric="miniswhite")
    assert np.array_equal(read_photo(path).pixels[..., 0], 65535 - stored[..., 0])
    tifffile.imwrite(path, stored[..., 0], tile=(16, 16))
    assert np.array_equal(read_photo(path).pixels[..., 0], stored[..., 0])
    for layout in ({"tile": (16, 16)}, {"bigtiff": True}):
        tifffile.imwrite(path, stored[..., :3], photometric="rgb", **layout)
        with capture_messages() as messages:
            assert np.array_equal(read_photo(path).pixels, stored[..., :3] >> 8)
        assert "is read at 8 bits" in messages[0]


def test_palette_and_color_key_transparency_load_and_opaque_alpha_is_dropped(tmp_path):
    palette = Image.fromarray(generate_noise(3)).quantize(4)
    palette.save(path := tmp_path / "a.png", transparency=2)
    assert np.array_equal(read_photo(path).pixels[..., 3] == 0, np.asarray(palette) == 2)
    Image.fromarray(generate_noise(3)).save(path, transparency=tuple(generate_noise(3)[0, 0].tolist()))
    assert read_photo(path).pixels[0, :2, 3].tolist() == [0, 255]
    Image.fromarray(generate_noise(3)).convert("RGBA").save(path)
    assert read_photo(path).pixels.shape[-1] == 3


def test_grayscale_and_cmyk_profiles_are_converted_to_srgb(tmp_path):
    linear = build_icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})
    Image.new("L", (8, 8), 55).save(path := tmp_path / "a.tif", icc_profile=linear)
    assert read_photo(path).pixels[0, 0].tolist() == [128] * 3 and read_photo(path).source.profile is None
    # A CMYK profile in which cyan prints as black and the other inks have no effect.
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] * 8 + [0, 128, 128] * 8)
    table = b"mft1" + struct.pack(">4x4B9i", 4, 3, 2, 0, *np.eye(3, dtype=int).ravel() << 16) + 4 * ramp + corners
    cmyk_profile = build_icc_profile(b"scnr", b"CMYK", b"Lab ", {b"A2B0": table + 3 * ramp})
    Image.new("CMYK", (8, 8), (0, 255, 0, 0)).save(path, icc_profile=cmyk_profile)
    assert read_photo(path).pixels.min() > 250 and read_photo(path).source.profile is None


def test_heic_loads_upright(tmp_path):
    pytest.importorskip("pillow_heif")
    stored = np.asarray(Image.fromarray(generate_noise(3)[:2, :3]).resize((96, 64)))
    Image.fromarray(stored).save(path := tmp_path / "a.heic", exif=build_orientation_exif(6).tobytes(), quality=95)
    assert np.abs(read_photo(path).pixels - apply_reference_orientation(stored, 6).astype(int)).mean() < 3
    assert reencode_photo(path, "auto")[1] == ".jpg"


def test_mpo_loads_without_warning_and_animation_warns(tmp_path):
    first, second = (Image.fromarray(generate_noise(3, seed=seed)) for seed in (1, 2))
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[second])
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with capture_messages() as messages:
        assert reencode_photo(tmp_path / "a.jpg", "auto")[1] == ".jpg" and not messages
        assert np.array_equal(read_photo(tmp_path / "a.png").pixels, first) and "Only the first" in messages[0]


def test_unreadable_file_error_names_file(tmp_path):
    image = Image.fromarray(generate_noise(3))
    for name in ("a.gif", "a.bmp", "cut.jpg", "cut.png", "cut.webp", "cut.tif"):
        image.save(tmp_path / name)
    write_16bit_png(tmp_path / "cut 16bit.png", generate_noise(3, np.uint16))
    tifffile.imwrite(tmp_path / "cut 16bit.tif", generate_noise(3, np.uint16), photometric="rgb")
    for path in tmp_path.glob("cut*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    image.save(tmp_path / "raw.nef", "TIFF")
    image.convert("F").save(tmp_path / "float.tif")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.png").write_text("<html>")
    write_16bit_png(
        tmp_path / "huge.png", generate_noise(3, np.uint16), IHDR=struct.pack(">IIBBBBB", 10**5, 10**5, 16, 2, 0, 0, 0)
    )
    for path in [*tmp_path.iterdir(), tmp_path / "missing.jpg"]:
        with pytest.raises(ValueError, match=f"^{path.name} "):
            read_photo(path)


def build_camera_exif():
    exif = build_orientation_exif(6)
    exif.update({Base.Make: "Maker", Base.Model: "Body", Base.Copyright: "© Studio".encode()})
    exif.update({Base.XResolution: 300, Base.YResolution: 240, Base.ResolutionUnit: 2})
    exif[IFD.Exif] = {
        Base.LensModel: "50 mm ƒ/2".encode(),
        Base.ISOSpeedRatings: 400,
        Base.MakerNote: b"secret",
        IFD.Interop: {1: "R03"},
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitude: (48.0, 51.0, 30.0), GPS.GPSAreaInformation: b"secret"}
    return exif.tobytes() + b"\xff\xd8 secret thumbnail"


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
@pytest.mark.parametrize("source_suffix", ["jpg", "png", "webp", "tif", "16bit.png"])
def test_result_keeps_profile_dpi_and_camera_exif_without_location(tmp_path, source_suffix, format):
    path, xmp = tmp_path / f"a.{source_suffix}", b"<x:xmpmeta>secret</x:xmpmeta>"
    if source_suffix == "16bit.png":
        write_16bit_png(
            path, generate_noise(3, np.uint16), iCCP=b"a\0\0" + zlib.compress(PROFILE), eXIf=build_camera_exif()[6:]
        )
    else:
        Image.fromarray(generate_noise(3)).save(
            path, exif=build_camera_exif(), icc_profile=PROFILE, dpi=(300, 240), xmp=xmp
        )
    data, _ = reencode_photo(path, format, {"workflow": "{}"})
    result = Image.open(BytesIO(data))
    exif = result.getexif()
    assert result.size == (21, 35) and result.info["icc_profile"] == PROFILE
    assert (exif[Base.XResolution], exif[Base.YResolution]) == (240, 300)
    assert format == "webp" or result.info["dpi"] == pytest.approx((240, 300), abs=0.01)
    assert (exif[Base.Model], exif.get_ifd(IFD.Exif)[Base.ISOSpeedRatings]) == ("Body", 400)
    if source_suffix != "tif":  # Pillow does not write these tags to a TIFF
        assert exif.get_ifd(IFD.Interop) == {1: "R03"} and "© Studio".encode() in data and "ƒ/2".encode() in data
    assert b"secret" not in data and IFD.GPSInfo not in exif and Base.Orientation not in exif
    assert result.info.get("workflow") == ("{}" if format == "png" else None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_does_not_prevent_loading(tmp_path, suffix):
    rng, path, image = np.random.default_rng(0), tmp_path / f"a.{suffix}", Image.fromarray(generate_noise(3))
    intact_block = build_camera_exif()
    blocks = [intact_block[:length] for length in range(6, len(intact_block), 3)]
    for _ in range(300):
        block = np.frombuffer(intact_block, np.uint8).copy()
        block[rng.integers(6, len(block), 4)] = rng.integers(0, 13, 4) ** rng.integers(1, 3)
        blocks.append(block.tobytes())
    for block in blocks:
        image.save(path, exif=block)
        assert sorted(Image.open(BytesIO(reencode_photo(path, "jpeg")[0])).size) == [21, 35]
        assert get_preview_media_type(path) in (None, f"image/{suffix.replace('jpg', 'jpeg')}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_tag_is_reported_and_other_tags_are_preserved(tmp_path, suffix):
    block, path = bytearray(build_camera_exif()), tmp_path / f"a.{suffix}"
    value_offset = block.index(struct.pack(">HHI", Base.XResolution, 5, 1)) + 8  # tag, type RATIONAL, count
    block[value_offset : value_offset + 4] = struct.pack(">I", 60_000)  # beyond the end of the block
    Image.fromarray(generate_noise(3)).save(path, exif=bytes(block))
    with capture_messages() as messages:
        result = Image.open(BytesIO(reencode_photo(path, "jpeg")[0]))
    assert result.size == (21, 35) and result.getexif()[Base.Model] == "Body"
    assert "XResolution" in "".join(messages)


def test_embedded_workflow_and_oversized_tags_are_dropped(tmp_path):
    exif = Image.Exif()
    exif.update({Base.Make: "workflow:{}", Base.ImageDescription: "a" * 70_000, Base.Artist: "Studio"})
    Image.fromarray(generate_noise(3)).save(tmp_path / "a.webp", exif=exif)
    assert dict(Image.open(BytesIO(reencode_photo(tmp_path / "a.webp", "jpeg")[0])).getexif()) == {
        Base.Artist: "Studio"
    }


def test_jpeg_quality_and_transparency_handling():
    image, source = torch.from_numpy(generate_noise(4)) / 255, SourceMetadata("a.jpg", format="JPEG")
    data, suffix = encode_image(image[..., :3], source, "auto", {})
    assert (
        suffix == ".jpg" and np.abs(np.asarray(Image.open(BytesIO(data)), int) - generate_noise(4)[..., :3]).mean() < 4
    )
    assert encode_image(image, source, "auto", {})[1] == ".png"
    with capture_messages() as messages:
        assert np.asarray(Image.open(BytesIO(encode_image(image * 0, source, "jpeg", {})[0]))).min() == 255
    assert "composited on white" in messages[0]


EDITOR_COPY_NAME = "clipspace-painted-masked-7.png"


def simulate_mask_editor(directory, photo, transpose=None, stroke=(0, 0, 0, 0)):
    """Write the files that the mask editor would save, and return the painted mask."""
    view = Image.open(BytesIO(render_preview(directory / photo, "rgb")))
    view = (view if transpose is None else view.transpose(transpose)).convert("RGBA")
    layer = Image.new("RGBA", view.size)
    layer.paste(stroke, (10, 10, 14, 14))
    layer.save(directory / "clipspace-paint-7.png")
    alpha = Image.open(BytesIO(render_preview(directory / photo, "a"))).getchannel("A").resize(view.size)
    alpha.paste(0, (2, 3, 8, 9))
    view.alpha_composite(layer)
    view.putalpha(alpha)
    view.save(directory / EDITOR_COPY_NAME)
    return torch.tensor(np.asarray(alpha) == 0).float()[None]


@pytest.fixture
def roots(tmp_path):
    write_16bit_png(tmp_path / "a.png", generate_noise(4, np.uint16), eXIf=build_orientation_exif(6).tobytes()[6:])
    return RootDirectories(tmp_path, tmp_path, tmp_path)


def test_transparency_is_not_a_mask_and_is_preserved_by_mask_editor(roots):
    photo, unpainted = load_photo_and_mask(roots, "a.png")
    assert unpainted.shape == (1, 35, 21) and not unpainted.any() and not get_preview_media_type(roots.input / "a.png")
    expected = simulate_mask_editor(roots.input, "a.png")
    painted, mask = load_photo_and_mask(roots, f"{EDITOR_COPY_NAME} [input]", "a.png")
    assert torch.equal(mask, expected) and mask.sum() == 36
    assert np.array_equal(painted.pixels, photo.pixels) and painted.source == photo.source


def test_mask_editor_rotation_and_strokes_apply_to_original(roots):
    expected = np.rot90(read_photo(roots.input / "a.png").pixels).copy()
    expected[10:14, 10:14] = 65535, 0, 0, 65535
    simulate_mask_editor(roots.input, "a.png", Image.Transpose.ROTATE_90, stroke=(255, 0, 0, 255))
    assert np.array_equal(load_photo_and_mask(roots, EDITOR_COPY_NAME, "a.png")[0].pixels, expected)


@pytest.mark.parametrize("painted_on", ["", "missing.png", "other.png"])
def test_editor_copy_is_used_when_original_is_missing_or_different(roots, painted_on):
    Image.fromarray(generate_noise(3, seed=1)).save(roots.input / "other.png")
    expected = simulate_mask_editor(roots.input, "a.png")
    with capture_messages() as messages:
        photo, mask = load_photo_and_mask(roots, EDITOR_COPY_NAME, painted_on)
    assert np.array_equal(photo.pixels, Image.open(roots.input / EDITOR_COPY_NAME).convert("RGB")) and torch.equal(
        mask, expected
    )
    assert "the mask editor's copy is used" in messages[0]
