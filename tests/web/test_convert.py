"""Convert to Plumbline in a real browser, on ComfyUI's built-in templates and on modified workflows."""

import copy
import json
import re
from contextlib import ExitStack
from itertools import product
from unittest.mock import patch

import pytest
from diffusers import FlowMatchEulerDiscreteScheduler
from playwright.sync_api import expect
from safetensors.torch import load_file

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness import files
from harness.browser import call_driver, click_tab, open_front_end
from harness.builtin_templates import (
    convert_json,
    convert_tab,
    find_invalid_inputs,
    get_usage_counts,
    list_nodes,
    open_and_convert,
    open_workflow,
    read_template,
    serialize_workflow,
)
from harness.loras import compute_deltas, create_lora_factors, override_weights, save_lora
from harness.releases import requires_current
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

SIZE, SIZE_21 = Size(64, 32), Size(320, 224)  # the official 2.1 pipeline needs a reference this large
REWRITTEN_PROMPT = "a prompt, as the rewriter gives it"

MOST_USED = {  # (tiny model, switches, steps, CFG); the last two with every switch off
    "image_qwen_image_2_1_image_edit": ("qwen-image-2.1", ["refine_prompt", "custom_size"], 25, 1),
    "image_z_image_turbo": ("z-image-turbo", [], 8, 1),
    "image_qwen_image_2_1_t2i": ("qwen-image-2.1", ["refine_prompt"], 25, 1),
    "image_qwen_image_edit_2509": ("qwen-image-edit-2509", ["enable_turbo_mode"], 20, 4),
    "image_qwen_image_2_1_turbo_image_edit": ("qwen-image-2.1-turbo", ["refine_prompt", "custom_size"], 8, 1),
    "image_qwen_image_edit_2511_int8": ("qwen-image-edit-2511", ["enable_turbo_mode"], 40, 4),
}

SET_EXPOSED_WIDGETS = """(values) => {
    const node = app.graph.nodes.find((node) => node.isSubgraphNode());
    for (const { name, label } of node.inputs) {
        const widget = node.widgets.find((widget) => widget.name === name);
        if (widget && (label ?? name) in values) widget.value = values[label ?? name];
    }
}"""


@pytest.fixture(scope="module")
def page(server):
    with open_front_end(server.client, "later") as browser_page:
        yield browser_page


def find_node_inputs(prompt, node_type):
    return [node["inputs"] for node in prompt.values() if node.get("class_type") == node_type]


def list_node_types(workflow):
    return [node["type"] for node in list_nodes(workflow)]


def override_widgets(name, **widgets):
    """Return the template `name` with the widget values in `widgets`, by node type."""
    workflow = read_template(name)
    for node in list_nodes(workflow):
        node["widgets_values"] = widgets.get(node["type"], node.get("widgets_values"))
    return workflow


FLAT_TEMPLATE = "image_qwen_image_2512_with_2steps_lora"  # it has no subgraph


def test_most_templates_convert_fully_and_conversion_is_idempotent(page):
    counts = get_usage_counts()
    results = {name: convert_json(page, read_template(name)) for name in counts}
    rejections = {name: result["rejection"] for name, result in results.items() if "rejection" in result}
    fully_converted = [name for name, result in results.items() if result.get("unconvertedTypes") == []]
    assert len(counts) == 47 and list(counts)[:6] == list(MOST_USED)
    assert all("marigold" in name and "MarigoldV2PostProcess" in message for name, message in rejections.items())
    assert len(fully_converted) >= 34 and sum(map(counts.get, fully_converted)) >= 0.98 * sum(counts.values())
    # The remaining templates have a custom sampler or shift.
    assert sum(not results[name]["customTypes"] for name in fully_converted) >= 32
    for name in results.keys() - rejections:
        assert "PlumblineSampler" in list_node_types(results[name]["workflow"]) or results[name]["customTypes"], name
        assert convert_json(page, results[name]["workflow"])["changes"] == [], name


def resolve_value(prompt, value):
    """Return the constant that the input `value` resolves to, through switch and primitive nodes."""
    if not isinstance(value, list):
        return value
    inputs = prompt[value[0]]["inputs"]
    key = "value" if "value" in inputs else "on_true" if resolve_value(prompt, inputs["switch"]) else "on_false"
    return resolve_value(prompt, inputs[key])


