"""Whole graphs in the server: those that the manual describes, and random ones with built-in nodes."""

import random
import re

import pytest
import torch
from conftest import create_second_server

from comfy_server import PromptError
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.utils.messages import WARNING_PREFIX
from comfyui_plumbline.verify.controlnets import CONTROLNET_VARIANTS, build_tiny_controlnet, save_controlnet
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness.loras import create_lora_factors, save_lora
from harness.server import ServerHarness, create_image

QWEN, TOLERANCE = "qwen-image", 1e-5
CONTROLS = {QWEN: "Qwen-Image Fun", "qwen-image-edit-2511": "InstantX Union", "qwen-image-2.1": "2.1 Fun"}
GRAPH_COUNT = 30


def add_controlnet(server, graph, components, name, image_count=1):
    kind = CONTROLS[name]
    if not (path := server.models_directory / "controlnet" / f"{kind}.safetensors").exists():
        save_controlnet(
            build_tiny_controlnet(kind, server.load_reference_pipeline(CONTROLNET_VARIANTS[kind]).transformer), path
        )
    image, *others = (server.add_image(graph, create_image(120, 80, seed)) for seed in range(image_count))
    image = graph.ImageBatch(image1=image, image2=others[0]) if others else image
    return graph.PlumblineControl(model=components[0], vae=components[2], control_name=path.name, image=image)


def get_lora_name(server):
    return save_lora(server, f"{QWEN}-kohya", create_lora_factors(server, QWEN))


MODEL_NODES = {  # each with its description in the warning of a sampler that bypasses it
    "Load LoRA": ("the LoRA qwen", lambda s, g, p: g.PlumblineLoadLora(model=p[0], lora_name=get_lora_name(s))),
    "built-in LoRA": ("a LoRA", lambda s, g, p: g.LoraLoaderModelOnly(model=p[0], lora_name=get_lora_name(s))),
    "Control": ("the ControlNet Qwen", lambda s, g, p: add_controlnet(s, g, p, QWEN)),
    "ModelSampling": ("another node's patch", lambda s, g, p: g.ModelSamplingAuraFlow(model=p[0], shift=7)),
}


@pytest.mark.parametrize("node", MODEL_NODES)
def test_model_patch_applies_before_or_after_encode_and_bypass_warns(server, node):
    (description, add), job = MODEL_NODES[node], ImageJob(size=Size(48, 32), steps=2)

    def sample_with_node(position):
        graph = server.create_graph()
        loaded, clip, vae = components = server.add_loader(graph, QWEN)
        encoded = server.add_encode(
            graph, (add(server, graph, components) if position in ("before", "past") else loaded, clip, vae), job
        )
        model = {"after": lambda: add(server, graph, (encoded[3], clip, vae)), "past": lambda: loaded}.get(position)
        latent = graph.run_and_capture(server.add_sampler(graph, model() if model else encoded[3], encoded, job))[
            "samples"
        ]
        return latent, graph.get_messages("PlumblineSampler")

    (before, _), (after, _), (past, warned), (plain, _) = results = list(
        map(sample_with_node, ["before", "after", "past", "nowhere"])
    )
    assert torch.equal(before, after) and torch.equal(past, plain)
    assert compute_max_error(before, plain) > 100 * TOLERANCE
    assert f"{WARNING_PREFIX}Plumbline Encode's model has {description}" in warned
    assert sum(WARNING_PREFIX in messages for _, messages in results) == 1


