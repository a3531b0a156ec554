"""End-to-end prompt timings on a real server, for the built-in nodes and Plumbline's, with full-size random weights."""

import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from comfy import model_management

from ..comfy_compat.builtin_source import parse_builtin_model
from ..comfy_compat.startup import get_comfyui_directory
from ..core.sizes import Size
from ..models import ARCHITECTURES, VARIANTS
from . import full_size
from .prompts import PromptSettings, build_builtin_prompt, build_plumbline_prompt
from .reference_pipeline import generate_random_image
from .report import Report
from .server import Client, Prompt, ServerProcess, install_pack

GIB = 1 << 30
BUILTIN = "built-in"

_TEXT = "A brass plumb bob hangs on a linen cord in a stonemason's shop. Morning light falls on an oak bench. " * 2
_STAGES = ("load", "encode", "sample", "decode", "save")
_VRAM_POLL_SECONDS = 0.01

Engine = Callable[[PromptSettings], Prompt]


class Workload(NamedTuple):
    """An official template's files and step count."""

    variant: str
    model_format: str
    encoder_format: str
    clip_type: str
    steps: int
    engines: Mapping[str, Engine] = {BUILTIN: build_builtin_prompt, "Plumbline": build_plumbline_prompt}


WORKLOADS = (
    Workload("z-image-turbo", "bf16", "bf16", "lumina2", 8),
    Workload("qwen-image-2.1", "int8_convrot", "int8_convrot", "qwen_image", 25),
    Workload("qwen-image-edit-2511", "int8_convrot", "fp8_mixed", "qwen_image", 4),
)


class Measurement(NamedTuple):
    seconds: float
    stage_seconds: Counter[str]
    peak_vram_bytes: int


def time_workload(
    report: Report, workload: Workload, parent: Path, flags: Sequence[str], vram_limits: Sequence[int]
) -> None:
    """Report every case on the whole GPU, and the most common ones again with each of `vram_limits` bytes free."""
    with tempfile.TemporaryDirectory(prefix="plumbline-", dir=parent, ignore_cleanup_errors=True) as name:
        base_directory = Path(name)
        request = write_files(workload, base_directory)
        install_pack(base_directory)
        has_builtin = parse_builtin_model(ARCHITECTURES[request.variant.family].builtin_module).body
        report.add_line(
            f"{workload.variant} in {workload.model_format}, {workload.steps} steps at {request.side} pixels:"
        )
        results: dict[str, dict[str, Measurement]] = {}
        for engine_name, engine in workload.engines.items():
            if engine_name == BUILTIN and not has_builtin:
                continue
            with report.capture_errors(f"{workload.variant}, {engine_name}"):
                results[engine_name] = {}
                with ServerProcess(get_comfyui_directory(), base_directory, flags) as server:
                    results[engine_name].update(measure_cases(Client(server.url), engine, request, vram_limits))
        for line in format_results(results, workload.steps):
            report.add_line(line)


def write_files(workload: Workload, base_directory: Path) -> PromptSettings:
    """Write the workload's model files and photos, and return its first request."""
    variant, name = VARIANTS[workload.variant], "random.safetensors"
    transformer = full_size.build_transformer(variant)
    files = {
        f"diffusion_models/{name}": full_size.fill_random(transformer, workload.model_format),
        f"text_encoders/{name}": full_size.fill_random(full_size.build_text_encoder(variant), workload.encoder_format),
        f"vae/{name}": full_size.fill_random(full_size.build_vae(variant)),
        "loras/style.safetensors": full_size.build_lora(transformer, seed=0),
    }
    torch.cuda.empty_cache()
    required_bytes = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values()) + GIB
    if shutil.disk_usage(base_directory).free < required_bytes:
        raise ValueError(f"Its files need {required_bytes / GIB:.0f} GB of free disk. Choose another --temp-directory.")
    for path, tensors in files.items():
        full_size.write_tensors(tensors, base_directory / "models" / path)
    file_names = dict.fromkeys(("model_name", "clip_name", "vae_name"), name)
    request = PromptSettings(variant, file_names, workload.clip_type, workload.steps, text=_TEXT)
    return write_photos(request, base_directory / "input")


