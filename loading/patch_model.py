"""Patch Model: attaches Plumbline's patches to a MODEL from another loader."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher

from ..comfy_compat.models import disable_builtin_kv_cache, get_diffusion_model, get_unet_config
from ..conditioning.model_config import find_model_config
from ..core.file_names import split_path
from ..core.variants import Family, SamplingConfig
from ..model_patches.attach import attach_sampling_config
from ..models import ARCHITECTURES
from ..utils.checkpoint import Checkpoint
from ..utils.files import FileSignature, get_file_signature
from ..utils.messages import log_info
from .checkpoint import read_header
from .detection.components import format_known_families
from .detection.upstream_files import find_upstream_model_file, list_upstream_model_files
from .detection.variant import detect_sampling_config
from .gguf import attach_gguf_source
from .model_files import find_file, get_relative_path
from .saving import MARKER_PREFIX, install_save_hook
from .source import get_source_path, reload_if_changed


def patch_model(model: ModelPatcher, variant: str = "auto") -> ModelPatcher:
    sampling_config: SamplingConfig | None = config.sampling_config if (config := find_model_config(model)) else None
    if sampling_config is None:
        model = attach_gguf_source(reload_if_changed(model), find_upstream_model_file())
        sampling_config = detect_sampling_config(_detect_family(model), variant, *_get_source_checkpoint(model))
    elif variant not in ("auto", sampling_config.variant.name):
        detected = detect_sampling_config(sampling_config.variant.family, variant, *_get_source_checkpoint(model))
        sampling_config = replace(
            detected, distilled=sampling_config.distilled or detected.distilled, loras=sampling_config.loras
        )
    log_info(str(sampling_config))
    model = attach_sampling_config(model, sampling_config)
    disable_builtin_kv_cache(model)
    install_save_hook(model)
    return model


def get_upstream_file_signatures() -> list[FileSignature]:
    """Return the signatures of the files that the executing node's model was loaded from."""
    paths = (
        find_file(directory, name)
        for name in list_upstream_model_files()
        for directory in ("diffusion_models", "checkpoints")
    )
    return [get_file_signature(path) for path in paths if path]


def _detect_family(model: ModelPatcher) -> Family:
    for family, architecture in ARCHITECTURES.items():
        if architecture.matches_unet_config(get_unet_config(model)):
            return family
    raise ValueError(
        f"This {type(model.model.model_config).__name__} model is not {format_known_families()}. "
        "Use it without Plumbline's nodes."
    )


def _get_source_checkpoint(model: ModelPatcher) -> tuple[Checkpoint, str | None]:
    """Return the loaded weights with their file's metadata and markers, and that file's relative path."""
    path, diffusion_model = get_source_path(model), get_diffusion_model(model)
    relative_path = get_relative_path(path) if path else find_upstream_model_file()
    file = (
        read_header(path) if path and path.is_file() else Checkpoint(split_path(relative_path or "This model")[1], {})
    )
    markers = {key: tensor for key, tensor in file.tensors.items() if key.startswith(MARKER_PREFIX)}
    return replace(
        file, tensors=dict(diffusion_model.named_parameters()) | dict(diffusion_model.named_buffers()) | markers
    ), relative_path
