"""Convert a transformer's state dict to the single-file layout, quantize it, and build random LoRAs for it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from comfy.quant_ops import QUANT_ALGOS

from ..comfy_compat.quantization import QUANT_FORMAT_SUFFIX, quantize_layer
from ..core.variants import Family
from ..utils.checkpoint import Tensors

_CONVROT_GROUP_SIZE = 256  # input features per rotation group


class QuantizationFormat(NamedTuple):
    layer_config: dict[str, Any] | None  # each layer's `comfy_quant` metadata; None is a plain cast to fp8
    options: Mapping[str, object] = {}  # for ComfyUI's quantizer
    always_quantizes_inputs: bool = False  # if False, inputs are quantized only on a GPU with the format's kernels


_SCALED_FP8 = QuantizationFormat({"format": "float8_e4m3fn"}, {"scale": "recalculate"})
_FORMATS = {
    "fp8": QuantizationFormat(None),
    "fp8_scaled": _SCALED_FP8,  # the older form, with one marker for the whole file
    "fp8_mixed": _SCALED_FP8,  # the first block is not quantized
    "mxfp8": QuantizationFormat({"format": "mxfp8"}),
    "nvfp4": QuantizationFormat({"format": "nvfp4"}),
    "int8_convrot": QuantizationFormat(
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": _CONVROT_GROUP_SIZE},
        {"per_channel": True, "convrot": True},
        always_quantizes_inputs=True,
    ),
    "int4_convrot": QuantizationFormat(
        {"format": "convrot_w4a4", "convrot_groupsize": _CONVROT_GROUP_SIZE}, always_quantizes_inputs=True
    ),
    "w4a8": QuantizationFormat(
        {"format": "asym_w4a8_int8", "convrot_groupsize": _CONVROT_GROUP_SIZE}, always_quantizes_inputs=True
    ),
}
FORMATS = {
    name: spec
    for name, spec in _FORMATS.items()
    if not spec.layer_config or spec.layer_config["format"] in set(QUANT_ALGOS)
}


def to_single_file(family: Family, weights: Tensors) -> Tensors:
    """Convert `weights` from diffusers' keys to the single-file keys, fusing layers as `family` specifies."""
    return {
        key: torch.cat([weights[part] for part in parts]) for key, parts in _map_source_keys(family, weights).items()
    }


def to_diffusers(family: Family, tensors: Tensors, names: Iterable[str]) -> Tensors:
    """Invert `to_single_file`. `names` are the diffusers keys."""
    return {
        part: chunk
        for key, parts in _map_source_keys(family, names).items()
        for part, chunk in zip(parts, tensors[key].chunk(len(parts)), strict=True)
    }


def _map_source_keys(family: Family, names: Iterable[str]) -> dict[str, list[str]]:
    """Map each single-file key to the diffusers keys whose tensors it concatenates along dimension 0."""
    sources = {}
    for name in names:
        key, parts = name, [name]
        for fused, layers in family.fused.items():
            if match := re.fullmatch(rf"(.+)\.({'|'.join(layers)})\.(\w+)", name):
                key, *parts = (f"{match[1]}.{layer}.{match[3]}" for layer in (fused, *layers))
        for pattern, replacement in family.aliases.items():
            key = re.sub(pattern, replacement, key)
        sources[key] = parts
    return sources


def quantize_state_dict(tensors: Tensors, weight_format: str) -> tuple[Tensors, Tensors]:
    """Return the tensors to store in `weight_format`, and their dequantized fp32 weights."""
    layer_config, options, _ = FORMATS[weight_format]
    if layer_config is None:
        stored = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tensors.items()}
        return stored, {key: tensor.float() for key, tensor in stored.items()}
    stored, dequantized = dict(tensors), {key: tensor.float() for key, tensor in tensors.items()}
    for key, tensor in get_block_matrices(tensors).items():
        if tensor.shape[1] % _CONVROT_GROUP_SIZE or (weight_format == "fp8_mixed" and ".0." in key):
            continue
        parts, dequantized[key] = quantize_layer(layer := key.removesuffix(".weight"), tensor, layer_config, **options)
        stored |= parts
        if weight_format == "fp8_scaled":
            del stored[layer + QUANT_FORMAT_SUFFIX]
            stored[f"{layer}.scale_weight"] = stored.pop(f"{layer}.weight_scale")
            stored["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    return stored, dequantized


def build_random_lora(weights: Tensors, seed: int, rank: int = 4) -> tuple[Tensors, Tensors]:
    """Return a LoRA's state dict and its delta for each block matrix. A delta has the magnitude of its weight."""
    generator, lora, deltas = torch.Generator().manual_seed(seed), Tensors(), Tensors()
    for key, weight in sorted(get_block_matrices(weights).items()):
        out_features, in_features = weight.shape
        down, up = (torch.randn(shape, generator=generator) for shape in ((rank, in_features), (out_features, rank)))
        up *= weight.float().std() / rank**0.5
        layer = f"transformer.{key.removesuffix('.weight')}"
        lora |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
        deltas[key] = up @ down
    return lora, deltas


def get_block_matrices(tensors: Tensors) -> Tensors:
    block_pattern = re.compile(r"(blocks|layers|refiner)\.\d+\.")
    return {key: t for key, t in tensors.items() if t.ndim == 2 and block_pattern.search(key) and "visual" not in key}
