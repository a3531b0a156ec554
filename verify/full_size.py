"""Model files of the released sizes with random weights, which both Plumbline and the built-in loaders read."""

import json
import re
import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from comfy import model_management
from safetensors.torch import save
from torch import nn

from ..core.variants import Variant
from ..utils.checkpoint import Tensors
from ..utils.dependencies import import_from_diffusers
from . import files
from .comfy_modes import build_builtin_vae
from .tiny_models import scale_noise

NO_FILE = Path(__file__).parent  # the `path` argument of a loader whose weights come from memory

_CLASSES = {  # by variant: diffusers' transformer class, and ComfyUI's kind of autoencoder
    "z-image-turbo": ("ZImageTransformer2DModel", "flux"),
    "qwen-image-2.1": ("QwenImage21Transformer2DModel", "wan2.2"),
    "qwen-image-edit-2511": ("QwenImageTransformer2DModel", "wan2.1"),
}
_LORA_RANK = 64
_LORA_MAGNITUDE = 0.05  # of the update, relative to the weight


def build_transformer(variant: Variant) -> Tensors:
    """Return a single file's tensors on the meta device. diffusers' classes default to the released sizes."""
    with torch.device("meta"):
        transformer = import_from_diffusers(_CLASSES[variant.name][0])()
        marker = {variant.marker: torch.empty(0)} if variant.marker else {}
    return files.to_single_file(variant.family, transformer.state_dict()) | marker


def build_text_encoder(variant: Variant) -> Tensors:
    """Return a single file's tensors on the meta device."""
    with torch.device("meta"):
        encoder, renames = _build_encoder_module(variant.family.encoder.comfyui_name)
    tensors = {key: tensor for key, tensor in encoder.state_dict().items() if key != "lm_head.weight"}
    for old, new in renames.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return tensors


def _build_encoder_module(name: str) -> tuple[nn.Module, dict[str, str]]:
    def build_config(width: int, hidden: int, layers: int, heads: int, kv_heads: int, **rope: Any) -> dict[str, Any]:
        sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
        attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
        return sizes | attention | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, **rope}}

    if name == "qwen3_4b":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**build_config(2560, 9728, 36, 32, 8))), {}
    if name == "qwen3vl_8b":
        text = build_config(4096, 12288, 36, 32, 8, mrope_section=[24, 20, 20])
        config = transformers.Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": 4096})
        return transformers.Qwen3VLForConditionalGeneration(config), {}
    text = build_config(3584, 18944, 28, 28, 4, mrope_section=[16, 24, 24]) | {"vocab_size": 152064}
    vision = {"hidden_size": 1280, "intermediate_size": 3420}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    renames = {"model.language_model.": "model.", "model.visual.": "visual."}
    return transformers.Qwen2_5_VLForConditionalGeneration(config), renames


def build_vae(variant: Variant) -> Tensors:
    """Return a single file's tensors on the meta device."""
    with torch.device("meta"):
        return build_builtin_vae(_CLASSES[variant.name][1]).state_dict()


def build_lora(transformer: Tensors, seed: int) -> Tensors:
    """Return a random LoRA for the attention and MLP of each block."""
    generator, tensors = torch.Generator().manual_seed(seed), Tensors()

    @cache
    def draw_factor(rows: int, columns: int, scale: float) -> torch.Tensor:
        return (scale * columns**-0.5 * torch.randn(rows, columns, generator=generator)).bfloat16()

    for key, weight in files.get_block_matrices(transformer).items():
        if "mod" not in key:
            layer = f"diffusion_model.{key.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = draw_factor(_LORA_RANK, weight.shape[1], 1)
            tensors[f"{layer}.lora_B.weight"] = draw_factor(weight.shape[0], _LORA_RANK, _LORA_MAGNITUDE)
    return tensors


def fill_random(meta_tensors: Tensors, weight_format: str = "bf16") -> Tensors:
    """Return random tensors of these shapes in `weight_format`. Repeated blocks share their tensors, to save RAM."""
    device = model_management.get_torch_device()
    generator = torch.Generator(device).manual_seed(0)

    @cache
    def draw_parts(key: str, shape: torch.Size) -> Mapping[str, torch.Tensor]:
        """Return the tensors that store one weight, by the last component of their key."""
        parts = {key: scale_noise(key, torch.randn(shape, generator=generator, device=device)).bfloat16()}
        if weight_format != "bf16":
            parts, _ = files.quantize_state_dict(parts, weight_format)
        return {name.rpartition(".")[2]: part.cpu() for name, part in parts.items()}

    return {
        "".join(key.rpartition(".")[:2]) + name: part
        for key, tensor in meta_tensors.items()
        for name, part in draw_parts(re.sub(r"\.\d+\.", ".1.", key), tensor.shape).items()
    }


def write_tensors(tensors: Tensors, path: Path) -> None:
    """Write a safetensors file. The library's writer rejects tensors that share memory."""
    ordered, header, offset = sorted(tensors.items(), key=lambda item: -item[1].itemsize), {}, 0
    for key, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[key] = {"dtype": _get_dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, tensor in ordered:
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]
