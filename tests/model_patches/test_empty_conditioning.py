"""The built-in Empty Conditioning node, whose output has no text embedding."""

from dataclasses import replace

import pytest
import torch

from comfyui_plumbline.conditioning.regions import attach_region
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.sampling.sample import attach_nag, run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.controlnets import CONTROLNET_VARIANTS
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.direct import create_conditioning, run_sampler
from harness.server import FAMILIES

EMPTY = [[None, {}]]
JOB = ImageJob(size=Size(96, 64), steps=2)
NO_TEXT_ERROR = "has no text.*Empty Conditioning"


def assert_negative_is_unused(model, positive, negative, latent):
    actual, expected = (run_sampling(model, positive, cond, latent, 0, 2, 1)["samples"] for cond in (EMPTY, negative))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", [*FAMILIES, "qwen-image-layered"])
def test_empty_negative_runs_at_cfg_1(pipelines, name):
    model = pipelines.load_components(name).model
    assert torch.equal(run_sampler(model, negative=EMPTY), run_sampler(model))


@pytest.mark.parametrize("name", FAMILIES)
def test_empty_negative_runs_with_plumbline_negative_and_a_region(pipelines, name):
    model = attach_nag(pipelines.load_components(name).model)
    positive, negative, latent = pipelines.encode_job(model, JOB)
    positive = attach_region(positive, "a cat", torch.ones(1, 64, 96).triu())
    assert_negative_is_unused(model, positive, negative, latent)
    with capture_messages() as messages:
        run_sampling(model, positive, EMPTY, latent, 0, 1, 1)
    assert any("Plumbline Negative does nothing" in message for message in messages)


@pytest.mark.parametrize("kind", {name: kind for kind, name in CONTROLNET_VARIANTS.items()}.values())
def test_empty_negative_runs_with_a_controlnet(pipelines, kind):
    model = pipelines.apply_controlnet(kind)
    assert_negative_is_unused(model, *pipelines.encode_job(model, JOB))


@pytest.mark.usefixtures("isolated_workers")
@pytest.mark.parametrize(("tiled", "parallel"), [(True, False), (False, True), (True, True)])
def test_empty_negative_under_tiles_and_parallel(pipelines, tiled, parallel):
    model = pipelines.load_components("qwen-image-2.1").model
    model = enable_tiling(model, 64, 32) if tiled else model
    model = parallelize_model(model, "cpu,cpu", "batch") if parallel else model
    positive, negative, latent = pipelines.encode_job(model, replace(JOB, size=Size(160, 64), batch_size=2))
    with pytest.raises(ValueError, match=NO_TEXT_ERROR):
        run_sampling(model, positive, EMPTY, latent, 0, 1, 3)
    assert_negative_is_unused(model, positive, negative, latent)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "inputs",
    [
        {"negative": EMPTY, "cfg": 3},
        {"positive": EMPTY, "negative": EMPTY},
        {"positive": create_conditioning() + EMPTY},
    ],
    ids=["negative", "both", "combined"],
)
def test_evaluating_an_empty_conditioning_raises(pipelines, name, inputs):
    with pytest.raises(ValueError, match=NO_TEXT_ERROR):
        run_sampler(pipelines.load_components(name).model, **inputs)
