"""Every sequence-parallel configuration matches one device. The ranks are threads of this process."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from comfy.model_management import InterruptProcessingException

from comfyui_plumbline.comfy_compat.models import get_diffusion_model
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.parallel import runtime
from comfyui_plumbline.parallel.planner import SCHEMES, ProcessGroup
from comfyui_plumbline.parallel.transport.shared_memory import RING_BYTES
from comfyui_plumbline.parallel.workers.weights import needs_global_input_scale
from comfyui_plumbline.verify.controlnets import CONTROLNET_VARIANTS
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness import files
from harness.direct import attach_random_lora, create_conditioning, create_latent, create_noise, run_sampler
from harness.ranks import attach_process_group, get_rank_resources, map_concurrently
from harness.server import FAMILIES
from harness.tiny_models import get_tiny_pipeline

TOLERANCE = 1e-5
QWEN_EDIT_2511, QWEN21 = "qwen-image-edit-2511", "qwen-image-2.1"
GROUPS = {
    "two": ProcessGroup((0, 1), (0.5, 0.5), (0.5, 0.3, 0.2)),
    "two uneven": ProcessGroup((0, 1), (0.3, 0.7)),
    "three": ProcessGroup((0, 1, 2), (0.2, 0.5, 0.3), (0.6, 0.4)),
    "four": ProcessGroup((0, 1, 2, 3), (0.25,) * 4, (0.25,) * 4),  # more ranks than heads
}
TWO_RANKS = GROUPS["two"]


@pytest.fixture(scope="module")
def load(server, tmp_path_factory):
    root = tmp_path_factory.mktemp("schemes")

    @cache
    def load_model(name, dtype="fp32", quantization=None):
        directory = get_tiny_pipeline(name, heads=2, depth=2) if quantization else server.get_pipeline_directory(name)
        path, variant = directory / "transformer", VARIANTS[name]
        if quantization:
            stored = files.convert_transformer(files.load_weights(path))
            path = root / f"{name} {quantization}.safetensors"
            files.save_tensors(
                stored if quantization == "no" else files.quantize_state_dict(stored, quantization)[0], path
            )
        return attach_sampling_config(load_transformer(path, variant, dtype), SamplingConfig(variant, variant.schedule))

    return load_model


def sample_with_references(model, name, height=10, width=14, batch=1):
    """Sample with CFG, and with two references if the model accepts them. Qwen-Image then has 35 image tokens."""
    references = [create_latent(model, 6, 10, seed=3), create_latent(model, 4, 2, seed=4)]
    extras = {"reference_latents": references, "image_slots": (2, 4)} if name in (QWEN_EDIT_2511, QWEN21) else {}
    start = create_latent(model, height, width, batch)
    return run_sampler(
        model, create_conditioning(7, **extras), create_conditioning(5, seed=2, **extras), cfg=3, start=start
    )


def compute_split_error(model, name, group, **sizes):
    return compute_max_error(
        sample_with_references(attach_process_group(model, group), name, **sizes),
        sample_with_references(model, name, **sizes),
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("group_name", GROUPS)
@pytest.mark.parametrize("name", [*FAMILIES, QWEN_EDIT_2511])
def test_result_matches_single_device(load, name, group_name, scheme):
    assert (
        compute_split_error(attach_random_lora(load(name)), name, GROUPS[group_name]._replace(scheme=scheme))
        <= TOLERANCE
    )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", FAMILIES)
def test_batch_with_fewer_tokens_than_chunks_matches_single_device(load, name, scheme):
    assert (
        compute_split_error(load(name), name, GROUPS["three"]._replace(scheme=scheme), height=2, width=2, batch=3)
        <= TOLERANCE
    )


@pytest.mark.parametrize("kind", ["fp8_scaled", "nvfp4", "int8_convrot"])
@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_model_with_lora_matches_single_device(load, name, kind, record_property):
    """With quantized activations, a last-bit difference can round a value to the next of 255 levels.

    That is int8 rounding error, so the tolerance is the error of int8 on one device.
    """
    model = attach_random_lora(load(name, quantization=kind))
    record_property("max_error", error := compute_split_error(model, name, TWO_RANKS))
    compute_int8_error = lambda: compute_max_error(  # noqa: E731
        sample_with_references(model, name),
        sample_with_references(attach_random_lora(load(name, quantization="no")), name),
    )
    assert error <= (compute_int8_error() if kind == "int8_convrot" else TOLERANCE)


def wrap_in_float64(kernel):
    def to_float64(x):
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    def run_kernel(*args, **kwargs):
        return kernel(*map(to_float64, args), **{name: to_float64(x) for name, x in kwargs.items()}).to(args[0].dtype)

    return run_kernel


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_split_adds_no_rounding_error(load, name, scheme, monkeypatch):
    """Native kernels accumulate in an order that depends on the token count. The float64 wrappers hide that."""
    for kernel in ("linear", "scaled_dot_product_attention"):
        monkeypatch.setattr(F, kernel, wrap_in_float64(getattr(F, kernel)))
    assert compute_split_error(load(name, "bf16"), name, TWO_RANKS._replace(scheme=scheme)) == 0


@pytest.mark.parametrize("kind", CONTROLNET_VARIANTS)
def test_controlnets_match_single_device(kind, pipelines):
    model, job = pipelines.apply_controlnet(kind), ImageJob(size=Size(80, 48), steps=1)
    expected = pipelines.sample_tensor(model, job)
    for scheme in SCHEMES:
        assert (
            compute_max_error(
                pipelines.sample_tensor(attach_process_group(model, TWO_RANKS._replace(scheme=scheme)), job), expected
            )
            <= TOLERANCE
        )


def run_on_ranks(group, function):
    def run_on_rank(resources):
        return function(runtime.RankRuntime.from_run(SimpleNamespace(adapters={}), {}, resources, group))

    return map_concurrently(run_on_rank, get_rank_resources(len(group.ranks)))


def test_nvfp4_activation_scale_covers_full_sequence(load, monkeypatch):
    """ComfyUI quantizes activations only for a GPU kernel, which is stubbed here."""
    model = load("qwen-image", quantization="nvfp4")
    layer, x = get_diffusion_model(model).transformer_blocks[0].img_mlp.net[0].proj, create_noise(1, 32, 256)
    assert not needs_global_input_scale(layer)
    x[0, -1, 0] = 37
    monkeypatch.setattr(layer, "_full_precision_mm", False)
    kernel = lambda rounded, *_, **__: rounded.dequantize() @ layer.weight.dequantize().T  # noqa: E731
    monkeypatch.setattr(layer, "forward_comfy_cast_weights", kernel)
    split, _ = run_on_ranks(
        ProcessGroup((0, 1), (0.5, 0.5)),
        lambda rank: rank.run_sharded(32, lambda shard: rank.linear(layer, shard.slice_tokens(x)), slice(0, 32)),
    )
    assert compute_max_error(split, layer(x)) <= TOLERANCE < compute_max_error(layer(x[:, :16]), layer(x)[:, :16])
    assert needs_global_input_scale(layer)


def run_attention_stages(rank, x, stages, log=None):
    log = [] if log is None else log

    def compute_attention(context, q, k, v, part):
        log.append("attend")
        return (q + k.mean(1, keepdim=True)).flatten(2)

    def process_shard(shard):
        local = shard.slice_tokens(x)
        for _ in range(stages):
            log.append("compute")
            local = rank.compute_attention(compute_attention, None, local, local, local).unflatten(2, x.shape[2:])
        return local.flatten(2)

    return rank.run_sharded(x.shape[1], process_shard, slice(0, x.shape[1]))


def test_transfers_overlap_chunk_compute_and_head_group_attention(monkeypatch):
    log, transport = [], get_rank_resources(2)[0].transport
    for name, call in (("start_exchange", transport.start_exchange), ("wait", transport.wait)):
        monkeypatch.setattr(transport, name, lambda *args, name=name, call=call: log.append(name) or call(*args))
    run_on_ranks(
        TWO_RANKS,
        lambda rank: run_attention_stages(
            rank, create_noise(1, 20, 2, 4), 2, log if rank.transport is transport else None
        ),
    )
    assert log[:26] == 2 * (["compute", "start_exchange", "start_exchange"] * 3 + ["wait", "attend"] * 2)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ranks_cancel_together_and_leave_no_pending_transfer(scheme):
    group, x = TWO_RANKS._replace(scheme=scheme), create_noise(1, 20, 2, 4)
    expected, _ = run_on_ranks(group, lambda rank: run_attention_stages(rank, x, 9))

    def expect_cancellation(rank):
        with pytest.raises(InterruptProcessingException):
            run_attention_stages(rank, -x, 9)

    get_rank_resources(2)[1].progress.cancelled.set()
    try:
        run_on_ranks(group, expect_cancellation)
    finally:
        get_rank_resources(2)[1].progress.cancelled.clear()
    assert torch.equal(run_on_ranks(group, lambda rank: run_attention_stages(rank, x, 9))[0], expected)


def test_error_in_one_chunk_closes_other_coroutines():
    def fail_first_chunk(rank):
        def process_shard(shard):
            if slice(*shard) == TWO_RANKS.compute_spans(20)[rank.transport.rank][0]:
                raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            rank.run_sharded(20, process_shard, slice(0, 0))
        return run_attention_stages(rank, create_noise(1, 20, 2, 4), 1)

    assert torch.equal(*run_on_ranks(TWO_RANKS, fail_first_chunk))


def test_is_true_on_all_ranks_requires_every_rank():
    assert (
        run_on_ranks(
            GROUPS["three"],
            lambda rank: (rank.is_true_on_all_ranks(True), rank.is_true_on_all_ranks(rank.transport.rank != 1)),
        )
        == [(True, False)] * 3
    )


def test_ring_buffer_transfers_tensors_of_any_size_in_order():
    sizes = [0, 1, RING_BYTES // 8, RING_BYTES // 8 + 1, RING_BYTES + 3, *random.Random(0).sample(range(9999), 30)]
    sent = [torch.randint(256, (size + 1,), dtype=torch.uint8) for size in sizes]

    def exchange_tensors(resources):
        transport, local = resources.transport, [x[resources.transport.rank :][: len(x) - 1] for x in sent]
        received = [torch.empty_like(x) for x in local]
        transport.wait(
            transport.start_exchange(*([(1 - transport.rank, x) for x in side] for side in (local, received)))
        )
        return received

    received_by_rank0, received_by_rank1 = map_concurrently(exchange_tensors, get_rank_resources(2))
    assert all(
        torch.equal(a, x[1:]) and torch.equal(b, x[:-1])
        for a, b, x in zip(received_by_rank0, received_by_rank1, sent, strict=True)
    )
