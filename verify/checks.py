"""Plumbline Verify's checks: each family against its reference pipeline, and multiple devices against one."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from comfy import model_management

from .. import __version__
from ..comfy_compat.hidden_gpus import append_hidden_gpu_hint
from ..comfy_compat.startup import get_comfyui_version
from ..core.variants import Variant
from ..models import ARCHITECTURES
from ..parallel import residency
from ..parallel.devices import count_usable_gpus, parse_devices
from ..parallel.proxy import parallelize_model
from ..utils.dependencies import require_reference_versions
from ..utils.messages import capture_messages
from .comfy_modes import describe_optimizations, force_offload, release_mapped_files, suppress_sampler_progress
from .files import FORMATS
from .report import CheckResult, Report

if TYPE_CHECKING:
    from .variant_checks import ModelTransform, VariantChecker

ParallelTransformFactory = Callable[[str], "ModelTransform"]  # takes a split mode
Checks = dict[str, dict[str, Callable[["VariantChecker"], CheckResult]]]  # by report line, then by case name


def run_verify(devices: str, report: Report) -> Report:
    is_multi_device = (
        len(
            parse_devices(
                devices, model_management.get_torch_device(), count_usable_gpus(model_management.get_torch_device())
            )
        )
        > 1
    )
    build_transform = (
        (lambda split: partial(parallelize_model, devices=devices, split=split)) if is_multi_device else None
    )
    with open_check_environment(report, is_multi_device) as directory:
        run_checks(report, directory, build_check_plan(build_transform))
    if not is_multi_device:
        report.add_line(append_hidden_gpu_hint("One device, so parallel sampling was not checked."))
    return report


def build_check_plan(build_transform: ParallelTransformFactory | None) -> dict[Variant, Checks]:
    """Return all checks for each family's main variant, and only the accuracy checks for a separate edit variant."""
    plan = {}
    for architecture in ARCHITECTURES.values():
        for variant in (architecture.variants[0], max(architecture.variants, key=_get_editing_rank)):
            plan[variant] = _build_accuracy_checks(variant, build_transform)
            if variant in get_main_variants():
                plan[variant] |= _build_feature_checks(variant, build_transform) | _build_controlnet_checks(
                    variant, build_transform
                )
    return plan


def get_main_variants() -> list[Variant]:
    """Return each family's first variant, except Layered's: it shares Qwen-Image's load, patch and offload code."""
    by_transformer = {architecture.build_runner: architecture for architecture in reversed(ARCHITECTURES.values())}
    return [
        architecture.variants[0] for architecture in ARCHITECTURES.values() if architecture in by_transformer.values()
    ]


def run_checks(
    report: Report,
    directory: Path,
    plan: dict[Variant, Checks],
    after_checks: Callable[["VariantChecker"], object] | None = None,
) -> None:
    """Run `plan` with tiny models in `directory`. `after_checks` is called with each variant's checker."""
    from .variant_checks import VariantChecker  # deferred: it imports transformers' models, which slows startup

    counts = [sum(map(len, checks.values())) for checks in plan.values()]
    report.total_count = sum(counts)
    report.set_progress(0)
    for (variant, checks), completed_count in zip(plan.items(), accumulate(counts), strict=True):
        with report.capture_errors(variant.name):
            checker = VariantChecker(variant, directory)
            for name, cases in checks.items():
                report.run_cases(name, {case: partial(measure, checker) for case, measure in cases.items()})
            if after_checks:
                after_checks(checker)
        report.set_progress(completed_count)  # also if building the tiny model failed


def _get_editing_rank(variant: Variant) -> tuple[int, bool]:
    return variant.max_references, variant.marker is not None


def _build_accuracy_checks(variant: Variant, build_transform: ParallelTransformFactory | None) -> Checks:
    checks: Checks = {f"{variant.name} against diffusers": {"": methodcaller("check_fp32")}}
    if build_transform:
        splits = {
            f"{split} split": methodcaller("check_parallel", build_transform(split)) for split in ("sequence", "cfg")
        }
        checks[f"{variant.name}, several devices against one"] = {**splits}
    return checks


def _build_feature_checks(variant: Variant, build_transform: ParallelTransformFactory | None) -> Checks:
    modes = {"one device": (), **({"workers": (build_transform("sequence"),)} if build_transform else {})}
    return {
        f"{variant.name} in bf16": {"": methodcaller("check_bf16")},
        f"{variant.name}, attention guidance": {
            dtype: methodcaller("check_attention_guidance", dtype) for dtype in ("fp32", "bf16")
        },
        f"{variant.name}, a LoRA changed between two runs": {
            mode: methodcaller("check_lora_swap", *transform_args) for mode, transform_args in modes.items()
        },
        f"{variant.name}, {len(FORMATS)} quantized formats with a LoRA": {
            weight_format: methodcaller("check_quantized", weight_format) for weight_format in FORMATS
        },
        f"{variant.name}, offloaded with a LoRA": {
            "fp32": methodcaller("check_lora", force_offload),
            "fp8": methodcaller("check_quantized", "fp8_mixed", force_offload),
        },
    }


def _build_controlnet_checks(variant: Variant, build_transform: ParallelTransformFactory | None) -> Checks:
    from .controlnets import CONTROLNET_VARIANTS  # deferred, like `VariantChecker`

    modes = {"": (), **({" on workers": (build_transform("sequence"),)} if build_transform else {})}
    return {
        f"{variant.name}, ControlNets against their references": {
            kind + mode: methodcaller("check_controlnet", kind, *transform_args)
            for mode, transform_args in modes.items()
            for kind, name in CONTROLNET_VARIANTS.items()
            if name == variant.name
        }
    }


@contextmanager
def open_check_environment(report: Report, has_workers: bool, parent_directory: Path | None = None) -> Iterator[Path]:
    """Add the version lines to `report`, and yield a temporary directory for the models."""
    require_reference_versions("Verify")
    for line in _describe_environment():
        report.add_line(line)
    temporary = tempfile.TemporaryDirectory(prefix="plumbline-", dir=parent_directory, ignore_cleanup_errors=True)
    with (
        temporary as directory,
        torch.inference_mode(),
        _disable_cudnn_tf32(),
        capture_messages(),
        suppress_sampler_progress(),
    ):
        try:
            yield Path(directory)
        finally:
            if has_workers:
                residency.release_pool()
            release_mapped_files()


@contextmanager
def _disable_cudnn_tf32() -> Iterator[None]:
    """Run cuDNN's fp32 convolutions in full precision. The default, TF32, has a 10-bit mantissa."""
    allow_tf32 = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allow_tf32


def _describe_environment() -> Iterator[str]:
    python = f"Python {platform.python_version()} on {platform.system()}"
    yield f"Plumbline {__version__}, ComfyUI {get_comfyui_version()}, {python}"
    yield ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "diffusers", "transformers"))
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield f"Running on {model_management.get_torch_device()}; GPUs: {', '.join(gpus) or 'none'}"
    yield describe_optimizations()