def run_on_tiny_models(server, prompt, name):
    """Run `prompt` on the tiny model `name` with a stub prompt rewriter. Return the image and the references."""
    prompt, references = copy.deepcopy(prompt), []
    (encode,) = find_node_inputs(prompt, "PlumblineEncode")
    for key in sorted(key for key in encode if key.startswith("images.")):
        references.append(create_image(*(SIZE_21 if "2.1" in name else SIZE), len(references)))
        prompt[encode[key][0]]["inputs"] = {"image": server.upload_image(references[-1])}
    if encode["output_size"] == "auto":  # a megapixel, which is slow
        encode |= {"output_size": "same_as_image", "reference_size": "match_sampler"}
    for node in prompt.values():
        inputs, node_type = node["inputs"], node.get("class_type")
        if node_type == "PlumblineLoadFiles":
            inputs |= files.save_single_files(server, name) | {"dtype": "fp32"}
        elif node_type == "PlumblineLoadLora":
            inputs["lora_name"] = save_lora(
                server, inputs["lora_name"].rsplit(".", 1)[0], create_lora_factors(server, name)
            )
        elif node_type == "TextGenerate":
            node |= {"class_type": "PrimitiveString", "inputs": {"value": REWRITTEN_PROMPT}}
        elif node_type == "ResolutionSelector":
            encode |= {"output_size.width": 32, "output_size.height": 64}
    prompt = {id_: node for id_, node in prompt.items() if not re.match("Save|ImageCompare", node["class_type"])}
    decode = next(id_ for id_, node in prompt.items() if node["class_type"] == "PlumblineDecode")
    prompt["capture"] = {"class_type": "Capture", "inputs": {"value": [decode, 0]}}
    return load_file(server.client.run(prompt)["capture"]["file"][0])["tensor"], references


@pytest.mark.parametrize("template", MOST_USED)
def test_most_used_templates_match_reference_for_all_switch_states(server, page, template):
    name, switches, steps, cfg = MOST_USED[template]
    open_and_convert(page, read_template(template))
    for positions in product((False, True), repeat=len(switches)):
        switch_states = dict(zip(switches, positions, strict=True))
        widget_values = {"prompt": "a red fox", "positive_prompt": "a red fox", "seed": 7, "width": 32, "height": 64}
        page.evaluate(SET_EXPOSED_WIDGETS, widget_values | switch_states)
        prompt = call_driver(page, "getPrompt")
        assert not [
            input_name
            for input_name in find_invalid_inputs(prompt, server.schemas)
            if input_name.startswith("Plumbline")
        ]
        fast = switch_states.get("enable_turbo_mode")
        (sampler,) = find_node_inputs(prompt, "PlumblineSampler")
        sampler["steps"] = resolve_value(prompt, sampler["steps"])
        assert sampler["steps"] == (4 if fast else steps)
        sampler["steps"] = sampler["steps"] if sampler["steps"] <= 8 else 2  # distilled models need all their steps
        image, references = run_on_tiny_models(server, prompt, name)
        reference_size = Size(*references[0].size) if references else None
        size = Size(32, 64) if switch_states.get("custom_size") or not reference_size else reference_size
        text = REWRITTEN_PROMPT if switch_states.get("refine_prompt") else "a red fox"
        job = ImageJob(
            text,
            "",
            size,
            sampler["steps"],
            1 if fast else cfg,
            7,
            1,
            references,
            reference_size and reference_size.area,
        )
        assert compute_error(image, generate_expected_image(server, name, job, fast)) <= PARITY_TOLERANCE, switch_states


def generate_expected_image(server, name, job, use_lightning):
    pipeline = server.load_reference_pipeline(name)
    with ExitStack() as stack:
        if use_lightning:
            stack.enter_context(
                override_weights(pipeline.transformer, None, compute_deltas(create_lora_factors(server, name)))
            )
            stack.enter_context(patch.object(pipeline, "scheduler", FlowMatchEulerDiscreteScheduler(shift=3)))
        return generate_reference_image(pipeline, job)


def compute_error(image, expected):
    """Return the error over the channels of `image`, since Decode drops an opaque alpha channel."""
    return compute_image_error(image, expected[..., : image.shape[-1]])


