"""Device placement of Qwen-Image 2.1's KV cache on the fake GPU, where it must never displace weights."""

import pytest

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness.gpu_server import LOW_VRAM, UPLOADED, build_cache_patch
from harness.server import create_image

QWEN_21 = "qwen-image-2.1"


@pytest.fixture(autouse=True)
def restored_cache_settings(gpu):
    yield
    gpu.run_probe("set_caches")


def run_edit(gpu, seed, prompt="make it night", patch=None):
    job = ImageJob(prompt, size=Size(128, 128), steps=1, references=[create_image(128, 128, seed)])
    return gpu.run_job(QWEN_21, job, patch=patch).latent


def start_with_low_vram(gpu):
    """Start the server with enough VRAM for the text encoder or the transformer, but not both."""
    gpu.reset_gpu(
        free_vram=(gpu.get_pipeline_directory(QWEN_21) / "text_encoder" / "model.safetensors").stat().st_size + LOW_VRAM
    )


def test_large_gpu_caches_reference_until_free_memory(gpu):
    gpu.reset_gpu()
    run_edit(gpu, 0), run_edit(gpu, 0, "add a hat")
    assert gpu.run_probe("count_cached_references") == [1, 0]
    gpu.reset_gpu()
    assert gpu.run_probe("count_cached_references") == [0, 0]


@pytest.mark.parametrize("dynamic", [False, True], ids=["legacy", "dynamic"])
def test_cache_does_not_increase_weight_uploads_on_small_gpu(gpu, dynamic):
    """The images differ, so the cache never hits and only takes VRAM. The transformer does not fit."""
    uploaded = {}
    for enabled in (False, True):
        gpu.reset_gpu(dynamic, LOW_VRAM)
        gpu.run_probe("set_caches", on=enabled)
        for seed in range(3):
            run_edit(gpu, seed, patch=build_cache_patch(device="gpu"))
        uploaded[enabled] = gpu.read_counters()[f"matrices {UPLOADED}"]
    assert 0 < uploaded[True] <= uploaded[False]


def test_small_gpu_offloads_reference_unless_upload_is_slower_than_recomputing(gpu):
    images, entry_counts = [], []
    for seconds in (0, 1000):
        start_with_low_vram(gpu)
        gpu.run_probe("set_caches", upload_seconds=seconds)
        run_edit(gpu, 0), run_edit(gpu, 1)
        entry_counts.append(gpu.run_probe("count_cached_references"))
        images.append(run_edit(gpu, 0, "add a hat"))
    assert entry_counts == [[1, 1], [1, 0]]
    assert compute_max_error(*images) == 0


def test_offloading_stops_when_references_are_never_reused(gpu):
    start_with_low_vram(gpu)
    gpu.run_probe("set_caches", upload_seconds=0)
    for seed in range(10, 16):
        run_edit(gpu, seed)
    _, copies = gpu.run_probe("count_cached_references")
    assert 0 < copies <= 4
    run_edit(gpu, 15, "add a hat"), run_edit(gpu, 16)
    assert gpu.run_probe("count_cached_references") == [1, copies + 1]
