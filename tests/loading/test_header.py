"""A safetensors file is validated from its header alone, as strictly as by the safetensors library."""

import json
import random
import struct
import sys

import pytest
import safetensors
import torch
from safetensors.torch import save_file

from comfyui_plumbline.loading import header
from comfyui_plumbline.loading.checkpoint import read_header

TENSORS = {
    "狐.weight": torch.ones(3, 4, dtype=torch.bfloat16),
    "fp8": torch.ones(2, 2).to(torch.float8_e4m3fn),
    "scale": torch.ones(()),
    "marker": torch.zeros(0),
    "packed": torch.ones(5, dtype=torch.uint8),
}


def write_safetensors(path, entries, data_bytes):
    text = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + data_bytes)
    return path


def build_entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def test_names_shapes_dtypes_and_metadata(tmp_path):
    save_file(TENSORS, path := tmp_path / "a.safetensors", {"title": "狐"})
    actual = read_header(path)
    assert {key: (t.shape, t.dtype) for key, t in actual.tensors.items()} == {
        key: (t.shape, t.dtype) for key, t in TENSORS.items()
    }
    assert actual.metadata == {"title": "狐"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and an address-space limit")
def test_41_gb_file_is_validated_within_2_gb_of_address_space(tmp_path):
    import resource

    import psutil

    size = 20_500_000
    entries = {f"blocks.{i}.weight": build_entry(i * size, (i + 1) * size, "BF16", [size // 2]) for i in range(2000)}
    path, process = write_safetensors(tmp_path / "large.safetensors", entries, 2000 * size), psutil.Process()
    limits, read_before = resource.getrlimit(resource.RLIMIT_AS), process.io_counters().read_chars
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2 * 10**9, limits[1]))
    try:
        assert read_header(path).count_blocks("blocks") == 2000
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        path.unlink()
    assert process.io_counters().read_chars - read_before < 1 << 20


@pytest.mark.parametrize(
    ("entries", "data_bytes", "message"),
    [
        ({"a": build_entry(0, 4)}, 3, "is truncated: it has"),
        ({"a": build_entry(0, 4)}, 5, "is damaged"),
        ({"a": build_entry(0, 4), "b": build_entry(2, 6)}, 6, "is damaged"),
        ({"a": build_entry(0, 4, "F32")}, 4, "is damaged"),
        ({"a": build_entry(0, 4, shape=[-2, -2])}, 4, "is damaged"),
        ({"a": build_entry(0, 0, shape=[0, 1 << 70])}, 0, "is damaged"),
        ({"a": 1}, 0, "is damaged"),
        ({"__metadata__": {"rank": 16}}, 0, "is damaged"),
        ({"a": build_entry(0, 4, "F6_E2M3")}, 4, "stores a as F6_E2M3"),
    ],
)
def test_invalid_header_is_rejected(tmp_path, entries, data_bytes, message):
    with pytest.raises(ValueError, match=f"a.safetensors {message}"):
        read_header(write_safetensors(tmp_path / "a.safetensors", entries, data_bytes))


def test_fuzzed_header_validation_matches_safetensors(tmp_path):
    def is_accepted(read):
        try:
            read()
        except (ValueError, safetensors.SafetensorError):
            return False
        return True

    save_file(TENSORS, path := tmp_path / "a.safetensors", {"title": "fox"})
    content, rng, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(500):
        index = rng.randrange(len(content))
        path.write_bytes(content[:index] + bytes([rng.choice(b'0123456789-. {}[]",:\0\xff')]) + content[index + 1 :])
        outcomes.add(actual := is_accepted(lambda: header.parse_header(path, path.name)))
        assert actual == is_accepted(lambda: safetensors.safe_open(path, "np")), path.read_bytes()
    assert outcomes == {True, False}