def test_command_opens_copy_that_reloads_and_pastes_and_preserves_original(page):
    original = open_workflow(page, read_template("image_qwen_image_2_1_t2i"))
    page.evaluate(SET_EXPOSED_WIDGETS, {"positive_prompt": "typed before converting"})
    before = list_nodes(serialize_workflow(page))
    page.mouse.click(page.viewport_size["width"] / 2, page.viewport_size["height"] - 8, button="right")
    page.get_by_text("Convert to Plumbline").click()
    page.wait_for_function("(name) => driver.getActiveTab().filename === name", arg=f"{original} (Plumbline)")
    queued = call_driver(page, "describePrompt")
    (sampler,) = (node for node in queued if node.startswith("PlumblineSampler"))
    assert all(part in sampler for part in ("typed before converting", "seed=447606998181262", "steps=25", "scale=1"))
    (note,) = (node for node in list_nodes(serialize_workflow(page)) if node.get("title") == "Converted to Plumbline")
    assert all(part in note["widgets_values"][0] for part in ("a different image", "40 steps at CFG 1", "KSampler"))
    assert "nothing more" in convert_tab(page)
    assert call_driver(page, "describePromptAfter", "reopen") == queued
    assert call_driver(page, "describePromptAfter", "paste") == queued
    click_tab(page, original)
    assert [node.get("widgets_values") for node in list_nodes(serialize_workflow(page))] == [
        n.get("widgets_values") for n in before
    ]
    assert not [
        node_type for node_type in list_node_types(serialize_workflow(page)) if node_type.startswith("Plumbline")
    ]


def test_unsupported_model_is_rejected_by_file_name(page):
    tab = open_workflow(page, read_template("image_ming_image_01_design_t2i"))  # its text encoder has Qwen-Image's type
    assert "ming_image_0.1_design_int8_convrot.safetensors in UNETLoader is not" in convert_tab(page)
    assert page.evaluate("driver.getActiveTab().filename") == tab


def convert_and_validate(server, page, workflow):
    """Convert and validate `workflow`. Return its API prompt and the node types that the note lists."""
    result = convert_json(page, workflow)
    assert convert_json(page, result["workflow"])["changes"] == []
    open_workflow(page, result["workflow"])
    prompt = call_driver(page, "getPrompt")
    assert not find_invalid_inputs(prompt, server.schemas)
    return prompt, result["customTypes"] + result["unconvertedTypes"]


def test_custom_sampler_and_shift_are_preserved(server, page):
    overrides = {"KSampler": [5, "fixed", 9, 2.5, "heun", "simple", 1], "ModelSamplingAuraFlow": [7]}
    prompt, retained_types = convert_and_validate(server, page, override_widgets(FLAT_TEMPLATE, **overrides))
    assert find_node_inputs(prompt, "KSamplerSelect") == [{"sampler_name": "heun"}]
    assert [(node["steps"], node["schedule"]) for node in find_node_inputs(prompt, "PlumblineScheduler")] == [
        (9, "model")
    ]
    assert [(node["noise_seed"], node["cfg"]) for node in find_node_inputs(prompt, "SamplerCustom")] == [(5, 2.5)]
    assert find_node_inputs(prompt, "PlumblineTrueCFG") and sorted(retained_types) == [
        "ModelSamplingAuraFlow",
        "SamplerCustom",
    ]


def test_nodes_without_equivalent_are_preserved_with_patch_model(server, page):
    overrides = {"UNETLoader": ["a fine-tune.safetensors", "fp8_e4m3fn"], "CLIPTextEncode": ["a {fox|hare}"]}
    prompt, retained_types = convert_and_validate(server, page, override_widgets(FLAT_TEMPLATE, **overrides))
    assert find_node_inputs(prompt, "UNETLoader")[0]["weight_dtype"] == "fp8_e4m3fn"
    assert find_node_inputs(prompt, "PlumblinePatchModel") and find_node_inputs(prompt, "PlumblineSampler")
    assert {"UNETLoader", "CLIPTextEncode"} <= set(retained_types)


@pytest.mark.parametrize("template", ["image_z_image_turbo_fun_union_controlnet", "image_qwen_Image_2512_controlnet"])
def test_controlnet_moves_to_model_chain(server, page, template):
    prompt, retained_types = convert_and_validate(server, page, read_template(template))
    (control,), (encode,) = (
        find_node_inputs(prompt, node_type) for node_type in ("PlumblineControl", "PlumblineEncode")
    )
    assert "Fun-Controlnet-Union" in control["control_name"] and prompt[control["image"][0]]["class_type"] == "Canny"
    assert prompt[encode["model"][0]]["inputs"] == control and not retained_types


