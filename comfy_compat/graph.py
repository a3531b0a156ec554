"""The node graph of a prompt, either the executing one or one saved in a model's metadata."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

Graph = dict[str, dict[str, Any]]  # ComfyUI's API format, by node id


@dataclass(frozen=True, eq=False)
class PromptNode:
    graph: Graph
    id: str

    @property
    def class_type(self) -> str:
        return self.graph[self.id]["class_type"]

    @property
    def inputs(self) -> dict[str, Any]:
        """All inputs, each a constant or a [node id, output index] link."""
        return self.graph[self.id]["inputs"]

    @property
    def constant_inputs(self) -> dict[str, Any]:
        """The inputs that are not links."""
        return {name: value for name, value in self.inputs.items() if not is_link(value)}

    @property
    def input_nodes(self) -> dict[str, "PromptNode"]:
        """The source node of each linked input, by input name."""
        links = {name: value[0] for name, value in self.inputs.items() if is_link(value)}
        return {name: PromptNode(self.graph, id_) for name, id_ in links.items() if id_ in self.graph}

    def find_input_node(self, *names: str) -> "PromptNode | None":
        """Return the source node of the first linked input among `names`."""
        return next(filter(None, map(self.input_nodes.get, names)), None)

    def iter_ancestors(self) -> Iterator["PromptNode"]:
        """Yield each node that this node depends on, once, in breadth-first order."""
        visited, queue = {self.id}, deque([self])
        while queue:
            for source in queue.popleft().input_nodes.values():
                if source.id not in visited:
                    visited.add(source.id)
                    queue.append(source)
                    yield source


def get_executing_node() -> PromptNode | None:
    """Return the executing node, or None outside a prompt. Its graph includes nodes added by node expansion."""
    if (context := get_executing_context()) is None:
        return None
    prompt = get_progress_state().dynprompt
    return PromptNode({id_: prompt.get_node(id_) for id_ in prompt.all_node_ids()}, context.node_id)
