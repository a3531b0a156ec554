"""Validation of IMAGE inputs, shared by all nodes."""

from torch import Tensor


def check_image(image: Tensor, input_name: str) -> None:
    if image.ndim != 4 or image.shape[-1] not in (1, 3, 4):
        problem = f"has the shape {tuple(image.shape)}, and must be a batch of grayscale, RGB or RGBA images"
    elif not image.numel():
        problem = "is empty: it has no images, or no pixels"
    elif not all(extreme.isfinite() for extreme in image.aminmax()):
        problem = "has NaN or infinite values"
    else:
        return
    raise ValueError(f"{input_name} {problem}. Check the node that made it.")
