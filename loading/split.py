"""Extraction of one component's weights from a single-component or all-in-one checkpoint."""

import json
import re
from dataclasses import replace

from ..comfy_compat.quantization import QUANT_METADATA_KEY
from ..utils.checkpoint import Checkpoint
from ..utils.json_config import parse_json_metadata
from .checkpoint import MAX_METADATA_LENGTH
from .detection.components import ENCODER, MODEL, VAE

_PREFIXES = {  # as ComfyUI's save nodes write them, and as diffusers names the components
    MODEL: re.compile(r"(model\.)?diffusion_model\.|transformer\."),
    ENCODER: re.compile(
        r"(text_encoders?|cond_stage_model)\.(\w+\.transformer\.|\w+\.(?=logit_scale))?|\w+\.transformer\."
    ),
    VAE: re.compile(r"vae\.|first_stage_model\."),
}


def has_component(checkpoint: Checkpoint, role: str) -> bool:
    """Return True if `checkpoint` has keys with the all-in-one prefix of the component `role`."""
    return any(map(_PREFIXES[role].match, checkpoint.tensors))


def extract_component(checkpoint: Checkpoint, role: str) -> Checkpoint:
    def strip_prefix(key: str) -> str | None:
        match = _PREFIXES[role].match(key)
        return key[match.end() :] if match else None

    component = checkpoint.rename_keys(strip_prefix) if has_component(checkpoint, role) else checkpoint
    if QUANT_METADATA_KEY not in checkpoint.metadata:
        return component
    layer_configs = parse_json_metadata(checkpoint.metadata, QUANT_METADATA_KEY, MAX_METADATA_LENGTH).get("layers")
    if not isinstance(layer_configs, dict):
        raise ValueError(f"The {QUANT_METADATA_KEY} of {checkpoint.name} is damaged. Download the file again.")
    # Layer names may or may not have the component's prefix.
    unprefixed = {strip_prefix(layer) or layer: config for layer, config in layer_configs.items()}
    layers = {layer: config for layer, config in unprefixed.items() if f"{layer}.weight" in component.tensors}
    other_metadata = {key: text for key, text in checkpoint.metadata.items() if key != QUANT_METADATA_KEY}
    return replace(
        component, metadata=other_metadata | ({QUANT_METADATA_KEY: json.dumps({"layers": layers})} if layers else {})
    )
