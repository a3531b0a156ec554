"""The inputs of one forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .attention_guidance import NO_ATTENTION_GUIDANCE, AttentionGuidance


@dataclass(frozen=True, eq=False)
class Condition:
    """A prompt and its references. Equal conditions are one object within a run, so its identity is a cache key."""

    text: Tensor
    references: tuple[Tensor, ...] = ()
    text_mask: Tensor | None = None  # 0 for padding
    slots: tuple[int, ...] = ()  # the text index of each reference, if references are spliced into the text
    reference_method: str | None = None  # how references are positioned, if a built-in node sets it
    attention_guidance: AttentionGuidance = NO_ATTENTION_GUIDANCE


class ControlInput(NamedTuple):
    """The inputs of a ControlNet that is active in this forward pass."""

    file: str
    strength: float
    hint: Tensor  # the latent's shape, except for the channel count
    text: Tensor | None = None  # the positive prompt, for a ControlNet that uses it in every CFG branch


class ForwardInputs(NamedTuple):
    x: Tensor
    timestep: Tensor
    scalar_timestep: float | None  # None if the timestep differs between batch elements
    condition: Condition
    controls: tuple[ControlInput, ...] = ()
    residuals: tuple[Tensor | None, ...] = ()  # one per block, from a built-in ControlNet
