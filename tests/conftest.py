"""Shared fixtures: one ComfyUI server per session, and the same ComfyUI imported for in-process tests.

COMFYUI_DIR in the environment selects the ComfyUI checkout. TEST_HOST=gpu runs the server on the fake GPU, with dynamic
VRAM, and TEST_HOST=cuda on a real one, with TF32 off.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch then requests huge pages, which avoids most page faults

import pytest
import torch

import environment
from comfyui_plumbline.comfy_compat.startup import initialize_comfyui

pytest.register_assert_rewrite("harness")

sys.path.insert(0, str(environment.COMFYUI))
os.environ["HF_HUB_OFFLINE"] = "1"
initialize_comfyui(cpu=True, use_pytorch_cross_attention=True)

from comfy_server import Server, install_pack  # noqa: E402
from comfyui_plumbline.parallel import residency, speeds  # noqa: E402
from harness.gpu_server import GpuServerHarness  # noqa: E402
from harness.hub import FakeHub  # noqa: E402
from harness.memory import release_memory  # noqa: E402
from harness.pipelines import PipelineHarness  # noqa: E402
from harness.server import ServerHarness  # noqa: E402

TESTS = Path(__file__).parent
RUNNING_SERVERS = []  # holds the `server` fixture once a test has requested it
FAKE_GPU_SCRIPT = f"import sys; sys.path.append({str(TESTS)!r}); from harness import fake_gpu; fake_gpu.install_fakes()"


@pytest.fixture(scope="session")
def hub():
    with FakeHub() as fake_hub:
        yield fake_hub


@pytest.fixture(scope="session")
def base_directory(tmp_path_factory):
    """The main server's base directory. Other servers share its models directory."""
    directory = tmp_path_factory.mktemp("comfyui")
    (directory / "models").mkdir()
    yield directory
    shutil.rmtree(directory)  # several gigabytes, which pytest would retain for three runs


def create_server(directory, flags, *, fake_gpu, **env):
    """Return a server with the pack and the probe nodes installed in `directory`."""
    install_pack(directory)
    probes = shutil.copytree(TESTS / "probes", directory / "custom_nodes" / "probes")
    shutil.copy(TESTS / "harness" / "memory.py", probes)
    with (probes / "__init__.py").open("a") as file:
        file.write("from . import comfyui_features, gpu\n" if fake_gpu else "from . import comfyui_features\n")
    if fake_gpu:
        (probes / "prestartup_script.py").write_text(FAKE_GPU_SCRIPT)
    # A probe enables dynamic VRAM later.
    device_flags = ["--cuda-malloc", "--disable-dynamic-vram"] if fake_gpu else ["--cpu"]
    if not fake_gpu and os.environ.get("TEST_HOST") == "cuda":
        device_flags, env = [], env | {"NVIDIA_TF32_OVERRIDE": "0"}
    return Server(directory, [*device_flags, "--use-pytorch-cross-attention", *flags], env=os.environ | env)


@pytest.fixture(scope="session")
def server(base_directory, hub):
    (base_directory / "elsewhere").mkdir()
    (base_directory / "paths.yaml").write_text(f"elsewhere:\n  base_path: {base_directory}\n  diffusers: elsewhere\n")
    flags = [
        "--preview-method",
        "latent2rgb",
        "--extra-model-paths-config",
        base_directory / "paths.yaml",
        "--cache-lru",
        "60",
    ]
    env = hub.get_environment(base_directory / "hf")
    with create_server(base_directory, flags, fake_gpu=os.environ.get("TEST_HOST") == "gpu", **env) as client:
        RUNNING_SERVERS.append(ServerHarness(client))
        yield RUNNING_SERVERS[0]
        RUNNING_SERVERS.clear()


def create_second_server(main_directory, *, fake_gpu):
    """Return a server that shares the models in the main server's `main_directory`."""
    directory = Path(mkdtemp(prefix="server", dir=main_directory))
    (directory / "models").symlink_to(main_directory / "models")
    return create_server(directory, ["--cache-lru", "30"], fake_gpu=fake_gpu)


@pytest.fixture(scope="module")
def gpu(base_directory):
    with create_second_server(base_directory, fake_gpu=True) as client:
        yield GpuServerHarness(client)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    yield PipelineHarness(root)
    shutil.rmtree(root, ignore_errors=True)  # Windows cannot delete a file that a model still maps


@pytest.fixture(scope="module")
def isolated_workers(pipelines):
    """Give the module's worker processes an empty device speed cache, and stop them at teardown."""
    with patch.object(speeds, "get_speeds_path", lambda: pipelines.root / "speeds.json"):
        yield
    residency.release_pool()


@pytest.fixture(autouse=True, scope="module")
def unload_models():
    """Unload all models after each module, since they total gigabytes. Reference images stay cached."""
    yield
    ServerHarness.load_reference_pipeline.cache_clear()
    release_memory()
    for harness in RUNNING_SERVERS:
        harness.client.request("/free", {"free_memory": True})
        harness.run_probe("loaded")  # ComfyUI frees its memory between prompts
        harness.run_probe("release_memory")


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield
