"""A builder for ComfyUI API prompts."""

from pathlib import Path

from safetensors.torch import load_file


class GraphNode:
    """A node in a prompt. As an input it refers to output 0; index or unpack it for the other outputs."""

    def __init__(self, node_id, output_count):
        self.id, self.output_count = str(node_id), output_count

    def __getitem__(self, index):
        return [self.id, range(self.output_count)[index]]


class GraphBuilder:
    """`graph.KSampler(seed=1, ...)` adds a node. Omitted widgets get their defaults, as in the browser."""

    def __init__(self, client, schemas):
        self.client, self.schemas, self.prompt = client, schemas, {}

    def __getattr__(self, node_type):
        schema = self.schemas[node_type]

        def add_node(**inputs):
            node = GraphNode(len(self.prompt) + 1, len(schema["output"]))
            defaults = {name: get_default_value(*spec) for name, spec in schema["input"].get("required", {}).items()}
            explicit = {name: value[0] if isinstance(value, GraphNode) else value for name, value in inputs.items()}
            values = {name: value for name, value in (defaults | explicit).items() if value is not None}
            self.prompt[node.id] = {"class_type": node_type, "inputs": values}
            return node

        return add_node

    def run_and_capture(self, *values):
        """Run the prompt and return the exact tensors of the node outputs in `values`."""
        captures = [self.Capture(value=value) for value in values]
        self.ui = self.client.run(self.prompt)
        results = [load_file(Path(self.ui[capture.id]["file"][0])) for capture in captures]
        results = [result.get("tensor", result) for result in results]
        return results[0] if len(results) == 1 else results

    def get_messages(self, node_type):
        """Return the messages that all nodes of `node_type` showed in the last run."""
        ids = [node_id for node_id, node in self.prompt.items() if node["class_type"] == node_type]
        return "\n".join(self.ui[node_id]["text"][0] for node_id in ids if node_id in self.ui)


def get_default_value(input_type, options=None):
    options = options or {}
    choices = input_type if isinstance(input_type, list) else options.get("options") or [None]
    first = choices[0] if choices else None
    return options.get("default", "" if input_type == "STRING" else first["key"] if isinstance(first, dict) else first)
