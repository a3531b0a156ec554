"""A Hub pipeline is downloaded once, resumes after a failure, and is never listed while incomplete."""

import random
import shutil
import subprocess
import sys

import comfy.model_management
import comfy.utils
import pytest

from comfyui_plumbline.loading import hub_client
from comfyui_plumbline.loading.download import download_pipeline
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness import oldest
from harness.hub import FakeHub
from harness.server import PARITY_TOLERANCE, compute_image_error

HUB_ID = "Qwen/Qwen-Image-2512"
ENTRY = f"{HUB_ID} (download)"

WEIGHTS, CONFIG = "vae/model.safetensors", "text_encoder/config [1].json"
EXPECTED_FILES = {"model_index.json": b"{}", CONFIG: b"{ }", WEIGHTS: random.Random(0).randbytes(12 << 20)}
IGNORED_FILES = dict.fromkeys(["vae/custom.py", "vae/model.bin", "vae/.hidden.json", "all.safetensors"], b"no")


def read_directory(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture(params=["newest", "oldest"])
def small_hub(request, tmp_path, monkeypatch):
    """A mock Hub that serves a few small files to the newest or oldest supported huggingface_hub."""
    for name, content in (EXPECTED_FILES | IGNORED_FILES).items():
        (path := tmp_path / "served" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    with FakeHub() as hub:
        hub.repos[HUB_ID] = tmp_path / "served"
        for name, value in hub.get_environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        if request.param == "oldest":
            monkeypatch.setenv("PYTHONPATH", str(oldest.install_libraries()))
        yield hub


def test_cancel_stops_stalled_download_and_retry_resumes(small_hub, tmp_path, monkeypatch):
    def cancel_midway(done, total, *_, **__):
        progress.append((done, total))
        comfy.model_management.interrupt_current_processing(done >= 10 << 20)

    progress, directory, total = [], tmp_path / "models" / "pipeline", sum(map(len, EXPECTED_FILES.values()))
    small_hub.tamper = lambda name, content: content[: 11 << 20]
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel_midway)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        download_pipeline(HUB_ID, directory)
    assert progress[-1][0] < progress[-1][1] == total
    assert [path.name for path in directory.parent.iterdir()] == [".pipeline.partial"]

    small_hub.tamper, small_hub.fetched = lambda name, content: content, []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", None)
    assert read_directory(download_pipeline(HUB_ID, directory)) == EXPECTED_FILES
    assert small_hub.fetched == [WEIGHTS]


def test_corrupt_files_are_detected_and_downloaded_again(small_hub, tmp_path):
    small_hub.tamper = lambda name, content: content[:-1] + b"?" if name in (WEIGHTS, CONFIG) else content
    with pytest.raises(OSError, match=f"json, {WEIGHTS} failed the checksum"):
        download_pipeline(HUB_ID, directory := tmp_path / "pipeline")
    assert not directory.exists()

    small_hub.tamper, small_hub.fetched = lambda name, content: content, []
    assert read_directory(download_pipeline(HUB_ID, directory)) == EXPECTED_FILES
    assert small_hub.fetched == [CONFIG, WEIGHTS]


@pytest.mark.parametrize("small_hub", ["newest"], indirect=True)
def test_client_exits_when_parent_closes_pipe(small_hub, tmp_path):
    small_hub.tamper = lambda name, content: content[:1]
    with subprocess.Popen([sys.executable, hub_client.__file__, HUB_ID, tmp_path], stdout=subprocess.PIPE) as client:
        while not small_hub.fetched:
            assert client.stdout.readline()
        client.stdout.close()
        assert client.wait(60) == 0


def test_nonempty_target_directory_is_rejected(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="Move it away"):
        download_pipeline(HUB_ID, tmp_path)


def list_pipeline_options(server):
    inputs = server.client.request("/object_info/PlumblineLoadPipeline")["PlumblineLoadPipeline"]["input"]
    return [name for name in inputs["required"]["pipeline"][1]["options"] if "2512" in name]


def test_failed_download_resumes_and_loads_offline(server, hub):
    hub.repos[HUB_ID] = server.get_pipeline_directory("qwen-image")
    hub.tamper = lambda name, content: None if name.startswith("vae") else content
    server.assert_rejected("(?s)stopped.*finished files are kept", ENTRY, ImageJob())
    assert list_pipeline_options(server) == [ENTRY]

    hub.tamper, hub.fetched = lambda name, content: content, []
    assert (
        compute_image_error(
            server.run_job(ENTRY, ImageJob()).image, server.get_reference_image("qwen-image", ImageJob())
        )
        <= PARITY_TOLERANCE
    )
    assert {name.partition("/")[0] for name in hub.fetched} == {"vae"}
    assert list_pipeline_options(server) == [HUB_ID, ENTRY]

    hub.requests.clear()
    assert server.run_job(ENTRY, ImageJob(), dtype="bf16").image.isfinite().all()
    assert hub.requests == []
    shutil.rmtree(server.models_directory / "diffusers" / "Qwen")
