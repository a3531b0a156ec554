"""Loading of a diffusers pipeline directory. Only JSON and safetensors files are read; no code in it runs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.file_names import Confidence, Evidence
from ..core.variants import SamplingConfig, Variant
from ..models import ARCHITECTURES, VARIANTS
from ..utils.checkpoint import Checkpoint, Tensors
from ..utils.files import FileSignature, get_file_signature
from ..utils.json_config import JsonConfig, read_json_config
from .checkpoint import read_checkpoint
from .components import ComponentFile, PipelineComponents, load_components
from .detection.variant import detect_sampling_config
from .download import download_pipeline
from .model_files import get_relative_path, get_search_paths
from .scheduler_config import apply_pipeline_schedule, parse_fixed_sigmas, parse_scheduler_config

MODEL_INDEX_FILE = "model_index.json"
DOWNLOADS = {f"{hub_id} (download)": hub_id for variant in VARIANTS.values() for hub_id in variant.hub_ids}

_COMPONENTS = ("transformer", "text_encoder", "vae")
_MAX_DEPTH = 4  # covers a Hub cache's models--*/snapshots/*, and bounds symbolic link cycles

_download_signatures: dict[Path, list[FileSignature]] = {}


def list_local_pipelines() -> dict[str, Path]:
    pipelines: dict[str, Path] = {}
    for root in get_search_paths("diffusers"):
        for directory, subdirectories, files in os.walk(root, followlinks=True):
            relative = Path(directory).relative_to(root)
            if MODEL_INDEX_FILE in files:
                pipelines.setdefault(relative.as_posix(), Path(directory))
            stop = MODEL_INDEX_FILE in files or len(relative.parts) >= _MAX_DEPTH
            subdirectories[:] = [] if stop else [name for name in subdirectories if not name.startswith(".")]
    return dict(sorted(pipelines.items()))


def find_pipeline(name: str) -> Path:
    local, hub_id = list_local_pipelines(), DOWNLOADS.get(name)
    if directory := local.get(hub_id or name):
        return directory
    if hub_id is None:
        raise FileNotFoundError(f"There is no pipeline '{name}' in models/diffusers. Choose one from the list.")
    directory = download_pipeline(hub_id, get_search_paths("diffusers")[0] / hub_id)
    _download_signatures[directory] = _get_file_signatures(directory)
    return directory


def get_pipeline_file_signatures(name: str | None) -> list[FileSignature]:
    """Return a pipeline's file signatures. A fresh download has none, as before it, so that it is not loaded twice."""
    directories = [
        directory
        for pipeline_name, directory in list_local_pipelines().items()
        if name is None or pipeline_name == DOWNLOADS.get(name, name)
    ]
    signatures = {directory: _get_file_signatures(directory) for directory in directories}
    return [
        signature
        for directory, current in signatures.items()
        if current != _download_signatures.get(directory)
        for signature in current
    ]


def _get_file_signatures(directory: Path) -> list[FileSignature]:
    component_files = (path for name in (*_COMPONENTS, "scheduler") for path in sorted((directory / name).glob("*")))
    return [
        get_file_signature(path)
        for path in (directory / MODEL_INDEX_FILE, *component_files)
        if path.suffix in (".json", ".safetensors")
    ]


def load_pipeline(
    directory: Path, dtype: str = "auto", variant: str = "auto", text_dtype: str = "auto"
) -> PipelineComponents:
    # Validate the pipeline class before reading any weights.
    _get_pipeline_variants(directory, read_json_config(directory / MODEL_INDEX_FILE))
    sources = [ComponentFile(directory / name, read_checkpoint(directory / name)) for name in _COMPONENTS]
    return load_components(
        read_sampling_config(directory, variant, sources[0].file.tensors), sources, dtype, text_dtype
    )


def read_sampling_config(directory: Path, choice: str = "auto", transformer: Tensors | None = None) -> SamplingConfig:
    index = read_json_config(directory / MODEL_INDEX_FILE)
    variants, sigmas = _get_pipeline_variants(directory, index), parse_fixed_sigmas(index)
    scheduler = parse_scheduler_config(
        read_json_config(directory / "scheduler" / "scheduler_config.json"), directory.name
    )
    file = Checkpoint(
        directory.name, transformer or {}, config=read_json_config(directory / "transformer" / "config.json")
    )
    evidence = _iter_config_evidence(variants, scheduler, bool(sigmas))
    sampling_config = detect_sampling_config(variants[0].family, choice, file, get_relative_path(directory), evidence)
    return apply_pipeline_schedule(sampling_config, scheduler, sigmas)


def _get_pipeline_variants(directory: Path, index: JsonConfig) -> list[Variant]:
    """Return the variants of the pipeline class in `index`. Raise if there are none, or a component is missing."""
    variants = [variant for variant in VARIANTS.values() if variant.pipeline == index.get("_class_name")]
    if not variants:
        raise ValueError(
            f"{directory.name} is a {index.get('_class_name')}. Choose a directory of one of: "
            f"{', '.join(sorted({variant.pipeline for variant in VARIANTS.values()}))}."
        )
    if missing := [name for name in (*_COMPONENTS, "scheduler") if not (directory / name).is_dir()]:
        raise FileNotFoundError(
            f"{directory.name} has no {' or '.join(missing)} directory. Download the whole pipeline."
        )
    return variants


def _iter_config_evidence(
    variants: list[Variant], scheduler: dict[str, Any], has_fixed_sigmas: bool
) -> Iterator[Evidence]:
    family_variants = ARCHITECTURES[variants[0].family].variants
    by_sigmas = (variant for variant in family_variants if bool(variant.schedule.fixed_sigmas) == has_fixed_sigmas)
    by_shift = (variant for variant in family_variants if variant.schedule.scheduler.get("shift") == scheduler["shift"])
    for confidence, candidates, description in (
        (Confidence.STORED, variants, "its config"),
        (Confidence.STORED, by_sigmas, "its config"),
        (Confidence.LIKELY, () if scheduler["use_dynamic_shifting"] else by_shift, "its shift"),  # users edit it
    ):
        yield Evidence(confidence, frozenset(variant.name for variant in candidates), description)
