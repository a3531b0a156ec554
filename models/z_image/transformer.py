"""Z-Image's forward pass. The caption and the image are refined separately, then concatenated into one sequence."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import kernels
from ..common.attention import AttentionFunction, NagAttention, full_attention
from ..common.controlnet import FunBranch, compute_fun_input
from ..common.embeddings import compute_rope, compute_timestep_embedding, pad_to_patches
from ..common.guided_attention import GuidedAttention, GuidedAttentionCache
from ..common.inputs import Condition, ControlInput, ForwardInputs
from ..common.layout import Shard, Span, TokenLayout
from ..common.linear import LinearExecutor
from ..common.runtime import Runtime
from ..common.seamless import enable_wrapping
from .block import run_block
from .modules import ZBlock, ZFunModules, ZModules
from .sequence import build_layout, compute_position_ids, pad_tokens, patchify, unpatchify
from .variants import FAMILY


class ZImageRunner:
    def __init__(self, diffusion_model: ZModules) -> None:
        self.diffusion_model, self.guided_attention_cache = diffusion_model, GuidedAttentionCache()
        self.rope_cache: dict[Hashable, Tensor] = {}
        self.caption_cache: WeakKeyDictionary[Condition, Tensor] = WeakKeyDictionary()

    def prepare_forward(self, inputs: ForwardInputs, runtime: Runtime) -> "ZImageForwardPass":
        diffusion_model, condition = self.diffusion_model, inputs.condition
        layout, rope_options = build_layout(condition, inputs.x), runtime.options.get("rope_options") or {}
        if (key := (layout, *rope_options.items())) not in self.rope_cache:
            self.rope_cache[key] = compute_rope(
                diffusion_model.rope_embedder, compute_position_ids(layout, rope_options, inputs.x.device)
            )
        guided_attention, rope = self.guided_attention_cache(condition, layout, inputs.x), self.rope_cache[key]
        if condition not in self.caption_cache or not runtime.run.cache_policy.across_steps:
            texts = zip(layout.spans, (condition.text, *guided_attention.text_states), strict=False)
            refined = [
                self._refine_caption(text, rope[:, span.tokens], span, guided_attention, runtime)
                for span, text in texts
            ]
            self.caption_cache[condition] = torch.cat(
                [caption.expand(len(inputs.x), -1, -1) for caption in refined], dim=1
            )
        linear_1, _, linear_2 = diffusion_model.t_embedder.mlp
        features = compute_timestep_embedding((1 - inputs.timestep) * diffusion_model.time_scale).to(inputs.x.dtype)
        temb = runtime.linear(linear_2, F.silu(runtime.linear(linear_1, features)))
        return ZImageForwardPass(
            diffusion_model, inputs, runtime, layout, guided_attention, rope, self.caption_cache[condition], temb
        )

    def _refine_caption(
        self, text: Tensor, rope: Tensor, span: Span, guided_attention: GuidedAttention, runtime: Runtime
    ) -> Tensor:
        norm, project = self.diffusion_model.cap_embedder
        x = pad_tokens(runtime.linear(project, norm(text)), self.diffusion_model.cap_pad_token)
        attention_fn = guided_attention.build_text_attention(span)
        linear = guided_attention.bind_lora_masks(runtime.linear, span.start, x)
        for _, block in runtime.iter_blocks(self.diffusion_model.context_refiner):
            x = run_block(block, x, rope, None, attention_fn, linear, runtime)
        return x


@dataclass(frozen=True)
class ZImageForwardPass:
    diffusion_model: ZModules
    inputs: ForwardInputs
    runtime: Runtime
    layout: TokenLayout
    guided_attention: GuidedAttention
    rope: Tensor
    caption: Tensor  # refined, and followed by the guidance texts
    temb: Tensor

    def __call__(self) -> Tensor:
        options, layout = self.runtime.options, self.layout
        image = TokenLayout.from_spans(layout.spans[-2:])  # the refiners' sequence: the target and its padding
        enable_wrapping(options, self.rope[:, layout.target.start :], [image.target], image.get_spans("padding"))
        enable_wrapping(options, self.rope, [layout.target], [*layout.get_spans("text"), *layout.get_spans("padding")])
        tokens = self.runtime.run_sharded(
            self.layout.length, partial(self._run_layers, self._embed_sequences()), self.layout.target.tokens
        )
        return -unpatchify(tokens, self.inputs.x)  # the model's timestep increases from noise to image

    def _embed_sequences(self) -> list[Tensor]:
        """Return the input sequence of the main layers, followed by that of each ControlNet."""
        image_length = self.layout.length - self.layout.target.start
        refined = self.runtime.run_sharded(image_length, self._refine_image, slice(0, image_length))
        return [torch.cat([self.caption, part], dim=1) for part in refined.split(self.caption.shape[-1], dim=-1)]

    def _run_layers(self, sequences: list[Tensor], shard: Shard) -> Tensor:
        diffusion_model, runtime = self.diffusion_model, self.runtime
        x, *hints = [shard.slice_tokens(sequence) for sequence in sequences]
        linear, initial_states = self.guided_attention.bind_lora_masks(runtime.linear, shard.start, x), x
        run_layer = partial(self._run_block, shard.slice_tokens(self.rope), self.guided_attention.attention_fn, linear)
        branches = [
            FunBranch(
                self._get_controlnet(control).control_layers,
                hint,
                x,
                control,
                len(diffusion_model.layers),
                runtime.linear,
            )
            for control, hint in zip(self.inputs.controls, hints, strict=True)
        ]
        for index, block in runtime.iter_blocks(diffusion_model.layers, "double"):
            x = run_layer(index, block, x)
            for branch in branches:
                x = branch.add_residual(x, index, run_layer)
            self._apply_block_patches(x, initial_states, index)
        scale = runtime.linear(diffusion_model.final_layer.adaLN_modulation[1], F.silu(self.temb))[None, :, None]
        target = x[:, shard.to_local_slice(self.layout.target.tokens)]
        return runtime.linear(diffusion_model.final_layer.linear, kernels.modulated_layer_norm(target, scale))

    def _refine_image(self, shard: Shard) -> Tensor:
        """Run the noise refiner. Return the image and each ControlNet's refined hint, concatenated along channels."""
        runtime, controls = self.runtime, self.inputs.controls
        x = initial_states = self._embed_patches(self.diffusion_model.x_embedder, self.inputs.x, shard)
        rope = shard.slice_tokens(self.rope[:, self.layout.target.start :])
        linear = self.guided_attention.bind_lora_masks(runtime.linear, self.layout.target.start + shard.start, x)
        refined = [self._refine_hint(control, x, rope, shard) for control in controls]
        for index, block in runtime.iter_blocks(self.diffusion_model.noise_refiner):
            x = self._run_block(rope, full_attention, linear, index, block, x)
            for control, (_, residuals) in zip(controls, refined, strict=True):
                x = x.add(residuals[index], alpha=control.strength) if index < len(residuals) else x
            for patch in runtime.get_patches("noise_refiner"):
                patch_args = {"img": x, "img_input": initial_states, "txt": self.caption, "block_type": "noise_refiner"}
                x = patch(self._build_patch_args(index) | patch_args).get("img", x)
        return torch.cat([x, *(hint for hint, _ in refined)], dim=-1) if controls else x

    def _refine_hint(self, control: ControlInput, x: Tensor, rope: Tensor, shard: Shard) -> tuple[Tensor, list[Tensor]]:
        """Return the hint after the ControlNet's refiner and, from version 2, residuals for the model's refiner.

        diffusers 0.44 does not apply those residuals. The authors' code applies them, and was trained with them.
        """
        runtime, controlnet = self.runtime, self._get_controlnet(control)
        hint = self._embed_patches(controlnet.control_x_embedder, control.hint, shard)
        blocks, residuals = controlnet.control_noise_refiner or controlnet.control_layers, []
        if has_residuals := hasattr(blocks[0], "before_proj"):
            hint = compute_fun_input(blocks, hint, x, runtime.linear)
        for index, block in runtime.iter_blocks(blocks):
            hint = self._run_block(rope, full_attention, runtime.linear, index, block, hint)
            if has_residuals and index < len(self.diffusion_model.noise_refiner):
                residuals.append(runtime.linear(block.after_proj, hint))
        return hint, residuals

    def _get_controlnet(self, control: ControlInput) -> ZFunModules:
        return self.runtime.run.controlnets[control.file]

    def _embed_patches(self, embedder: nn.Linear, latent: Tensor, shard: Shard) -> Tensor:
        patches = patchify(pad_to_patches(latent, FAMILY.patch_size))
        return shard.slice_tokens(pad_tokens(self.runtime.linear(embedder, patches), self.diffusion_model.x_pad_token))

    def _run_block(
        self,
        rope: Tensor,
        attention_fn: AttentionFunction | NagAttention,
        linear: LinearExecutor,
        _: int,
        block: ZBlock,
        x: Tensor,
    ) -> Tensor:
        return run_block(block, x, rope, self.temb, attention_fn, linear, self.runtime)

    def _apply_block_patches(self, x: Tensor, initial_states: Tensor, index: int) -> None:
        image_start = self.layout.target.start
        for patch in self.runtime.get_patches("double_block"):
            streams = {"txt": x[:, :image_start], "img": x[:, image_start:]}
            out = patch(self._build_patch_args(index) | streams | {"img_input": initial_states[:, image_start:]})
            for name in streams.keys() & out.keys():
                streams[name].copy_(out[name])

    def _build_patch_args(self, index: int) -> dict[str, Any]:
        return {
            "pe": self.rope[:, self.layout.target.start :],
            "vec": self.temb,
            "x": pad_to_patches(self.inputs.x, FAMILY.patch_size),
            "block_index": index,
            "transformer_options": self.runtime.options,
        }
