"""Detection and loading of Qwen-Image checkpoints, using ComfyUI's diffusion model and VAE classes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from comfy.latent_formats import LatentFormat
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ...comfy_compat.models import ComfyModelConfig, build_builtin_config
from ...core.file_names import Confidence, Evidence, NameRule
from ...core.variants import Variant
from ...kernels import HEAD_SIZE
from ...utils.checkpoint import Checkpoint
from ..architecture import Architecture
from ..common.controlnet import ControlNet
from ..common.vae import build_builtin_latent_format, load_builtin_vae
from ..common.wan_state_dict import is_wan_vae, to_wan_key
from .controlnet import InstantXControlNet, QwenFunControlNet
from .file_names import FILE_NAME_RULES
from .modulation import keep_modulation_on_cpu
from .modules import QwenModules
from .sequence import build_layout
from .transformer import QwenImageRunner
from .variants import FAMILY, TIMESTEP_ZERO_MARKER, TIMESTEP_ZERO_METHOD, VARIANTS


class QwenImage(Architecture):
    family = FAMILY
    variants: Sequence[Variant] = VARIANTS
    default_variant = "qwen-image"
    file_name_rules: Sequence[NameRule] = FILE_NAME_RULES
    block_layer_pattern = r"transformer_blocks_[1-5]?\d_(attn_(to|add|norm)_|(img|txt)_(mlp_net|mod))"
    builtin_module = "qwen_image"
    supported_patches = frozenset({"post_input", "attn1_patch", "double_block", "control"})
    replaceable_block_type = "double_block"
    build_runner, build_layout = QwenImageRunner, staticmethod(build_layout)
    controlnet_classes: Sequence[type[ControlNet]] = (InstantXControlNet, QwenFunControlNet)

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        is_qwen_image = checkpoint.has_key_matching(r"img_mod\.1\.") and checkpoint.has_key_matching(r"txt_norm\.")
        # Exclude Layered and ControlNets.
        return is_qwen_image and not checkpoint.has_key_matching("addition_t_embedding|controlnet_")

    def matches_unet_config(self, unet_config: dict[str, Any]) -> bool:
        return unet_config.get("image_model") == "qwen_image" and not unet_config.get("use_additional_t_cond")

    def matches_vae(self, checkpoint: Checkpoint) -> bool:
        """Match the VAE by its input channels too: Layered's differs from Qwen-Image's only by an alpha channel."""
        conv_in = checkpoint.tensors.get("encoder.conv_in.weight", checkpoint.tensors.get("encoder.conv1.weight"))
        mode = "RGBA" if conv_in is not None and conv_in.shape[1:2] == (4,) else "RGB"
        return is_wan_vae(checkpoint, FAMILY.channels) and mode == self.family.image_mode

    def find_variant_evidence(self, checkpoint: Checkpoint) -> Iterator[Evidence]:
        yield from super().find_variant_evidence(checkpoint)
        if checkpoint.config.keys() & {"zero_cond_t", "_class_name"}:  # diffusers' config
            at_t0 = checkpoint.config.get("zero_cond_t", False)
            candidates = frozenset(
                variant.name for variant in VARIANTS if (variant.reference_method == TIMESTEP_ZERO_METHOD) == at_t0
            )
            yield Evidence(Confidence.STORED, candidates, "its config")

    def convert_state_dict(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.rename_keys(lambda key: None if key == TIMESTEP_ZERO_MARKER else key)

    def build_config(self, checkpoint: Checkpoint, variant: Variant) -> ComfyModelConfig:
        unet_config = {
            "image_model": "qwen_image",
            "num_layers": checkpoint.config.get("num_layers", checkpoint.count_blocks("transformer_blocks")),
            "num_attention_heads": checkpoint.get_out_features("img_in.weight") // HEAD_SIZE,
            "joint_attention_dim": checkpoint.get_out_features("txt_norm.weight"),
            "axes_dims_rope": checkpoint.config.get("axes_dims_rope", (16, 56, 56)),
        }
        return build_builtin_config("QwenImage", unet_config)

    def finalize_model(self, model: ModelPatcher) -> None:
        keep_modulation_on_cpu(model)

    def load_vae(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[VAE, LatentFormat]:
        if "quant_conv.weight" in checkpoint.tensors:
            checkpoint = checkpoint.rename_keys(lambda key: to_wan_key(key, nested=False))
        latent_format = build_builtin_latent_format("Wan21")
        for name in checkpoint.config.keys() & {"latents_mean", "latents_std"}:
            values = checkpoint.config.get(name, tuple(getattr(latent_format, name).flatten().tolist()))
            setattr(latent_format, name, torch.tensor(values).view(1, -1, 1, 1, 1))
        vae = load_builtin_vae(checkpoint, dtype)
        vae.not_video = True  # otherwise ComfyUI treats a batch of images as the frames of one video
        return vae, latent_format

    def get_text_width(self, diffusion_model: QwenModules) -> int:
        return diffusion_model.txt_in.in_features
