"""Qwen-Image's forward pass. The image stream holds the target, followed by the references.

Edit-2511 modulates the references with timestep 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import kernels
from ..common.embeddings import compute_rope
from ..common.guided_attention import GuidedAttention, GuidedAttentionCache
from ..common.inputs import ForwardInputs
from ..common.layout import Shard, TokenLayout, build_text_span
from ..common.model_patch_hooks import reject_patches_with_guidance
from ..common.runtime import Runtime
from ..common.seamless import SEAMLESS_OPTION, enable_wrapping
from .block import DualStreamContext, StreamContext, run_block
from .modulation import MODULATION_LAYERS, ModulationCache, compute_modulation, embed_timestep
from .modules import QwenBlock, QwenModules
from .residuals import ControlNetResiduals
from .sequence import RopeCache, build_layout, build_text_mask, get_aligned_images, patchify, unpatchify
from .variants import TIMESTEP_ZERO_METHOD


class QwenImageRunner:
    def __init__(self, diffusion_model: QwenModules) -> None:
        self.diffusion_model = diffusion_model
        self.modulation_cache = ModulationCache(diffusion_model)
        self.rope_cache = RopeCache(diffusion_model.pe_embedder)
        self.residuals = ControlNetResiduals(diffusion_model, self.rope_cache)
        self.guided_attention_cache = GuidedAttentionCache()

    def prepare_forward(self, inputs: ForwardInputs, runtime: Runtime) -> "QwenImageForwardPass":
        condition, layout = inputs.condition, build_layout(inputs.condition, inputs.x)
        if condition.attention_guidance:
            reject_patches_with_guidance(runtime, "post_input", "attn1_patch")
        guided_attention = self.guided_attention_cache(condition, layout, inputs.x)
        patched_method = runtime.run.model.object_patches.get("diffusion_model.default_ref_method")
        method = condition.reference_method or patched_method or runtime.run.variant.reference_method
        positions, rope = self.rope_cache(layout, [inputs.x, *condition.references], method)
        at_t0 = method == TIMESTEP_ZERO_METHOD and bool(condition.references)
        timesteps = torch.cat([inputs.timestep, 0 * inputs.timestep]) if at_t0 else inputs.timestep
        temb = embed_timestep(self.diffusion_model, timesteps, inputs.x.dtype, runtime.linear)
        modulation, residuals = self.modulation_cache.get_modulation(inputs, runtime), self.residuals(inputs, runtime)
        return QwenImageForwardPass(
            self.diffusion_model,
            inputs,
            runtime,
            layout,
            guided_attention,
            positions,
            rope,
            method,
            at_t0,
            temb,
            modulation,
            residuals,
        )


@dataclass(frozen=True)
class QwenImageForwardPass:
    diffusion_model: QwenModules
    inputs: ForwardInputs
    runtime: Runtime
    layout: TokenLayout
    guided_attention: GuidedAttention
    positions: Tensor
    rope: Tensor
    reference_method: str
    references_at_t0: bool
    temb: Tensor
    modulation: Tensor | None  # per block, if cached: see `compute_modulation`
    residuals: Sequence[Sequence[Tensor]]  # per block, the ControlNet residuals for the leading image tokens

    def __call__(self) -> Tensor:
        if references := self.layout.get_spans("reference"):
            self.runtime.options["reference_image_num_tokens"] = [span.length for span in references]
        return unpatchify(
            self.runtime.run_sharded(self.layout.length, self._run_shard, self.layout.target.tokens), self.inputs.x
        )

    def _run_shard(self, shard: Shard) -> Tensor:
        local_target = shard.to_local_slice(self.layout.target.tokens)
        text, image, context = self._embed_tokens(shard, local_target.stop - local_target.start)
        unused = () if self.modulation is None else MODULATION_LAYERS
        for index, block in self.runtime.iter_blocks(self.diffusion_model.transformer_blocks, "double", unused):
            text, image = self._run_patched_block(index, block, text, image, context)
            for residual in self.residuals[index]:
                residual = shard.slice_tokens(residual, self.layout.target.start)
                image[:, : residual.shape[1]] += residual
        return self._project_output(image[:, : local_target.stop - local_target.start])

    def _embed_tokens(self, shard: Shard, target_length: int) -> tuple[Tensor, Tensor, DualStreamContext]:
        diffusion_model, linear, condition = self.diffusion_model, self.runtime.linear, self.inputs.condition
        patches = torch.cat([patchify(latent) for latent in (self.inputs.x, *condition.references)], dim=1)
        texts = [condition.text, *(text.expand(len(patches), -1, -1) for text in self.guided_attention.text_states)]
        text = linear(diffusion_model.txt_in, shard.slice_tokens(diffusion_model.txt_norm(torch.cat(texts, dim=1))))
        image = linear(diffusion_model.img_in, shard.slice_tokens(patches, self.layout.target.start))
        rope = shard.slice_tokens(self.rope)
        if self.runtime.get_patches("post_input"):
            text, image, rope = self._apply_post_input_patches(text, image)
        if self.runtime.options.get(SEAMLESS_OPTION):
            self._enable_wrapping(text.shape[1], rope)
        text_length, split_index = text.shape[1], target_length if self.references_at_t0 else None
        text_context = StreamContext(
            rope[:, :text_length], self.guided_attention.bind_lora_masks(linear, shard.start, text)
        )
        image_context = StreamContext(
            rope[:, text_length:],
            self.guided_attention.bind_lora_masks(linear, shard.start + text_length, image),
            split_index,
        )
        return (
            text,
            image,
            DualStreamContext(
                text_context, image_context, self.guided_attention.attention_fn, build_text_mask(condition)
            ),
        )

    def _enable_wrapping(self, text_length: int, rope: Tensor) -> None:
        """Enable Seamless Tiling. `text_length` differs from the layout's if a `post_input` patch changed the text."""
        layout = TokenLayout.from_spans([build_text_span(text_length), *self.layout.spans[1:]])
        images = get_aligned_images(layout, [self.inputs.x, *self.inputs.condition.references], self.reference_method)
        enable_wrapping(self.runtime.options, rope, images, layout.get_spans("text"))

    def _run_patched_block(
        self, index: int, block: QwenBlock, text: Tensor, image: Tensor, context: DualStreamContext
    ) -> tuple[Tensor, Tensor]:
        """Run `block` or its `patches_replace` replacement, then the `double_block` patches."""
        runtime, cached = self.runtime, self.modulation
        modulation = (
            compute_modulation(block, self.temb, len(image), runtime.linear) if cached is None else cached[index]
        )
        if ("double_block", index) in runtime.block_replacements:
            text, image = self._run_block_replacement(index, block, text, image, modulation, context)
        else:
            text, image = run_block(block, text, image, modulation, context, runtime)
        for patch in runtime.get_patches("double_block"):
            patch_args = {"img": image, "txt": text, "x": self.inputs.x, "block_index": index}
            out = patch(patch_args | {"transformer_options": runtime.options})
            text, image = out["txt"], out["img"]
        return text, image

    def _project_output(self, target: Tensor) -> Tensor:
        linear, temb = self.runtime.linear, self.temb[: len(target)]
        scale, shift = linear(self.diffusion_model.norm_out.linear, F.silu(temb))[None, :, None].chunk(2, dim=-1)
        return linear(self.diffusion_model.proj_out, kernels.modulated_layer_norm(target, scale, shift))

    def _apply_post_input_patches(self, text: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Apply the `post_input` patches, which may change tokens and positions. Return text, image and RoPE."""
        ids, text_length = self.positions.repeat(len(text), 1, 1), text.shape[1]
        patch_args = {
            "img": image,
            "txt": text,
            "img_ids": ids[:, text_length:],
            "txt_ids": ids[:, :text_length].long(),
        }
        for patch in self.runtime.get_patches("post_input"):
            patch_args = patch(patch_args | {"transformer_options": self.runtime.options})
        rope = compute_rope(
            self.diffusion_model.pe_embedder, torch.cat([patch_args["txt_ids"], patch_args["img_ids"]], dim=1)
        )
        return patch_args["txt"], patch_args["img"], rope

    def _run_block_replacement(
        self, index: int, block: QwenBlock, text: Tensor, image: Tensor, modulation: Tensor, context: DualStreamContext
    ) -> tuple[Tensor, Tensor]:
        def run_original_block(patch_args: dict[str, Any]) -> dict[str, Tensor]:
            runtime = replace(self.runtime, options=patch_args["transformer_options"])
            rope, text_length = patch_args["pe"].transpose(1, 2), patch_args["txt"].shape[1]
            patched_context = context._replace(
                text=context.text._replace(rope=rope[:, :text_length]),
                image=context.image._replace(rope=rope[:, text_length:]),
            )
            patched_modulation = (
                modulation
                if patch_args["vec"] is self.temb
                else compute_modulation(block, patch_args["vec"], len(patch_args["img"]), runtime.linear)
            )
            text, image = run_block(
                block, patch_args["txt"], patch_args["img"], patched_modulation, patched_context, runtime
            )
            return {"txt": text, "img": image}

        rope = torch.cat([context.text.rope, context.image.rope], dim=1).transpose(1, 2)
        patch_args = {
            "img": image,
            "txt": text,
            "vec": self.temb,
            "pe": rope,
            "transformer_options": self.runtime.options,
        }
        out = self.runtime.block_replacements["double_block", index](patch_args, {"original_block": run_original_block})
        return out["txt"], out["img"]
