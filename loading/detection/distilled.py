"""Detection of the schedule of a distilled LoRA or merged model, whichever node loaded it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher

from ...core.distilled import find_schedule, find_specific_directory, find_speed_keyword, join_words
from ...core.file_names import Confidence, NameRule, get_titles, match_name_rules, split_path
from ...core.sigmas import Schedule
from ...core.variants import SamplingConfig, Variant
from ...model_patches.attach import get_sampling_config
from ...models import ARCHITECTURES, VARIANTS
from ...utils.messages import log_info, log_warning
from .third_party_loras import count_applications, find_third_party_loras, get_lora_metadata, get_lora_strength


class DistillationInfo(NamedTuple):
    """The distilled schedule that a file's name and metadata titles imply."""

    schedule: Schedule | None = None
    warning: str | None = None
    base_variants: frozenset[str] = frozenset()  # the variants that a distilled LoRA may be for; empty if unknown

    def resolve_schedule(self) -> Schedule | None:
        if self.warning:
            log_warning(self.warning)
        return self.schedule


def detect_distillation(
    variant: Variant, relative_path: str, metadata: Mapping[str, str], is_lora: bool
) -> DistillationInfo:
    """Detect a distilled schedule from a file's name and metadata titles.

    A match in a parent directory usually only warns, because that directory may also hold other files.
    """
    name_rules, (directories, name) = ARCHITECTURES[variant.family].file_name_rules, split_path(relative_path)
    if is_lora:  # a model's name also selects its variant, so `detect_sampling_config` resolves it
        name = find_specific_directory(name_rules, relative_path, is_lora) or name

    def find_named_schedule(*names: str) -> tuple[Schedule, str | None] | None:
        match = find_schedule(name_rules, names, is_lora)
        repeats_variant = match and variant.is_distilled and match[0].steps in (None, variant.schedule.steps)
        return None if match and repeats_variant and (is_lora or not match[1]) else match

    if match := find_named_schedule(name, *get_titles(metadata)):
        schedule, source = match
        steps = f"{schedule.steps} steps" if schedule.steps else "the steps that you set"
        unknown_sigmas_warning = (
            f"{name or 'This'} is a few-step model whose author's sigmas are unknown. It runs for {steps} at CFG 1. "
            "If its page gives sigmas, connect them to the sampler."
        )
        distilled_name = next(filter(find_named_schedule, (name, *get_titles(metadata))), name)
        return DistillationInfo(
            schedule, None if source else unknown_sigmas_warning, _detect_base_variants(name_rules, distilled_name)
        )
    if directory := next(filter(find_named_schedule, reversed(directories)), None):
        evidence, hint = f"its directory, {directory}", "add the directory's name to the file name"
    elif not variant.is_distilled and (word := find_speed_keyword(name_rules, name, is_lora)):
        evidence, hint = f'the word "{word}"', 'add its steps to its name, as in "_8steps"'
    else:
        return DistillationInfo()
    return DistillationInfo(
        None, f"{name} may be a few-step model, by {evidence}, but is not run as one. If it is one, {hint}."
    )


def _detect_base_variants(name_rules: Sequence[NameRule], lora_name: str) -> frozenset[str]:
    """Return the variants that a distilled LoRA's name allows as its base model, or none if the name does not say."""
    evidence = match_name_rules(name_rules, lora_name, Confidence.EXPLICIT, "its name")
    allowed = frozenset(VARIANTS).intersection(*(item.variants for item in evidence))
    literal_match = max((name for name in VARIANTS if join_words(name) in join_words(lora_name)), key=len, default=None)
    candidates = {literal_match} if literal_match in allowed else allowed if evidence else set()
    # In a LoRA's name, "turbo" may describe the result as well as the base model.
    return frozenset(name for name in candidates if not VARIANTS[name].is_distilled)


def apply_lora_schedule(
    sampling_config: SamplingConfig, relative_path: str, distillation: DistillationInfo
) -> SamplingConfig:
    """Return `sampling_config` with the distilled schedule of the LoRA at `relative_path`, if it has one."""
    if (schedule := distillation.resolve_schedule()) is None:
        return sampling_config
    name = split_path(relative_path)[1]
    if distillation.base_variants and sampling_config.variant.name not in distillation.base_variants:
        log_warning(
            f"By its name, {name} is a distilled LoRA for {' or '.join(sorted(distillation.base_variants))}, "
            f"and this model is {sampling_config.variant.name}. That can degrade the image. "
            "Select a LoRA that was trained for this model."
        )
    if sampling_config.distilled == schedule:
        log_warning(
            f"The model is already {sampling_config}, so with {name} it is distilled twice, and the updates add up. "
            "Remove one distilled LoRA."
        )
    elif sampling_config.distilled is not None:
        log_warning(f"The model is already {sampling_config}. The schedule of {name} replaces that schedule.")
    sampling_config = replace(sampling_config, distilled=schedule)
    log_info(str(sampling_config))
    return sampling_config


def resolve_sampling_config(model: ModelPatcher) -> SamplingConfig:
    """Return the sampling config of `model`, including distilled LoRAs applied by third-party nodes.

    Those nodes attach no metadata, so this reads the prompt graph. Call it once per node, and pass the result on.
    """
    sampling_config = get_sampling_config(model)
    distillations = {
        name: detect_distillation(sampling_config.variant, name, get_lora_metadata(name), is_lora=True)
        for name in find_third_party_loras(model)
    }
    strengths = {name: get_lora_strength(name, model) for name in distillations if any(distillations[name])}
    for name in sorted(strengths, key=strengths.__getitem__):  # the strongest is applied last, and takes precedence
        if strengths[name] > 0:
            recorded_count = sampling_config.loras.count(name.replace("\\", "/"))  # already in the config
            patch_count = count_applications(name, model)
            for _ in range(patch_count - recorded_count if patch_count else 1):  # a bypass loader leaves no patches
                sampling_config = apply_lora_schedule(sampling_config, name, distillations[name])
    return sampling_config
