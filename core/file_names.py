"""File name parsing, and detection of a model's variant from evidence ranked by confidence."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from .sigmas import Schedule

_TITLE_KEYS = ("modelspec.title", "general.name", "model_name", "name", "title", "ss_output_name")
_MAX_NAME_LENGTH = 255  # the limit of common file systems; a title in metadata may be megabytes long
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=(?:[vV]|fp|FP|bf|BF)\d)")  # zImage, ZITv2
# Words for the storage format or a merged Lightning LoRA, which do not affect the variant.
_FORMAT_WORDS = re.compile(
    r"(?<!\S)(\d+ steps?( v [\d.]+)?|lightning|nv|mx|b?f|fp|int|fn|[aekmqsw]|\d{1,3}|0\d+|scaled|mixed|conv ?rot|"
    r"comfy( ?ui| ?org)?|copy|model|transformer|unet|dit)(?!\S)"
)
# Default file and directory names of diffusers, PEFT and the Hub's cache. The parent directory then names the model.
_GENERIC_NAME = re.compile(
    r"(pytorch.lora.weights|adapter.model|diffusion.pytorch.model).*|[0-9a-f]{40}|"
    r"(loras?|adapters?|(diffusion.)?models?|transformer|split.files|snapshots)( ?\(\d+\))?(\.\w+)?",
    re.IGNORECASE,
)
# A name with only these words, such as `peft_v0.3`, is appended to its directory's name.
_VERSION_WORD = re.compile(r"peft|lora|v|r|rank|\d+\.[\d.]+")


@dataclass(frozen=True)
class NameRule:
    """A file name pattern of a family, and the variants or schedule that it implies.

    Each matching rule narrows a model's candidate variants. The first matching rule with a schedule sets the schedule.
    """

    pattern: str  # a regular expression, searched in the result of `normalize_name`
    schedule: Schedule | None = None  # if its sigmas are evenly spaced, a step count in the name overrides its own
    source: str | None = None  # the origin of the sigmas, or None if they are unknown and the schedule's are assumed
    variants: tuple[str, ...] = ()  # the candidate variants of a matching model
    is_ambiguous: bool = False  # an ordinary LoRA may match too, as a thunderstorm style matches "lightning"
    matches_any_steps: bool = False  # also match any name that contains a step count
    lora_only: bool = False  # in a model's name, the same pattern identifies a variant


class Confidence(IntEnum):
    """The rank of an item of evidence. A lower rank never overrides a higher one."""

    HINT = 1  # used only if no other evidence decides
    INHERITED = 2  # metadata inherited from the files that this one was derived from
    LIKELY = 3  # an official file name, a directory name, or weight statistics
    EXPLICIT = 4  # a keyword in the file's name or title
    STORED = 5  # a marker tensor, or a config


class Evidence(NamedTuple):
    confidence: Confidence
    variants: frozenset[str]  # the candidates that are consistent with this evidence
    source: str  # for messages, such as "its name"


class DetectedVariant(NamedTuple):
    variant: str
    reason: str


def split_camel_case(name: str) -> str:
    """Return `name` in lower case without its extension, with a space at each camelCase or version boundary."""
    name = re.sub(r"(?i)\.(safetensors|sft|gguf)$", "", unicodedata.normalize("NFKC", name[:_MAX_NAME_LENGTH]))
    return _WORD_BREAK.sub(" ", name.replace("LoRA", "Lora")).lower()


def normalize_name(name: str) -> str:
    """Return `name` as separate words and numbers: `moodyMix_zitV7.1.safetensors` becomes `moody mix zit v 7.1`."""
    return " ".join(re.findall(r"\d+(?:\.\d+)*|[a-z]+|[^\W\da-z_]+", split_camel_case(name)))


def get_significant_words(name: str) -> list[str]:
    """Return the words of `name` that do not describe the storage format."""
    return _FORMAT_WORDS.sub("", normalize_name(name)).split()


def split_path(path: str) -> tuple[list[str], str]:
    """Split a loader's relative `path` into directories and a name. A generic name is replaced by its directory's."""
    *directories, name = (
        re.sub(r"^models--.*--", "", part) for part in re.split(r"[/\\]", path[-4 * _MAX_NAME_LENGTH :])
    )
    while directories and _GENERIC_NAME.fullmatch(name):
        name = directories.pop()
    if (
        directories
        and all(map(_VERSION_WORD.fullmatch, get_significant_words(name)))
        and "lightning" not in normalize_name(name)
    ):
        directories, parent_name = split_path("/".join(directories))
        name = f"{parent_name}/{name}"
    return directories, name


def get_titles(metadata: Mapping[str, str]) -> list[str]:
    return [metadata[key] for key in _TITLE_KEYS if key in metadata]


def match_name_rules(rules: Sequence[NameRule], name: str, confidence: Confidence, source: str) -> list[Evidence]:
    """Return evidence for each rule that matches `name` and lists variants."""
    text = normalize_name(name)
    matching_rules = (rule for rule in rules if rule.variants and re.search(rule.pattern, text))
    return [Evidence(confidence, frozenset(rule.variants), source) for rule in matching_rules]


def match_official_name(variants: Iterable[str], name: str, confidence: Confidence, source: str) -> list[Evidence]:
    """Return evidence for each variant whose name equals `name` apart from format words, as in `z_image_bf16`."""
    joined_name = "".join(get_significant_words(name))
    return [
        Evidence(confidence, frozenset([variant]), source)
        for variant in variants
        if "".join(get_significant_words(variant)) == joined_name
    ]


def collect_name_evidence(
    rules: Sequence[NameRule], variants: Sequence[str], path: str, titles: Iterable[str]
) -> list[Evidence]:
    """Return the evidence from the file name and directories of `path`, and from the metadata's `titles`."""
    directories, name = split_path(path)
    evidence = match_name_rules(rules, name, Confidence.EXPLICIT, "its name")
    # Users store a whole family in one variant's directory, so an official file name overrides the directory.
    directory_evidence = match_name_rules(rules, " ".join(directories), Confidence.LIKELY, "its directory")
    evidence += match_official_name(variants, name, Confidence.LIKELY, "its name") or directory_evidence
    for title in titles:
        evidence += match_name_rules(rules, title, Confidence.EXPLICIT, "its title")
        # The title "Z-Image" may mean only the family.
        evidence += match_official_name(variants, title, Confidence.INHERITED, "its title")
    return evidence