def build_workflow(*nodes):
    """Build a workflow from `nodes`: (type, widget values, output types, {input: (source id, slot)}, mode)."""
    workflow_nodes, links = [], []
    for id_, (node_type, values, outputs, sources, *mode) in enumerate(nodes, start=1):
        inputs = []
        for name, (origin, slot) in sources.items():
            links.append([len(links) + 1, origin, slot, id_, len(inputs), nodes[origin - 1][2][slot]])
            inputs.append({"name": name, "type": links[-1][5], "link": len(links)})
        node = {"id": id_, "type": node_type, "pos": [600 * id_, 0], "size": [200, 100], "mode": sum(mode)}
        workflow_nodes.append(
            node | {"widgets_values": values, "inputs": inputs, "outputs": [{"type": t} for t in outputs]}
        )
    return {"nodes": workflow_nodes, "links": links, "version": 0.4}


def get_source_types(workflow, node_type):
    """Return the source node type of each linked input of the only node of `node_type`."""
    types = {node["id"]: node["type"] for node in workflow["nodes"]}
    origins = {id_: types[origin] for id_, origin, *_ in workflow["links"]}
    (node,) = (node for node in workflow["nodes"] if node["type"] == node_type)
    return {socket["name"]: origins[socket["link"]] for socket in node["inputs"] if socket["link"]}


def test_third_party_routing_nodes_are_followed_and_muted_loader_stays_on_switch(page):
    prompts = {"positive": (8, 0), "negative": (9, 0), "latent_image": (11, 0)}
    workflow = build_workflow(
        ("UnetLoaderGGUF", ["mine-Q5.gguf"], ["MODEL"], {}),
        ("UNETLoader", ["mine.safetensors", "default"], ["MODEL"], {}, 2),
        ("Any Switch (rgthree)", [], ["*"], {"any_01": (1, 0), "any_02": (2, 0)}),
        ("SetNode", ["model"], ["*"], {"MODEL": (3, 0)}),
        ("GetNode", ["model"], ["MODEL"], {}),
        ("CLIPLoader", ["qwen_3_4b.safetensors", "lumina2", "default"], ["CLIP"], {}),
        ("VAELoader", ["ae.safetensors"], ["VAE"], {}),
        ("CLIPTextEncode", ["a fox"], ["CONDITIONING"], {"clip": (6, 0)}),
        ("CLIPTextEncode", ["snow"], ["CONDITIONING"], {"clip": (6, 0)}),
        ("EmptyLatentImage", [640, 480, 2], ["LATENT"], {}),
        ("Reroute", [], ["LATENT"], {"": (10, 0)}),
        ("KSampler", [1, "fixed", 9, 1, "res_multistep", "simple", 1], ["LATENT"], {"model": (5, 0), **prompts}),
        ("VAEDecode", [], ["IMAGE"], {"samples": (12, 0), "vae": (7, 0)}),
    )
    actual = convert_json(page, workflow)["workflow"]
    assert get_source_types(actual, "PlumblinePatchModel") == {"model": "Any Switch (rgthree)"}
    assert get_source_types(actual, "PlumblineEncode") == {"model": "GetNode", "clip": "CLIPLoader", "vae": "VAELoader"}
    assert get_source_types(actual, "Reroute") == {"": "PlumblineEncode"}
    (encode,) = (node for node in actual["nodes"] if node["type"] == "PlumblineEncode")
    assert encode["widgets_values"][:6] == ["a fox", "snow", "custom", 640, 480, 2]
    assert convert_json(page, actual)["changes"] == []


