"""Invitations, and batch partitioning among nodes. No test starts a worker."""

import os
import random
import sys

import folder_paths
import pytest

from comfyui_plumbline.parallel.multi_node import invitation
from comfyui_plumbline.parallel.multi_node.partition import NodeProfile, plan_across_nodes
from comfyui_plumbline.parallel.multi_node.remote_node import NodeRegistry
from comfyui_plumbline.parallel.planner import SPLITS, DeviceSpeed, StepWorkload, select_plan
from comfyui_plumbline.utils.messages import capture_messages

FAST_GPU = DeviceSpeed(
    linear_flops=165e12,
    attention_flops=165e12,
    chunk_overhead=64,
    peer_bandwidth=12e9,
    upload_bandwidth=12e9,
    weight_capacity=22e9,
)
WORKLOAD, LATENT_BYTES, GIGABIT = StepWorkload(4096, 4096, 3840, 32, 2, 12 * 10**9), 2 << 20, 115e6


def build_node_profile(slowdown=1, bandwidth=GIGABIT, gpu_count=1):
    speed = FAST_GPU._replace(
        linear_flops=FAST_GPU.linear_flops / slowdown, attention_flops=FAST_GPU.attention_flops / slowdown
    )
    return NodeProfile(("cuda:0 of PC",) * gpu_count, (speed,) * gpu_count, 0.003, bandwidth)


@pytest.mark.parametrize(
    ("node_profile", "batch_size", "expected"),
    [
        (build_node_profile(), 1, (1,)),
        (build_node_profile(), 2, (1, 1)),
        (build_node_profile(2), 2, (2,)),
        (build_node_profile(1.8), 3, (2, 1)),
        (build_node_profile(0.3), 4, (1, 3)),
        (build_node_profile(bandwidth=GIGABIT / 100), 2, (2,)),
    ],
)
def test_batch_is_partitioned_by_node_speed(node_profile, batch_size, expected):
    assert (
        plan_across_nodes(
            "auto", (FAST_GPU,), {1: node_profile}, LATENT_BYTES, WORKLOAD, batch_size, 1, comfyui_rank=0
        ).batch_sizes
        == expected
    )


def test_multi_node_plan_covers_batch_and_is_never_slower_than_local():
    rng = random.Random(0)
    for _ in range(60):
        local_speeds, batch_size, split = (FAST_GPU,) * rng.randint(1, 2), rng.randint(1, 9), rng.choice(SPLITS)
        node_profiles = {
            first_rank: build_node_profile(rng.uniform(0.3, 5), 10 ** rng.uniform(6, 9), rng.randint(1, 2))
            for first_rank in (2, 4)
        }
        plan = plan_across_nodes(
            split, local_speeds, node_profiles, LATENT_BYTES, WORKLOAD, batch_size, min(batch_size, 2), comfyui_rank=0
        )
        assert (
            sum(plan.batch_sizes) == batch_size
            and min(plan.batch_sizes) > 0
            and len(set(plan.ranks)) == len(plan.ranks)
        )
        assert plan.groups[0].ranks[0] < 2 and all(
            len({rank // 2 for rank in group.ranks}) == 1 for group in plan.groups
        )
        assert (
            split != "auto"
            or plan.seconds <= select_plan(split, local_speeds, WORKLOAD, batch_size, min(batch_size, 2), 0).seconds
        )


@pytest.mark.parametrize("text", ["", "0.0.0.0", ":8189", "my-pc", "127.0.0.1:0", "127.0.0.1:70000", "::", "224.0.0.1"])
def test_invalid_address_is_rejected(text):
    with pytest.raises(ValueError, match="not a valid unicast IPv4 address"):
        invitation.parse_address(text)


def test_public_address_is_rejected():
    with pytest.raises(ValueError, match="public internet address"):
        invitation.parse_address("11.0.0.1")
    assert invitation.parse_address(" 100.64.0.7 ") == "100.64.0.7:8189"  # a typical VPN address


def test_invitation_is_owner_only_and_persistent(tmp_path):
    file, store_path = tmp_path / "invitation", invitation.get_store_path(tmp_path)
    local = invitation.create_invitation("127.0.0.1", file, store_path)
    remote = invitation.read_invitation(file)
    assert local.key not in remote and (remote.peer_certificate, local.peer_certificate) == (
        local.certificate,
        remote.certificate,
    )
    assert os.name == "nt" or {path.stat().st_mode & 0o777 for path in (file, store_path)} == {0o600}
    assert invitation.create_invitation("127.0.0.1:8189", file, store_path) == local
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    assert invitation.read_invitation(file) == remote
    assert folder_paths.get_public_user_directory(store_path.parent.name) is None


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b'{"address": 1, "key": "", "certificate": "", "trusted": ""}', b"\xff"]
)
def test_non_invitation_file_is_neither_read_nor_overwritten(tmp_path, content):
    (file := tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match="not an invitation"):
        invitation.read_invitation(file)
    with pytest.raises(ValueError, match="Specify another file"):
        invitation.create_invitation("127.0.0.1", file, tmp_path / "store")
    assert file.read_bytes() == content


def test_dask_is_required_only_after_invitation_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    monkeypatch.setitem(sys.modules, "comfyui_plumbline.parallel.multi_node.network", None)
    with capture_messages() as messages:
        assert not NodeRegistry().list_nodes() and not messages
        invitation.create_invitation("127.0.0.1", tmp_path / "invitation", invitation.get_store_path(tmp_path))
        assert not NodeRegistry().list_nodes() and "pip install distributed" in messages[0]
