"""Rules that infer the variant and schedule from the name of a Qwen-Image 2.1 file."""

from ...core.distilled import DISTILLED_PATTERN
from ...core.file_names import NameRule
from ...core.sigmas import QWEN_21_TURBO_SIGMAS, QWEN_SCHEDULER, Schedule, build_fixed_schedule

_VIGGLE, _VIGGLE_SOURCE = r"viggle(?! ?hdr)", "viggle_turbo.py in Viggle/Qwen-Image-2.1-viggle-turbo"
_VIGGLE_SIGMAS = (1, 0.9375, 0.875, 0.75, 0.5, 0.25)
_PRUNA, _PRUNA_SOURCE = r"pruna|\bp q(wen)? image\b", "PrunaAI/P-Q-Image-2.1"


def _build_dynamic_shift_schedule(
    name: str, steps: int | None, fixed_sigmas: tuple[float, ...] | None = None, fixed_tail_count: int = 0
) -> Schedule:
    """Build a CFG 1 schedule with the official dynamic shift, but without its `shift_terminal` of 0.02."""
    return Schedule(
        name,
        QWEN_SCHEDULER | {"shift_terminal": None},
        steps,
        cfg=1,
        fixed_sigmas=fixed_sigmas,
        fixed_tail_count=fixed_tail_count,
    )


FILE_NAME_RULES = (
    # Viggle's Turbo is distilled from the base model.
    NameRule(r"\bbase\b|\bde ?turbo|viggle", variants=("qwen-image-2.1",)),
    NameRule(r"^(?!.*(viggle|\bde ?turbo)).*turbo", variants=("qwen-image-2.1-turbo",)),
    NameRule(
        r"viggle.*\b(v 0\.1|4 steps?)\b|viggle turbo (q \d|gguf$)",  # the GGUF files with no version are v0.1
        _build_dynamic_shift_schedule("Viggle Turbo", 4),
        "Viggle/Qwen-Image-2.1-viggle-turbo",
    ),
    NameRule(
        _VIGGLE, _build_dynamic_shift_schedule("Viggle Turbo", 6, _VIGGLE_SIGMAS, fixed_tail_count=4), _VIGGLE_SOURCE
    ),
    NameRule(
        _VIGGLE, _build_dynamic_shift_schedule("Viggle Turbo", 5, _VIGGLE_SIGMAS, fixed_tail_count=4), _VIGGLE_SOURCE
    ),
    NameRule(
        _PRUNA, build_fixed_schedule("Pruna", (1, 14 / 15, 6 / 7, 10 / 13, 2 / 3, 6 / 11, 0.4, 2 / 9)), _PRUNA_SOURCE
    ),
    NameRule(_PRUNA, build_fixed_schedule("Pruna", (1, 0.94, 6 / 7, 2 / 3, 0.4)), _PRUNA_SOURCE),
    NameRule(_PRUNA, _build_dynamic_shift_schedule("Pruna", 6, (1, 0.925, 0.85, 0.625, 0.375, 0.125)), _PRUNA_SOURCE),
    NameRule(
        r"\bfun ?acc\b|\bpdd 4 step",
        build_fixed_schedule("Fun-Acc", (1, 0.9169867038726807, 0.7861579060554504, 0.5494909882545471)),
        "pdd_config.json in alibaba-pai/Qwen-Image-2.1-Fun-Acc-LoRAs",
    ),
    NameRule(
        r"lightning v 2 rl\b",
        build_fixed_schedule("Lightning v2", (1, 0.95418, 0.89508, 0.704534)),
        "inference_config.json in lightx2v/Qwen-Image-2.1-Lightning-v2-RL",
    ),
    NameRule(
        "lightning",
        _build_dynamic_shift_schedule("lightning", 4),
        "lightx2v/Qwen-Image-2.1-Lightning",
        is_ambiguous=True,
    ),
    NameRule(r"\bdmd 2 2 step", build_fixed_schedule("DMD2", (1, 0.5)), "linoyts/Qwen-Image-2.1-DMD2-2steps"),
    NameRule(
        r"wuli.*\b4 step",
        build_fixed_schedule("Wuli Turbo", (1, 0.9177013039588928, 0.787998616695404, 0.5533687472343445)),
        "4step-bf16/ in Wuli-art/Qwen-Image-2.1-Turbo",
    ),
    NameRule(
        r"\b6 nfe distill",
        Schedule("6NFE", QWEN_SCHEDULER | {"shift_terminal": 0.4}, steps=6, cfg=1),
        "Sutoonq/Qwen-Image-2.1-6NFE-Distill",
    ),
    # A LoRA extracted as Turbo minus the base model. Style LoRAs trained on Turbo also have "turbo" in their names.
    NameRule(
        r"^qwen ?(image )?2[. ]?1 turbo (lora($| (avg|hifi|r|rank|svd|bf|fp|v)\b)|(distill |lora )?8 step)",
        build_fixed_schedule("Turbo", QWEN_21_TURBO_SIGMAS),
        "model_index.json in Qwen/Qwen-Image-2.1-Turbo",
        lora_only=True,
    ),
    NameRule(r"turbo mfd\b", _build_dynamic_shift_schedule("MFD", 5)),
    NameRule(r"sarvam tez", _build_dynamic_shift_schedule("few-step", 2)),
    NameRule(r"2\.1 ultra fast\b|^turbo 8 lora\b", _build_dynamic_shift_schedule("few-step", 8)),
    NameRule(
        DISTILLED_PATTERN, _build_dynamic_shift_schedule("few-step", None), is_ambiguous=True, matches_any_steps=True
    ),
)
