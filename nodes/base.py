"""Schema and execution helpers that all nodes share."""

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..comfy_compat.server import show_node_message
from ..utils.messages import capture_messages

MODEL_INPUT = io.Model.Input("model", tooltip="A model from a Plumbline loader, or from Plumbline Patch Model.")


def build_schema(node_id: str, display_name: str, description: str, aliases: list[str], **options: Any) -> io.Schema:
    """Build a node's schema. The node search ranks by the start of `display_name`, so the pack's name is its suffix."""
    return io.Schema(
        node_id=node_id,
        display_name=display_name,
        category="Plumbline",
        description=description,
        search_aliases=aliases,
        has_intermediate_output=True,  # so that a cached run shows the messages again
        **options,
    )


def run_with_messages(function: Callable[[], Any]) -> io.NodeOutput:
    """Call `function` for a node's outputs. Show its messages live, and return them for ComfyUI to cache."""
    with capture_messages(show_node_message) as messages:
        result = function()
    return io.NodeOutput(*(result if isinstance(result, tuple) else [result]), ui={"text": ["\n".join(messages)]})
