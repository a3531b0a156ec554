"""Random LoRA factors, saved in each trainer's file format."""

import json
import re
from contextlib import contextmanager

import torch

from .files import load_weights, save_tensors

RANK, ALPHA = 4, 2


def create_lora_factors(server, name, pattern=r"", seed=0, size=0.3):
    """Return (down, up) by diffusers layer name, for each linear layer in the blocks that matches `pattern`."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for key, weight in sorted(load_weights(server.get_pipeline_directory(name) / "transformer").items()):
        if weight.ndim == 2 and re.search(r"(blocks|layers|refiner)\.\d", key) and re.search(pattern, key):
            out_features, in_features = weight.shape
            down, up = (
                torch.randn(shape, generator=generator) for shape in ((RANK, in_features), (out_features, RANK))
            )
            factors[key.removesuffix(".weight")] = down / in_features**0.5, up * size
    return factors


def compute_deltas(factors, strength=1):
    return {f"{layer}.weight": strength * ALPHA / RANK * up @ down for layer, (down, up) in factors.items()}


def _build_state_dict(factors, layer_name, down_name, up_name, alpha):
    """Return the file's tensors. `alpha` is stored as a "tensor", "folded" into the weights, or given "elsewhere"."""
    tensors = {}
    for layer, (down, up) in factors.items():
        name = layer_name(layer)
        tensors |= {f"{name}.{down_name}": down, f"{name}.{up_name}": up * (ALPHA / RANK if alpha == "folded" else 1)}
        tensors |= {f"{name}.alpha": torch.tensor(float(ALPHA))} if alpha == "tensor" else {}
    return tensors


_PEFT, _KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
_DIFFUSERS_METADATA = {"lora_adapter_metadata": json.dumps({"transformer.r": RANK, "transformer.lora_alpha": ALPHA})}
DIALECTS = {
    "peft": ("base_model.model.{}".format, *_PEFT, "elsewhere", {}),
    "diffusers": ("transformer.{}".format, *_PEFT, "elsewhere", _DIFFUSERS_METADATA),
    "kohya": (lambda layer: "lora_unet_" + layer.replace(".", "_"), *_KOHYA, "tensor", {}),
    "kohya-metadata": (
        lambda layer: "lora_unet_" + layer.replace(".", "_"),
        *_KOHYA,
        "elsewhere",
        {"ss_network_alpha": "2"},
    ),
    "kohya-converted": ("diffusion_model.{}".format, *_PEFT, "folded", {"ss_network_alpha": "2"}),
    "ai-toolkit": ("diffusion_model.{}".format, *_PEFT, "folded", {}),
    "diffsynth": (str, "lora_A.default.weight", "lora_B.default.weight", "folded", {}),
    "onetrainer": ("transformer.{}".format, *_KOHYA, "tensor", {}),
    "lightx2v": (str, *_KOHYA, "tensor", {}),
}


def save_lora(server, file_stem, factors, dialect="kohya"):
    *naming, metadata = DIALECTS[dialect]
    name = f"{file_stem}/adapter_model.safetensors" if dialect == "peft" else f"{file_stem}.safetensors"
    path = server.models_directory / "loras" / name
    if not path.exists():
        save_tensors(_build_state_dict(factors, *naming), path, **metadata)
    if dialect == "peft":
        path.with_name("adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
        (server.models_directory / "loras").touch()
    return name


def build_lora_patch(name, strength=1.0):
    return lambda graph, model: graph.PlumblineLoadLora(model=model, lora_name=name, strength=strength)


@contextmanager
def override_weights(module, base=None, *delta_sets):
    """Temporarily replace the weights of `module` with `base`, if given, and add each of `delta_sets`."""
    original = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    state = original | (base or {})
    for delta_set in delta_sets:
        state |= {key: state[key] + delta for key, delta in delta_set.items()}
    module.load_state_dict(state)
    try:
        yield
    finally:
        module.load_state_dict(original)
