"""Components of a tiny diffusers Qwen-Image 2.1 pipeline."""

from typing import Any

import transformers

from ...core.variants import Variant
from ...utils.dependencies import import_from_diffusers
from ..common.tiny import CHAT_TEMPLATE, QWEN_SCHEDULER, TEXT_WIDTH, Components, build_language_config, build_scheduler

_TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]


def build_components(variant: Variant, tokenizer: Any, heads: int, depth: int) -> Components:
    vision = {
        "depth": 3,
        "hidden_size": 72,
        "num_heads": 1,
        "intermediate_size": 64,
        "deepstack_visual_indexes": [0, 1],
    }
    language = build_language_config(151936, rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    encoder = transformers.Qwen3VLConfig(
        text_config=language | {"head_dim": 128},
        vision_config=vision | {"out_hidden_size": TEXT_WIDTH},
        tie_word_embeddings=True,
    )
    image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        size={"shortest_edge": 65536, "longest_edge": 16777216},
    )
    turbo = "turbo" in variant.name
    return {
        "scheduler": build_scheduler() if turbo else build_scheduler(**QWEN_SCHEDULER),
        "sample_sigmas": _TURBO_SIGMAS if turbo else None,
        "processor": transformers.Qwen3VLProcessor(
            image_processor, tokenizer, transformers.Qwen3VLVideoProcessor(), CHAT_TEMPLATE
        ),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(encoder),
        "vae": import_from_diffusers("AutoencoderKLQwenImage21")(base_dim=4, decoder_base_dim=6),
        "transformer": import_from_diffusers("QwenImage21Transformer2DModel")(
            num_layers=depth, num_attention_heads=heads, context_in_dim=TEXT_WIDTH
        ),
    }
