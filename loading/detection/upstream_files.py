"""File names from a prompt's upstream nodes. Third-party loaders record no file name on a MODEL."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ...comfy_compat.graph import Graph, PromptNode, get_executing_node
from ..header import SAFETENSORS_SUFFIXES

_MAX_SOURCES = 32  # per model merge
_SAVE_NODE_TYPES = ("ModelSave", "CheckpointSave")
_WEIGHT_SUFFIXES = (*SAFETENSORS_SUFFIXES, ".gguf")
_OTHER_COMPONENT_PATTERN = re.compile(r"clip|lora|vae|text|control|patch|mmproj|upscal", re.IGNORECASE)
_LORA_TAG_PATTERN = re.compile(r"<lora:([^:<>]+)")
_STRENGTH_KEYS = ("strength_model", "model_strength", "strength")


def get_upstream_model_nodes(stop_at_switch: bool = False) -> list[PromptNode]:
    """Return the nodes upstream of the executing node's `model` input.

    `stop_at_switch` follows only `model` inputs, because nodes beyond a switch may be unused.
    """
    node = get_executing_node()
    return _trace_model_input(node, stop_at_switch) if node else []


def find_upstream_model_file() -> str | None:
    """Return the file of the executing node's model, or None if the graph does not identify exactly one."""
    names = _extract_model_files(get_upstream_model_nodes(stop_at_switch=True)[-1:]) or _extract_model_files(
        get_upstream_model_nodes()
    )
    # A model from the built-in loader records its path, so behind a switch the unknown file is the GGUF.
    names = [name for name in names if name.lower().endswith(".gguf")] or names
    return names[0] if len(names) == 1 else None


def list_upstream_model_files() -> list[str]:
    return _extract_model_files(get_upstream_model_nodes())


def find_saved_model_sources(prompt: Graph) -> list[str]:
    """Return the variants selected in the `prompt` that saved a model or, if none, the files that it loaded."""
    with suppress(AttributeError, KeyError, TypeError, StopIteration):  # metadata may be malformed
        save_node = next(
            node for node in (PromptNode(prompt, id_) for id_ in prompt) if node.class_type in _SAVE_NODE_TYPES
        )
        nodes = _trace_model_input(save_node, stop_at_switch=False)
        variants = [
            str(node.constant_inputs["variant"])
            for node in nodes
            if node.constant_inputs.get("variant", "auto") != "auto"
        ]
        directories = [str(node.constant_inputs["pipeline"]) for node in nodes if "pipeline" in node.constant_inputs]
        return (variants or directories + _extract_model_files(nodes))[:_MAX_SOURCES]
    return []


def iter_lora_name_candidates(value: Any) -> Iterator[str]:
    """Yield the strings in `value`, a node's inputs, that may name a LoRA. Disabled entries are skipped."""
    if isinstance(value, str):
        yield value
        yield from islice((tag[1] for tag in _LORA_TAG_PATTERN.finditer(value)), _MAX_SOURCES)
    elif isinstance(value, list):
        yield from (text for item in value for text in iter_lora_name_candidates(item))
    elif isinstance(value, dict) and not _is_disabled(value):
        yield from iter_lora_name_candidates(list(value.values()))


def _is_disabled(entry: dict[str, Any]) -> bool:
    strength = next((entry[key] for key in _STRENGTH_KEYS if key in entry), 1)
    return not (entry.get("on", True) and entry.get("active", True)) or (
        isinstance(strength, int | float) and strength <= 0
    )


def _trace_model_input(node: PromptNode, stop_at_switch: bool) -> list[PromptNode]:
    nodes: dict[str, PromptNode] = {}
    while (source := node.input_nodes.get("model")) and source.id not in nodes:
        node = nodes[source.id] = source
        if not stop_at_switch:
            return [source, *source.iter_ancestors()]
    return list(nodes.values())


def _extract_model_files(nodes: list[PromptNode]) -> list[str]:
    values = ((node.class_type, key, value) for node in nodes for key, value in node.constant_inputs.items())
    names = (
        value
        for class_type, key, value in values
        if isinstance(value, str)
        and value.lower().endswith(_WEIGHT_SUFFIXES)
        and not _OTHER_COMPONENT_PATTERN.search(f"{class_type} {key}")
    )
    return list(dict.fromkeys(names))
