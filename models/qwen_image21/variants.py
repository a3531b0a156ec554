"""The family and variant definitions of Qwen-Image 2.1 and its Turbo, matching the diffusers pipeline."""

from ...core.nag import NagConfig
from ...core.prompts import QWEN3_VL, VISION_PLACEHOLDER, PromptTemplate
from ...core.sigmas import QWEN_21_TURBO_SIGMAS, QWEN_SCHEDULER, Schedule, build_fixed_schedule
from ...core.variants import MAX_REFERENCES, Family, Variant

FAMILY = Family(
    "Qwen-Image 2.1",
    QWEN3_VL,
    channels=64,
    vae_scale=16,
    patch_size=1,
    size_multiple=32,
    image_mode="RGBA",
    nag=NagConfig(scale=1.5, tau=1.5, alpha=0.5),  # from the QwenImage21NAG node; it reports that 2 breaks Turbo
    supports_joint_targets=True,
    reused_noise_effect="breaks up",  # huggingface/diffusers#14824, QwenLM/Qwen-Image-2.1#9
    fused={"gate_up": ("gate_layer", "proj")},
)

_TEMPLATE = PromptTemplate(
    "Comprehend and analyze the provided prompt.",
    drop_count=14,
    image_placeholder="<image{n}>" + VISION_PLACEHOLDER,
    image_separator=" ",
    empty_prompt=" ",
)

VARIANTS = (
    Variant(
        "qwen-image-2.1",
        FAMILY,
        "QwenImage21Pipeline",
        ("Qwen/Qwen-Image-2.1",),
        _TEMPLATE,
        Schedule("official", QWEN_SCHEDULER, steps=40, cfg=1),
        max_references=MAX_REFERENCES,
    ),
    Variant(
        "qwen-image-2.1-turbo",
        FAMILY,
        "QwenImage21Pipeline",
        ("Qwen/Qwen-Image-2.1-Turbo",),
        _TEMPLATE,
        build_fixed_schedule("official", QWEN_21_TURBO_SIGMAS),
        max_references=MAX_REFERENCES,
    ),
)
