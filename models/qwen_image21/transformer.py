"""Qwen-Image 2.1's forward pass: one block-causal sequence of the prompt, its references and the target.

The tokens before the target are the prefix, which is modulated with timestep 0 and never attends to the target. A
forward pass can therefore cover one prefix segment (prefill), only the target (with a KV cache), or the whole sequence.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import kernels
from ...cache.store import CacheEntry
from ...comfy_compat.later_features import TARGET_EMBEDDINGS
from ...comfy_compat.layers import get_dequantized_weights
from ...kernels.attention import unwrap_tensor
from ..common.attention import AttentionFunction, NagAttention
from ..common.attention_guidance import NO_ATTENTION_GUIDANCE
from ..common.controlnet import FunBranch
from ..common.embeddings import compute_rope, compute_timestep_embedding
from ..common.guided_attention import GuidedAttention, GuidedAttentionCache
from ..common.inputs import Condition, ControlInput, ForwardInputs
from ..common.layout import Shard, TokenLayout
from ..common.linear import LinearExecutor
from ..common.model_patch_hooks import reject_patches_with_guidance
from ..common.runtime import Runtime
from ..common.seamless import enable_wrapping
from .block import EPS, Qwen21Modulation, SingleStreamContext, run_block
from .kv_cache import KVCache
from .modules import Qwen21Block, Qwen21FunBlock, Qwen21FunModules, Qwen21Modules
from .prefill import CACHE_OPTION, Prefill, build_controlnet_key
from .sequence import (
    block_causal_attention,
    build_layout,
    compute_position_ids,
    count_targets,
    get_target_frame,
    splice_references,
    to_tokens,
)

SUPPORTED_PATCHES = frozenset({"post_input", "attn1_patch", "single_block"})  # these need the whole sequence


class Qwen21Runner:
    def __init__(self, diffusion_model: Qwen21Modules) -> None:
        self.diffusion_model, self.guided_attention_cache = diffusion_model, GuidedAttentionCache()
        self.rope_cache: dict[TokenLayout, Tensor] = {}
        # The inner key is `build_controlnet_key`.
        self.kv_caches: WeakKeyDictionary[Condition, dict[Hashable, KVCache]] = WeakKeyDictionary()
        self.segments: WeakValueDictionary[Hashable, CacheEntry] = WeakValueDictionary()  # shared by `kv_caches`

    def prepare_forward(self, inputs: ForwardInputs, runtime: Runtime) -> "Qwen21ForwardPass":
        diffusion_model = self.diffusion_model
        condition = inputs.condition
        layout = build_layout(inputs.condition, inputs.x)
        if condition.text_mask is not None and not condition.text_mask.all():
            raise ValueError("Qwen-Image 2.1 takes no padded prompts here. Encode the prompt with Plumbline Encode.")
        if condition.attention_guidance:
            reject_patches_with_guidance(runtime, *sorted(SUPPORTED_PATCHES))
        elif not _can_use_kv_cache(runtime):
            rope = self._get_rope(layout, inputs.x)
            return Qwen21ForwardPass(
                diffusion_model,
                inputs,
                runtime,
                layout,
                rope,
                partial(block_causal_attention, layout),
                full_sequence=(layout, rope),
            )
        guided_attention = self.guided_attention_cache(condition, layout, inputs.x)
        controlnet_key = build_controlnet_key(inputs.controls, runtime)
        kv_caches = self.kv_caches.setdefault(condition, {}) if _can_use_kv_cache(runtime) else {}
        if controlnet_key not in kv_caches:
            kv_caches[controlnet_key] = self._build_kv_cache(inputs, guided_attention, runtime)
        layout = _remove_guidance_spans(layout)
        rope = self._get_rope(layout, inputs.x)
        target, target_rope = TokenLayout.from_spans([layout.target]), rope[:, layout.prefix :]
        # Not causal: the target attends to the whole prefix and to all of itself.
        attention_fn = guided_attention.attention_fn
        return Qwen21ForwardPass(
            diffusion_model,
            inputs,
            runtime,
            target,
            target_rope,
            attention_fn,
            kv_caches[controlnet_key],
            guided_attention,
            (layout, rope),
        )

    def _get_rope(self, layout: TokenLayout, like: Tensor) -> Tensor:
        if layout not in self.rope_cache:
            self.rope_cache[layout] = compute_rope(
                self.diffusion_model.pe_embedder, compute_position_ids(layout, like.device)
            ).contiguous()
        return self.rope_cache[layout]

    def _build_kv_cache(self, inputs: ForwardInputs, guided_attention: GuidedAttention, runtime: Runtime) -> KVCache:
        """Build the KV cache of the prefix.

        Each guidance text adds one segment, computed as if it were the prompt's text after the last reference.
        """
        condition = replace(inputs.condition, attention_guidance=NO_ATTENTION_GUIDANCE)
        (entries, frame), slots = self._prefill_segments(inputs, condition, runtime), condition.slots
        shared_text, references = condition.text[:, : max(slots, default=0)], condition.references[: len(slots)]
        for text, states in zip(guided_attention.guidance.texts, guided_attention.text_states, strict=True):
            text_condition = Condition(
                torch.cat([shared_text, states.expand(len(shared_text), -1, -1)], dim=1), references, slots=slots
            )
            (*_, last_segment), text_frame = self._prefill_segments(inputs, text_condition, runtime, text.lora_owner)
            entries.append(self._shift_rope(last_segment, frame - text_frame))
        return KVCache(entries, inputs.x.device)

    def _prefill_segments(
        self, inputs: ForwardInputs, condition: Condition, runtime: Runtime, lora_owner: int | None = None
    ) -> tuple[list[CacheEntry], int]:
        """Return the prefix segments of `condition`, and the RoPE frame of a target that follows them."""
        layout, inputs = build_layout(condition, inputs.x), inputs._replace(condition=condition)
        active_segments = self.segments if runtime.run.cache_policy.across_steps else {}
        prefill = Prefill(
            self.diffusion_model,
            self._extract_kv,
            inputs,
            runtime,
            layout,
            self._get_rope(layout, inputs.x),
            active_segments,
            lora_owner,
        )
        return prefill.get_segments(), get_target_frame(layout)

    def _extract_kv(
        self, inputs: ForwardInputs, runtime: Runtime, layout: TokenLayout, rope: Tensor, kv_cache: KVCache
    ) -> None:
        """Run the blocks on the segment in `inputs` to fill `kv_cache`. `layout` describes the whole sequence."""
        segment_layout = build_layout(inputs.condition, inputs.x)
        Qwen21ForwardPass(
            self.diffusion_model,
            inputs,
            runtime,
            segment_layout,
            rope,
            partial(block_causal_attention, layout),
            kv_cache,
        )()

    def _shift_rope(self, segment: CacheEntry, frame_offset: int) -> CacheEntry:
        """Return `segment` with its keys rotated by `frame_offset` frames.

        This restores the distance to the target that the keys would have in their own prompt.
        """
        rope = compute_rope(
            self.diffusion_model.pe_embedder, torch.tensor([[frame_offset, 0.0, 0.0]], device=segment.device)
        )
        return CacheEntry(
            {name: [kernels.apply_rope(k, rope), v] for name, (k, v) in segment.value.items()}, segment.device
        )


@dataclass(frozen=True)
class Qwen21ForwardPass:
    diffusion_model: Qwen21Modules
    inputs: ForwardInputs
    runtime: Runtime
    layout: TokenLayout  # of the tokens that this pass computes
    rope: Tensor
    attention_fn: AttentionFunction | NagAttention
    kv_cache: KVCache | None = None  # of the tokens before those that this pass computes
    guided_attention: GuidedAttention | None = None  # only in a pass over the target alone
    full_sequence: tuple[TokenLayout, Tensor] | None = None  # layout and RoPE of all keys, if the pass has a target

    def __call__(self) -> Tensor:
        timesteps, layout = [self.inputs.timestep], self.layout
        if self.full_sequence:
            self._enable_wrapping(*self.full_sequence)
        if layout.prefix and layout.target.length:
            timesteps.insert(0, self.inputs.timestep.new_zeros(1))
        tembs = [
            embed_timestep(self.diffusion_model, timestep, self.inputs.x.dtype, self.runtime.linear)
            for timestep in timesteps
        ]
        tokens = self.runtime.run_sharded(
            layout.length, partial(self._run_shard, tembs, self._compute_modulation(tembs)), layout.target.tokens
        )
        return tokens.transpose(1, 2).reshape(self.inputs.x.shape)

    def _bind_kv_cache(self, block_key: Hashable) -> AttentionFunction | NagAttention:
        return (
            self.attention_fn if self.kv_cache is None else self.kv_cache.bind_attention(self.attention_fn, block_key)
        )

    def _enable_wrapping(self, layout: TokenLayout, rope: Tensor) -> None:
        aligned = [span for span in layout.get_spans("reference") if span.grid == layout.target.grid]
        enable_wrapping(self.runtime.options, rope, [layout.target, *aligned], layout.get_spans("text"), layout.prefix)

    def _run_shard(self, tembs: list[Tensor], modulation: Qwen21Modulation, shard: Shard) -> Tensor:
        target_start = shard.to_local_slice(self.layout.target.tokens).start
        x, rope = self._embed_tokens(shard)
        linear, guided_attention = self.runtime.linear, self.guided_attention
        linear = (
            guided_attention.bind_lora_masks(linear, guided_attention.layout.prefix + shard.start, x)
            if guided_attention
            else linear
        )
        context = SingleStreamContext(rope, linear, modulation, target_start if len(tembs) > 1 else None)
        branches = [self._build_controlnet_branch(control, x, shard) for control in self.inputs.controls]
        for index, block in self.runtime.iter_blocks(self.diffusion_model.transformer_blocks, "single"):
            x = self._run_patched_block(index, block, x, context, tembs, branches)
        return self._project_output(x[:, target_start:], tembs[-1])

    def _compute_modulation(self, tembs: list[Tensor]) -> Qwen21Modulation:
        modulation = self.runtime.linear(self.diffusion_model.modulation[1], F.silu(torch.cat(tembs)))[:, None]
        attention_scale, attention_gate, mlp_scale, mlp_gate = modulation.chunk(4, dim=-1)
        parts = attention_scale.contiguous(), attention_gate.tanh(), mlp_scale.contiguous(), mlp_gate.tanh()
        return Qwen21Modulation(*(part.split([len(temb) for temb in tembs]) for part in parts))

    def _embed_tokens(self, shard: Shard) -> tuple[Tensor, Tensor]:
        x = self.runtime.linear(
            self.diffusion_model.img_in,
            shard.slice_tokens(to_tokens(self._add_target_embeddings()), self.layout.prefix),
        )
        if self.layout.prefix:
            x = torch.cat([shard.slice_tokens(self._embed_prefix()), x], dim=1)
        rope = shard.slice_tokens(self.rope)
        for patch in self.runtime.get_patches("post_input"):
            out = patch({"img": x, "pe": rope, "transformer_options": self.runtime.options})
            x, rope = out["img"], out.get("pe", rope)
        return x, rope

    def _add_target_embeddings(self) -> Tensor:
        """Add each target's learned offset to the latent, if a file or LoRA supplied target embeddings."""
        x, embeddings = self.inputs.x, getattr(self.diffusion_model, TARGET_EMBEDDINGS, None)
        if embeddings is None or embeddings.weight is None:
            return x
        return torch.stack(embeddings(list(x.unbind(2)) if x.ndim == 5 else [x]), dim=2)

    def _embed_prefix(self) -> Tensor:
        layers, linear, condition = self.diffusion_model.txt_in, self.runtime.linear, self.inputs.condition
        text_fp32 = condition.text.float()
        # The stored weight is offset by -1.
        with get_dequantized_weights(layers.text_norm, text_fp32) as (norm_weight, _):
            normed = F.rms_norm(text_fp32, text_fp32.shape[-1:], norm_weight + 1, EPS).to(condition.text.dtype)
        text = linear(layers.out_layer, F.gelu(linear(layers.in_layer, normed), approximate="tanh"))
        return splice_references(
            text, [linear(self.diffusion_model.img_in, to_tokens(x)) for x in condition.references], self.layout
        )

    def _build_controlnet_branch(self, control: ControlInput, x: Tensor, shard: Shard) -> FunBranch[Qwen21FunBlock]:
        """Build the branch of `control`. The hint is zero over the prefix, so the prefix remains cacheable."""
        controlnet: Qwen21FunModules = self.runtime.run.controlnets[control.file]
        linear = self.runtime.linear
        hint = to_tokens(control.hint).repeat(1, count_targets(self.inputs.x), 1)
        hint = linear(controlnet.control_img_in, shard.slice_tokens(hint, self.layout.prefix))
        hint = F.pad(hint, (0, 0, x.shape[1] - hint.shape[1], 0))
        return FunBranch(
            controlnet.control_blocks, hint, x, control, len(self.diffusion_model.transformer_blocks), linear
        )

    def _run_patched_block(
        self,
        index: int,
        block: Qwen21Block,
        x: Tensor,
        context: SingleStreamContext,
        tembs: list[Tensor],
        branches: list[FunBranch[Qwen21FunBlock]],
    ) -> Tensor:
        """Run `block` or its `patches_replace` replacement, then the ControlNets and the `single_block` patches."""
        runtime = self.runtime
        if ("single_block", index) in runtime.block_replacements:
            x = self._run_block_replacement(index, block, x, context, tembs)
        else:
            x = run_block(block, x, context, self._bind_kv_cache(index), runtime)
        for control_index, branch in enumerate(branches):
            x = branch.add_residual(x, index, partial(self._run_controlnet_block, control_index, context))
        for patch in runtime.get_patches("single_block"):
            patch_args = {"img": x, "x": self.inputs.x, "block_index": index, "transformer_options": runtime.options}
            x = patch(patch_args)["img"]
        return x

    def _run_controlnet_block(
        self, control_index: int, context: SingleStreamContext, index: int, block: Qwen21Block, x: Tensor
    ) -> Tensor:
        return run_block(block, x, context, self._bind_kv_cache((control_index, index)), self.runtime)

    def _project_output(self, target: Tensor, temb: Tensor) -> Tensor:
        linear = self.runtime.linear
        if not self.layout.target.length:  # prefill: only the keys and values are needed
            return target.new_empty(len(target), 0, self.diffusion_model.proj_out.out_features)
        return linear(
            self.diffusion_model.proj_out,
            kernels.modulated_layer_norm(
                target, linear(self.diffusion_model.norm_out.linear, F.silu(temb))[None, :, None]
            ),
        )

    def _run_block_replacement(
        self, index: int, block: Qwen21Block, x: Tensor, context: SingleStreamContext, tembs: list[Tensor]
    ) -> Tensor:
        """Call the block's replacement. The built-in Fun ControlNet runs its blocks with `mod` and `attn_fn`."""
        attention_fn, options = self._bind_kv_cache(index), self.runtime.options

        def run_original_block(patch_args: dict[str, Any]) -> dict[str, Tensor]:
            runtime = replace(self.runtime, options=patch_args["transformer_options"])
            return {
                "img": run_block(
                    block, patch_args["img"], context._replace(rope=patch_args["pe"]), attention_fn, runtime
                )
            }

        def compute_attention(q: Any, k: Any, v: Any, *_: object, **__: object) -> Tensor:
            return self.runtime.compute_attention(
                attention_fn, block.attn, unwrap_tensor(q), unwrap_tensor(k), unwrap_tensor(v)
            )

        patch_args = {
            "img": x,
            "vec": torch.cat(tembs[::-1]),
            "pe": context.rope,
            "mod": (*context.modulation, torch.zeros_like(context.modulation.attention_scale[0])),
            "attn_fn": compute_attention,
            "prefix_len": self.layout.prefix,
            "transformer_options": options,
        }
        return self.runtime.block_replacements["single_block", index](
            patch_args, {"original_block": run_original_block}
        )["img"]


def embed_timestep(
    diffusion_model: Qwen21Modules, timestep: Tensor, dtype: torch.dtype, linear: LinearExecutor
) -> Tensor:
    mlp = diffusion_model.time_text_embed.timestep_embedder
    return linear(mlp.linear_2, F.silu(linear(mlp.linear_1, compute_timestep_embedding(1000 * timestep).to(dtype))))


def _can_use_kv_cache(runtime: Runtime) -> bool:
    is_patched = runtime.block_replacements or any(map(runtime.get_patches, SUPPORTED_PATCHES))
    is_disabled = runtime.options.get(CACHE_OPTION, {}).get("device") == "off"
    return runtime.run.cache_policy.across_steps and not (is_patched or is_disabled)


def _remove_guidance_spans(layout: TokenLayout) -> TokenLayout:
    return TokenLayout.from_spans((span for span in layout.spans if span.kind != "guidance"), has_prefix=True)
