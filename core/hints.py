"""ControlNet hint formats, and the range of steps in which a ControlNet is active."""

import math
from typing import Literal, NamedTuple

HintPart = Literal["image", "kept", "masked"]


class HintFormat(NamedTuple):
    """The channel layout of a hint: `parts` are concatenated along the channels, and a missing part is all zeros.

    "image" is the control image's latent, "masked" is the latent of the image to inpaint, and "kept" is 1 outside the
    mask.
    """

    parts: tuple[HintPart, ...]
    fill: float = 0.5  # the gray level of the masked pixels


CONTROL_FORMAT = HintFormat(("image",))
CONTROL_INPAINT_FORMAT = HintFormat(("image", "kept", "masked"))


_EPSILON = 1e-9  # the front end's widgets give values such as 0.30000000000000004


def count_initial_steps(fraction: float, steps: int) -> int:
    """Return the number of steps that begin within the first `fraction` of `steps`."""
    return math.ceil(fraction * steps - _EPSILON)


def get_controlled_steps(steps: int, start: float, end: float) -> list[int]:
    """Return the indices of the steps that lie entirely between the fractions `start` and `end`.

    This matches diffusers' `control_guidance_start` and `control_guidance_end`. A range that contains no whole step
    selects the step at its midpoint.
    """
    contained_steps = [
        step for step in range(steps) if step / steps >= start - _EPSILON and (step + 1) / steps <= end + _EPSILON
    ]
    return contained_steps or ([int((start + end) / 2 * steps)] if end - start > _EPSILON else [])
