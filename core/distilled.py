"""Detection of distilled LoRAs and merges by file name. Each needs its author's steps, sigmas and CFG scale."""

import re
from collections.abc import Sequence
from dataclasses import replace

from .file_names import NameRule, get_significant_words, normalize_name, split_camel_case, split_path
from .sigmas import Schedule

DISTILLED_PATTERN = r"(?<!\bde )(?<!\bun )(?<!\bnon )(?<!de)(?<!un)(?<!non)(lightning|distill|\bdmd\b)"

# Keywords in the names of distilled models that are too common in other names to select a schedule.
_SPEED_KEYWORDS = (
    r"(?<!fn )(?<!fp 8 )\b(ultra)?fast(er)?\b|\bhyper\b(?! ?(real|detail))|加速"
    r"|\b(flash|rapid|quick|speed|nitro|schnell|turbo|lcm|tdm|accel\w*|few ?steps?|twin ?flow|pi ?flow|lightx)\b"
)
_STEPS = re.compile(r"(?<![\d.])\b(1[0-6]|[1-9]) (?:steps?\b|nfe\b|步)")
_SETTING = r"(?<![a-z])(r|rank|dim|alpha|ep|epochs?|bs|batch|v|fp|bf|int)"
_TRAINING_NUMBERS = re.compile(
    "|".join(
        (
            r"\de-?\d+",  # lr1e-4
            rf"{_SETTING}(\d+(\.\d+)*|[\W_]\d+(?=[\W_]))",  # rank16steps, rank_16_steps
            r"[a-z](?<!lightning)(?<!turbo)\d+(\.\d+)*(?=[\W_])",  # anna2_steps
            r"(?<!\d)steps?\d|steps?\d{3}",  # 16_step1024, 12steps500
            r"(?<!\d)steps?[\W_](?!2[5-9](0[1-9]|1[0-2]))(\d\d|[\d.]+k)",  # 4_steps_3k, but 4-Steps-2602 has a date
        )
    )
)
_GENERIC_LORA_WORDS = {"lora", "avg", "rank", "r", "v", "base"}


def parse_step_count(name: str) -> int | None:
    """Return the sampling steps in `name`, as in `8steps`. Training steps, as in `r16_step1024`, are ignored."""
    match = _STEPS.search(normalize_name(_TRAINING_NUMBERS.sub(" x ", split_camel_case(name))))
    return int(match[1]) if match else None


def find_schedule(rules: Sequence[NameRule], names: Sequence[str], is_lora: bool) -> tuple[Schedule, str | None] | None:
    """Return the schedule and source of the first rule that matches `names`, with the step count in `names`."""
    steps = next(filter(None, map(parse_step_count, names)), None)
    for rule in rules:
        if not (schedule := rule.schedule) or (rule.lora_only and not is_lora):
            continue
        matching_names = [name for name in names if re.search(rule.pattern, normalize_name(name))]
        if is_lora and rule.is_ambiguous and not steps:
            matching_names = [name for name in matching_names if _has_only_model_words(rules, name, rule.pattern)]
        if (matching_names or (steps and rule.matches_any_steps)) and (
            not schedule.fixed_sigmas or steps in (None, schedule.steps)
        ):
            return replace(schedule, steps=steps or schedule.steps), rule.source
    return None


def find_specific_directory(rules: Sequence[NameRule], path: str, is_lora: bool) -> str | None:
    """Return the nearest directory of `path` that extends a distilled file's name to one with a schedule.

    A repository may name a release in full and abbreviate its files, as in `x-viggle-4-steps-turbo/x_turbo_Q4_K_S`.
    A file whose own name is not that of a distilled model may be a base model or a style in the same directory.
    """
    directories, name = split_path(path)
    if not (marker := re.search(f"{DISTILLED_PATTERN}|turbo", normalize_name(name))):
        return None
    # Words of one or two letters are quantization labels, such as IQ4_XS.
    name_words = [marker[0], *(word for word in get_significant_words(name) if len(word) > 2)]
    for directory in reversed(directories):
        directory_match = find_schedule(rules, [directory], is_lora)
        joint_match = find_schedule(rules, [directory, name], is_lora)
        if directory_match and joint_match and all(join_words(word) in join_words(directory) for word in name_words):
            schedule, joint_schedule = directory_match[0], joint_match[0]
            is_consistent = parse_step_count(name) in (None, schedule.steps) and (
                schedule.name == joint_schedule.name if parse_step_count(directory) else schedule == joint_schedule
            )
            return directory if is_consistent and directory_match != find_schedule(rules, [name], is_lora) else None
    return None


def join_words(name: str) -> str:
    """Return `name` in lower case without separators, so that `Qwen-Image-2.1` equals `qwenImage_21`."""
    return re.sub(r"[ .]", "", normalize_name(name))


def find_speed_keyword(rules: Sequence[NameRule], name: str, is_lora: bool) -> str | None:
    """Return a keyword in `name`, such as "fast", which suggests that a file matching no rule is distilled."""
    match = re.search(_SPEED_KEYWORDS, normalize_name(name))
    if match and is_lora:
        return match[0] if _has_only_model_words(rules, name, _SPEED_KEYWORDS) else None
    # In a model's name, "turbo" has its own rules.
    return match[0] if match and match[0] != "turbo" else None


def find_schedule_by_name(rules: Sequence[NameRule], name: str, steps: int | None) -> Schedule | None:
    """Return the schedule called `name` in `rules`, with `steps` as its step count."""
    candidates = [rule.schedule for rule in rules if rule.schedule and rule.schedule.name == name]
    exact_match = next((schedule for schedule in candidates if schedule.steps == steps), None)
    return exact_match or (replace(candidates[-1], steps=steps) if candidates else None)


def _has_only_model_words(rules: Sequence[NameRule], name: str, pattern: str) -> bool:
    """Return True if the words of `name` that do not match `pattern` only identify the base model.

    This holds for `Qwen-Image-Lightning-V2.0`, but not for `qwen_lightning_storm`.
    """
    remaining_words = {
        word for word in get_significant_words(name) if word.isalpha() and not re.search(pattern, word)
    } - _GENERIC_LORA_WORDS
    variant_rules = [rule for rule in rules if rule.variants]
    variant_words = "|".join(
        {word for rule in variant_rules for variant in rule.variants for word in normalize_name(variant).split()}
    )
    return bool(remaining_words) and all(
        re.fullmatch(f"({variant_words})+", word) or any(re.search(rule.pattern, word) for rule in variant_rules)
        for word in remaining_words
    )
