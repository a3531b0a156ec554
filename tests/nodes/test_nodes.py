"""Node ids, inputs and choices that saved workflows depend on, and their help text."""

import subprocess
import sys
from pathlib import Path

import pytest

from environment import ROOT

VARIANT = [
    "auto",
    "qwen-image",
    "qwen-image-edit",
    "qwen-image-edit-2509",
    "qwen-image-edit-2511",
    "qwen-image-2.1",
    "qwen-image-2.1-turbo",
    "z-image",
    "z-image-turbo",
    "qwen-image-layered",
    "qwen-image-layered-control",
]
# Required inputs; optional inputs; outputs. Inputs may be added only at the end, optional and with a default.
NODES = {
    "PlumblineLoadPipeline": "pipeline dtype; variant text_dtype; MODEL CLIP VAE",
    "PlumblineLoadFiles": "model_name clip_name vae_name variant dtype; text_dtype; MODEL CLIP VAE",
    "PlumblineLoadCheckpoint": "ckpt_name variant dtype; text_dtype; MODEL CLIP VAE",
    "PlumblinePatchModel": "model variant; ; MODEL",
    "PlumblineLoadLora": "model lora_name strength; clip merge; MODEL CLIP",
    "PlumblineControl": "model vae control_name strength start_percent end_percent; image inpaint_image mask; MODEL",
    "PlumblineEncode": "model clip vae prompt negative_prompt output_size batch_size; "
    "images init_image mask reference_size layers weighted image_weights; CONDITIONING CONDITIONING LATENT MODEL",
    "PlumblineSampler": "model positive negative latent seed steps true_cfg_scale denoise schedule; "
    "sigmas noise_device variety; LATENT",
    "PlumblineTrueCFG": "model cfg_normalization cfg_truncation; ; MODEL",
    "PlumblineScheduler": "model latent steps denoise schedule; ; SIGMAS",
    "PlumblineDecode": "samples vae alpha; ; IMAGE MASK",
    "PlumblineParallel": "model devices split; transport; MODEL",
    "PlumblineCrop": "image mask context megapixels; grow parts; IMAGE MASK PLUMBLINE_REGION",
    "PlumblineBlend": "original edited; region mask align match_color feather take match_grain; "
    "IMAGE MASK IMAGE STRING",
    "PlumblineNegative": "model scale; tau alpha end_percent; MODEL",
    "PlumblineTiles": "model tile_size overlap; ; MODEL",
    "PlumblineRegion": "positive prompt mask strength lora_name lora_strength; ; CONDITIONING",
    "PlumblineLoadPhoto": "image; painted_on; IMAGE MASK PLUMBLINE_SOURCE",
    "PlumblineLoadFolder": "folder index; skip_done_in; IMAGE PLUMBLINE_SOURCE",
    "PlumblineSavePhoto": "images folder format; source verdict; ",
    "PlumblineExtend": "image aspect anchor left top right bottom; ; IMAGE MASK",
    "PlumblineVerify": "devices; ; ",
}
CHOICES = {
    "variant": VARIANT,
    "dtype": ["auto", "bf16", "fp16", "fp32"],
    "text_dtype": ["auto", "fp32"],
    "reference_size": ["match_sampler", "official", "original"],
    "schedule": ["auto", "official", "lightning", "model"],
    "noise_device": ["cpu", "gpu"],
    "alpha": ["auto", "keep", "over_white", "drop"],
    "split": ["auto", "sequence", "cfg", "batch"],
    "take": ["auto", "part", "light", "detail", "alpha", "whole"],
    "parts": ["together", "separate"],
    "format": ["auto", "png", "jpeg", "webp"],
}


def get_choices(node, key):
    return [] if (node, key) == ("PlumblineNegative", "alpha") else CHOICES.get(key, [])


def get_inputs(schema):
    return {name: spec[1] for kind in ("required", "optional") for name, spec in schema["input"].get(kind, {}).items()}


def test_node_ids_are_stable(server):
    assert {name for name in server.schemas if name.startswith("Plumbline")} == NODES.keys()


@pytest.mark.parametrize("name", NODES)
def test_input_and_output_names_and_order_are_stable(server, name):
    schema = server.schemas[name]
    actual = schema["input_order"]["required"], schema["input_order"].get("optional", []), schema["output"]
    assert list(actual) == [part.split() for part in NODES[name].split(";")]
    for key, options in get_inputs(schema).items():
        assert not get_choices(name, key) or options["options"] == get_choices(name, key)


def test_dynamic_input_names_are_stable(server):
    inputs = get_inputs(server.schemas["PlumblineEncode"])
    sizes = {option["key"]: list(option["inputs"]["required"]) for option in inputs["output_size"]["options"]}
    assert list(sizes.items()) == [("auto", []), ("same_as_image", []), ("custom", ["width", "height"])]
    assert inputs["images"]["template"]["names"] == [f"image{number}" for number in range(1, 17)]


@pytest.mark.parametrize("name", NODES)
def test_every_input_has_tooltip_and_help_entry(server, name):
    schema, page = server.schemas[name], (ROOT / "web" / "docs" / f"{name}.md").read_text("utf-8")
    assert schema["description"] and schema["search_aliases"] and all(schema["output_tooltips"])
    for key, options in get_inputs(schema).items():
        assert options["tooltip"]
        assert f"`{key}`" in page
        assert all(f"`{choice}`" in page for choice in get_choices(name, key) if key != "variant")


def test_demo_matches_reference_pipeline():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts" / "demo.py"], text=True).splitlines()
    saved = Path(next(line for line in printed if line.startswith("Saved ")).removeprefix("Saved "))
    assert saved.read_bytes().startswith(b"\x89PNG")
    saved.unlink()
    assert any("noise" in line for line in printed)
    assert printed[-1] in ("Largest difference: 0 of 255", "Largest difference: 1 of 255")
