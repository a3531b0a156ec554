"""Loading from three single files, as in ComfyUI's templates, or from one all-in-one checkpoint."""

from pathlib import Path

from ..core.variants import SamplingConfig
from ..utils.checkpoint import Checkpoint
from .checkpoint import read_checkpoint
from .components import ComponentFile, PipelineComponents, load_components
from .detection.components import ENCODER, MODEL, VAE, require_component
from .detection.variant import detect_sampling_config
from .model_files import get_relative_path
from .split import extract_component, has_component
from .state_dict import reject_unsupported_quantization


def load_files(
    transformer: Path,
    encoder: Path,
    autoencoder: Path,
    variant: str = "auto",
    dtype: str = "auto",
    text_dtype: str = "auto",
) -> PipelineComponents:
    files = {path: read_checkpoint(path) for path in dict.fromkeys([transformer, encoder, autoencoder])}
    sampling_config = _detect_file_sampling_config(transformer, files[transformer], variant)
    sources = [ComponentFile(path, files[path]) for path in (transformer, encoder, autoencoder)]
    return load_components(sampling_config, sources, dtype, text_dtype)


def load_checkpoint(
    path: Path, variant: str = "auto", dtype: str = "auto", text_dtype: str = "auto"
) -> PipelineComponents:
    file = read_checkpoint(path)
    require_component(extract_component(file, MODEL), MODEL)
    if missing := [role for role in (ENCODER, VAE) if not has_component(file, role)]:
        raise ValueError(
            f"{file.name} contains a diffusion model, but no {' or '.join(missing)}. "
            "Move it to models/diffusion_models, and load it with Plumbline Load Files."
        )
    return load_components(
        _detect_file_sampling_config(path, file, variant), [ComponentFile(path, file)] * 3, dtype, text_dtype
    )


def _detect_file_sampling_config(path: Path, file: Checkpoint, choice: str) -> SamplingConfig:
    transformer = extract_component(file, MODEL)
    reject_unsupported_quantization(transformer)
    return detect_sampling_config(
        require_component(transformer, MODEL).families[0], choice, file, get_relative_path(path)
    )
