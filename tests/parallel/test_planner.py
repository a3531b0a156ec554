"""The parallelism planner, saved device speeds, and device selection."""

import json
import random
from itertools import chain, pairwise

import pytest
import torch

from comfyui_plumbline.comfy_compat import hidden_gpus
from comfyui_plumbline.parallel import devices, speeds
from comfyui_plumbline.parallel.planner import (
    SPLITS,
    DeviceSpeed,
    ProcessGroup,
    StepWorkload,
    describe_plan,
    select_plan,
)
from comfyui_plumbline.parallel.transport import distributed
from comfyui_plumbline.parallel.workers import process

GPU = torch.device("cuda:0")
X8_GPU = DeviceSpeed(
    linear_flops=165e12,
    attention_flops=140e12,
    chunk_overhead=64,
    peer_bandwidth=12e9,
    upload_bandwidth=12e9,
    weight_capacity=22e9,
)
Z_IMAGE = StepWorkload(token_count=4096, key_count=4096, width=3840, depth=32, itemsize=2, weight_bytes=12e9)
ZERO_BANDWIDTH = {"linear": 1, "attention": 1, "chunk": 1, "link": 0, "upload": 1, "room": 1, "max_chunks": 6}


def scale_speed_down(speed, factor):
    return speed._replace(linear_flops=speed.linear_flops / factor, attention_flops=speed.attention_flops / factor)


def build_plan(*gpus, split="auto", batch_size=1, branch_count=1, workload=Z_IMAGE):
    return select_plan(split, gpus, workload, batch_size, branch_count, comfyui_rank=0)


def get_group_ranks(plan):
    return [group.ranks for group in plan.groups]


def test_spans_cover_sequence_proportionally():
    rng = random.Random(0)
    for _ in range(500):
        fractions, chunks = ([rng.uniform(0.1, 1) for _ in range(rng.randint(1, maximum))] for maximum in (16, 6))
        fractions, chunks = ([part / sum(parts) for part in parts] for parts in (fractions, chunks))
        tokens = rng.choice([rng.randint(0, 40), rng.randint(0, 30_000)])
        spans = list(
            chain(*ProcessGroup(tuple(range(len(fractions))), fractions, chunks).compute_spans(tokens).values())
        )
        assert (spans[0].start, spans[-1].stop) == (0, tokens)
        assert all(first.stop == second.start for first, second in pairwise(spans))
        expected = [tokens * fraction * chunk for fraction in fractions for chunk in chunks]
        assert all(abs(span.stop - span.start - size) <= 16 for span, size in zip(spans, expected, strict=True))


def test_plan_covers_batch_and_uses_each_device_at_most_once():
    rng = random.Random(1)
    for _ in range(100):
        gpus = [
            scale_speed_down(X8_GPU, rng.uniform(1, 4))._replace(peer_bandwidth=rng.uniform(1e9, 3e10))
            for _ in range(rng.randint(1, 5))
        ]
        branch_count, split = rng.randint(1, 3), rng.choice(SPLITS)
        plan = build_plan(
            *gpus, split=split, batch_size=(batch_size := branch_count * rng.randint(1, 4)), branch_count=branch_count
        )
        assert sum(plan.batch_sizes) == batch_size and min(plan.batch_sizes) > 0
        assert len(set(plan.ranks)) == len(plan.ranks) == (len(plan.ranks) if split == "auto" else len(gpus))
        assert split != "auto" or plan.seconds <= build_plan(gpus[0], batch_size=batch_size).seconds


def test_data_parallelism_is_preferred_to_sequence_parallelism():
    assert get_group_ranks(build_plan(X8_GPU, X8_GPU)) == [(0, 1)]
    assert (
        get_group_ranks(build_plan(X8_GPU, X8_GPU, batch_size=2))
        == get_group_ranks(build_plan(X8_GPU, X8_GPU, batch_size=2, branch_count=2))
        == [(0,), (1,)]
    )
    assert get_group_ranks(build_plan(X8_GPU, X8_GPU, X8_GPU, X8_GPU, batch_size=2, branch_count=2)) == [(0, 2), (1, 3)]
    assert (
        get_group_ranks(build_plan(X8_GPU, X8_GPU, split="cfg", batch_size=2))
        == get_group_ranks(build_plan(X8_GPU, X8_GPU, split="sequence", batch_size=2))
        == [(0, 1)]
    )


def test_two_gpus_use_all_gather_with_shrinking_chunks_and_four_use_ulysses():
    (pair,) = build_plan(X8_GPU, X8_GPU).groups
    (four,) = build_plan(X8_GPU, X8_GPU, X8_GPU, X8_GPU, split="sequence").groups
    assert (pair.scheme, four.scheme) == ("gather", "ulysses")
    assert len(pair.chunk_fractions) > 1 and pair.chunk_fractions[-1] < pair.chunk_fractions[0]


def test_dynamic_input_scale_limits_group_to_one_chunk():
    assert build_plan(X8_GPU, X8_GPU._replace(max_chunks=1), split="sequence").groups[0].chunk_fractions == (1,)


def test_heterogeneous_gpus_get_work_proportional_to_speed():
    assert build_plan(X8_GPU, scale_speed_down(X8_GPU, 2)).groups[0].token_fractions == pytest.approx((2 / 3, 1 / 3))
    # With one image each, the fast GPU would idle.
    assert get_group_ranks(build_plan(X8_GPU, scale_speed_down(X8_GPU, 2), batch_size=2)) == [(0, 1)]
    assert build_plan(X8_GPU, scale_speed_down(X8_GPU, 2), batch_size=3).batch_sizes == (2, 1)


