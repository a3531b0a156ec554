"""Rules that infer the variant and schedule from the name of a Z-Image file."""

from ...core.distilled import DISTILLED_PATTERN
from ...core.file_names import NameRule
from ...core.sigmas import build_shifted_schedule

_BASE, _TURBO = ("z-image",), ("z-image-turbo",)

FILE_NAME_RULES = (
    NameRule(r"(\b|image)(base\b|de ?turbo|de ?distill)|\bz ?i?b\b|\bzib", variants=_BASE),
    NameRule(
        r"(?<!\bde)(?<!\bde )(?<!imagede)(?<!\bnon )turbo(?! de ?distill)|\bz ?i? ?t\b|\bzit|zit\b", variants=_TURBO
    ),
    # Its trainer samples with the base model's scheduler. The release 2603 was made for ComfyUI's lower sigmas.
    NameRule(
        r"^(?!.*\b26(0[3-9]|1\d)\b).*\bfun (lora )?distill",
        build_shifted_schedule("Fun Distill", 6, steps=8),
        "scripts/z_image/train_distill_lora.py in aigc-apps/VideoX-Fun",
    ),
    # Otherwise assume Turbo's shift: it is ComfyUI's default, which merges are tested with.
    NameRule(r"juggernaut ?z.*\bfast\b", build_shifted_schedule("few-step", 3, steps=4), variants=_BASE),
    NameRule(r"\bfun (lora )?distill", build_shifted_schedule("few-step", 3, steps=8)),
    NameRule(
        DISTILLED_PATTERN, build_shifted_schedule("few-step", 3, steps=8), is_ambiguous=True, matches_any_steps=True
    ),
)