def test_second_sampler_pass_shares_encode_node(page):
    def build_sampler(latent, denoise):
        sources = {"model": (1, 0), "positive": (2, 0), "negative": (3, 0), "latent_image": (latent, 0)}
        return "KSampler", [1, "fixed", 4, 1, "euler", "simple", denoise], ["LATENT"], sources

    workflow = build_workflow(
        ("CheckpointLoaderSimple", ["Qwen-Rapid-AIO-v9.safetensors"], ["MODEL", "CLIP", "VAE"], {}),
        ("CLIPTextEncode", ["a fox"], ["CONDITIONING"], {"clip": (1, 1)}),
        ("ConditioningZeroOut", [], ["CONDITIONING"], {"conditioning": (2, 0)}),
        build_sampler(7, 0.4),
        ("EmptyLatentImage", [640, 480, 1], ["LATENT"], {}),
        ("VAEDecode", [], ["IMAGE"], {"samples": (8, 0), "vae": (1, 2)}),
        ("VAEEncode", [], ["LATENT"], {"pixels": (6, 0), "vae": (1, 2)}),
        build_sampler(5, 1),
    )
    result = convert_json(page, workflow)
    actual = result["workflow"]
    assert get_source_types(actual, "PlumblineEncode") == dict.fromkeys(
        ["model", "clip", "vae"], "PlumblineLoadCheckpoint"
    )
    assert list_node_types(actual).count("PlumblineSampler") == 2 and result["unconvertedTypes"] == ["VAEEncode"]


def get_note_text(workflow):
    (note,) = (node for node in workflow["nodes"] if node.get("title") == "Converted to Plumbline")
    return note["widgets_values"][0].replace("\\", "")


def add_optional_inputs(definition, **inputs):
    """Return a copy of an /object_info entry with `inputs` appended, as a later release would have it."""
    definition = copy.deepcopy(definition)
    definition["input"].setdefault("optional", {}).update(inputs)
    definition["input_order"]["optional"] = list(definition["input"]["optional"])
    return definition


def get_node(workflow, node_type):
    return next(node for node in list_nodes(workflow) if node["type"] == node_type)


FUN_UNION = "image_z_image_turbo_fun_union_controlnet"


def test_controlnet_keeps_start_and_end_percent(server, page):
    node_type = "QwenImageDiffsynthControlnet"
    percents = {"start_percent": ["FLOAT", {"default": 0}], "end_percent": ["FLOAT", {"default": 1}]}
    definitions = {node_type: add_optional_inputs(server.schemas[node_type], **percents)}  # 0.30 lacks both
    open_workflow(
        page, convert_json(page, override_widgets(FUN_UNION, **{node_type: [0.8, 0.1, 0.6]}), definitions)["workflow"]
    )
    (control,) = find_node_inputs(call_driver(page, "getPrompt"), "PlumblineControl")
    assert (control["strength"], control["start_percent"], control["end_percent"]) == (0.8, 0.1, 0.6)


def test_encoder_with_joint_targets_stays_and_is_named(page):
    workflow = override_widgets("image_qwen_image_2_1_t2i", TextEncodeQwenImage21=["", "", 1024, 3])
    actual = convert_json(page, workflow)["workflow"]
    assert get_node(actual, "TextEncodeQwenImage21")["widgets_values"][3] == 3
    assert "PlumblineEncode" not in list_node_types(actual)
    assert re.search("TextEncodeQwenImage21.*targets is 3", get_note_text(actual))


@requires_current("Qwen-Image 2.1 nodes")
def test_converted_workflow_gives_one_image_per_target(server, page):
    workflow = read_template("image_qwen_image_2_1_t2i")
    encoder = get_node(workflow, "TextEncodeQwenImage21")
    encoder["widgets_values_named"] |= {"resolution": 64, "targets": 3}  # which the front end reads first
    open_workflow(page, workflow)
    assert find_node_inputs(call_driver(page, "getPrompt"), "TextEncodeQwenImage21")[0]["targets"] == 3
    convert_tab(page)
    prompt = call_driver(page, "getPrompt")
    node_ids = {node["class_type"]: node_id for node_id, node in prompt.items()}
    inputs = {node["class_type"]: node["inputs"] for node in prompt.values()}
    inputs["PlumblineLoadFiles"] |= files.save_single_files(server, "qwen-image-2.1")
    inputs["TextEncodeQwenImage21"]["prompt"] = "a red fox"
    inputs["PlumblineSampler"] |= {"steps": 1, "latent": [node_ids["TextEncodeQwenImage21"], 2]}
    node_types = ["PlumblineLoadFiles", "TextEncodeQwenImage21", "PlumblineSampler", "PlumblineDecode"]
    prompt = {node_ids[node_type]: prompt[node_ids[node_type]] for node_type in node_types}
    prompt["capture"] = {"class_type": "Capture", "inputs": {"value": [node_ids["PlumblineDecode"], 0]}}
    assert load_file(server.client.run(prompt)["capture"]["file"][0])["tensor"].shape[:3] == (3, 64, 64)


