"""The family and variant definitions of Z-Image and Z-Image-Turbo, matching the diffusers pipeline."""

import torch

from ...core.nag import NagConfig
from ...core.prompts import QWEN3, PromptTemplate
from ...core.sigmas import Schedule
from ...core.variants import Family, Variant
from .guidance import LimitedCFGRule


class _ZImageFamily(Family):
    def get_noise_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.float32


FAMILY = _ZImageFamily(
    "Z-Image",
    QWEN3,
    cfg_rule=LimitedCFGRule(),
    nag=NagConfig(scale=2, end=0.5),  # as ChenDarYen/ComfyUI-NAG#64 advises. Turbo is then at sigma 0.75.
    fused={"qkv": ("to_q", "to_k", "to_v")},
    aliases={r"all_(\w+)\.2-1": r"\1", r"norm_([qk])": r"\1_norm", r"to_out\.0": "out"},
)

_TEMPLATE = PromptTemplate(None, drop_count=0, empty_negative="")  # Qwen3's chat template, rendered with thinking on

VARIANTS = (
    Variant(
        "z-image",
        FAMILY,
        "ZImagePipeline",
        ("Tongyi-MAI/Z-Image",),
        _TEMPLATE,
        Schedule("official", {"shift": 6.0}, steps=50, cfg=6),
    ),
    Variant(
        "z-image-turbo",
        FAMILY,
        "ZImagePipeline",
        ("Tongyi-MAI/Z-Image-Turbo",),
        _TEMPLATE,
        Schedule("official", {"shift": 3.0}, steps=8, cfg=1),
    ),
)