def resolve_variant(
    name: str, variants: Sequence[str], evidence: Iterable[Evidence], default: str | None = None
) -> DetectedVariant:
    """Narrow `variants` to one by applying `evidence` in order of decreasing confidence.

    Return `default` if it is among several remaining candidates and no evidence conflicts. Otherwise raise ValueError.
    """
    candidates, used_evidence = frozenset(variants), list[Evidence]()
    for _, group in groupby(sorted(evidence, key=lambda item: -item.confidence), key=lambda item: item.confidence):
        informative = [item for item in group if frozenset() < item.variants & candidates < candidates]
        used_evidence += informative
        if not (intersection := candidates.intersection(*(item.variants for item in informative))):
            used_evidence = [
                item for item in informative if not any(other.variants < item.variants for other in informative)
            ]
            candidates &= frozenset().union(*(item.variants for item in used_evidence))
            default = None
            break  # evidence of lower confidence never resolves a conflict
        candidates = intersection
    if len(candidates) == 1:
        sources = dict.fromkeys(item.source for item in used_evidence if candidates <= item.variants)
        return DetectedVariant(min(candidates), ("by " + " and ".join(sources)) if sources else "by its tensors")
    if default and default in candidates:
        return DetectedVariant(default, "as nothing points to another variant")
    candidate_names = [variant for variant in variants if variant in candidates]
    findings = dict.fromkeys(
        f"by {item.source} it is {' or '.join(variant for variant in candidate_names if variant in item.variants)}"
        for item in used_evidence
    )
    raise ValueError(
        f"{name} could be more than one variant: {', and '.join(findings) or 'nothing in it says which'}. "
        f"Set variant to one of: {', '.join(candidate_names)}."
    )
