"""The whole-prompt timings of the `gpu` command, on tiny models."""

from contextlib import nullcontext
from functools import partial

import comfy.model_detection
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

from comfyui_plumbline.models import ARCHITECTURES, VARIANTS
from comfyui_plumbline.utils.checkpoint import Checkpoint
from comfyui_plumbline.verify import full_size, timing
from comfyui_plumbline.verify.prompts import PromptSettings, build_builtin_prompt, build_plumbline_prompt
from comfyui_plumbline.verify.server import Client, ServerProcess
from environment import COMFYUI
from harness import files
from harness.releases import IS_CURRENT


def build_with_tiny_loaders(request):
    """Return the built-in graph. Its loaders take only released sizes, so Plumbline's loads the three models."""
    prompt, outputs = build_builtin_prompt(request), {"load clip": 1, "load vae": 2}
    for node in prompt.values():
        links = {name: value for name, value in node["inputs"].items() if isinstance(value, list)}
        node["inputs"] |= {name: ["load", outputs[link[0]]] for name, link in links.items() if link[0] in outputs}
    return {key: node for key, node in prompt.items() if key not in outputs} | {
        "load": build_plumbline_prompt(request)["load"]
    }


@pytest.mark.parametrize("workload", timing.WORKLOADS[: 1 + IS_CURRENT], ids=lambda workload: workload.variant)
def test_every_case_is_timed_for_both_engines(server, monkeypatch, workload):
    monkeypatch.setattr(timing, "_get_used_vram", lambda: 3 * timing.GIB)
    monkeypatch.setattr(timing, "_limit_vram", lambda limit: nullcontext(timing.GIB))
    name, variant = workload.variant, VARIANTS[workload.variant]
    transformer = files.convert_transformer(files.load_weights(server.get_pipeline_directory(name) / "transformer"))
    full_size.write_tensors(
        full_size.build_lora(transformer, 0), server.models_directory / "loras" / "style.safetensors"
    )
    request = PromptSettings(
        variant, files.save_single_files(server, name), workload.clip_type, steps=1, side=64, text="a fox"
    )
    measure = partial(timing.measure_cases, Client(server.client.url))
    request = timing.write_photos(request, server.client.base / "input")
    results = {
        timing.BUILTIN: dict(measure(build_with_tiny_loaders, request, [])),
        "Plumbline": dict(measure(build_plumbline_prompt, request, [12 * timing.GIB])),
    }
    for cases in results.values():
        assert set(cases["new seed"].stage_seconds) >= {"sample", "decode", "save"}
        assert all(0 < case.stage_seconds["sample"] <= case.seconds + 0.1 for case in cases.values())
    report = "\n".join(timing.format_results(results, request.steps))
    assert report.count("of built-in") == len(results[timing.BUILTIN]) == 7 + bool(request.photo)
    assert "new prompt in 12 GB, Plumbline" in report and "peak 2.0 GB" in report and "one step, built-in" in report


def test_failed_server_start_is_reported(tmp_path):
    with (
        pytest.raises(RuntimeError, match=r"(?s)did not start.*--no-such-flag"),
        ServerProcess(COMFYUI, tmp_path, ["--no-such-flag"]),
    ):
        pass


@pytest.mark.parametrize("workload", timing.WORKLOADS, ids=lambda workload: workload.variant)
def test_released_shapes_are_detected_by_both_loaders(workload):
    if workload.variant == "qwen-image-2.1" and not IS_CURRENT:
        pytest.skip("ComfyUI 0.30 has no built-in Qwen-Image 2.1 VAE")
    variant = VARIANTS[workload.variant]
    architecture, transformer = ARCHITECTURES[variant.family], full_size.build_transformer(variant)
    assert architecture.matches_checkpoint(Checkpoint("transformer", transformer))
    assert architecture.matches_vae(Checkpoint("vae", full_size.build_vae(variant)))
    if IS_CURRENT:
        transformer |= full_size.fill_random({key: t for key, t in transformer.items() if t.ndim == 1})
        assert architecture.matches_unet_config(
            comfy.model_detection.model_config_from_unet(transformer, "").unet_config
        )
        detected = comfy.sd.detect_te_model(full_size.build_text_encoder(variant))
        assert detected.name.lower() == variant.family.encoder.comfyui_name


def test_repeated_blocks_share_memory_and_survive_saving(tmp_path):
    shapes = {f"layers.{index}.attention.weight": torch.empty(8, 256, device="meta") for index in (0, 10)}
    tensors = full_size.fill_random(shapes | {"marker": torch.empty(0, device="meta")}, "int8_convrot")
    assert tensors["layers.10.attention.weight"] is tensors["layers.0.attention.weight"]
    assert tensors["layers.10.attention.weight"].dtype == torch.int8
    full_size.write_tensors(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)
