"""What a file's name alone implies, for converting workflows whose files need not be installed.

The loaders detect a family from its tensors, so only Convert needs the patterns here. Variants and distilled schedules
come from the families' file name rules.
"""

import re
from dataclasses import dataclass
from typing import Any

from ...core.distilled import find_specific_directory
from ...core.file_names import collect_name_evidence, resolve_variant, split_path
from ...core.variants import Family, Variant
from ...diagnostics.conflicting_nodes import TEMPLATE_SHIFTS
from ...models import ARCHITECTURES, FAMILIES, VARIANTS
from .distilled import detect_distillation


@dataclass(frozen=True)
class BuiltinUsage:
    """How workflows of built-in nodes name and run a family."""

    model_pattern: str
    text_encoder_pattern: str
    clip_types: tuple[str, ...] = ("qwen_image",)  # values of CLIPLoader's type
    template_shifts: tuple[float, ...] = TEMPLATE_SHIFTS
    template_samplers: tuple[str, ...] = ("euler",)
    has_qwen_encoder_nodes: bool = True  # the TextEncodeQwen* nodes apply this family's prompt template
    has_layers: bool = False
    edit_variants: tuple[tuple[str, str], ...] = ()  # (node type, the variant that it implies), most specific first


_QWEN25_VL = r"qwen.?2[._]?5.?vl"
_VAE_PATTERN = r"qwen.?image|^ae\b|z.?image"
_USAGES = {  # the first matching model_pattern decides
    "Qwen-Image 2.1": BuiltinUsage(r"qwen.?(image)?.?2[._ ]?1(?!\d)|qwen.*2[._ ]?1(?!\d).*turbo", r"qwen.?3.?vl.?8b"),
    "Qwen-Image-Layered": BuiltinUsage(r"qwen.*layered", _QWEN25_VL, template_shifts=(1.0,), has_layers=True),
    "Qwen-Image": BuiltinUsage(
        r"qwen.?image|qwen.*(edit|rapid|aio)|(qwen|edit).*25(09|11)|fire.?red",
        _QWEN25_VL,
        edit_variants=(
            ("FluxKontextMultiReferenceLatentMethod", "qwen-image-edit-2511"),
            ("TextEncodeQwenImageEdit", "qwen-image-edit"),
            ("TextEncodeQwenImageEditPlus", "qwen-image-edit-2509"),
        ),
    ),
    "Z-Image": BuiltinUsage(
        r"(?<![a-z])(z.?image|zi[tb](?![a-z]))",
        r"qwen.?3.?4b",
        clip_types=("lumina2", "qwen_image", "stable_diffusion"),
        template_samplers=("euler", "res_multistep"),
        has_qwen_encoder_nodes=False,
    ),
}


def describe_file(path: str) -> dict[str, Any]:
    """Return what `path`, as a loader lists it, implies if it is a diffusion model, a text encoder or a VAE.

    `families` and `variants` cover every candidate, since the rest of the workflow may decide among them.
    """
    name = split_path(path)[1]

    def matches_name(pattern: str) -> bool:
        return re.search(pattern, name, re.IGNORECASE) is not None

    return {
        "model_family": next((family for family, usage in _USAGES.items() if matches_name(usage.model_pattern)), None),
        "text_encoder_families": {  # in registry order, where a base family precedes those derived from it
            family: _USAGES[family].clip_types
            for family in FAMILIES
            if family in _USAGES and matches_name(_USAGES[family].text_encoder_pattern)
        },
        "is_supported_vae": matches_name(_VAE_PATTERN),
        "families": {family: _describe_family(FAMILIES[family], usage, path) for family, usage in _USAGES.items()},
        "variants": {variant.name: _describe_variant(variant, path) for variant in VARIANTS.values()},
    }


def _detect_variant(family: Family, path: str) -> str | None:
    """Return the variant that `path` names within `family`, or None if only the file's contents can decide."""
    architecture = ARCHITECTURES[family]
    variants = [variant.name for variant in architecture.variants]
    path = find_specific_directory(architecture.file_name_rules, path, is_lora=False) or path
    try:
        return resolve_variant(
            path,
            variants,
            collect_name_evidence(architecture.file_name_rules, variants, path, ()),
            architecture.default_variant,
        ).variant
    except ValueError:
        return None


def _describe_family(family: Family, usage: BuiltinUsage, path: str) -> dict[str, Any]:
    variant = _detect_variant(family, path)
    is_text_to_image = variant is not None and VARIANTS[variant].max_references == 0
    return {
        "variant": variant,
        "edit_variants": usage.edit_variants if is_text_to_image else (),
        "template_shifts": usage.template_shifts,
        "template_samplers": usage.template_samplers,
        "has_qwen_encoder_nodes": usage.has_qwen_encoder_nodes,
        "has_layers": usage.has_layers,
        "has_plain_cfg": family.cfg_rule.is_plain,
    }


def _describe_variant(variant: Variant, path: str) -> dict[str, Any]:
    # The same condition as in `detect_sampling_config`.
    if not variant.is_distilled or variant.name == _detect_variant(variant.family, path):
        path = find_specific_directory(ARCHITECTURES[variant.family].file_name_rules, path, is_lora=False) or path
    distilled_schedule = detect_distillation(variant, path, {}, is_lora=False).schedule
    schedule = distilled_schedule or variant.schedule
    return {
        "label": f"{variant.name}, {schedule.name}" if distilled_schedule else variant.name,
        "steps": schedule.steps,
        "cfg": schedule.cfg,
        "fixed_sigmas": None if distilled_schedule or not schedule.fixed_sigmas else [*schedule.fixed_sigmas, 0],
        "reference_method": variant.reference_method,
    }
