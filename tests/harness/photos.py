"""Sample photos from scikit-image, and transforms that simulate an editing model's output."""

from importlib.resources import files

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

PHOTOS = ["astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png"]


def load_photo(name, size=None):
    image = Image.open(files("skimage") / "data" / name).convert("RGB")
    return torch.from_numpy(np.array(image.resize(size or image.size, Image.Resampling.LANCZOS))) / 255


def build_box_mask(image, left, top, right, bottom):
    """Return a rectangular mask. The coordinates are fractions of the sides of `image`."""
    height, width = image.shape[:2]
    mask = torch.zeros(height, width)
    mask[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = 1
    return mask


def dilate_mask(mask, radius):
    return torch.from_numpy(ndimage.maximum_filter(mask.numpy(), 2 * radius + 1))


def fill_mask(image, mask, color=(0.2, 0.7, 0.3)):
    return torch.lerp(image, torch.tensor(color).expand_as(image), mask[..., None])


def warp_image(image, scale_x=1, scale_y=1, shift_x=0, shift_y=0):
    """Scale about the center, then shift by fractions of the sides. Uses SciPy, to be independent of `resample`."""
    sides, scale = np.array(image.shape[:2]), np.array([scale_y, scale_x])
    center = (sides - 1) / 2
    offset = center - (center + sides * [shift_y, shift_x]) / scale
    planes = [
        ndimage.affine_transform(plane.numpy(), 1 / scale, offset, order=3, mode="nearest")
        for plane in image.unbind(-1)
    ]
    return torch.from_numpy(np.stack(planes, axis=-1)).clamp(0, 1)


def resize_image(image, size):
    planes = [Image.fromarray(plane.numpy()).resize(size, Image.Resampling.LANCZOS) for plane in image.unbind(-1)]
    return torch.from_numpy(np.stack(planes, axis=-1)).clamp(0, 1)


def add_color_cast(image, seed=0, noise=2 / 255):
    """Apply a random gain, offset and gamma per channel, add `noise`, and quantize to 8 bits."""
    generator = torch.Generator().manual_seed(seed)
    gain, offset, gamma = 2 * torch.rand(3, 3, generator=generator) - 1
    cast = image ** (1 + 0.06 * gamma) * (1 + 0.05 * gain) + 0.02 * offset
    return ((cast + noise * torch.randn(image.shape, generator=generator)).clamp(0, 1) * 255).round() / 255


def sample_transform(seed):
    """Return x and y scales and shifts within 3% of the identity."""
    return (np.random.default_rng(seed).uniform(-0.03, 0.03, 4) + np.array([1, 1, 0, 0])).tolist()


def draw_sign(image, text, height):
    """Draw `text` in dark letters on a light rectangle whose size depends only on `height`."""
    pil_image = Image.fromarray((image * 255).round().byte().numpy())
    draw, left, top = ImageDraw.Draw(pil_image), pil_image.width // 3, pil_image.height // 2
    draw.rectangle((left, top, left + 9 * height, top + 2 * height), fill=(230, 225, 210))
    draw.text((left + 5, top + 4), text, fill=(30, 30, 30), font=ImageFont.load_default(height))
    return torch.from_numpy(np.array(pil_image)) / 255


def render_label(lines, size):
    """Return a white image with evenly spaced `lines` of black text."""
    image, pitch = Image.new("RGB", size, "white"), size[1] / (len(lines) + 2)
    for line_number, line in enumerate(lines, 1):
        ImageDraw.Draw(image).text(
            (pitch, round(line_number * pitch)), line, "black", ImageFont.load_default(0.7 * pitch)
        )
    return torch.from_numpy(np.array(image)) / 255
