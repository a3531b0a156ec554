"""The shipped templates, and tiny models saved under the file names that they load."""

import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from spandrel.architectures.Compact import Compact

from comfyui_plumbline.verify.controlnets import CONTROLNET_VARIANTS, build_tiny_controlnet, save_controlnet
from environment import ROOT

from . import files
from .browser import call_driver
from .graph import get_default_value
from .loras import create_lora_factors, save_lora
from .server import create_image


def read_workflows(directory):
    return {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(directory.glob("*.json"))}


TEMPLATES = read_workflows(ROOT / "workflows")
EXAMPLE_SIZE = 150, 100
PAINTED_ROWS = slice(50, None)
# Load Photo's widget values after the mask editor has saved a mask.
PAINTED_WIDGET_VALUES = {"image": "clipspace-painted-masked-1.png", "painted_on": "example.png"}

TINY_MODEL_BY_PREFIX = {  # the first matching file name prefix applies
    "qwen_image_2.1": "qwen-image-2.1",
    "qwen3vl": "qwen-image-2.1",
    "qwen_image_layered": "qwen-image-layered",
    "qwen_image_edit": "qwen-image-edit-2511",
    "qwen_image": "qwen-image",
    "qwen_2.5": "qwen-image",
    "qwen-image-2.1": "qwen-image-2.1",
    "Qwen-Image": "qwen-image",
    "": "z-image",
}


def _get_tiny_model_name(path):
    return next(name for prefix, name in TINY_MODEL_BY_PREFIX.items() if path.name.startswith(prefix))


def _build_symlinker(input_name):
    def create_symlink(server, path):
        path.symlink_to(path.with_name(files.save_single_files(server, _get_tiny_model_name(path))[input_name]))

    return create_symlink


CONTROLNET_BY_PREFIX = {"Z-Image": "Z-Image Fun 2.1", "Qwen-Image": "Qwen-Image Fun", "qwen_image_2.1": "2.1 Fun"}


def _save_controlnet(server, path):
    kind = next(kind for prefix, kind in CONTROLNET_BY_PREFIX.items() if path.name.startswith(prefix))
    save_controlnet(
        build_tiny_controlnet(kind, server.load_reference_pipeline(CONTROLNET_VARIANTS[kind]).transformer), path
    )


def _save_upscaler(server, path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_file(Compact(num_feat=4, num_conv=1, upscale=4).state_dict(), path)


STUB_WRITERS = {  # by model directory: a function that creates a tiny model at the given path
    "diffusion_models": _build_symlinker("model_name"),
    "text_encoders": _build_symlinker("clip_name"),
    "vae": _build_symlinker("vae_name"),
    "controlnet": _save_controlnet,
    "model_patches": _save_controlnet,
    "upscale_models": _save_upscaler,
    "loras": lambda server, path: save_lora(server, path.stem, create_lora_factors(server, _get_tiny_model_name(path))),
}

# Values that make a run fast, for every widget of that name. An output_size of auto becomes custom first.
FAST_WIDGET_VALUES = {"steps": 1, "megapixels": 0.01, "output_size.width": 64, "output_size.height": 64}
FAST_WIDGET_VALUES_BY_TASK = {
    "Among stock nodes": {"width": 64, "height": 64},
    "Enlarge": {"tile_size": 192, "overlap": 32, "steps": 2, "alpha": "drop"},  # the tiny 2.1 outputs random alpha
    "Outpaint": {"output_size.width": 114},
}
TASKS_WITH_MASKS = ["Inpaint", "Retouch by mask"]


def get_task_name(name):
    """Return the task part of a template `name`, which has the form "Task (model)"."""
    return name.split(" (")[0]


def get_example_pixels():
    """Return the contents of example.png as an array."""
    return np.array(create_image(*EXAMPLE_SIZE))


def list_model_downloads(workflow):
    return [model for node in workflow["nodes"] for model in node["properties"].get("models", [])]


def install_stub_files(server):
    for model in (model for workflow in TEMPLATES.values() for model in list_model_downloads(workflow)):
        if not (path := server.models_directory / model["directory"] / model["name"]).exists():
            path.parent.mkdir(exist_ok=True)
            STUB_WRITERS[model["directory"]](server, path)
    inputs = server.client.base / "input"
    (inputs / "photos").mkdir(exist_ok=True)
    for directory in inputs, inputs / "photos":
        create_image(*EXAMPLE_SIZE).save(directory / "example.png")
    painted = np.array(create_image(*EXAMPLE_SIZE).convert("RGBA"))
    painted[PAINTED_ROWS, :, 3] = 0
    Image.fromarray(painted).save(inputs / PAINTED_WIDGET_VALUES["image"])


def reduce_workload(page, name):
    """Set fast widget values in the open template `name`, and a mask if it needs one."""
    call_driver(page, "reduceWorkload", FAST_WIDGET_VALUES | FAST_WIDGET_VALUES_BY_TASK.get(get_task_name(name), {}))
    if get_task_name(name) in TASKS_WITH_MASKS:
        call_driver(page, "setWidgetValues", "PlumblineLoadPhoto", PAINTED_WIDGET_VALUES)


def open_reduced_template(page, name):
    """Open the template `name` with a reduced workload, and return the name of its tab."""
    tab = call_driver(page, "openWorkflow", TEMPLATES[name])
    reduce_workload(page, name)
    return tab


def assert_same_prompt(server, queued, saved):
    """Assert that `queued` equals `saved`. Inputs added since `saved` was exported must have their defaults."""
    assert queued.keys() == saved.keys()
    for id_, node in saved.items():
        optional = server.schemas[node["class_type"]]["input"].get("optional", {})
        defaults = {name: get_default_value(*spec) for name, spec in optional.items() if name in queued[id_]["inputs"]}
        assert queued[id_]["class_type"] == node["class_type"]
        assert queued[id_]["inputs"] == defaults | node["inputs"]
