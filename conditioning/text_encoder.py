"""Forward passes of ComfyUI's Qwen text encoders, with the same inputs as in transformers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from PIL import Image

from ..core.positions import build_mrope_positions
from ..core.prompts import TextEncoderConfig
from ..core.sizes import Size
from ..models.common.text_encoders import KeysAndValues, iter_layer_outputs


class VisionTokens(NamedTuple):
    """The vision tower's output for one image."""

    grid: Size
    tokens: torch.Tensor
    deepstack: Sequence[torch.Tensor]  # Qwen3-VL adds these after its first layers


class EncodedSegment(NamedTuple):
    """An image and the tokens before it, or the tokens after the last image. Later segments cannot affect it."""

    states: torch.Tensor  # the hidden states that are passed to the transformer
    kv_cache: Sequence[KeysAndValues]  # per layer, in CPU memory, for the following segments
    next_position: int
    vision_token_count: int  # the number of trailing `states` that belong to the image


class PromptEmbedding(NamedTuple):
    states: torch.Tensor
    slots: tuple[int, ...]  # the indices at which vision tokens were removed
    image_spans: tuple[slice, ...]  # the range of each image's vision tokens, if they were not removed


def encode_vision_tokens(
    network: Any, encoder: TextEncoderConfig, image: Image.Image, device: torch.device
) -> VisionTokens:
    from transformers import Qwen2VLImageProcessor

    if getattr(network, "visual", None) is None:
        raise ValueError(
            f"References need the vision tower of {encoder.label}, and this text encoder has no 'visual.*' weights. "
            "Load a complete encoder file, or disconnect the images."
        )
    inputs = Qwen2VLImageProcessor(**encoder.image_processor)(images=[image], return_tensors="pt")
    output = network.visual(inputs.pixel_values.to(device, torch.float32), inputs.image_grid_thw)
    tokens, deepstack = output if isinstance(output, tuple) else (output, [])
    _, rows, columns = inputs.image_grid_thw[0].tolist()
    return VisionTokens(Size(columns // 2, rows // 2), tokens.cpu(), [extra.cpu() for extra in deepstack])


def encode_segment(
    network: Any,
    encoder: TextEncoderConfig,
    previous_segments: Sequence[EncodedSegment],
    tokens: Sequence[int],
    vision_tokens: VisionTokens | None,
    device: torch.device,
    dtype: torch.dtype,
) -> EncodedSegment:
    """Encode `tokens` and `vision_tokens` with M-RoPE positions, running only the layers whose output is used."""
    model, text_length = network.model, len(tokens)
    x = model.embed_tokens(torch.tensor([tokens], device=device), out_dtype=dtype).to(dtype)
    start = previous_segments[-1].next_position if previous_segments else 0
    if vision_tokens:
        x = torch.cat([x, vision_tokens.tokens[None].to(x)], dim=1)
        positions = build_mrope_positions([text_length, 0], [vision_tokens.grid], device).T
        stop = start + text_length + max(vision_tokens.grid)
    else:
        positions, stop = build_mrope_positions([text_length], [], device).T[:1], start + text_length
    depth, kv_cache = len(model.layers) - encoder.skipped_layers, []
    deepstack = iter(vision_tokens.deepstack if vision_tokens else ())
    for x, keys_and_values in iter_layer_outputs(  # noqa: B020
        model, x, start + positions, depth, [segment.kv_cache for segment in previous_segments]
    ):
        if vision_tokens:
            kv_cache.append([tensor.cpu() for tensor in keys_and_values])
        if (extra := next(deepstack, None)) is not None:
            x[:, text_length:] += extra.to(x)
    if encoder.final_norm:
        x = model.norm(x)
    states = x[:, : text_length if encoder.has_image_slots else None].to("cpu", torch.float32, copy=True)
    return EncodedSegment(states, kv_cache, stop, states.shape[1] - text_length)


def concat_segments(segments: Sequence[EncodedSegment], encoder: TextEncoderConfig, drop_count: int) -> PromptEmbedding:
    ends = [end - drop_count for end in accumulate(segment.states.shape[1] for segment in segments[:-1])]
    states = torch.cat([segment.states for segment in segments], dim=1)[:, drop_count:]
    image_spans = tuple(
        slice(end - segment.vision_token_count, end) for segment, end in zip(segments, ends, strict=False)
    )
    return PromptEmbedding(states, tuple(ends) if encoder.has_image_slots else (), image_spans)
