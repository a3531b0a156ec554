"""Rules that infer the variant and schedule from the name of a Qwen-Image or Qwen-Image-Edit file."""

from ...core.distilled import DISTILLED_PATTERN
from ...core.file_names import NameRule
from ...core.sigmas import QWEN_SCHEDULER, Schedule, build_shifted_schedule

_EDIT, _2509, _2511 = "qwen-image-edit", "qwen-image-edit-2509", "qwen-image-edit-2511"
_LIGHTNING = "generate_with_diffusers.py in ModelTC/Qwen-Image-Lightning"
_RAPID = r"qwen (image )?(edit )?rapid|rapid aio"

FILE_NAME_RULES = (
    NameRule(r"\b2512\b", variants=("qwen-image",)),
    NameRule(r"(\b|qwen|image)edit(?!ion|or)|\bqie\b|编辑", variants=(_EDIT, _2509, _2511)),
    NameRule(r"edit ?plus", variants=(_2509, _2511)),
    NameRule(r"\b2509\b|fire ?red", variants=(_2509,)),  # FireRed-Image-Edit has 2509's pipeline and config
    NameRule(r"\b2511\b", variants=(_2511,)),
    NameRule(rf"^(?=.*({_RAPID})).*\bv ([1-9]|1[0-4])\b", variants=(_2509,)),
    NameRule(rf"^(?=.*({_RAPID})).*\bv (1[5-9]|[2-9]\d)\b", variants=(_2511,)),
    NameRule(
        r"wuli.*turbo.*\b2 step",
        Schedule("Wuli Turbo", {"shift": 2.5, "shift_terminal": 0.7155}, steps=2, cfg=1),
        "Wuli-art/Qwen-Image-2512-Turbo-LoRA-2-Steps",
    ),
    NameRule(r"wuli.*turbo", build_shifted_schedule("Wuli Turbo", 2.5, steps=4), "Wuli-art/Qwen-Image-2512-Turbo-LoRA"),
    NameRule(r"2511 fp 8 e 4 m 3 fn scaled lightning", build_shifted_schedule("lightning", 3, steps=4), _LIGHTNING),
    NameRule("lightning", build_shifted_schedule("lightning", 3), _LIGHTNING, is_ambiguous=True),
    NameRule(
        r"^(nvidia )?qwen image flash\b",
        build_shifted_schedule("Flash", 3, 4),
        "nvidia/Qwen-Image-Flash",
        is_ambiguous=True,
    ),
    NameRule(
        r"qwen image distill (full|lora)\b",
        Schedule("Distill", QWEN_SCHEDULER, steps=15, cfg=1),
        "Qwen-Image-Distill-Full.py in modelscope/DiffSynth-Studio",
    ),
    # Otherwise assume Lightning's shift: most merges contain that LoRA.
    NameRule(_RAPID, build_shifted_schedule("Rapid", 3, steps=4), variants=(_2509, _2511), is_ambiguous=True),
    NameRule(
        f"{DISTILLED_PATTERN}|turbo", build_shifted_schedule("few-step", 3), is_ambiguous=True, matches_any_steps=True
    ),
)