@requires_current("sampling input on ModelSamplingAuraFlow")
def test_command_keeps_a_shift_node_with_another_sampling_type(page):
    prompt = open_and_convert(page, override_widgets(FLAT_TEMPLATE, ModelSamplingAuraFlow=[3, "img_to_img_velocity"]))
    assert [node["sampling"] for node in find_node_inputs(prompt, "ModelSamplingAuraFlow")] == ["img_to_img_velocity"]
    assert "sampling is img_to_img_velocity" in get_note_text(serialize_workflow(page))


def test_any_node_with_an_unknown_widget_stays_unless_it_has_the_default(server, page):
    templates = [FLAT_TEMPLATE, FUN_UNION, "image_qwen_Image_2512_controlnet", *list(MOST_USED)[3:]]
    tested_types = set()
    for template in templates:
        remaining_types = set(list_node_types(convert_json(page, read_template(template))["workflow"]))
        removed_types = (set(list_node_types(read_template(template))) - remaining_types) & server.schemas.keys()
        for node_type in sorted(removed_types - tested_types):
            definition = copy.deepcopy(server.schemas[node_type])
            definition["input"]["required"]["new_option"] = ["INT", {"default": 5}]
            definition["input_order"]["required"].insert(0, "new_option")  # shifts every saved value by one
            for value in (5, 6):
                workflow = read_template(template)
                for node in (node for node in list_nodes(workflow) if node["type"] == node_type):
                    node["widgets_values"] = [value, *(node.get("widgets_values") or [])]
                actual = convert_json(page, workflow, {node_type: definition})["workflow"]
                is_named = bool(re.search(f"{node_type}.*new_option is 6", get_note_text(actual)))
                assert (node_type in list_node_types(actual), is_named) == (value == 6, value == 6), (
                    template,
                    node_type,
                )
        tested_types |= removed_types
    assert len(tested_types) >= 20


def test_node_with_an_unknown_linked_input_stays(page):
    workflow = read_template(FLAT_TEMPLATE)
    sampler, latent = get_node(workflow, "KSampler"), get_node(workflow, "EmptySD3LatentImage")
    sampler["inputs"].append({"name": "new_latent", "type": "LATENT", "link": 9000})
    workflow["links"].append([9000, latent["id"], 0, sampler["id"], len(sampler["inputs"]) - 1, "LATENT"])
    actual = convert_json(page, workflow)["workflow"]
    assert "new_latent" in get_source_types(actual, "KSampler")
    assert re.search("KSampler.*new_latent is linked", get_note_text(actual))


@requires_current("Qwen-Image 2.1 nodes")
@pytest.mark.parametrize("targets", [1, 3])
def test_qwen21_template_converts_identically_where_its_nodes_are_missing(page, targets):
    workflow = override_widgets("image_qwen_image_2_1_image_edit", TextEncodeQwenImage21=["", "", 1024, targets])
    missing = {"TextEncodeQwenImage21": None, "QwenImage21Cache": None}
    assert convert_json(page, workflow, missing) == convert_json(page, workflow)


@pytest.mark.parametrize(
    ("model_name", "clip_name", "expected"),
    [
        ("Qwen-Image-2.1-viggle-turbo-Q8_0.gguf", "qwen3vl_8b", "qwen-image-2.1, Viggle Turbo: 4 steps at CFG 1"),
        ("moodyRealMix_zitV7.safetensors", "qwen_3_4b", "z-image-turbo: 8 steps at CFG 1"),
        ("Edit 2511\\myMix.safetensors", "qwen_2.5_vl_7b", "qwen-image-edit-2511: 40 steps at CFG 4"),
        ("qwenImageRealism.safetensors", "qwen3vl_8b", "qwen-image-2.1: 40 steps at CFG 1"),
    ],
)
def test_note_names_the_variant_that_the_loader_detects(page, model_name, clip_name, expected):
    loaders = {"UNETLoader": [model_name, "default"], "CLIPLoader": [f"{clip_name}.safetensors", "qwen_image"]}
    assert expected in get_note_text(convert_json(page, override_widgets(FLAT_TEMPLATE, **loaders))["workflow"])


