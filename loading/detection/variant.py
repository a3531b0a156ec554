"""Detection of a model's variant and schedule from its tensors, metadata and file name."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ...core.distilled import find_specific_directory
from ...core.file_names import (
    Confidence,
    Evidence,
    NameRule,
    collect_name_evidence,
    get_titles,
    match_name_rules,
    match_official_name,
    resolve_variant,
    split_path,
)
from ...core.variants import Family, SamplingConfig, Variant
from ...models import ARCHITECTURES
from ...utils.checkpoint import Checkpoint
from ...utils.json_config import parse_json_metadata
from ...utils.messages import log_info
from ..checkpoint import MAX_METADATA_LENGTH
from ..saving import read_distilled_marker, read_variant_markers
from ..split import extract_component
from .components import MODEL
from .distilled import detect_distillation
from .upstream_files import find_saved_model_sources

_BASE_MODEL_KEYS = ("modelspec.architecture", "ss_base_model_version", "ss_sd_model_name", "base_model")


def detect_sampling_config(
    family: Family, choice: str, file: Checkpoint, relative_path: str | None, extra_evidence: Iterable[Evidence] = ()
) -> SamplingConfig:
    """Detect a model's variant and schedule. `relative_path` is its name in a loader's list, or None if unknown."""
    architecture = ARCHITECTURES[family]
    is_distilled_choice = any(variant.name == choice and variant.is_distilled for variant in architecture.variants)
    directory = find_specific_directory(architecture.file_name_rules, relative_path or "", is_lora=False)
    if directory and not is_distilled_choice:
        log_info(f"{file.name} is identified by its directory, {directory}, which is more specific than its name")
        relative_path = directory
    variant = _detect_variant(family, choice, file, relative_path, extra_evidence)
    distillation = detect_distillation(variant, relative_path or "", file.metadata, is_lora=False)
    return SamplingConfig(
        variant, variant.schedule, read_distilled_marker(file, variant) or distillation.resolve_schedule()
    )


def _detect_variant(
    family: Family, choice: str, file: Checkpoint, relative_path: str | None, extra_evidence: Iterable[Evidence]
) -> Variant:
    architecture = ARCHITECTURES[family]
    variants = {variant.name: variant for variant in architecture.variants}
    if choice not in ("auto", *variants):
        raise ValueError(
            f"{file.name} is a {family.name} model, not {choice}. Set variant to one of: {', '.join(variants)}."
        )
    evidence = [
        *extra_evidence,
        *architecture.find_variant_evidence(
            replace(file, tensors=file.tensors | extract_component(file, MODEL).tensors)
        ),
        *(
            Evidence(Confidence.STORED, frozenset([name]), "its saved variant marker")
            for name in read_variant_markers(file)
        ),
        *collect_name_evidence(
            architecture.file_name_rules, list(variants), relative_path or "", get_titles(file.metadata)
        ),
        *_iter_base_model_evidence(architecture.file_name_rules, list(variants), file.metadata),
    ]
    if choice == "auto":
        choice, reason = resolve_variant(
            file.name, list(variants), evidence, architecture.default_variant if relative_path else None
        )
        log_info(f"{choice} is chosen {reason}")
        return variants[choice]
    with suppress(ValueError):
        detected = resolve_variant(
            file.name, list(variants), [item for item in evidence if item.confidence >= Confidence.EXPLICIT]
        )
        if detected.variant != choice:
            log_info(f"variant is set to {choice}. auto would choose {detected.variant} {detected.reason}")
    return variants[choice]


def _iter_base_model_evidence(
    name_rules: Sequence[NameRule], variants: Sequence[str], metadata: dict[str, str]
) -> Iterator[Evidence]:
    for key in _BASE_MODEL_KEYS:  # trainers may record only the family, so an official name is no evidence
        name = re.split(r"[/\\]", metadata.get(key, "")[-255:])[-1]
        yield from match_name_rules(name_rules, name, Confidence.INHERITED, "the model it was trained from")
    for source in find_saved_model_sources(parse_json_metadata(metadata, "prompt", MAX_METADATA_LENGTH)):
        name, description = split_path(source)[1], "the files it was made from"
        yield from match_name_rules(name_rules, name, Confidence.INHERITED, description)
        yield from match_official_name(variants, name, Confidence.INHERITED, description)
