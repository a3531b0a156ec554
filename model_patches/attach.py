"""Attach a `ModelConfig` and Plumbline's sampling wrappers to a MODEL."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..conditioning.model_config import ModelConfig, attach_model_config, find_model_config, get_model_config
from ..core.variants import SamplingConfig
from .forward import wrap_apply_model
from .session import WRAPPER_KEY
from .wrappers import replace_initial_noise, sample_with_unmerged_loras, wrap_outer_sample, wrap_predict_noise

DEVICE_WRAPPER_KEY = "plumbline_where"  # the wrapper that prepares the model on its device; Parallel replaces it


def attach_sampling_config(model: ModelPatcher, sampling_config: SamplingConfig) -> ModelPatcher:
    """Return a clone of `model` with `sampling_config` and Plumbline's wrappers. Existing wrappers are not replaced."""
    model = attach_model_config(
        model, replace(find_model_config(model) or ModelConfig(sampling_config), sampling_config=sampling_config)
    )
    for wrapper_type, key, wrapper in (
        (WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, wrap_outer_sample),
        (WrappersMP.OUTER_SAMPLE, DEVICE_WRAPPER_KEY, sample_with_unmerged_loras),
        (WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY, replace_initial_noise),
        (WrappersMP.PREDICT_NOISE, WRAPPER_KEY, wrap_predict_noise),
        (WrappersMP.APPLY_MODEL, WRAPPER_KEY, wrap_apply_model),
    ):
        model.wrappers.setdefault(wrapper_type, {}).setdefault(key, [wrapper])
    return model


def get_sampling_config(model: ModelPatcher) -> SamplingConfig:
    return get_model_config(model).sampling_config
