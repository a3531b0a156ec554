"""Verify passes on a correct installation, and each check detects the fault that it targets."""

import math
import re
import subprocess
import sys
from pathlib import Path

import comfy.ops
import comfy.utils
import pytest
import torch
from comfy.model_management import InterruptProcessingException

from comfy_server import install_pack
from comfyui_plumbline.comfy_compat.progress import create_progress_callback
from comfyui_plumbline.kernels import grouped_attention
from comfyui_plumbline.models import ARCHITECTURES, VARIANTS
from comfyui_plumbline.parallel import residency
from comfyui_plumbline.verify import checks, files, gpu, timing, variant_checks
from comfyui_plumbline.verify.comfy_modes import force_offload
from comfyui_plumbline.verify.report import CheckResult, Report
from environment import COMFYUI
from harness import files as harness_files
from harness.server import FAMILIES


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    with torch.inference_mode():
        return variant_checks.VariantChecker(VARIANTS["qwen-image-2.1"], tmp_path_factory.mktemp("verify"))


def is_within_tolerance(result):
    return result.error <= result.tolerance


def test_verify_node_checks_every_family_on_two_workers(server):
    graph = server.create_graph()
    node = graph.PlumblineVerify(devices="cpu,cpu")
    report = server.client.run(graph.prompt)[node.id]["text"][0]
    assert report.startswith("All passed.\n"), report
    assert f"Plumbline Verify: {report}" in server.client.log.read_text()
    feature_checks = "in bf16", "attention guidance", "LoRA changed", "quantized formats", "offloaded", "ControlNets"
    for family, architecture in ARCHITECTURES.items():
        for check in ("against diffusers", "several devices", *(() if "Layered" in family.name else feature_checks)):
            start = f"ok   {architecture.variants[0].name}"
            assert any(line.startswith((f"{start} ", f"{start},")) and check in line for line in report.splitlines())
    assert "ok   qwen-image-edit-2511 against diffusers" in report
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    assert str(Path.home()) not in report and "/tmp" not in report


def test_verify_command_detects_incorrect_decode(tmp_path):
    """Runs on a GPU if there is one. The installed copy has one family, and scales its images by 0.999."""
    install_pack(tmp_path)
    pack = tmp_path / "custom_nodes" / "comfyui-plumbline"
    for file, code in {
        "models/__init__.py": "ARCHITECTURES = {f: a for f, a in ARCHITECTURES.items() if '2.1' in f.name}",
        "sampling/decode.py": "original = decode_latent; decode_latent = lambda *a: [0.999 * x for x in original(*a)]",
    }.items():
        with (pack / file).open("a") as source:
            source.write(code)
    process = subprocess.run([sys.executable, pack, "verify"], cwd=COMFYUI, capture_output=True, text=True)
    failed = [line.partition(":")[0] for line in process.stdout.splitlines() if line.startswith("FAIL")]
    expected = [
        "FAIL qwen-image-2.1 against diffusers",
        "FAIL qwen-image-2.1, ControlNets against their references, 2.1 Fun",
    ]
    assert (process.returncode, failed) == (1, expected), process.stdout + process.stderr
    assert process.stdout.endswith("Some checks failed.\n") and "Traceback" not in process.stderr


def test_gpu_command_runs_on_fake_gpu(tmp_path):
    comfyui_directory = COMFYUI
    command = [sys.executable, "-m", "harness.gpu_command", comfyui_directory, "--base-directory", tmp_path]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert process.returncode == 0 and "Dynamic VRAM on" in process.stdout, process.stdout + process.stderr
    for check in ("in bf16", "against its eager ones", "each format offloaded", "offload streams against none"):
        assert re.search(f"^ok .*{check}", process.stdout, re.MULTILINE)
    assert re.search(r"decoding takes \d+ of [1-9]\d+ elements per pixel", process.stdout)
    timed = re.findall(r"^Timed (.+) with limits \[12\]$", process.stdout, re.MULTILINE)
    assert timed == [workload.variant for workload in timing.WORKLOADS]
    assert not list((tmp_path / "temp").iterdir())


def test_two_workers_share_one_device(checker):
    try:
        assert is_within_tolerance(checker.check_lora_swap(gpu._build_two_worker_patch("sequence")))
        assert residency.pool_manager.pool.is_alive and residency.pool_manager.pool.patches_key
    finally:
        residency.release_pool()


def test_gpu_command_requires_gpu():
    with pytest.raises(ValueError, match="Run verify instead"):
        gpu.check_gpu(Report())


