"""Detection and loading of Z-Image checkpoints, using ComfyUI's diffusion model and VAE classes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from comfy.latent_formats import LatentFormat
from comfy.sd import VAE

from ...comfy_compat.models import ComfyModelConfig, build_builtin_config
from ...comfy_compat.quantization import QUANT_FORMAT_SUFFIX
from ...core.file_names import Confidence, Evidence
from ...core.variants import Variant
from ...kernels import HEAD_SIZE
from ...utils.checkpoint import Checkpoint
from ..architecture import Architecture
from ..common.vae import build_builtin_latent_format, convert_to_ldm_keys, load_builtin_vae
from .controlnet import ZImageFunControlNet
from .file_names import FILE_NAME_RULES
from .sequence import PAD_MULTIPLE, build_layout
from .transformer import ZImageRunner
from .variants import FAMILY, VARIANTS

_FP16_MAX_NORM_STD = 0.42  # ComfyUI's threshold for fp16-safe weights: Turbo is below it, the base model above
_RELEASED_DEPTH = 30


class ZImage(Architecture):
    family, variants = FAMILY, VARIANTS
    builtin_module = "lumina"
    file_name_rules = FILE_NAME_RULES
    block_layer_pattern = (
        r"(layers|noise_refiner|context_refiner)_\d+_(attention|feed_forward|ffn_norm|adaLN_modulation)"
    )
    supported_patches = frozenset({"noise_refiner", "double_block", "rope_options"})
    build_runner, build_layout = ZImageRunner, staticmethod(build_layout)
    token_layer_pattern = r"\.(attention|feed_forward)\."
    controlnet_classes = (ZImageFunControlNet,)

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        excluded_keys = r"siglip_|dec_net\.|control_"  # Omni, the pixel-space model, and ControlNets
        return checkpoint.has_key_matching("cap_pad_token") and not checkpoint.has_key_matching(excluded_keys)

    def matches_unet_config(self, unet_config: dict[str, Any]) -> bool:
        is_z_image = unet_config.get("image_model") == "lumina2" and bool(unet_config.get("z_image_modulation"))
        return is_z_image and not unet_config.get("siglip_feat_dim")

    def matches_vae(self, checkpoint: Checkpoint) -> bool:
        conv_in = checkpoint.tensors.get("decoder.conv_in.weight")
        # A video VAE's weight has 5 dimensions.
        return conv_in is not None and conv_in.ndim == 4 and conv_in.shape[1] == FAMILY.channels

    def find_variant_evidence(self, checkpoint: Checkpoint) -> Iterator[Evidence]:
        if (std := _compute_penultimate_norm_std(checkpoint)) is not None:
            # The threshold was set on the released models, so at another depth it is only a hint.
            confidence = Confidence.LIKELY if checkpoint.count_blocks("layers") == _RELEASED_DEPTH else Confidence.HINT
            yield Evidence(
                confidence, frozenset(["z-image-turbo" if std < _FP16_MAX_NORM_STD else "z-image"]), "its weights"
            )

    def convert_state_dict(self, checkpoint: Checkpoint) -> Checkpoint:
        """Convert diffusers' keys to ComfyUI's, and fuse the separate q, k and v weights into `qkv`."""
        tensors = dict(checkpoint.tensors)
        if any(key.endswith(f".to_q{QUANT_FORMAT_SUFFIX}") for key in tensors):
            raise ValueError(
                f"{checkpoint.name} has separately quantized q, k and v weights, which cannot be fused. Use a file "
                "that was made for ComfyUI."
            )
        for query_key in [key for key in tensors if key.endswith(".to_q.weight")]:
            qkv_keys = [query_key.replace("to_q", name) for name in FAMILY.fused["qkv"]]
            if all(qkv_key in tensors for qkv_key in qkv_keys):
                tensors[query_key.replace("to_q", "qkv")] = torch.cat([tensors.pop(qkv_key) for qkv_key in qkv_keys])
        return replace(checkpoint, tensors=tensors).rename_keys(_to_comfyui_key)

    def build_config(self, checkpoint: Checkpoint, variant: Variant) -> ComfyModelConfig:
        width, file_config = checkpoint.get_out_features("x_embedder.weight"), checkpoint.config
        depth = file_config.get("n_layers", checkpoint.count_blocks("layers"))
        std = _compute_penultimate_norm_std(checkpoint)
        unet_config = {
            "image_model": "lumina2",
            "in_channels": FAMILY.channels,
            "dim": width,
            "n_layers": depth,
            "n_refiner_layers": checkpoint.count_blocks("noise_refiner"),
            "n_heads": width // HEAD_SIZE,
            "cap_feat_dim": checkpoint.get_out_features("cap_embedder.0.weight"),
            "ffn_dim_multiplier": 8 / 3,
            "multiple_of": 1,
            "qk_norm": True,
            "axes_dims": file_config.get("axes_dims", (32, 48, 48)),
            "rope_theta": file_config.get("rope_theta", 256.0),
            "time_scale": file_config.get("t_scale", 1000.0),
            "z_image_modulation": True,
            "pad_tokens_multiple": PAD_MULTIPLE,
            "allow_fp16": std is not None and std < _FP16_MAX_NORM_STD,
        }
        config = build_builtin_config("ZImage", unet_config)
        config.sampling_settings["shift"] = variant.schedule.scheduler["shift"]  # for the built-in schedulers
        return config

    def prepare_modules(self, diffusion_model: Any, checkpoint: Checkpoint) -> None:
        """Resize the timestep embedder to match `checkpoint`. ComfyUI and diffusers differ below a width of 1024."""
        mlp, linear = diffusion_model.t_embedder.mlp, type(diffusion_model.t_embedder.mlp[0])
        hidden, out = (checkpoint.get_out_features(f"t_embedder.mlp.{index}.weight") for index in (0, 2))
        mlp[0], mlp[2] = linear(mlp[0].in_features, hidden), linear(hidden, out)

    def load_vae(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[VAE, LatentFormat]:
        if "decoder.conv_norm_out.weight" in checkpoint.tensors:
            checkpoint = replace(checkpoint, tensors=convert_to_ldm_keys(checkpoint.tensors))
        latent_format = build_builtin_latent_format("Flux")
        latent_format.scale_factor = checkpoint.config.get("scaling_factor", latent_format.scale_factor)
        latent_format.shift_factor = checkpoint.config.get("shift_factor", latent_format.shift_factor)
        return load_builtin_vae(checkpoint, dtype), latent_format

    def get_text_width(self, diffusion_model: Any) -> int:
        return diffusion_model.cap_embedder[1].in_features

    def get_width_and_depth(self, diffusion_model: Any) -> tuple[int, int]:
        return diffusion_model.x_embedder.out_features, len(diffusion_model.layers)


def _compute_penultimate_norm_std(checkpoint: Checkpoint) -> float | None:
    norm_weight = checkpoint.tensors.get(f"layers.{checkpoint.count_blocks('layers') - 2}.ffn_norm1.weight")
    return (
        norm_weight.float().std(correction=0).item()
        if norm_weight is not None and norm_weight.is_floating_point()
        else None
    )


def _to_comfyui_key(key: str) -> str:
    for pattern, name in FAMILY.aliases.items():
        key = re.sub(pattern, name, key)
    return key
