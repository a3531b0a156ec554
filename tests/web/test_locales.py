"""The Chinese names and tooltips, as ComfyUI serves them."""

import re

from comfy_api.latest._io import Autogrow, DynamicCombo


def list_strings(entry):
    return [entry] if isinstance(entry, str) else [text for value in entry.values() for text in list_strings(value)]


def iter_input_keys(inputs, prefix=""):
    """Yield the front end's translation keys for `inputs`, including dynamic combo and autogrow inputs."""
    for name, (input_type, *options) in (inputs.get("required", {}) | inputs.get("optional", {})).items():
        yield prefix + name
        if input_type == DynamicCombo.io_type:
            for option in options[0]["options"]:
                yield from iter_input_keys(option["inputs"], f"{name}_")
        if input_type == Autogrow.io_type:
            yield from (f"{name}_{member}" for member in options[0]["template"]["names"])


def test_every_node_input_and_output_has_chinese(server):
    chinese = server.client.request("/i18n")["zh"]
    pack_schemas = {name: schema for name, schema in server.schemas.items() if name.startswith("Plumbline")}
    assert chinese["nodeDefs"].keys() == pack_schemas.keys()
    for name, schema in pack_schemas.items():
        entry = chinese["nodeDefs"][name]
        assert entry["display_name"].endswith(" (Plumbline)") and entry["description"]
        assert entry["inputs"].keys() == set(iter_input_keys(schema["input"])), name
        assert all(texts.keys() == {"name", "tooltip"} for texts in entry["inputs"].values())
        assert list(entry["outputs"]) == [str(slot) for slot in range(len(schema["output"]))], name
        assert all(
            re.search("[\u4e00-\u9fff]", socket["tooltip"])
            for part in ("inputs", "outputs")
            for socket in entry[part].values()
        )
    assert chinese["commands"]["Plumbline_Convert"]["label"]
    assert not [text for text in list_strings(chinese) if re.search("[{}@$|]", text)]  # these are syntax to vue-i18n
