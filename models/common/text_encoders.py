"""Builders for ComfyUI's Qwen text encoders at any size and for their CLIP wrapper, and a KV-cached forward pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import comfy.sd1_clip
import torch
import torch.nn.functional as F
from comfy.sd import CLIP
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import llama, qwen3vl, qwen_vl
from torch import nn

from ...comfy_compat.memory import unregister_model
from ...comfy_compat.models import create_patcher, get_storage_kwargs
from ...core.prompts import QWEN3, QWEN3_VL, QWEN25_VL, TextEncoderConfig
from ...kernels.attention import unwrap_tensor
from ...utils.checkpoint import Checkpoint

TOKENIZER_DIRECTORY = Path(comfy.sd1_clip.__file__).parent / "text_encoders" / "qwen25_tokenizer"

KeysAndValues = Sequence[torch.Tensor]  # of one layer, each (B, H, L, D)

_HEAD_SIZE = 128
_CONFIGS = {QWEN25_VL: llama.Qwen25_7BVLI_Config, QWEN3_VL: llama.Qwen3VL_8BConfig, QWEN3: llama.Qwen3_4BConfig}


class ClipModel(comfy.sd1_clip.SD1ClipModel):
    """A CLIP model whose network is returned by `build`, which receives the keyword arguments for ComfyUI's layers."""

    def __init__(
        self, encoder: TextEncoderConfig, build: Callable[[dict[str, Any]], nn.Module], **arguments: Any
    ) -> None:
        def build_model(_config: object, dtype: torch.dtype, device: torch.device, operations: Any) -> nn.Module:
            return build({"dtype": dtype, "device": device, "ops": operations})

        clip_model = partial(comfy.sd1_clip.SDClipModel, textmodel_json_config={}, model_class=build_model)
        super().__init__(name=encoder.comfyui_name, clip_model=clip_model, **arguments)


def build_clip(
    tokenizer: Callable[..., object],
    model: Callable[..., ClipModel],
    source: Path,
    dtype: torch.dtype,
    quantized: bool,
    dynamic: bool,
) -> CLIP:
    options: dict[str, Any] = {"dtype": dtype, "initial_device": torch.device("cpu")}
    if quantized:
        options["quantization_metadata"] = {"mixed_ops": True}
    clip = CLIP(ClipTarget(tokenizer, model), model_options=options, disable_dynamic=not dynamic)
    if get_storage_kwargs(source).get("fast_disk"):  # CLIP detects fast_disk only for weights that it loads itself
        original_patcher, devices = clip.patcher, (clip.patcher.load_device, clip.patcher.offload_device)
        unregister_model(original_patcher)  # CLIP loads it on a CPU, and a dead entry breaks built-in ControlNets
        vars(clip.cond_stage_model).pop("dynamic_pins", None)
        clip.patcher = create_patcher(clip.cond_stage_model, source, dynamic, devices)
        clip.patcher.set_model_compute_dtype(torch.float32)
        clip.patcher.hook_mode, clip.patcher.is_clip = original_patcher.hook_mode, True
    return clip


def find_clip_model(model: nn.Module, encoder: TextEncoderConfig) -> Any:
    """Return the child of the CLIP `model` whose `transformer` is `encoder`, or None."""
    return getattr(model, encoder.comfyui_name, None)


def iter_layer_outputs(
    model: Any, x: torch.Tensor, positions: torch.Tensor, layer_count: int, past_kv: Sequence[Sequence[KeysAndValues]]
) -> Iterator[tuple[torch.Tensor, KeysAndValues]]:
    """Yield the hidden states, and the new keys and values, of each of the first `layer_count` layers.

    Attention is causal, and also covers `past_kv`, the KV cache of the preceding tokens, indexed by segment and then by
    layer. `x` may be overwritten.
    """
    rope, length = model.compute_freqs_cis(positions, x.device), x.shape[1]
    past_length = sum(segment[0][0].shape[2] for segment in past_kv)
    mask = x.new_full((length, past_length + length), -torch.inf).triu_(past_length + 1) if past_length else None
    for index, layer in enumerate(model.layers[:layer_count]):
        new_kv: list[torch.Tensor] = []
        attention_fn = partial(_attend_with_kv_cache, [segment[index] for segment in past_kv], new_kv, mask)
        x = layer(x=x, attention_mask=None, freqs_cis=rope, optimized_attention=attention_fn, past_key_value=None)[0]
        yield x, new_kv


