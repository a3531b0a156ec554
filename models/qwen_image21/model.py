"""Qwen-Image 2.1's modules, with the keys of the checkpoint and the built-in model, and its ComfyUI model classes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...comfy_compat.later_features import add_target_embeddings
from ...comfy_compat.layers import LayerFactory, build_rope_embedder
from ...comfy_compat.models import CustomBaseModel, CustomDiffusionModel, CustomModelConfig, UnbatchedCond
from ...kernels.attention import HEAD_SIZE, add_kernel_selector
from ...utils.checkpoint import Checkpoint
from .block import EPS
from .vae import Qwen21LatentFormat
from .variants import FAMILY


class Qwen21Transformer(CustomDiffusionModel):
    def __init__(
        self,
        *,
        width: int,
        depth: int,
        mlp_width: int,
        text_width: int,
        fused_mlp: bool,
        axes: Sequence[int],
        operations: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.dtype, layers = dtype, LayerFactory(operations, dtype, device)
        linear = layers.build_linear
        self.pe_embedder = build_rope_embedder(10000, axes)
        self.time_text_embed = _build_module_dict(
            timestep_embedder=_build_module_dict(linear_1=linear(256, width), linear_2=linear(width, width))
        )
        self.modulation = nn.Sequential(nn.SiLU(), linear(width, 4 * width))
        self.txt_in = _build_module_dict(
            text_norm=layers.build_rms_norm(text_width, EPS),
            in_layer=linear(text_width, width),
            out_layer=linear(width, width),
        )
        self.img_in = linear(FAMILY.channels, width)
        add_target_embeddings(self)
        self.transformer_blocks = nn.ModuleList(build_block(width, mlp_width, fused_mlp, layers) for _ in range(depth))
        self.norm_out = _build_module_dict(linear=linear(width, width))
        self.proj_out = linear(width, FAMILY.channels)


def detect_mlp_config(checkpoint: Checkpoint, block_prefix: str) -> tuple[int, bool]:
    """Return the MLP width of the blocks under `block_prefix`, and whether the gate and up projections are fused."""
    mlp = f"{block_prefix}.0.img_mlp"
    fused = f"{mlp}.gate_up.weight" in checkpoint.tensors
    if fused:
        return checkpoint.get_out_features(f"{mlp}.gate_up.weight") // 2, fused
    return checkpoint.get_out_features(f"{mlp}.proj.weight"), fused


def build_block(width: int, mlp_width: int, fused_mlp: bool, layers: LayerFactory) -> nn.ModuleDict:
    attn = _build_module_dict(
        **{name: layers.build_linear(width, width) for name in ("to_q", "to_k", "to_v")},
        **{name: layers.build_rms_norm(HEAD_SIZE, EPS) for name in ("norm_q", "norm_k")},
        to_out=nn.ModuleList([layers.build_linear(width, width)]),
    )
    add_kernel_selector(attn)
    input_layers = {"gate_up": 2 * mlp_width} if fused_mlp else {"gate_layer": mlp_width, "proj": mlp_width}
    mlp = {name: layers.build_linear(width, out_features) for name, out_features in input_layers.items()}
    return _build_module_dict(attn=attn, img_mlp=_build_module_dict(**mlp, out=layers.build_linear(mlp_width, width)))


def _build_module_dict(**children: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(children)


class Qwen21Model(CustomBaseModel):
    def extra_conds(self, **cond: Any) -> dict[str, Any]:
        """Add `image_slots` as unbatchable: a prefix that is batched with another prompt would miss the KV cache."""
        return super().extra_conds(**cond) | {"image_slots": UnbatchedCond(tuple(cond.get("image_slots") or ()))}

    def extra_conds_shapes(self, **cond: Any) -> dict[str, list[int]]:
        tokens = sum(math.prod(latent.shape[-2:]) for latent in cond.get("reference_latents") or [])
        return {"ref_latents": [1, FAMILY.channels, tokens]}

    def memory_required(self, input_shape: Sequence[int], cond_shapes: Mapping[str, Any] | None = None) -> float:
        """Add the size of the references' KV cache, which the CFG branches share."""
        cond_shapes, diffusion_model = cond_shapes or {}, self.diffusion_model
        cached_tokens = max((shape[-1] for shape in cond_shapes.get("ref_latents", [])), default=0)
        bytes_per_token = (
            2
            * len(diffusion_model.transformer_blocks)
            * diffusion_model.img_in.out_features
            * self.get_dtype_inference().itemsize
        )
        return super().memory_required(input_shape, cond_shapes) + cached_tokens * bytes_per_token

    def get_dynamic_vram__units(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return the blocks, so that later ComfyUI releases keep whole blocks resident in order and stream the rest."""
        return list(self.diffusion_model.transformer_blocks), []


class Qwen21Config(CustomModelConfig):
    diffusion_model_class, base_model_class, latent_format = Qwen21Transformer, Qwen21Model, Qwen21LatentFormat
    sampling_settings: Mapping[str, float] = {"shift": 0.69}  # for built-in schedulers: official at 1024x1024
    memory_usage_factor = 7.2  # ComfyUI's 1.8 for Qwen-Image, times 4 for the image pixels per latent pixel
