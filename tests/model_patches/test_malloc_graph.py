"""The built-in 2.1 model calls its wrappers inside a scope of ComfyUI's memory compiler. Plumbline exits that scope."""

import pytest

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness import files
from harness.releases import requires_current
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

QWEN_21 = "qwen-image-2.1"
EDIT = ImageJob(size=Size(256, 256), references=[create_image(256, 256)], steps=2)
SCOPE_COUNT = "malloc graph scopes"

pytestmark = requires_current("memory compiler")


@pytest.fixture
def load_builtin_model(gpu):
    """A loader that takes the transformer from UNETLoader and Patch Model, on a fake GPU with dynamic VRAM."""

    def add_loader_nodes(graph):
        _, clip, vae = gpu.add_loader(graph, QWEN_21)
        model = graph.UNETLoader(unet_name=files.save_single_files(gpu, QWEN_21)["model_name"])
        return graph.PlumblinePatchModel(model=model, variant=QWEN_21), clip, vae

    gpu.reset_gpu()
    gpu.run_probe("set_flags", fp32_unet=True)  # UNETLoader would choose bf16 on a GPU
    yield add_loader_nodes
    gpu.run_probe("undo_patches")


def test_cached_tensors_are_not_allocated_in_a_scope(gpu, load_builtin_model):
    image = gpu.run_job(load_builtin_model, EDIT).image
    counts = gpu.read_counters()
    assert counts[SCOPE_COUNT] == EDIT.steps and counts["rogues"] == []
    assert compute_image_error(image, gpu.get_reference_image(QWEN_21, EDIT)) <= PARITY_TOLERANCE


def test_parallel_with_three_branches_does_not_nest_scopes(gpu, load_builtin_model):
    """Parallel starts each branch inside the forward pass of the previous one."""
    job, graph = ImageJob(size=Size(32, 32), steps=2, negative_prompt="blur"), gpu.create_graph()
    model, clip, vae = load_builtin_model(graph)
    positive, negative, latent, *_ = gpu.add_encode(graph, (model, clip, vae), job)
    middle = gpu.add_encode(graph, (model, clip, vae), job, prompt="a wolf in the deep snow")

    def add_sampler_nodes(model):
        guider = graph.DualCFGGuider(model=model, cond1=positive, cond2=middle, negative=negative)
        sigmas = graph.PlumblineScheduler(model=model, latent=latent, steps=job.steps)
        inputs = {
            "noise": graph.RandomNoise(),
            "sampler": graph.KSamplerSelect(sampler_name="euler"),
            "latent_image": latent,
        }
        return graph.SamplerCustomAdvanced(guider=guider, sigmas=sigmas, **inputs)

    expected = graph.run_and_capture(add_sampler_nodes(model))["samples"]
    gpu.read_counters()
    actual = graph.run_and_capture(add_sampler_nodes(graph.PlumblineParallel(model=model, devices="cpu,cpu")))[
        "samples"
    ]
    assert gpu.read_counters()[SCOPE_COUNT] == 2 * job.steps  # ComfyUI opens none for the branch at index 1
    assert compute_image_error(actual, expected) <= PARITY_TOLERANCE
