"""Detection and loading of Qwen-Image 2.1 checkpoints."""

from typing import Any

import torch
from comfy.latent_formats import LatentFormat
from comfy.sd import VAE

from ...core.variants import Variant
from ...utils.checkpoint import Checkpoint
from ..architecture import Architecture
from ..common.wan_state_dict import is_wan_vae
from .controlnet import Qwen21FunControlNet
from .file_names import FILE_NAME_RULES
from .model import Qwen21Config, detect_mlp_config
from .modules import Qwen21Modules
from .sequence import build_layout
from .transformer import SUPPORTED_PATCHES, Qwen21Runner
from .vae import load_vae
from .variants import FAMILY, VARIANTS


class QwenImage21(Architecture):
    family, variants = FAMILY, VARIANTS
    builtin_module = "qwen_image21"
    default_variant, file_name_rules = "qwen-image-2.1", FILE_NAME_RULES
    block_layer_pattern = (
        r"transformer_blocks_([12]?\d|3[01])_(attn_(to_(q|k|v|out)|norm_[qk])|img_mlp_(gate|proj|out))"
    )
    supported_patches, replaceable_block_type = SUPPORTED_PATCHES, "single_block"
    build_runner, build_layout = Qwen21Runner, staticmethod(build_layout)
    controlnet_classes = (Qwen21FunControlNet,)

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"txt_in\.text_norm")

    def matches_unet_config(self, unet_config: dict[str, Any]) -> bool:
        return unet_config.get("image_model") == "qwen_image21"

    def matches_vae(self, checkpoint: Checkpoint) -> bool:
        return is_wan_vae(checkpoint, FAMILY.channels)

    def build_config(self, checkpoint: Checkpoint, variant: Variant) -> Qwen21Config:
        if not checkpoint.config.get("causal_condition", True):
            raise ValueError(
                f"{checkpoint.name} sets causal_condition to false, which no released Qwen-Image 2.1 model does. "
                "Choose another file."
            )
        mlp_width, fused = detect_mlp_config(checkpoint, "transformer_blocks")
        return Qwen21Config(
            {
                "width": checkpoint.get_out_features("img_in.weight"),
                "depth": checkpoint.config.get("num_layers", checkpoint.count_blocks("transformer_blocks")),
                "mlp_width": mlp_width,
                "text_width": checkpoint.get_out_features("txt_in.text_norm.weight"),
                "fused_mlp": fused,
                "axes": checkpoint.config.get("axes_dims_rope", (16, 56, 56)),
            }
        )

    def load_vae(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[VAE, LatentFormat]:
        return load_vae(checkpoint, dtype)

    def get_text_width(self, diffusion_model: Qwen21Modules) -> int:
        return diffusion_model.txt_in.in_layer.in_features
