"""Attention guidance inputs: token and reference weights, regions and a NAG negative. All tensors are on the CPU."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...core.nag import NagConfig


class GuidanceText(NamedTuple):
    """An additional prompt in the same forward pass: a region's prompt or the negative."""

    hidden_states: Tensor  # (1, tokens, width). With reference slots, only the tokens after the last slot.
    weights: tuple[float, ...] = ()  # for the leading tokens; the others have weight 1
    mask: Tensor | None = None  # a region's mask: 0 to 1 per target token. None for the negative.
    strength: float = 1
    lora_owner: int | None = None  # ID of the LoRA patches that apply only to this text and inside `mask`


@dataclass(frozen=True, eq=False)
class AttentionGuidance:
    weights: tuple[float, ...] = ()  # for the prompt's leading tokens
    reference_weights: tuple[float, ...] = ()
    texts: tuple[GuidanceText, ...] = ()  # the regions, followed by the negative if `nag` is set
    nag: NagConfig | None = None

    def __bool__(self) -> bool:
        return bool(self.texts or {*self.weights, *self.reference_weights} - {1})


NO_ATTENTION_GUIDANCE = AttentionGuidance()
