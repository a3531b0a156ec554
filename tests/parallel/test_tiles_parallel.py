"""Tiles under Parallel, with real worker processes."""

from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import comfy.model_management
import comfy.sample
import comfy.samplers
import pytest
import torch
from comfy.model_management import InterruptProcessingException

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.parallel.planner import DeviceSpeed, StepWorkload, select_plan
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.tiles import select_tile_concurrency
from comfyui_plumbline.parallel.workers.pool import WorkerPool
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error, generate_random_image
from harness.direct import create_conditioning, create_latent

QWEN21, CONCURRENT_TILES = "qwen-image-2.1", "Tiles are sampled side by side"
SIZE = Size(500, 150)  # 5 by 2 tiles, in waves of 3 and 2
EDIT_JOB = ImageJob(negative_prompt="blurry", cfg=3, steps=2, size=SIZE, references=[generate_random_image(SIZE)])

pytestmark = pytest.mark.usefixtures("isolated_workers")


@pytest.fixture
def model(pipelines):
    return enable_tiling(pipelines.load_components(QWEN21).model, 112, 32)


def parallelize_on_cpus(model, ranks=2):
    return parallelize_model(model, ",".join(["cpu"] * ranks), "batch")


def sample_ancestral(model, callback=None):
    start, sampler = create_latent(model, 10, 32), comfy.samplers.sampler_object("euler_ancestral")
    sigmas = torch.tensor([0.8, 0.5, 0.2, 0])
    return comfy.sample.sample_custom(
        model, start, 1, sampler, sigmas, create_conditioning(), create_conditioning(), start, None, callback, seed=1
    )


@pytest.mark.parametrize("ranks", [3, 2])
def test_parallel_tiles_match_single_device_without_peer_traffic(pipelines, model, ranks):
    sent, references, step = [], defaultdict(int), WorkerPool.run_steps

    def count_transfers(pool, steps):
        for request in steps:
            references[request.group.ranks] += sum(
                forward_pass.inputs.condition is not None for forward_pass in request.passes
            )
        replies = step(pool, steps)
        sent.extend(reply.statistics.bytes_sent for reply in replies)
        return replies

    with capture_messages() as messages, patch.object(WorkerPool, "run_steps", count_transfers):
        actual = pipelines.sample_tensor(parallelize_on_cpus(model, ranks), EDIT_JOB)
    assert compute_max_error(actual, pipelines.sample_tensor(model, EDIT_JOB)) <= 1e-5
    assert CONCURRENT_TILES in "".join(messages) and not any(sent)
    assert sum(references.values()) == 2 * 10 and len(references) == ranks  # each branch of each tile is sent once


def test_control_images_are_assigned_to_their_tiles(pipelines, model):
    model = pipelines.apply_controlnet("2.1 Fun", model=model)
    job = replace(EDIT_JOB, cfg=1, references=(), size=Size(310, 96))
    assert (
        compute_max_error(pipelines.sample_tensor(parallelize_on_cpus(model), job), pipelines.sample_tensor(model, job))
        <= 1e-5
    )


def test_ancestral_sampler_matches_single_device_after_cancel(model):
    with pytest.raises(InterruptProcessingException):
        sample_ancestral(parallelize_on_cpus(model), lambda *_: comfy.model_management.interrupt_current_processing())
    with capture_messages() as messages:
        assert compute_max_error(sample_ancestral(parallelize_on_cpus(model)), sample_ancestral(model)) <= 1e-5
    assert CONCURRENT_TILES in "".join(messages)


def test_stateful_post_cfg_function_disables_concurrent_tiles(model):
    last = []

    def apply_momentum(args):
        last[:] = [args["denoised"] if args["sigma"] > 0.7 else args["denoised"].lerp(last[0], 0.5)]
        return last[0]

    model.set_model_sampler_post_cfg_function(apply_momentum)
    with capture_messages() as messages:
        assert compute_max_error(sample_ancestral(parallelize_on_cpus(model)), sample_ancestral(model)) <= 1e-5
    assert CONCURRENT_TILES not in "".join(messages)


@pytest.mark.parametrize(("slowdown", "batch_sizes"), [(1, (1, 1)), (2, (2, 1))])
def test_tiles_are_partitioned_by_device_speed(slowdown, batch_sizes):
    fast = DeviceSpeed(
        linear_flops=150e12,
        attention_flops=150e12,
        chunk_overhead=200,
        peer_bandwidth=1e9,
        upload_bandwidth=6e9,
        weight_capacity=24e9,
    )
    speeds = (
        fast,
        fast._replace(linear_flops=fast.linear_flops / slowdown, attention_flops=fast.attention_flops / slowdown),
    )

    def plan_step(tiles):
        return select_plan("auto", speeds, StepWorkload(4096, 8192, 4096, 32, 2, 14 << 30), tiles, tiles, 0)

    assert plan_step(select_tile_concurrency(plan_step, 12, ["cuda:0", "cuda:1"])).batch_sizes == batch_sizes
