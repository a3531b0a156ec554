"""The `gpu` command. It checks kernels and offload streams on a real GPU, and measures full-size speed and VRAM."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

import comfy.model_management
import comfy.quant_ops
import torch
from comfy.sd import VAE

from ..core.sizes import Size
from ..core.variants import Variant
from ..loading.model_files import get_temp_directory
from ..loading.vae import load_vae
from ..models import ARCHITECTURES
from ..parallel.proxy import ParallelSettings, attach_parallel_settings
from ..utils.checkpoint import Checkpoint
from . import comfy_modes, full_size
from .checks import Checks, build_check_plan, get_main_variants, open_check_environment, run_checks
from .files import FORMATS
from .reference_pipeline import compute_relative_error
from .report import CheckResult, Report
from .timing import GIB, WORKLOADS, time_workload
from .variant_checks import ROUNDING_TOLERANCE, ModelTransform, VariantChecker, skip_transform

_SIZE = Size(1024, 1024)
_SMALL_GPU_BYTES = 12 * GIB
_QUICK_WORKLOAD_COUNT = 2


def check_gpu(report: Report, flags: Sequence[str] = (), quick: bool = False) -> Report:
    """Run the checks and timings, passing `flags` to the timed servers.

    `quick` only times the two most used templates, without a VRAM limit.
    """
    if comfy.model_management.get_torch_device().type != "cuda":
        raise ValueError("This needs an NVIDIA or AMD GPU, and ComfyUI is not running on one. Run verify instead.")
    gc.freeze()  # exclude imported objects, or each of the many garbage collections takes half a second
    start, plan = time.monotonic(), build_check_plan(_build_two_worker_patch)
    for variant in get_main_variants():
        plan[variant] |= _build_optimization_checks(variant)

    def report_vae_memory(checker: VariantChecker) -> None:
        if checker.variant in get_main_variants():
            report.add_line(f"note {checker.variant.name}, its VAE at {_SIZE}: {_describe_vae_memory(checker)}")

    with open_check_environment(report, has_workers=True, parent_directory=get_temp_directory()) as directory:
        run_checks(report, directory, {} if quick else plan, report_vae_memory)
    comfy.model_management.unload_all_models()
    is_large = torch.cuda.mem_get_info(comfy.model_management.get_torch_device())[1] > _SMALL_GPU_BYTES + GIB
    for workload in WORKLOADS[: _QUICK_WORKLOAD_COUNT if quick else None]:
        with report.capture_errors(f"{workload.variant} at its released size"):
            time_workload(
                report, workload, get_temp_directory(), flags, [_SMALL_GPU_BYTES] if is_large and not quick else []
            )
    report.add_line(f"It took {(time.monotonic() - start) / 60:.1f} minutes.")
    return report


def _build_two_worker_patch(split: str) -> ModelTransform:
    """Return a transform that runs two workers on this GPU. NCCL does not allow that, so they use shared memory."""
    return partial(
        attach_parallel_settings,
        settings=ParallelSettings((str(comfy.model_management.get_torch_device()),) * 2, split, "shared_memory"),
    )


def _build_optimization_checks(variant: Variant) -> Checks:
    checks: dict[str, Callable[..., CheckResult]] = {
        "comfy-kitchen's kernels against its eager ones": _check_kernels,
        "each format offloaded": partial(VariantChecker.check_quantized, transform=comfy_modes.force_offload),
        "offload streams against none": _check_offload_streams,
    }
    return {
        f"{variant.name}, {name}": {
            weight_format: partial(measure, weight_format=weight_format) for weight_format in FORMATS
        }
        for name, measure in checks.items()
    }


def _check_kernels(checker: VariantChecker, weight_format: str) -> CheckResult:
    eager_kernels = comfy.quant_ops.ck.registry.use_backend("eager")
    return CheckResult(
        _measure_optimization_error(eager_kernels, checker, weight_format, skip_transform),
        checker.compute_tolerance(weight_format),
    )


def _check_offload_streams(checker: VariantChecker, weight_format: str) -> CheckResult:
    no_streams = patch.object(comfy.model_management, "NUM_STREAMS", 0)  # as with --disable-async-offload
    return CheckResult(
        _measure_optimization_error(no_streams, checker, weight_format, comfy_modes.force_offload), ROUNDING_TOLERANCE
    )


def _measure_optimization_error(
    disable_optimization: AbstractContextManager[object],
    checker: VariantChecker,
    weight_format: str,
    transform: ModelTransform,
) -> float:
    with disable_optimization:
        baseline = checker.sample_quantized(weight_format, transform)
    return compute_relative_error(checker.sample_quantized(weight_format, transform), baseline)


def _describe_vae_memory(checker: VariantChecker) -> str:
    """Return the VAE's peak and estimated memory in tensor elements per pixel, the unit of ComfyUI's estimates."""
    vae = _load_full_size_vae(checker)
    pixels = torch.rand(1, _SIZE.height, _SIZE.width, 3)
    vae.decode(samples := vae.encode(pixels))  # load the weights first, to exclude them from the peaks
    peaks = _measure_peak_bytes(partial(vae.encode, pixels)), _measure_peak_bytes(partial(vae.decode, samples))
    unit, reserved = _SIZE.area * vae.vae_dtype.itemsize, comfy_modes.estimate_vae_memory(vae, pixels, samples)
    measurements = zip(("encoding", "decoding"), peaks, reserved, strict=True)
    return ", ".join(
        f"{operation} takes {peak / unit:.0f} of {estimate / unit:.0f} elements per pixel"
        for operation, peak, estimate in measurements
    )


def _load_full_size_vae(checker: VariantChecker) -> VAE:
    with torch.device("meta"):
        autoencoder = type(checker.pipeline.vae)()  # diffusers' classes default to the released sizes
    family, meta_tensors = checker.variant.family, autoencoder.state_dict()
    if not ARCHITECTURES[family].matches_vae(Checkpoint("released", meta_tensors)):
        return checker.load_components(checker.dtype).vae  # a generic class, whose tiny model is full-size
    return load_vae(full_size.NO_FILE, family, None, Checkpoint("released", full_size.fill_random(meta_tensors)))[0]


def _measure_peak_bytes(operation: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    operation()
    return torch.cuda.max_memory_allocated() - baseline_bytes
