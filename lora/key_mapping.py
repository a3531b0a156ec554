"""Map the LoRA key formats of different trainers to the weights of a model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from .weight_adapters import Target

# For ComfyUI's name of each part, a regex of the suffixes that trainers append to the layer name.
_ADAPTER = r"(?:\.(?!bias$)[\w-]+)?"  # PEFT's name for an adapter, such as "default"
_PART_SUFFIXES = {
    "lora_down.weight": rf"(?:\.lora_A|\.lora_down|[._]lora\.down|\.lora_linear_layer\.down){_ADAPTER}(?:\.weight)?",
    "lora_up.weight": rf"(?:\.lora_B|\.lora_up|[._]lora\.up|\.lora_linear_layer\.up){_ADAPTER}(?:\.weight)?",
    "lora_up.bias": rf"\.lora_(?:B|up){_ADAPTER}\.bias",
    "dora_scale": rf"\.(?:dora_scale|magnitude|lora_magnitude_vector{_ADAPTER}(?:\.weight)?)",
    **{f"lokr_{name}": rf"\.lokr_{name}{_ADAPTER}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b")},
    **{f"hada_{name}": rf"\.hada_{name}{_ADAPTER}" for name in ("w1_a", "w1_b", "w2_a", "w2_b")},
    **{f"{name}.weight": rf"\.{name}\.weight" for name in ("a1", "a2", "b1", "b2")},  # GLoRA
    **{name: rf"\.{name}" for name in ("alpha", "oft_blocks", "rescale", "on_input")},
    "oft_R.weight": rf"\.oft_R{_ADAPTER}\.weight",
    "scaled_oft": r"\.oft_R\.scaled_oft",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "weight": r"\.(?:set_)?weight",
    "bias": r"(?:\.base_layer)?\.bias",
}
_PARTS = list(_PART_SUFFIXES)
_PART = re.compile("(?:{})$".format("|".join(f"({suffix})" for suffix in _PART_SUFFIXES.values())))

# The model prefixes of each trainer. "transformer_blocks" is part of a layer name.
_PREFIX = re.compile(
    r"^(?:(?:base_model|diffusion_model|model|module|transformer(?!_blocks)|unet|pipe|dit|lora|lycoris)[._]+)+"
)
# torch's wrapper modules, at any depth.
_WRAPPER = re.compile(r"_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)[._]")
_ENCODER = re.compile(r"(?:text_encoders?|te\d?)_|(?:language_model_)?layers_\d+_(?:self_attn|mlp)_\w+_proj$|visual_")
_ENCODER_SUFFIX = re.compile(r"(?<![^_])(?:visual_.+|layers_\d.+|embed_tokens|lm_head|norm)$")

# diffusers' fuse_projections(), which any family may have been trained with.
_DIFFUSERS_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def group_keys_by_layer(keys: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Return `keys` by layer and part. A key with no known suffix becomes a layer whose only part is empty."""
    layers: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for key in sorted(keys, key=lambda key: (len(key), key)):  # so that paired up and down keys get the same index
        match = _PART.search(key)
        layer, part = (key[: match.start()], _PARTS[match.lastindex - 1]) if match and match.lastindex else (key, "")
        layers[layer].setdefault(part, []).append(key)
    return layers


def flatten_layer_name(layer: str) -> str:
    """Return `layer` without the trainer's prefix and with underscores for dots, as kohya writes it."""
    return _PREFIX.sub("", _WRAPPER.sub("", layer)).replace(".", "_")


def is_encoder_layer(layer: str) -> bool:
    return _ENCODER.match(flatten_layer_name(layer)) is not None


def normalize_encoder_name(layer: str) -> str:
    """Return the flattened `layer` without the path to its language model, which differs between libraries."""
    match = _ENCODER_SUFFIX.search(flatten_layer_name(layer))
    return match[0] if match else flatten_layer_name(layer)


class WeightInfo(NamedTuple):
    target: Target | None  # None for a fused weight that the model stores as separate weights
    shape: tuple[int, ...]
    chunk_names: tuple[str, ...] = ()  # the names of a fused weight's equal chunks of rows


def _collect_weights(module: Any, path: str = "") -> dict[str, WeightInfo]:
    """Return the weights and biases of `module` by key. Other parameters, such as a pad token, count as weights."""
    weights = {}
    for name, tensor in module.named_parameters(recurse=False):
        key = path + name
        weights[key if name in ("weight", "bias") else f"{key}.weight"] = WeightInfo(key, tuple(tensor.shape))
    if hasattr(module, "in_features"):  # a quantized weight may be packed
        weights[f"{path}weight"] = WeightInfo(f"{path}weight", (module.out_features, module.in_features))
    for name, child in module.named_children():  # some modules hide their children from named_modules()
        weights |= _collect_weights(child, f"{path}{name}.")
    return weights


def get_transformer_weights(model: nn.Module, fused: Mapping[str, tuple[str, ...]]) -> dict[str, WeightInfo]:
    """Return each weight by flattened layer name plus ".weight" or ".bias", under both its fused and split names."""
    weights = {key: weight for key, weight in _collect_weights(model).items() if key.startswith("diffusion_model.")}
    for name, parts in {**fused, **_DIFFUSERS_FUSED}.items():
        for key in list(weights):
            parent, layer, parameter_name = key.rsplit(".", 2)
            fused_key = f"{parent}.{name}.{parameter_name}"
            chunk_keys = [f"{parent}.{part}.{parameter_name}" for part in parts]
            rows, *columns = weights[key].shape or (1,)
            if layer == name:
                rows //= len(parts)
                weights |= {
                    chunk_key: WeightInfo((key, (0, i * rows, rows)), (rows, *columns))
                    for i, chunk_key in enumerate(chunk_keys)
                }
                weights[key] = weights[key]._replace(chunk_names=tuple(map(_flatten_key, chunk_keys)))
            elif (
                layer == parts[0] and fused_key not in weights and all(chunk_key in weights for chunk_key in chunk_keys)
            ):
                weights[fused_key] = WeightInfo(
                    None, (rows * len(parts), *columns), tuple(map(_flatten_key, chunk_keys))
                )
    return {_flatten_key(key): weight for key, weight in weights.items()}


def get_encoder_weights(encoder: nn.Module) -> dict[str, WeightInfo]:
    """Return each weight by `normalize_encoder_name(layer)` plus ".weight" or ".bias"."""
    split = ((key.rpartition("."), weight) for key, weight in _collect_weights(encoder).items())
    return {f"{normalize_encoder_name(layer)}.{parameter_name}": weight for (layer, _, parameter_name), weight in split}


def apply_aliases(name: str, aliases: Mapping[str, str]) -> str:
    """Convert a flattened diffusers `name` to the checkpoint's. `aliases` are regexes for dotted names."""
    for pattern, replacement in aliases.items():
        name = re.sub(pattern.replace(r"\.", "_"), replacement.replace(".", "_"), name)
    return name


def _flatten_key(key: str) -> str:
    layer, _, parameter_name = key.rpartition(".")
    return f"{flatten_layer_name(layer)}.{parameter_name}"
