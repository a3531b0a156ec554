"""Validation of a pipeline's scheduler config. diffusers validates none of it, and fails far from the cause."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from ..core.variants import SamplingConfig
from ..utils.json_config import JsonConfig

_DEFAULTS = {  # of FlowMatchEulerDiscreteScheduler
    "num_train_timesteps": 1000,
    "shift": 1.0,
    "use_dynamic_shifting": False,
    "base_shift": 0.5,
    "max_shift": 1.15,
    "base_image_seq_len": 256,
    "max_image_seq_len": 4096,
    "invert_sigmas": False,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
}
_MAX_LOG_SHIFT = 10


def parse_scheduler_config(config: JsonConfig, pipeline_name: str) -> dict[str, Any]:
    if config.get("_class_name") != "FlowMatchEulerDiscreteScheduler" or config.get("stochastic_sampling", False):
        raise ValueError(
            f"{pipeline_name} does not use the plain FlowMatchEulerDiscreteScheduler that Plumbline samples with. "
            "Restore the official scheduler/scheduler_config.json."
        )
    scheduler: dict[str, Any] = {key: config.get(key, default) for key, default in _DEFAULTS.items()}
    has_shift_terminal = config.get("shift_terminal") is not False  # Qwen-Image-Layered sets it to false
    scheduler["shift_terminal"] = config.get("shift_terminal", 0.0) if has_shift_terminal else 0.0
    scheduler["time_shift_type"] = config.get("time_shift_type") or "exponential"
    for key, expected, valid in (
        ("num_train_timesteps", "above 0", scheduler["num_train_timesteps"] > 0),
        ("shift", "above 0", scheduler["shift"] > 0),
        ("base_shift", f"within {_MAX_LOG_SHIFT} of 0", abs(scheduler["base_shift"]) <= _MAX_LOG_SHIFT),
        ("max_shift", f"within {_MAX_LOG_SHIFT} of 0", abs(scheduler["max_shift"]) <= _MAX_LOG_SHIFT),
        (
            "max_image_seq_len",
            "above base_image_seq_len",
            scheduler["max_image_seq_len"] > scheduler["base_image_seq_len"],
        ),
        ("shift_terminal", "from 0 to below 1", 0 <= scheduler["shift_terminal"] < 1),
        ("time_shift_type", "exponential or linear", scheduler["time_shift_type"] in ("exponential", "linear")),
    ):
        if not valid:
            raise config.build_error(key, expected)
    return scheduler


def parse_fixed_sigmas(index: JsonConfig) -> tuple[float, ...]:
    """Return `sample_sigmas` from model_index.json, without the trailing 0 that users copy from ComfyUI."""
    sigmas = index.get("sample_sigmas", [1.0]) if index.get("sample_sigmas") else []
    sigmas = sigmas[:-1] if sigmas[-1:] == [0] else sigmas
    if any(not 1 >= earlier > later for earlier, later in pairwise([*sigmas, 0])):
        raise index.build_error("sample_sigmas", "strictly decreasing numbers from at most 1 toward 0")
    return tuple(sigmas)


def apply_pipeline_schedule(
    sampling_config: SamplingConfig, scheduler: dict[str, Any], fixed_sigmas: tuple[float, ...]
) -> SamplingConfig:
    """Return `sampling_config` with the pipeline's `scheduler` and `fixed_sigmas`.

    A distilled model whose scheduler config still equals its base model's keeps the schedule that its name implies.
    """
    official, distilled = sampling_config.official, sampling_config.distilled
    if fixed_sigmas:
        return SamplingConfig(
            sampling_config.variant,
            replace(official, scheduler=scheduler, fixed_sigmas=fixed_sigmas, steps=len(fixed_sigmas)),
        )
    if official.fixed_sigmas:
        return sampling_config
    if (
        distilled
        and not distilled.fixed_sigmas
        and any(scheduler[key] != value for key, value in official.scheduler.items())
    ):
        distilled = replace(distilled, scheduler=scheduler)
    return SamplingConfig(sampling_config.variant, replace(official, scheduler=scheduler), distilled)
