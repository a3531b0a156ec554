"""Components of a tiny diffusers Qwen-Image pipeline."""

from typing import Any

import transformers

from ...core.variants import Variant
from ...utils.dependencies import import_from_diffusers
from ..common.tiny import QWEN_SCHEDULER, TEXT_WIDTH, Components, build_language_config, build_scheduler

_LAYERED_SCHEDULER = {"time_shift_type": "linear", "shift_terminal": False}


def build_components(variant: Variant, tokenizer: Any, heads: int, depth: int) -> Components:
    vision = {"depth": 2, "hidden_size": 80, "num_heads": 1, "intermediate_size": 64, "fullatt_block_indexes": [1]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=build_language_config(152064, rope_theta=1e6, mrope_section=[16, 24, 24]),
        # tokens_per_second is for video, but transformers 5.3 also scales the positions of still images by it.
        vision_config=vision | {"out_hidden_size": TEXT_WIDTH, "tokens_per_second": 1},
        tie_word_embeddings=True,
    )
    layered = "layered" in variant.name
    layered_config = {"use_additional_t_cond": True, "use_layer3d_rope": True} if layered else {}
    components = {
        "scheduler": build_scheduler(**QWEN_SCHEDULER | (_LAYERED_SCHEDULER if layered else {})),
        "tokenizer": tokenizer,
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        "vae": import_from_diffusers("AutoencoderKLQwenImage")(base_dim=4, input_channels=4 if layered else 3),
        "transformer": import_from_diffusers("QwenImageTransformer2DModel")(
            num_layers=depth,
            num_attention_heads=heads,
            joint_attention_dim=TEXT_WIDTH,
            zero_cond_t="2511" in variant.name,
            **layered_config,
        ),
    }
    if variant.max_references:
        image_processor = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
        components["processor"] = transformers.Qwen2VLProcessor(
            image_processor, tokenizer, transformers.Qwen2VLVideoProcessor()
        )
    return components
