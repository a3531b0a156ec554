"""Files that release 0.3.0 wrote, and the protocol between machines, do not depend on Python names."""

import inspect
import sys
from pathlib import Path

import folder_paths

import comfyui_plumbline.parallel.workers.rank
from comfyui_plumbline.parallel import speeds
from comfyui_plumbline.parallel.multi_node import invitation
from comfyui_plumbline.parallel.multi_node.file_hashes import list_source_files
from comfyui_plumbline.parallel.multi_node.remote_worker import RemoteWorker
from comfyui_plumbline.parallel.planner import DeviceSpeed
from comfyui_plumbline.parallel.shape import ModelShape

DEVICE_SPEEDS = """{
 "cpu cpu; shared_memory; Z-Image, 256 wide, fp32 in fp32": [
  {
   "linear": 39236781113.94449,
   "attention": 35271516516.23992,
   "chunk": 16,
   "link": 236708667.40559915,
   "upload": 10417841070.964073,
   "room": 23994043596.8,
   "max_chunks": 6.0
  }
 ]
}"""
INVITATION = """{
 "address": "127.0.0.1:8189",
 "key": "remote key",
 "certificate": "remote certificate",
 "trusted": "local certificate"
}"""
STORED_KEYS = """[
 [
  "127.0.0.1:8189",
  "local key",
  "local certificate",
  "remote certificate"
 ],
 [
  "127.0.0.1:8189",
  "remote key",
  "remote certificate",
  "local certificate"
 ]
]"""


def test_device_speeds_of_release_0_3_0_round_trip(pipelines, tmp_path, monkeypatch):
    key = speeds.build_key(
        ["cpu"], ["cpu"], "shared_memory", ModelShape(pipelines.load_components("z-image").model).label
    )
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path))
    (path := tmp_path / "plumbline" / "device-speeds.json").parent.mkdir()
    path.write_text(DEVICE_SPEEDS)
    expected = DeviceSpeed(
        linear_flops=39236781113.94449,
        attention_flops=35271516516.23992,
        chunk_overhead=16,
        peer_bandwidth=236708667.40559915,
        upload_bandwidth=10417841070.964073,
        weight_capacity=23994043596.8,
        max_chunks=6.0,
    )
    assert speeds.load_speeds(key, 1) == (expected,)
    path.unlink()
    speeds.save_speeds(key, [expected])
    assert path.read_text() == DEVICE_SPEEDS


def test_device_speeds_key_lists_every_device():
    key = speeds.build_key(["cuda:0", "cuda:1"], ["RTX 4090", "RTX 3060"], "distributed", "model")
    assert key == "cuda:0 RTX 4090, cuda:1 RTX 3060; distributed; model"


def test_invitation_of_release_0_3_0_round_trips(tmp_path):
    (path := tmp_path / "invitation").write_text(INVITATION)
    (stored_path := tmp_path / "__plumbline" / "invitation.json").parent.mkdir()
    stored_path.write_text(STORED_KEYS)
    assert invitation.read_invitation(path) == invitation.Credentials(
        address="127.0.0.1:8189",
        key="remote key",
        certificate="remote certificate",
        peer_certificate="local certificate",
    )
    path.unlink()
    assert invitation.create_invitation("127.0.0.1", path, invitation.get_store_path(tmp_path)).key == "local key"
    assert (path.read_text(), stored_path.read_text()) == (INVITATION, STORED_KEYS)


def test_rpc_method_and_parameter_names_are_stable():
    handlers = RemoteWorker(("cpu",), print).handlers
    assert {name: list(inspect.signature(handler).parameters) for name, handler in handlers.items()} == {
        "plumbline_echo": ["data"],
        "plumbline_store": ["caller", "start", "data"],
        "plumbline_ask": ["caller", "text", "tensors"],
        "plumbline_cancel": ["caller"],
    }


def test_version_digest_covers_every_imported_module():
    prefix = f"{comfyui_plumbline.__name__}."
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(prefix)]
    assert comfyui_plumbline.parallel.workers.rank in modules
    assert {Path(module.__file__).resolve() for module in modules} <= set(list_source_files())
