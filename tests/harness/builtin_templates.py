"""Read ComfyUI's built-in templates for the supported models, and convert workflows in the browser."""

import json
import re
from importlib.resources import files

from .browser import call_driver

TEMPLATE_DIRECTORY = files("comfyui_workflow_templates_json") / "templates"
SUPPORTED_FILE_PATTERN = re.compile(r"qwen_image|z_image|firered", re.IGNORECASE)
FRONT_END_ONLY = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}


def read_template(name):
    return json.loads((TEMPLATE_DIRECTORY / f"{name}.json").read_text("utf-8"))


def list_nodes(workflow):
    graphs = workflow, *workflow.get("definitions", {}).get("subgraphs", [])
    return [node for graph in graphs for node in graph["nodes"]]


def _loads_supported_model(workflow):
    loaders = (node for node in list_nodes(workflow) if node["type"] == "UNETLoader")
    return any(SUPPORTED_FILE_PATTERN.search(str(node.get("widgets_values"))) for node in loaders)


def get_usage_counts():
    """Return ComfyUI's usage count of each template for a supported model, in descending order."""
    counts = {entry["name"]: entry.get("usage", 0) for group in read_template("index") for entry in group["templates"]}
    supported_names = [
        name
        for name in counts
        if (TEMPLATE_DIRECTORY / f"{name}.json").is_file() and _loads_supported_model(read_template(name))
    ]
    return {name: counts[name] for name in sorted(supported_names, key=counts.get, reverse=True)}


def convert_json(page, workflow, definitions=None):
    """Return the result of `convertWorkflow`. `definitions` overrides /object_info entries; None removes one."""
    script = """async (text) => {
        const { convertWorkflow } = await import("/extensions/comfyui-plumbline/convert/convert.js");
        const [workflow, overrides] = JSON.parse(text);
        window.objectInfo ??= await app.api.getNodeDefs();
        return JSON.stringify(await convertWorkflow(workflow, { ...objectInfo, ...overrides }));
    }"""
    arguments = json.dumps([workflow, definitions or {}])  # Playwright is slow to copy deep objects
    return json.loads(page.evaluate(script, arguments))


def open_workflow(page, workflow):
    return page.evaluate("(text) => driver.openWorkflow(JSON.parse(text))", json.dumps(workflow))


def serialize_workflow(page):
    return json.loads(page.evaluate("JSON.stringify(app.rootGraph.serialize())"))


def convert_tab(page):
    """Run the Convert command on the active tab, and return the text of any toasts."""
    script = """async () => {
        const { toast } = app.extensionManager, { add } = toast, details = [];
        toast.add = ({ detail }) => details.push(detail);
        try { await driver.runCommand("Plumbline.Convert"); } finally { toast.add = add; }
        await driver.waitForFrames();
        return details.join(" ");
    }"""
    return page.evaluate(script)


def open_and_convert(page, workflow):
    """Open `workflow`, run the Convert command, and return the API prompt of the converted copy."""
    open_workflow(page, workflow)
    convert_tab(page)
    return call_driver(page, "getPrompt")


def _iter_input_specs(inputs, values, prefix=""):
    """Yield (name, is required, type, options) for `inputs` and for the dynamic options selected in `values`."""
    for section in "required", "optional":
        for name, (input_type, *options) in inputs.get(section, {}).items():
            options, name = dict(*options), prefix + name
            if input_type == "COMFY_AUTOGROW_V3":
                continue
            yield name, section == "required", input_type, options
            if input_type == "COMFY_DYNAMICCOMBO_V3":
                for option in (option for option in options["options"] if option["key"] == values.get(name)):
                    yield from _iter_input_specs(option["inputs"], values, f"{name}.")


def _is_valid_value(value, input_type, options):
    if isinstance(input_type, list) or input_type in ("COMBO", "COMFY_DYNAMICCOMBO_V3"):
        choices = [
            choice["key"] if isinstance(choice, dict) else choice for choice in options.get("options", input_type)
        ]
        return value in choices or bool(re.search(r"\.\w{2,11}( \[\w+\])?$", str(value)))  # or any file name
    if input_type in ("INT", "FLOAT"):
        return type(value) in (int, float) and options.get("min", value) <= value <= options.get("max", value)
    return isinstance(value, {"STRING": str, "BOOLEAN": bool}.get(input_type, object))


def _is_compatible(output_type, input_type):
    """Return True if the socket types overlap. A socket may list several, as in "IMAGE,MASK"."""
    output_types, input_types = (set(str(socket_type).split(",")) for socket_type in (output_type, input_type))
    return bool(output_types & input_types or (output_types | input_types) & {"*", "COMFY_MATCHTYPE_V3"})


def find_invalid_inputs(prompt, schemas):
    """Return the "class_type.input" names in `prompt` that fail validation, ignoring missing files and nodes."""
    invalid_inputs = set()
    for node in (node for node in prompt.values() if node.get("class_type") in schemas):
        for name, required, input_type, options in _iter_input_specs(
            schemas[node["class_type"]]["input"], node["inputs"]
        ):
            value = node["inputs"].get(name)
            if isinstance(value, list) and len(value) == 2:
                outputs = schemas.get(prompt.get(value[0], {}).get("class_type"), {}).get("output")
                is_valid = value[0] in prompt and (not outputs or _is_compatible(outputs[value[1]], input_type))
            else:
                is_valid = not required if value is None else _is_valid_value(value, input_type, options)
            invalid_inputs |= set() if is_valid else {f"{node['class_type']}.{name}"}
    return invalid_inputs
