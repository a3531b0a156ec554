"""On Windows, ComfyUI exposes only the first GPU by default. Messages name the flag that exposes the others."""

import os
import platform
import subprocess
import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from comfy.cli_args import args

from comfyui_plumbline.comfy_compat import hidden_gpus, startup
from comfyui_plumbline.parallel import devices
from comfyui_plumbline.verify import checks
from comfyui_plumbline.verify.report import Report

FLAG, GPU = "--cuda-device all", torch.device("cuda:0")


@pytest.fixture
def nvidia_smi_lines(monkeypatch):
    """The mocked output of nvidia-smi, on Windows with ComfyUI's default GPU visibility."""
    lines = ["GPU 0: NVIDIA GeForce RTX 3060 (UUID: GPU-0)", "GPU 1: NVIDIA GeForce RTX 3060 (UUID: GPU-1)"]
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(subprocess, "getoutput", lambda command: "\n".join(lines))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    return lines


@pytest.mark.parametrize(("at_start", "forced"), [({"Path": "C:"}, True), ({"Cuda_Visible_Devices": "0"}, False)])
def test_forced_single_gpu_is_detected_without_log(nvidia_smi_lines, at_start, forced):
    """ComfyUI's log holds 300 entries, which other node packs can fill before this one loads."""
    with patch.dict(sys.modules, nt=SimpleNamespace(environ=at_start)):
        assert hidden_gpus._is_single_gpu_forced() == forced


@pytest.mark.parametrize(
    ("system", "flags", "inherited", "visible"),
    [
        ("Windows", {}, {}, "0"),
        ("Windows", {}, {"CUDA_VISIBLE_DEVICES": "1"}, "1"),
        ("Windows", {"cuda_device": "1"}, {}, "1"),
        ("Windows", {"cuda_device": "all"}, {}, ""),
        ("Linux", {"default_device": 1}, {}, "1,0,2"),
        ("Linux", {}, {}, ""),
    ],
)
def test_commands_use_same_visible_gpus_as_server(monkeypatch, system, flags, inherited, visible):
    monkeypatch.setattr(platform, "system", lambda: system)
    with patch.dict(os.environ, inherited, clear=True):
        startup.set_visible_gpus(Namespace(**{"cuda_device": None, "default_device": None} | flags))
        assert os.environ.get("CUDA_VISIBLE_DEVICES", "")[:5] == visible


def test_parallel_messages_name_cuda_device_flag(nvidia_smi_lines):
    assert FLAG in devices.format_single_device_message(GPU)
    with pytest.raises(ValueError, match=f"'1' in devices is not a GPU here.*has 2.*{FLAG}"):
        devices.parse_devices("0,1", GPU, gpu_count=1)


def test_verify_report_names_cuda_device_flag(nvidia_smi_lines, monkeypatch):
    monkeypatch.setattr(checks, "ARCHITECTURES", {})
    assert FLAG in str(checks.run_verify("auto", Report()))


def test_single_gpu_machine_gets_no_hint(nvidia_smi_lines):
    nvidia_smi_lines.pop()
    assert devices.format_single_device_message(GPU) == "There is one device, cuda:0, so the model samples normally."


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(args, "cuda_device", "0"),
        lambda patch: patch.setenv("CUDA_VISIBLE_DEVICES", "1"),
        lambda patch: patch.setattr(platform, "system", lambda: "Linux"),
    ],
)
def test_explicit_gpu_selection_gets_no_hint(nvidia_smi_lines, monkeypatch, change):
    change(monkeypatch)
    assert FLAG not in devices.format_single_device_message(GPU)
