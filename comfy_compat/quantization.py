"""ComfyUI's state dict format for quantized weights."""

import json
from dataclasses import replace
from typing import Any

import comfy.quant_ops
import comfy.utils
import torch

from ..utils.checkpoint import Checkpoint, Tensors

QUANT_FORMAT_SUFFIX = ".comfy_quant"  # key suffix of a quantized layer's config: JSON in a uint8 tensor
QUANT_METADATA_KEY = "_quantization_metadata"  # older files store all layer configs under this metadata key


def convert_legacy_quantization(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with a config tensor per quantized layer. Older files use metadata or imply the format."""
    tensors, _ = comfy.utils.convert_old_quants(dict(checkpoint.tensors), "", checkpoint.metadata)
    return replace(checkpoint, tensors=tensors)


def find_quantized_layers(checkpoint: Checkpoint) -> set[str]:
    return {key.removesuffix(QUANT_FORMAT_SUFFIX) for key in checkpoint.tensors if key.endswith(QUANT_FORMAT_SUFFIX)}


def quantize_layer(
    layer: str, weight: torch.Tensor, quant_config: dict[str, Any], **options: object
) -> tuple[Tensors, torch.Tensor]:
    """Quantize `weight` as `quant_config` specifies. Return the state dict of `layer` and the dequantized weight."""
    layout = comfy.quant_ops.QUANT_ALGOS[quant_config["format"]]["comfy_tensor_layout"]
    quantized = comfy.quant_ops.QuantizedTensor.from_float(weight.float(), layout, **options)
    tensors = {
        key: tensor.view(torch.uint8) if str(tensor.dtype).endswith("e8m0fnu") else tensor  # stored as uint8
        for key, tensor in quantized.state_dict(f"{layer}.weight").items()
    }
    tensors[layer + QUANT_FORMAT_SUFFIX] = torch.tensor(list(json.dumps(quant_config).encode()), dtype=torch.uint8)
    return tensors, quantized.dequantize()
