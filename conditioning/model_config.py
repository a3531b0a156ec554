"""The settings that Plumbline's nodes attach to a MODEL, which both Encode and the sampler read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ..comfy_compat.sampling import SamplerCall
from ..core.hints import get_controlled_steps
from ..core.nag import NagConfig
from ..core.tiling import TileGrid, TilingConfig
from ..core.variants import SamplingConfig
from ..models.common.job import ScheduledControl
from ..utils.messages import log_info, log_warning
from .control_hint import ControlImages

CONFIG_ATTACHMENT = "plumbline_config"


@dataclass(frozen=True, eq=False)
class ControlRequest:
    """The inputs of one Plumbline ControlNet node."""

    path: Path
    images: ControlImages
    strength: float
    start: float
    end: float

    def to_scheduled_control(self, steps: int) -> ScheduledControl:
        active = get_controlled_steps(steps, self.start, self.end) if self.strength else []
        if active and len(active) < steps:
            log_info(f"{self.path.name} controls steps {active[0] + 1} to {active[-1] + 1} of {steps}")
        elif self.strength and not active:
            log_warning(f"start_percent and end_percent are equal, so {self.path.name} is unused.")
        return ScheduledControl(str(self.path), self.strength, tuple(active))


@dataclass(frozen=True, eq=False)
class ModelConfig:
    sampling_config: SamplingConfig
    control_requests: tuple[ControlRequest, ...] = ()
    nag: NagConfig | None = None
    tiling: TilingConfig | None = None
    sample_tiles: Callable[[WrapperExecutor, TileGrid, SamplerCall], Tensor] | None = None  # set with `tiling`


def find_model_config(model: ModelPatcher) -> ModelConfig | None:
    """Return the config of `model`, or None if it is a built-in or third-party model."""
    return model.get_attachment(CONFIG_ATTACHMENT)


def get_model_config(model: ModelPatcher) -> ModelConfig:
    """Return the config of `model`. Raise ValueError if it has none."""
    if (config := find_model_config(model)) is None:
        raise ValueError(
            "This MODEL did not come from a Plumbline loader. Use one, or pass it through Plumbline Patch Model."
        )
    return config


def attach_model_config(model: ModelPatcher, config: ModelConfig) -> ModelPatcher:
    """Return a clone of `model` that has `config`."""
    model = model.clone()
    model.set_attachments(CONFIG_ATTACHMENT, config)
    return model