def build_random_graph(server, seed):
    """Return a graph with our sampler and a built-in one, their outputs, and whether those must be equal."""
    rng, graph = random.Random(seed), server.create_graph()
    name, batch = rng.choice([*CONTROLS, "z-image"]), rng.choice([1, 2, 4])
    size = Size(rng.randint(65, 110), rng.randint(65, 90))
    edits = VARIANTS[name].max_references and rng.random() < 0.7
    job = ImageJob(
        size=size,
        steps=2,
        cfg=rng.choice([1, 3]),
        seed=seed,
        batch_size=batch,
        references=[create_image(*size)] * edits,
    )
    model, clip, vae = components = server.add_loader(graph, name)
    control_count = rng.choice([1, min(batch, 2)]) if name in CONTROLS and rng.random() < 0.6 else 0
    if control_count:
        model = add_controlnet(server, graph, components, name, control_count)
    start = {"init_image": server.add_image(graph, create_image(*size, 5))} if rng.random() < 0.4 else {}
    positive, negative, latent, model = server.add_encode(graph, (model, clip, vae), job, **start)
    other = server.add_encode(
        graph, components, ImageJob("a boat", size=Size(rng.randint(65, 110), 70), batch_size=batch)
    )
    mask = server.add_mask(graph, create_image(*size, 6))
    operations = {
        "select": lambda x: graph.LatentFromBatch(
            samples=x, batch_index=rng.randrange(batch), length=rng.randint(1, 2)
        ),
        "upscale": lambda x: graph.LatentUpscaleBy(samples=x, scale_by=rng.choice([0.8, 1.25, 1.5])),
        "crop": lambda x: graph.LatentCrop(samples=x, width=64, height=64),
        "repeat": lambda x: graph.RepeatLatentBatch(samples=x, amount=2),
        "mask": lambda x: graph.SetLatentNoiseMask(samples=x, mask=mask),
        "empty": lambda _: graph.EmptySD3LatentImage(width=96, height=80, batch_size=batch),
        "encode": lambda _: graph.VAEEncode(pixels=server.add_image(graph, create_image(96, 96)), vae=vae),
        "other": lambda _: other[2],
    }
    must_agree = True  # a built-in sampler passes neither the latent's output size nor its batch indices
    for _ in range(rng.randint(0, 2)):
        operation = rng.choice(list(operations))
        latent = operations[operation](latent)
        if operation == "select":
            must_agree &= control_count < 2
        elif operation in ("empty", "encode", "other"):
            must_agree &= not (edits or control_count)
    combine = lambda part: graph.ConditioningCombine(conditioning_1=positive, conditioning_2=part)  # noqa: E731
    positive = rng.choice(
        [
            lambda: positive,
            lambda: combine(graph.ConditioningSetAreaPercentage(conditioning=other[0], width=0.5, x=0.25)),
            lambda: combine(graph.ConditioningSetMask(conditioning=other[0], mask=mask)),
            lambda: combine(graph.ConditioningSetTimestepRange(conditioning=other[0], end=0.1)),
            lambda: graph.ConditioningConcat(conditioning_to=positive, conditioning_from=other[0]),
        ]
    )()
    negative = graph.ConditioningZeroOut(conditioning=negative) if rng.random() < 0.3 else negative
    sigmas = graph.PlumblineScheduler(model=model, latent=latent, steps=2, denoise=0.7)
    ours = server.add_sampler(graph, model, (positive, negative, latent), job, sigmas=sigmas)
    if rng.random() < 0.5:
        builtin = server.add_builtin_sampler(graph, model, (positive, negative, latent), job, sigmas=sigmas)
    else:
        guider = graph.CFGGuider(
            model=graph.PlumblineTrueCFG(model=model), positive=positive, negative=negative, cfg=job.cfg
        )
        steps = {"sampler": graph.KSamplerSelect(sampler_name="euler"), "sigmas": sigmas, "latent_image": latent}
        builtin = graph.SamplerCustomAdvanced(noise=graph.RandomNoise(noise_seed=seed), guider=guider, **steps)
    decodes = name != "z-image"  # its tiny pipeline has a full-size VAE
    return (
        graph,
        [graph.PlumblineDecode(samples=result, vae=vae) if decodes else result for result in (ours, builtin)],
        must_agree,
    )


def run_random_graph(server, seed):
    graph, results, must_agree = build_random_graph(server, seed)
    try:
        outputs = [
            result["samples"] if isinstance(result, dict) else result for result in graph.run_and_capture(*results)
        ]
    except PromptError as error:
        return None, str(error).partition(": ")[2]
    return (outputs, must_agree), [
        graph.get_messages(f"Plumbline{kind}") for kind in ("Encode", "Sampler", "Scheduler", "Decode")
    ]


def test_random_graphs_are_independent_of_sampler_node_and_history(server, base_directory):
    """The shared server has a long history, and the fresh one takes the graphs in the opposite order."""
    used = [run_random_graph(server, seed) for seed in range(GRAPH_COUNT)]
    with create_second_server(base_directory, fake_gpu=False) as client:
        new = ServerHarness(client)
        fresh = [run_random_graph(new, seed) for seed in reversed(range(GRAPH_COUNT))][::-1]
    for seed, ((results, messages), (fresh_results, fresh_messages)) in enumerate(zip(used, fresh, strict=True)):
        assert messages == fresh_messages, seed
        if results is None:
            assert re.search("Check the node|Connect one image|Give one|their indices", messages), (seed, messages)
        else:
            (ours, builtin), must_agree = results
            expected = ours, ours if must_agree else builtin
            for actual in (results[0], fresh_results[0]):
                assert max(map(compute_max_error, actual, expected)) <= TOLERANCE, seed
    assert sum(results is not None for results, _ in used) >= 0.9 * GRAPH_COUNT