@pytest.mark.parametrize("kind", files.FORMATS)
def test_quantized_check_detects_dropped_lora(checker, monkeypatch, kind):
    assert is_within_tolerance(checker.check_quantized(kind))
    monkeypatch.setattr(variant_checks, "load_lora", lambda model, path: model)
    assert not is_within_tolerance(checker.check_quantized(kind))


def test_lora_swap_check_detects_stale_lora(checker):
    assert is_within_tolerance(checker.check_lora_swap())
    first = {}
    assert not is_within_tolerance(checker.check_lora_swap(lambda model: first.setdefault("model", model)))


def test_controlnet_check_detects_ignored_controlnet(checker, monkeypatch):
    assert is_within_tolerance(checker.check_controlnet("2.1 Fun"))
    monkeypatch.setattr(variant_checks, "apply_controlnet", lambda model, *_, **__: model)
    assert not is_within_tolerance(checker.check_controlnet("2.1 Fun"))


def test_attention_guidance_check_detects_wrong_log_sum_exp(checker, monkeypatch):
    assert is_within_tolerance(checker.check_attention_guidance("fp32")) and is_within_tolerance(
        checker.check_attention_guidance("bf16")
    )

    def attend_in_base_2(*arguments):
        output, log_sum = grouped_attention._attend_on_cpu(*arguments)
        return output, 1.4427 * log_sum

    monkeypatch.setattr(grouped_attention, "_select_kernel", lambda *_: attend_in_base_2)
    assert not is_within_tolerance(checker.check_attention_guidance("fp32"))


def test_bf16_check_detects_fp8_activations(checker, monkeypatch):
    assert is_within_tolerance(checker.check_bf16())
    linear = torch.nn.functional.linear

    def apply_fp8_linear(x, *args, **kwargs):
        return linear(x.to(torch.float8_e4m3fn).to(x.dtype), *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "linear", apply_fp8_linear)
    assert not is_within_tolerance(checker.check_bf16())


def test_offload_check_detects_corrupted_weight_upload(checker, monkeypatch):
    upload = comfy.ops.cast_bias_weight

    def cast_corrupted_weight(layer, *args, **kwargs):
        weight, *rest = upload(layer, *args, **kwargs)
        return weight.roll(1, 0) if hasattr(layer, "prev_comfy_cast_weights") else weight, *rest

    assert is_within_tolerance(checker.check_lora(force_offload))
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_corrupted_weight)
    assert not is_within_tolerance(checker.check_lora(force_offload))


@pytest.mark.parametrize("name", FAMILIES)
def test_single_file_keys_round_trip_with_diffusers(server, name):
    family = VARIANTS[name].family
    weights = harness_files.load_weights(server.get_pipeline_directory(name) / "transformer")
    single = files.to_single_file(family, weights)
    torch.testing.assert_close(single, harness_files.convert_transformer(weights), rtol=0, atol=0)
    torch.testing.assert_close(files.to_diffusers(family, single, weights), weights, rtol=0, atol=0)


def test_report_lists_failures_and_redacts_paths():
    def raise_os_error():
        raise OSError(f"cannot read\n{Path.home()}/models/a.safetensors or C:\\Users\\Ann Lee\\b.safetensors")

    report = Report()
    report.run_cases("valid", {"near": lambda: CheckResult(0.9, 1), "far": lambda: CheckResult(2, 10)})
    assert report.passed
    report.run_cases(
        "mixed", {"valid": lambda: CheckResult(0, 1), "nan": lambda: CheckResult(math.nan, 1), "crash": raise_os_error}
    )
    verdict, nan, crashed, valid = str(report).splitlines()
    assert valid == "ok   valid: 9.0e-01 (limit 1.0e+00) at worst, near"
    assert nan.startswith("FAIL mixed, nan: nan") and verdict == "Some checks failed."
    assert crashed.startswith("FAIL mixed, crash: OSError: cannot read") and crashed.endswith("/b.safetensors")
    assert "Ann" not in crashed and str(Path.home()) not in crashed


def test_progress_counts_checks_not_sampler_steps(checker, monkeypatch):
    updates = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, *_, **__: updates.append((value, total)))
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    cases = dict.fromkeys("abc", variant_checks.VariantChecker.check_lora)
    monkeypatch.setattr(checks, "build_check_plan", lambda _: {checker.variant: {"three": cases}})
    monkeypatch.setattr(variant_checks, "VariantChecker", lambda *_: checker)
    checks.run_verify("auto", Report(on_progress=create_progress_callback()))
    assert list(dict.fromkeys(updates)) == [(0, 3), (1, 3), (2, 3), (3, 3)]


def test_capture_errors_propagates_interrupt():
    with pytest.raises(InterruptProcessingException), Report().capture_errors("anything"):
        raise InterruptProcessingException
