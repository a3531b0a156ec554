"""Call any built-in node that takes a MODEL and returns one, with inputs that make it act on a tiny model."""

import asyncio
import zlib
from functools import cache
from unittest.mock import MagicMock

import comfy.ldm.lumina.controlnet
import comfy.ops
import nodes
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_merging import ModelSubtract
from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet

from comfyui_plumbline.loading.vae import load_vae
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.verify.tiny_models import randomize_weights

from .builtin_models import DEPTH, QWEN_21, WIDTH, get_transformer_directory
from .direct import create_conditioning, create_noise
from .graph import get_default_value

LORA_NAME = "model_nodes.safetensors"

_CPU = torch.device("cpu")
# Values for inputs whose defaults would do nothing, or nothing on so small a model.
_ACTIVE_VALUES = {
    "cfg": 3.0,
    "context_length": 1,
    "context_overlap": 0,
    "double_layers": "1",
    "end_percent": 1.0,
    "input": 0.5,
    "layers": "1",
    "lora_name": LORA_NAME,
    "loras": [{"lora_name": LORA_NAME, "strength": 1.0, "enabled": True}],
    "min_tokens": 1,
    "noise_scale": 0.5,
    "ratio": 0.5,
    "reuse_threshold": 3.0,
    "scale_x": 2.0,
    "single_layers": "1",
    "start_percent": 0.0,
}


@cache
def find_model_nodes():
    """Return each node class by its id."""
    asyncio.run(nodes.init_builtin_extra_nodes())
    return {
        node_id: node
        for node_id, node in nodes.NODE_CLASS_MAPPINGS.items()
        if "MODEL" in node.RETURN_TYPES and any(spec[0] == "MODEL" for spec in _get_input_specs(node).values())
    }


def _get_input_specs(node):
    return node.INPUT_TYPES().get("required", {}) | node.INPUT_TYPES().get("optional", {})


def build_lora(model):
    """Return a LoRA's tensors for the square layers of the second block."""
    tensors = {}
    for key, weight in model.model.state_dict().items():
        if ".1." in key and key.endswith(".weight") and weight.shape == (WIDTH, WIDTH):
            layer, seed = key.removesuffix(".weight"), zlib.crc32(key.encode())
            tensors[f"{layer}.lora_up.weight"] = 0.05 * create_noise(WIDTH, 2, seed=seed)
            tensors[f"{layer}.lora_down.weight"] = create_noise(2, WIDTH, seed=seed + 1)
    return tensors


def apply_node(node_id, model, name):
    """Return the node's MODEL output for `model`, which is the tiny model of the variant `name`."""
    node, required = find_model_nodes()[node_id], find_model_nodes()[node_id].INPUT_TYPES()["required"]
    inputs = {
        input_name: _build_input(node_id, input_name, spec, model, name)
        for input_name, spec in _get_input_specs(node).items()
        if input_name in required or spec[0] not in ("MASK", "LATENT", "CLIP")
    }
    outputs = (
        node.execute(**inputs).result if hasattr(node, "define_schema") else getattr(node(), node.FUNCTION)(**inputs)
    )
    return outputs[list(node.RETURN_TYPES).index("MODEL")]


def _build_input(node_id, input_name, spec, model, name):
    match spec[0]:
        case "MODEL" if input_name == "model2":
            other = nodes.LoraLoaderModelOnly().load_lora_model_only(model, LORA_NAME, 1)[0]
            return ModelSubtract().merge(other, model, 1)[0] if node_id == "ModelMergeAdd" else other
        case "MODEL":
            return model
        case "CLIP":
            return None
        case "CONDITIONING":
            return create_conditioning(3, seed=4)
        case "IMAGE":
            return create_noise(1, 64, 96, 3).sigmoid()
        case "VAE":
            return _load_vae(name)
        case "LORA_MODEL":
            return build_lora(model)
        case "LATENT_OPERATION":
            return lambda latent, **_: 0.5 * latent
        case "MODEL_PATCH" if node_id in ("QwenImageDiffsynthControlnet", "ZImageFunControlnet"):
            return _build_control_patch(name)
        case "MODEL_PATCH" | "AUDIO" | "CLIP_VISION_OUTPUT" | "AUDIO_ENCODER_OUTPUT":
            return MagicMock()  # the weights or data of another architecture
        case "COMFY_DYNAMICCOMBO_V3":
            option = spec[1]["options"][0]
            children = {
                child: get_default_value(*child_spec)
                for child, child_spec in option["inputs"].get("required", {}).items()
            }
            return {input_name: option["key"], **children}
        case "FLOAT" if node_id.startswith(("ModelMerge", "UNet")):
            return 0.5
    return _ACTIVE_VALUES[input_name] if input_name in _ACTIVE_VALUES else get_default_value(*spec)


@cache
def _load_vae(name):
    return load_vae(get_transformer_directory(name).with_name("vae"), VARIANTS[name].family, torch.float32)[0]


@cache
def _build_control_patch(name):
    layers = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}
    if name == QWEN_21:
        from comfy.ldm.qwen_image21.model import QwenImage21FunControl

        network = QwenImage21FunControl(num_blocks=DEPTH // 2, inner_dim=WIDTH, **layers)
    elif name == "z-image":
        network = comfy.ldm.lumina.controlnet.ZImage_Control(dim=WIDTH, n_heads=2, n_kv_heads=2, **layers)
    else:
        network = QwenImageBlockWiseControlNet(num_layers=DEPTH, dim=WIDTH, **layers)
    randomize_weights(network, seed=0)
    return ModelPatcher(network, _CPU, _CPU)