def test_device_that_slows_run_is_excluded_and_reported():
    slow_link_gpu, small = X8_GPU._replace(peer_bandwidth=1.5e9), X8_GPU._replace(weight_capacity=4e9)
    assert (
        build_plan(slow_link_gpu, slow_link_gpu).ranks
        == build_plan(X8_GPU, small).ranks
        == build_plan(X8_GPU, scale_speed_down(X8_GPU, 30)).ranks
        == [0]
    )
    assert build_plan(slow_link_gpu, slow_link_gpu, batch_size=2).ranks == [0, 1]
    assert list(describe_plan(build_plan(X8_GPU, slow_link_gpu, X8_GPU), 1, ["cuda:0", "cuda:1", "cuda:2"])) == [
        "Each image is divided between GPU 0 and GPU 2.",
        "GPU 1 is not used, since this run would be no faster.",
    ]


@pytest.mark.parametrize(
    ("plan", "branch_count", "expected"),
    [
        (
            build_plan(X8_GPU, scale_speed_down(X8_GPU, 2)),
            1,
            "Each image is divided between GPU 0 (67%) and GPU 1 (33%).",
        ),
        (
            build_plan(X8_GPU, X8_GPU, batch_size=2),
            1,
            "The images of the batch are computed in parallel, on GPU 0 and on GPU 1.",
        ),
        (
            build_plan(X8_GPU, X8_GPU, X8_GPU, X8_GPU, batch_size=2, branch_count=2),
            2,
            "The prompt and the negative are computed in parallel, on GPU 0 with GPU 2 and on GPU 1 with GPU 3.",
        ),
    ],
)
def test_describe_plan_names_split_and_devices(plan, branch_count, expected):
    assert list(describe_plan(plan, branch_count, [f"cuda:{rank}" for rank in plan.ranks])) == [expected]


def test_speeds_are_equalized_only_for_same_gpu_model_within_noise():
    near, half = scale_speed_down(X8_GPU, 1.1), scale_speed_down(X8_GPU, 2)
    assert len(set(speeds.equalize_speeds([X8_GPU, near], ["4090", "4090"]))) == 1
    assert speeds.equalize_speeds([X8_GPU, near], ["4090", "4080"]) == (X8_GPU, near)
    assert speeds.equalize_speeds([X8_GPU, half], ["4090", "4090"]) == (X8_GPU, half)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"pair": 1}', '{"pair": [{}]}', json.dumps({"pair": [ZERO_BANDWIDTH] * 2}), "\udcff"]
)
def test_corrupt_speeds_file_is_ignored_and_overwritten(tmp_path, monkeypatch, content):
    monkeypatch.setattr(speeds, "get_speeds_path", lambda: tmp_path / "speeds.json")
    speeds.get_speeds_path().write_text(content, errors="surrogateescape")
    assert speeds.load_speeds("pair", 2) is None
    speeds.save_speeds("pair", [X8_GPU, scale_speed_down(X8_GPU, 3)])
    assert speeds.load_speeds("pair", 2) == (X8_GPU, scale_speed_down(X8_GPU, 3))


@pytest.mark.parametrize(
    ("has_peer_access", "shm", "nccl"), [(True, 8 << 30, True), (False, 8 << 30, False), (True, 64 << 20, False)]
)
def test_auto_transport_uses_nccl_only_with_peer_access_and_enough_shm(monkeypatch, has_peer_access, shm, nccl):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: has_peer_access)
    monkeypatch.setattr(distributed.shutil, "disk_usage", lambda _: type("Usage", (), {"free": shm}))
    assert distributed.should_use_nccl(("cuda:0", "cuda:1")) == nccl
    assert not distributed.should_use_nccl(("cpu", "cpu"))


@pytest.mark.parametrize(("by_default", "usable"), [(True, 2), (False, 1)])
def test_usable_gpus_include_those_hidden_by_default_but_not_by_user(monkeypatch, by_default, usable):
    monkeypatch.setattr(hidden_gpus, "FORCED_SINGLE_GPU", by_default)
    monkeypatch.setattr(hidden_gpus.subprocess, "getoutput", lambda _: "GPU 0: A (UUID: a)\nGPU 1: B (UUID: b)")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.count_usable_gpus(GPU) == usable


@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("0", "1"), ("2, 3", "3"), ("GPU-a,GPU-b", "GPU-b")])
def test_worker_environment_exposes_only_its_gpu(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert process._build_visibility_environment(1) == {"CUDA_VISIBLE_DEVICES": expected}


@pytest.mark.parametrize("text", ["0,2", " 0, 2, ", "0 2", "cuda:0;CUDA:2", "0，2", "0\u00a02\r\n"])
def test_parse_devices_accepts_separator_variants(text):
    assert devices.parse_devices(text, GPU, gpu_count=3) == ("cuda:0", "cuda:2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,3", "sees GPUs 0, 1, 2"),
        ("1,cuda:1", "twice"),
        ("0,cpu", "not a GPU"),
        ("-1", "not a GPU"),
        ("cpu," * 17, "limit"),
    ],
)
def test_parse_devices_rejects_invalid_lists(text, message):
    with pytest.raises(ValueError, match=message):
        devices.parse_devices(text, GPU, gpu_count=3)
