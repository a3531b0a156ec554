"""Components of a tiny diffusers Z-Image pipeline."""

from typing import Any

import transformers

from ...core.variants import Variant
from ...utils.dependencies import import_from_diffusers
from ..common.tiny import TEXT_WIDTH, Components, build_language_config, build_scheduler


def build_components(variant: Variant, tokenizer: Any, heads: int, depth: int) -> Components:
    encoder = transformers.Qwen3Config(
        **build_language_config(151936, rope_theta=1e6), head_dim=128, tie_word_embeddings=True
    )
    return {
        "scheduler": build_scheduler(shift=3.0 if "turbo" in variant.name else 6.0),
        "tokenizer": tokenizer,
        "text_encoder": transformers.Qwen3Model(encoder),
        "vae": import_from_diffusers("AutoencoderKL")(  # full size, because ComfyUI builds no other
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        "transformer": import_from_diffusers("ZImageTransformer2DModel")(
            dim=128 * heads,
            n_heads=heads,
            n_kv_heads=heads,
            n_layers=depth,
            cap_feat_dim=TEXT_WIDTH,
            axes_lens=[4608, 512, 512],
        ),
    }