def write_photos(request: PromptSettings, input_directory: Path) -> PromptSettings:
    input_directory.mkdir(exist_ok=True)
    for seed, name in enumerate(("first.png", "second.png")):
        generate_random_image(Size(request.side, request.side), seed).save(input_directory / name, compress_level=1)
    return replace(request, photo="first.png" if request.variant.max_references else None)


def iterate_cases(request: PromptSettings, all_cases: bool) -> Iterator[tuple[str, PromptSettings]]:
    """Yield what a user changes from one prompt to the next. Each case also has a new seed."""
    yield "first image", request
    yield "new seed", (request := replace(request, seed=1))
    if all_cases:
        yield "twice the steps", replace(request, seed=2, steps=2 * request.steps)
    yield "new prompt", (request := replace(request, seed=3, text=f"Soft light. {request.text}"))
    if request.photo:
        yield "new photo", (request := replace(request, seed=4, photo="second.png"))
    if all_cases:
        yield "first LoRA", (request := replace(request, seed=5, loras=("style.safetensors",)))
        yield "new seed with a LoRA", (request := replace(request, seed=6))
        yield "new LoRA strength", replace(request, seed=7, lora_strength=0.8)


def measure_cases(
    client: Client, engine: Engine, first: PromptSettings, vram_limits: Sequence[int]
) -> Iterator[tuple[str, Measurement]]:
    for case, request in iterate_cases(first, all_cases=True):
        yield case, _measure_prompt(client, engine(request), 0)
    for limit in vram_limits:
        client.free_memory()
        client.run_prompt({"idle": {"class_type": "PreviewAny", "inputs": {"source": ""}}})  # waits for the unloading
        with _limit_vram(limit) as ballast_bytes:
            for case, request in iterate_cases(first, all_cases=False):
                yield f"{case} in {limit // GIB} GB", _measure_prompt(client, engine(request), ballast_bytes)


def format_results(results: Mapping[str, Mapping[str, Measurement]], steps: int) -> Iterator[str]:
    """Yield a line for each case and engine, and then each engine's time for one step."""
    for case in dict.fromkeys(case for cases in results.values() for case in cases):
        baseline = results.get(BUILTIN, {}).get(case)
        for engine, cases in results.items():
            if case in cases:
                seconds, stage_seconds, peak_bytes = cases[case]
                stages = ", ".join(f"{stage} {stage_seconds[stage]:.2f}" for stage in _STAGES)
                ratio = f", {seconds / baseline.seconds:.2f} of {BUILTIN}" if baseline and engine != BUILTIN else ""
                yield f"note {case}, {engine}: {seconds:.2f} s{ratio} ({stages}); peak {peak_bytes / GIB:.1f} GB"
    for engine, cases in results.items():
        if "twice the steps" in cases:
            extra_seconds = cases["twice the steps"].stage_seconds["sample"] - cases["new seed"].stage_seconds["sample"]
            yield f"note one step, {engine}: {1000 * extra_seconds / steps:.1f} ms"


def _measure_prompt(client: Client, prompt: Prompt, ballast_bytes: int) -> Measurement:
    samples, finished = [_get_used_vram()], threading.Event()

    def sample_vram() -> None:
        while not finished.wait(_VRAM_POLL_SECONDS):
            samples.append(_get_used_vram())

    threading.Thread(target=sample_vram, daemon=True).start()
    try:
        timing = client.run_prompt(prompt)
    finally:
        finished.set()
    stage_seconds = Counter[str]()
    for node, seconds in timing.node_seconds.items():
        stage_seconds.update({node.split()[0]: seconds})
    return Measurement(timing.seconds, stage_seconds, max(samples) - ballast_bytes)


def _get_used_vram() -> int:
    """Return the bytes that all processes use on the GPU."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(model_management.get_torch_device())
    return total_bytes - free_bytes


@contextmanager
def _limit_vram(limit_bytes: int) -> Iterator[int]:
    """Allocate all but `limit_bytes` of the GPU, and yield that size. Dynamic VRAM counts only real allocations."""
    size = max(torch.cuda.mem_get_info(model_management.get_torch_device())[1] - limit_bytes, 0)
    ballast = torch.empty(size, dtype=torch.uint8, device=model_management.get_torch_device())
    try:
        yield size
    finally:
        del ballast
        torch.cuda.empty_cache()
