"""GGUF files through Patch Model and Parallel. With COMFYUI_GGUF_DIR, the loader is that checkout of ComfyUI-GGUF."""

from functools import cache

import pytest

from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config, get_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers.pool import WorkerError
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness import files, gguf_pack
from harness.direct import attach_random_lora, run_sampler

TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def get_gguf_file(pipelines, isolated_workers):
    @cache
    def write_file(name):
        return (path := pipelines.root / f"{name}.gguf"), gguf_pack.write_gguf(
            pipelines.get_pipeline_directory(name), path
        )

    return write_file


def split_across_two_workers(model):
    return parallelize_model(model, "cpu,cpu", "sequence")


@pytest.mark.parametrize("name", gguf_pack.IMAGE_MODELS)
def test_gguf_model_with_lora_matches_dequantized_weights(get_gguf_file, tmp_path, name):
    model = gguf_pack.load_and_patch(*get_gguf_file(name), name)
    files.save_tensors(get_gguf_file(name)[1], path := tmp_path / "wide.safetensors")
    dequantized = attach_sampling_config(load_transformer(path, VARIANTS[name], "fp32"), get_sampling_config(model))
    adapted, expected = model.clone(), run_sampler(attach_random_lora(dequantized))
    adapted.patches = attach_random_lora(dequantized).patches
    assert compute_max_error(run_sampler(adapted), expected) <= TOLERANCE
    assert compute_max_error(run_sampler(model), run_sampler(dequantized)) <= TOLERANCE
    assert compute_max_error(run_sampler(dequantized), expected) > 100 * TOLERANCE
    with capture_messages() as messages:
        assert compute_max_error(run_sampler(split_across_two_workers(adapted)), expected) <= TOLERANCE
    assert "divided between CPU 0" in "".join(messages) and WARNING_PREFIX not in "".join(messages)


def test_gguf_model_with_unknown_file_stays_on_one_device(get_gguf_file):
    model = gguf_pack.load_and_patch(*get_gguf_file("z-image"), "z-image", workflow_file_name="behind a switch")
    with capture_messages() as messages:
        assert compute_max_error(run_sampler(split_across_two_workers(model)), run_sampler(model)) == 0
    assert "connect one loader straight" in "".join(messages)


def test_workers_reject_mismatched_gguf_file(get_gguf_file, pipelines):
    gguf_pack.write_gguf(pipelines.get_pipeline_directory("z-image"), other := pipelines.root / "other.gguf")
    with other.open("r+b") as file:
        start = next(
            tensor.data_offset for tensor in gguf_pack.gguf.GGUFReader(other).tensors if tensor.data.itemsize == 1
        )
        file.seek(start + 2)
        file.write(bytes(8))
    with pytest.raises(WorkerError, match=r"other\.gguf does not contain the weights"):
        run_sampler(
            split_across_two_workers(
                gguf_pack.load_and_patch(*get_gguf_file("z-image"), "z-image", workflow_file_name=other.name)
            )
        )
