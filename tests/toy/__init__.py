"""A model family with one attention layer. tests/models/test_new_family.py copies this directory into models/."""

from typing import NamedTuple

import torch
from torch import nn

from ...comfy_compat.layers import LayerFactory
from ...comfy_compat.models import CustomDiffusionModel, CustomModelConfig
from ...core.prompts import QWEN3, PromptTemplate
from ...core.sigmas import Schedule
from ...core.sizes import get_latent_size
from ...core.variants import Family, Variant
from ...kernels import split_heads
from ..architecture import Architecture
from ..common.attention import full_attention
from ..common.layout import TokenLayout, build_image_span, build_text_span
from ..z_image.architecture import ZImage

FAMILY = Family("Toy", QWEN3, patch_size=1, size_multiple=8)
VARIANT = Variant("toy", FAMILY, "ToyPipeline", (), PromptTemplate(None, 0), Schedule("official", {"shift": 1.0}, 2, 1))


class ToyModel(CustomDiffusionModel):
    def __init__(self, width, operations, dtype=None, device=None):
        super().__init__()
        self.dtype, linear = dtype, LayerFactory(operations, dtype, device).build_linear
        self.toy_text, self.img_in, self.out = linear(256, width), linear(16, width), linear(width, 16)
        self.transformer_blocks = nn.ModuleList([nn.ModuleDict({"qkv": linear(width, 3 * width)})])


class ToyConfig(CustomModelConfig):
    diffusion_model_class = ToyModel


def build_layout(condition, x):
    return TokenLayout.from_spans(
        [build_text_span(condition.text.shape[1]), build_image_span("target", get_latent_size(x))]
    )


class ToyTransformer(NamedTuple):
    diffusion_model: ToyModel

    def prepare_forward(self, inputs, runtime):
        diffusion_model, linear = self.diffusion_model, runtime.linear
        target = build_layout(inputs.condition, inputs.x).target
        tokens = inputs.x.flatten(2).mT * inputs.timestep[:, None, None]

        def run_shard(shard):
            text = linear(diffusion_model.toy_text, shard.slice_tokens(inputs.condition.text))
            x = torch.cat([text, linear(diffusion_model.img_in, shard.slice_tokens(tokens, target.start))], dim=1)
            for _, block in runtime.iter_blocks(diffusion_model.transformer_blocks):
                x = x + runtime.compute_attention(
                    full_attention, block, *split_heads(linear(block.qkv, x)).chunk(3, dim=2)
                )
            return linear(diffusion_model.out, x[:, shard.to_local_slice(target.tokens)])

        return lambda: runtime.run_sharded(target.stop, run_shard, target.tokens).mT.reshape(inputs.x.shape)


class Toy(Architecture):
    family, variants = FAMILY, (VARIANT,)
    build_runner, build_layout = ToyTransformer, staticmethod(build_layout)
    matches_vae, load_vae = ZImage.matches_vae, ZImage.load_vae

    def matches_checkpoint(self, checkpoint):
        return checkpoint.has_key_matching("toy_text")

    def build_config(self, checkpoint, variant):
        return ToyConfig({"width": checkpoint.get_out_features("img_in.weight")})

    def get_text_width(self, diffusion_model):
        return diffusion_model.toy_text.in_features