SET_NAMED_WIDGETS = """(locations) => locations.map(([name, title, value]) => {
    const graphs = [app.rootGraph, ...app.rootGraph.subgraphs.values()];
    const nodes = graphs.flatMap((graph) => graph.nodes).filter((node) => node.title === title);
    const widgets = nodes.flatMap((node) => node.inputs
        .filter((input) => input.widget && input.link == null && (input.label ?? input.name) === name)
        .map((input) => node.getWidgetFromSlot(input)));
    widgets.forEach((widget) => (widget.value = value));
    return widgets.length;
})"""


@pytest.mark.parametrize(
    ("template", "values", "steps_type", "cfg_type", "cfg_name"),
    [
        ("image_z_image_turbo", {}, "PlumblineSampler", "PlumblineSampler", "true_cfg_scale"),
        ("image_qwen_image_edit_2509", {}, "PlumblineSampler", "PlumblineSampler", "true_cfg_scale"),
        (
            FLAT_TEMPLATE,
            {"KSampler": [5, "fixed", 9, 2, "heun", "simple", 1]},
            "PlumblineScheduler",
            "SamplerCustom",
            "cfg",
        ),
        (FLAT_TEMPLATE, {"KSampler": [5, "fixed", 9, 2, "euler", "beta", 1]}, "KSampler", "KSampler", "cfg"),
    ],
)
def test_note_names_the_widgets_that_set_steps_and_cfg(page, template, values, steps_type, cfg_type, cfg_name):
    open_and_convert(page, override_widgets(template, **values))
    note_text = get_note_text(serialize_workflow(page))
    for label, node_type, name, value in [("steps", steps_type, "steps", 13), ("CFG", cfg_type, cfg_name, 7)]:
        (line,) = re.findall(f"For the official {label}.*", note_text)
        locations = [(*location, value) for location in re.findall('"(.+?)" on "(.+?)"', line)]
        assert locations and all(page.evaluate(SET_NAMED_WIDGETS, locations)), line
        assert ("to 0" in line) == node_type.startswith("Plumbline")
        prompt = call_driver(page, "getPrompt")
        assert [resolve_value(prompt, node[name]) for node in find_node_inputs(prompt, node_type)] == [value]


def test_note_is_readable_when_the_copy_opens(page):
    original_size = page.viewport_size
    page.set_viewport_size({"width": 1600, "height": 1000})
    try:
        open_and_convert(page, read_template("image_qwen_image_edit_2509"))
        summary = page.locator("strong:visible", has_text="A seed will give a different")
        expect(summary).to_be_in_viewport(ratio=1, timeout=10_000)
        assert summary.evaluate("(text) => parseFloat(getComputedStyle(text).fontSize) * app.canvas.ds.scale") >= 10
    finally:
        page.set_viewport_size(original_size)


def test_app_mode_control_changes_only_the_copy(page):
    original_tab = open_workflow(page, read_template("template_qwen_multiangle.app"))
    original_id = serialize_workflow(page)["id"]
    # Store the controls as the app builder does.
    page.evaluate(
        "(id) => { app.rootGraph.extra.linearData.inputs = [[`${id}:1:image`, 'image'], [`${id}:219:seed`, 'seed']] }",
        original_id,
    )
    convert_tab(page)
    assert original_id not in json.dumps(serialize_workflow(page))
    seed = page.get_by_test_id("linear-widgets").get_by_role("spinbutton")
    seed.fill("1234", timeout=20_000)
    seed.press("Enter")
    call_driver(page, "waitForFrames")
    assert find_node_inputs(call_driver(page, "getPrompt"), "PlumblineSampler")[0]["seed"] == 1234
    click_tab(page, original_tab)
    assert find_node_inputs(call_driver(page, "getPrompt"), "KSampler")[0]["seed"] != 1234
    call_driver(page, "clearWorkflow")


def test_app_mode_controls_follow_their_widgets_or_are_named(page):
    workflow = read_template(FLAT_TEMPLATE)
    sampler_id = get_node(workflow, "KSampler")["id"]
    controls = [[f"{workflow['id']}:{sampler_id}:{name}", name] for name in ("cfg", "sampler_name")]
    workflow["extra"]["linearData"] = {"inputs": controls, "outputs": []}
    actual = convert_json(page, workflow)["workflow"]
    assert actual["extra"]["linearData"]["inputs"] == [[sampler_id, "true_cfg_scale"]]
    assert re.search("app controls.*sampler_name", get_note_text(actual))
