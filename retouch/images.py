"""Validation and channel conversion of grayscale, RGB and RGBA images in ComfyUI's layout."""

import torch
from torch import Tensor

from ..core.sizes import MAX_BATCH_PIXELS, Size
from .filters import FULL_INTERVAL, LEVEL, Interval, get_size, resample, smoothstep

OPAQUE_ALPHA = 0.98  # a VAE decodes opaque alpha as slightly less than 1


def get_image_size(images: Tensor, name: str) -> Size:
    """Validate the shape of the IMAGE input `name`, and return its size without reading any pixels."""
    if images.ndim not in (3, 4) or (images.ndim == 4 and images.shape[-1] > 4) or not images.numel():
        raise ValueError(f"{name} has the shape {tuple(images.shape)}. Connect a grayscale, RGB or RGBA image.")
    return get_size(images[0])


def check_batch_size(batch_size: int, image_size: Size) -> None:
    if batch_size > (max_count := max(1, MAX_BATCH_PIXELS // image_size.area)):
        raise ValueError(
            f"At most {max_count} results of {image_size} are made at once, not {batch_size}. Use a smaller batch."
        )


def to_color_batch(images: Tensor, name: str) -> Tensor:
    """Convert the IMAGE input `name` to an RGB or RGBA batch in fp32, on the CPU."""
    images = images[..., None] if images.ndim == 3 else images
    images = images.float().cpu()
    if not images.sum().isfinite():
        raise ValueError(f"{name} has NaN or infinite pixels. Generate it again, in bf16 or fp32 if it was in fp16.")
    return images if images.shape[-1] > 2 else images[..., [0, 0, 0, 1][: images.shape[-1] + 2]]


def has_alpha(image: Tensor) -> bool:
    return image.shape[-1] == 4


def is_transparent(image: Tensor) -> bool:
    """Return True if any pixel is transparent. Join Image with Alpha adds a fourth channel even to opaque images."""
    return has_alpha(image) and bool(image[..., 3].amin() < OPAQUE_ALPHA)


def ensure_alpha(image: Tensor) -> Tensor:
    return image if has_alpha(image) else torch.cat([image, torch.ones_like(image[..., :1])], dim=-1)


def compute_opaque_mask(image: Tensor) -> Tensor:
    return image[..., 3] > OPAQUE_ALPHA if has_alpha(image) else torch.ones(image.shape[:-1], dtype=torch.bool)


def premultiply_alpha(image: Tensor) -> Tensor:
    """Multiply RGB by alpha, so that the colors of transparent pixels have no effect."""
    if not has_alpha(image):
        return image
    return torch.cat([image[..., :3] * image[..., 3:], image[..., 3:]], dim=-1)


def unpremultiply_alpha(image: Tensor) -> Tensor:
    if not has_alpha(image):
        return image
    return torch.cat([image[..., :3] / image[..., 3:].clamp(min=1e-4), image[..., 3:]], dim=-1)


def resample_image(image: Tensor, size: Size, x: Interval = FULL_INTERVAL, y: Interval = FULL_INTERVAL) -> Tensor:
    """Resample `image` with premultiplied alpha, and clamp the filter's overshoot."""
    if not is_transparent(image):
        return resample(image, size, x, y).clamp_(0, 1)
    return unpremultiply_alpha(resample(premultiply_alpha(image), size, x, y)).clamp_(0, 1)


def to_grayscale(image: Tensor) -> Tensor:
    return image[..., :3].mean(-1)


def compute_clipping(image: Tensor) -> Tensor:
    """Return, per color channel, 1 where the value is clipped at black or white, and 0 between them."""
    return smoothstep(((image[..., :3] - 0.5).abs() - 0.5 + 5 * LEVEL) / (3 * LEVEL))
