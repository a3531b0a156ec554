"""The residuals that ControlNets add to Qwen-Image's image stream.

A ControlNet attends to the text and the target but not to references, so it runs on a separate sequence, before the
model.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..common.attention import full_attention
from ..common.controlnet import compute_fun_input
from ..common.inputs import Condition, ControlInput, ForwardInputs
from ..common.layout import Shard
from ..common.modules import BlockList
from ..common.runtime import Runtime
from .block import DualStreamContext, StreamContext, run_block
from .controlnet import InstantXControlNet
from .modulation import compute_modulation, embed_timestep
from .modules import InstantXModules, QwenBackbone, QwenBlock, QwenFunModules, QwenModules
from .sequence import RopeCache, build_layout, build_text_mask, patchify


class _CachedResiduals(NamedTuple):
    key: Hashable  # detects most misses without a device synchronization
    input_tensors: list[Tensor]
    residuals: Sequence[Tensor]


class ControlNetResiduals:
    def __init__(self, diffusion_model: QwenModules, rope_cache: RopeCache) -> None:
        self.diffusion_model, self.rope_cache = diffusion_model, rope_cache
        self.instantx_cache: dict[int, _CachedResiduals] = {}  # the latest result, by control index

    def __call__(self, inputs: ForwardInputs, runtime: Runtime) -> list[list[Tensor]]:
        """Return, for each of the model's blocks, the residuals to add to the leading image tokens of its output."""
        depth = len(self.diffusion_model.transformer_blocks)
        by_block: list[list[Tensor]] = [[] for _ in range(depth)]
        for block_residuals, builtin_residual in zip(by_block, inputs.residuals, strict=False):
            block_residuals += [] if builtin_residual is None else [builtin_residual]
        unpatched = replace(runtime, options=runtime.options | {"patches": {}}) if inputs.controls else runtime
        for control_index, control in enumerate(inputs.controls):
            controlnet = runtime.run.controlnets[control.file]
            block_interval = depth // controlnet.depth
            if isinstance(controlnet, InstantXControlNet):
                residuals = self._run_instantx_cached(control_index, control, inputs, unpatched)
                block_indices = range(depth)
            else:
                residuals = self._run_controlnet(control, inputs, unpatched)
                block_indices = range(0, depth, block_interval)
            for index in block_indices:
                by_block[index].append(residuals[index // block_interval])
        return by_block

    def _run_instantx_cached(
        self, control_index: int, control: ControlInput, inputs: ForwardInputs, runtime: Runtime
    ) -> Sequence[Tensor]:
        """Run InstantX, or reuse the other CFG branch's result: both branches pass it the same inputs."""
        assert control.text is not None
        key = control.file, control.strength, inputs.scalar_timestep
        input_tensors = [inputs.timestep, inputs.x, control.hint, control.text]
        cached = self.instantx_cache.pop(control_index, None)
        if cached and cached.key == key and all(map(torch.equal, cached.input_tensors, input_tensors)):
            return cached.residuals
        del cached
        residuals = self._run_controlnet(control, inputs._replace(condition=Condition(control.text)), runtime)
        self.instantx_cache[control_index] = _CachedResiduals(key, [x.clone() for x in input_tensors], residuals)
        return residuals

    def _run_controlnet(self, control: ControlInput, inputs: ForwardInputs, runtime: Runtime) -> Sequence[Tensor]:
        """Return one residual per block of the ControlNet."""
        controlnet, linear = runtime.run.controlnets[control.file], runtime.linear
        is_instantx = isinstance(controlnet, InstantXControlNet)
        instantx, fun = cast(InstantXModules, controlnet), cast(QwenFunModules, controlnet)
        embedders: QwenBackbone = instantx if is_instantx else self.diffusion_model
        blocks = instantx.transformer_blocks if is_instantx else cast(BlockList[QwenBlock], fun.control_blocks)
        output_layers = (
            list(instantx.controlnet_blocks) if is_instantx else [block.after_proj for block in fun.control_blocks]
        )
        prompt, mask = inputs.condition.text, build_text_mask(inputs.condition)
        layout = build_layout(Condition(prompt), inputs.x)
        target, (_, rope) = layout.target, self.rope_cache(layout, [inputs.x], "index")
        temb = embed_timestep(embedders, inputs.timestep, inputs.x.dtype, linear)

        def run_shard(shard: Shard) -> Tensor:
            patches, hint = (shard.slice_tokens(patchify(latent), target.start) for latent in (inputs.x, control.hint))
            text = linear(embedders.txt_in, shard.slice_tokens(embedders.txt_norm(prompt)))
            image = linear(embedders.img_in, patches)
            if is_instantx:
                image += linear(instantx.controlnet_x_embedder, hint)
            else:
                image = compute_fun_input(fun.control_blocks, linear(fun.control_img_in, hint), image, linear)
            text_rope, image_rope = shard.slice_tokens(rope).tensor_split([text.shape[1]], dim=1)
            context = DualStreamContext(
                StreamContext(text_rope, linear), StreamContext(image_rope, linear), full_attention, mask
            )
            outputs = []
            for index, block in runtime.iter_blocks(blocks):
                text, image = run_block(
                    block, text, image, compute_modulation(block, temb, len(image), linear), context, runtime
                )
                outputs.append(linear(output_layers[index], image))
            return torch.cat(outputs, dim=-1).mul_(control.strength)

        return runtime.run_sharded(target.stop, run_shard, target.tokens).chunk(len(blocks), dim=-1)