def _attend_with_kv_cache(
    past_kv: Sequence[KeysAndValues],
    new_kv: list[torch.Tensor],
    causal_mask: torch.Tensor | None,
    *args: Any,
    **_: object,
) -> torch.Tensor:
    q, *new_kv[:] = map(unwrap_tensor, args[:3])
    k, v = (torch.cat([x.to(q.device) for x in segments], dim=2) for segments in zip(*past_kv, new_kv, strict=True))
    k, v = (kv_heads.repeat_interleave(q.shape[1] // kv_heads.shape[1], dim=1) for kv_heads in (k, v))
    return (
        F.scaled_dot_product_attention(q, k, v, causal_mask, is_causal=causal_mask is None).transpose(1, 2).flatten(2)
    )


def build_encoder_network(
    encoder: TextEncoderConfig, checkpoint: Checkpoint, layer_kwargs: dict[str, Any]
) -> nn.Module:
    layer, file_config = "model.layers.0", checkpoint.config.get("text_config", checkpoint.config)
    config = _CONFIGS[encoder](
        vocab_size=checkpoint.get_out_features("model.embed_tokens.weight"),
        hidden_size=checkpoint.get_out_features(f"{layer}.input_layernorm.weight"),
        intermediate_size=checkpoint.get_out_features(f"{layer}.mlp.gate_proj.weight"),
        num_hidden_layers=file_config.get("num_hidden_layers", checkpoint.count_blocks("model.layers")),
        num_attention_heads=checkpoint.get_out_features(f"{layer}.self_attn.q_proj.weight") // _HEAD_SIZE,
        num_key_value_heads=checkpoint.get_out_features(f"{layer}.self_attn.k_proj.weight") // _HEAD_SIZE,
        final_norm=encoder.final_norm,
        lm_head=False,
    )
    network: Any = nn.Module()
    network.model, network.num_layers = llama.Llama2_(config, **layer_kwargs), config.num_hidden_layers
    if checkpoint.count_blocks("visual.blocks"):
        network.visual = _VISION_TOWER_BUILDERS[encoder](checkpoint, config.hidden_size, layer_kwargs)
    return network


def _build_qwen25_vision_tower(checkpoint: Checkpoint, output_width: int, layer_kwargs: dict[str, Any]) -> nn.Module:
    width = checkpoint.get_out_features("visual.blocks.0.norm1.weight")
    hidden = checkpoint.get_out_features("visual.blocks.0.mlp.up_proj.bias")
    depth = checkpoint.count_blocks("visual.blocks")
    tower = qwen_vl.Qwen2VLVisionTransformer(width, output_width, hidden, width // 80, depth, **layer_kwargs)
    file_config = checkpoint.config.get("vision_config", {})
    tower.fullatt_block_indexes = file_config.get("fullatt_block_indexes", tower.fullatt_block_indexes)
    return tower


def _build_qwen3_vision_tower(checkpoint: Checkpoint, output_width: int, layer_kwargs: dict[str, Any]) -> nn.Module:
    width = checkpoint.get_out_features("visual.blocks.0.norm1.weight")
    file_config = checkpoint.config.get("vision_config", {})
    sizes = {
        "hidden_size": width,
        "num_heads": width // 72,
        "intermediate_size": checkpoint.get_out_features("visual.blocks.0.mlp.linear_fc1.bias"),
        "depth": checkpoint.count_blocks("visual.blocks"),
        "out_hidden_size": output_width,
        "deepstack_visual_indexes": file_config.get("deepstack_visual_indexes", [8, 16, 24]),
    }
    tower = qwen3vl.Qwen3VLVisionModel(qwen3vl.QWEN3VL_VISION_COMMON | sizes, **layer_kwargs)
    # Store inv_freq as a plain attribute: casting the encoder would round a buffer.
    rotary = tower.rotary_pos_emb
    vars(rotary)["inv_freq"] = rotary._buffers.pop("inv_freq")
    return tower


_VISION_TOWER_BUILDERS = {QWEN25_VL: _build_qwen25_vision_tower, QWEN3_VL: _build_qwen3_vision_tower}
