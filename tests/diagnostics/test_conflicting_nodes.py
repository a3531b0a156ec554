"""Built-in nodes on a Plumbline model cause a warning only if they override an official setting."""

import uuid

import pytest

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.loras import create_lora_factors, save_lora

QWEN, TURBO = "qwen-image", "z-image-turbo"
KSAMPLER_INPUTS = {"sampler_name": "euler", "scheduler": "simple", "cfg": 1}


def build_shift_patch(value):
    return lambda server, graph, model: graph.ModelSamplingAuraFlow(model=model, shift=value)


def build_cfg_norm_patch(strength):
    return lambda server, graph, model: graph.CFGNorm(model=model, strength=strength)


def add_true_cfg(server, graph, model):
    return graph.PlumblineTrueCFG(model=model)


def add_tiles(server, graph, model):
    return graph.PlumblineTiles(model=model, tile_size=128, overlap=32)


def add_builtin_lightning_lora(server, graph, model):
    name = save_lora(server, "Qwen-Image-Lightning-4steps-V1.0", create_lora_factors(server, QWEN))
    return graph.LoraLoaderModelOnly(model=model, lora_name=name)


CASES = {  # variant, model patches, sampler inputs, and the prefix of the single expected warning
    "only Plumbline nodes": (QWEN, [], {"true_cfg_scale": 4}, None),
    "the template's shift": (
        QWEN,
        [build_shift_patch(3.1)],
        {},
        "The ModelSampling node's shift of 3.1 replaces the official",
    ),
    "the template's shift, with schedule=model": (QWEN, [build_shift_patch(3.1)], {"schedule": "model"}, None),
    "the user's shift": (QWEN, [build_shift_patch(7)], {}, None),
    "a shift that is the official one": (TURBO, [build_shift_patch(3)], KSAMPLER_INPUTS, None),
    "the simple scheduler": (QWEN, [], KSAMPLER_INPUTS, "KSampler's simple scheduler replaces the official schedule"),
    "the user's scheduler": (QWEN, [], KSAMPLER_INPUTS | {"scheduler": "beta"}, None),
    "a distilled LoRA from the built-in loader": (
        QWEN,
        [add_builtin_lightning_lora, build_shift_patch(3)],
        KSAMPLER_INPUTS,
        None,
    ),
    "plain CFG": (
        QWEN,
        [build_shift_patch(7)],
        KSAMPLER_INPUTS | {"cfg": 4},
        "KSampler's plain CFG replaces Qwen-Image's official CFG rule",
    ),
    "plain CFG where it is official": (TURBO, [], KSAMPLER_INPUTS | {"cfg": 4}, None),
    "True CFG": (QWEN, [build_shift_patch(7), add_true_cfg], KSAMPLER_INPUTS | {"cfg": 4}, None),
    "CFGNorm without True CFG": (
        QWEN,
        [build_shift_patch(7), build_cfg_norm_patch(1)],
        KSAMPLER_INPUTS | {"cfg": 4},
        "CFGNorm replaces Qwen-Image's official",
    ),
    "CFGNorm after True CFG": (QWEN, [build_cfg_norm_patch(1)], {"true_cfg_scale": 4}, "CFGNorm rescales"),
    "the user's CFGNorm": (QWEN, [build_cfg_norm_patch(0.9)], {"true_cfg_scale": 4}, None),
    "an empty latent": (QWEN, [], {"size": (32, 48)}, "EmptySD3LatentImage makes the image 32x48 instead of"),
    "the simple scheduler, in tiles": (QWEN, [add_tiles], KSAMPLER_INPUTS | {"output": (208, 96)}, "KSampler's simple"),
    "an empty latent of Encode's padded size": (
        TURBO,
        [build_shift_patch(3)],
        KSAMPLER_INPUTS | {"output": (40, 32), "size": (48, 32)},
        "EmptySD3LatentImage makes the image 48x32 instead of Plumbline Encode's 40x32",
    ),
    "an empty latent of Encode's size": (QWEN, [], {"size": (48, 32)}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_only_unintended_overrides_warn(server, case):
    name, patches, inputs, expected = CASES[case]
    graph, inputs, seed = server.create_graph(), dict(inputs), uuid.uuid4().int % 2**32  # a cached node logs nothing
    job = ImageJob(size=Size(*inputs.pop("output", (48, 32))), steps=3, seed=seed)
    model, clip, vae = server.add_loader(graph, name)
    for add_patch in patches:
        model = add_patch(server, graph, model)
    positive, negative, latent, _ = server.add_encode(graph, (model, clip, vae), job)
    if size := inputs.pop("size", None):
        latent = graph.EmptySD3LatentImage(width=size[0], height=size[1])
    log_offset = len(server.client.log.read_text(errors="replace"))
    if "scheduler" in inputs:
        prompts = {"positive": positive, "negative": negative}
        graph.run_and_capture(
            graph.KSampler(model=model, latent_image=latent, seed=job.seed, steps=job.steps, **prompts, **inputs)
        )
    else:
        graph.run_and_capture(server.add_sampler(graph, model, (positive, negative, latent), job, **inputs))
    warnings = server.client.log.read_text(errors="replace")[log_offset:].split("Plumbline: Warning: ")[1:]
    warnings = [warning for warning in warnings if not warning.startswith("Tiles start from")]
    assert [warning[: len(expected or "")] for warning in warnings] == ([expected] if expected else [])
