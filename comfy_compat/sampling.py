"""Helpers for ComfyUI's samplers and guiders."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.sample
import comfy.sampler_helpers
import comfy.samplers
import comfy.utils
import latent_preview
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider
from torch import Tensor

from .types import Cond, Options

CFG_FUNCTION = "sampler_cfg_function"
UNCOND_MODEL_ATTRIBUTE = "uncond_model_patcher"  # DualModelGuider's model for the negative branch

Callback = Callable[[int, Tensor, Tensor, int], object]  # (step, denoised, x, total_steps)


class SamplerCall(NamedTuple):
    """The arguments of a guider's `outer_sample`, in order."""

    noise: Tensor
    samples: Tensor
    sampler: object
    sigmas: Tensor
    denoise_mask: Tensor | None = None
    callback: Callback | None = None
    disable_pbar: bool = False
    seed: int | None = None

    @classmethod
    def from_arguments(cls, *args: Any, **kwargs: Any) -> "SamplerCall":
        return cls(*args, **{name: value for name, value in kwargs.items() if name in cls._fields})


def sample_euler(
    model: ModelPatcher,
    conditionings: tuple[Any, Any],
    scale: float,
    noise: Tensor,
    latent: dict[str, Any],
    sigmas: Tensor,
    seed: int,
    defaults: Options,
) -> Tensor:
    """Run Euler sampling with previews and progress. `defaults` are model options that the model's own override."""
    guider = CFGGuider(model)
    guider.set_conds(*conditionings)
    guider.set_cfg(scale)
    guider.model_options = defaults | guider.model_options
    return guider.sample(
        noise,
        latent["samples"],
        comfy.samplers.sampler_object("euler"),
        sigmas.float(),
        denoise_mask=latent.get("noise_mask"),
        callback=latent_preview.prepare_callback(model, len(sigmas) - 1),
        disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
        seed=seed,
    )


def compute_simple_sigmas(model: ModelPatcher, steps: int) -> Tensor:
    return comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)


def overrides_predict_noise(guider: CFGGuider) -> bool:
    """Return True if `guider` combines its branches itself, and so may ignore the model's CFG function."""
    return type(guider).predict_noise is not CFGGuider.predict_noise


def estimate_working_bytes(model: ModelPatcher, shape: Sequence[int], conds: dict[str, list[Cond]]) -> float:
    return comfy.sampler_helpers.estimate_memory(model, shape, conds)[1]


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Temporarily set attribute `name` of `target` to `value`, for settings that no argument exposes."""
    original_attributes = vars(target).copy()
    setattr(target, name, value)
    try:
        yield
    finally:
        if name in original_attributes:
            setattr(target, name, original_attributes[name])
        else:
            delattr(target, name)
