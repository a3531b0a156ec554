"""The cost of a step at full size and 1024x1024, counted with the roofline model on meta tensors. Nothing is timed.

Blocks are identical, so the cost at full depth is extrapolated from two small depths.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from common import add_prompt_weights, add_region, print_header, print_row

# isort: split
import meta_gpu
import torch
from roofline import GPUS, Cost, count_teraflops, estimate_seconds
from torch.nn.attention import SDPBackend

from comfyui_plumbline.kernels import grouped_attention
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.sampling.sample import attach_nag

DEPTHS = (2, 3)
DEFAULT_GPU = "RTX 4090"
COMPUTE_DTYPES = {"bf16": "bf16", "fp8_scaled": "fp8", "int8_convrot": "int8", "nvfp4": "fp4"}  # by weight format


class Model(NamedTuple):
    variant_name: str
    depth: int
    reference_count: int
    lora_rank: int


MODELS = {
    "2.1": Model("qwen-image-2.1", 32, 0, 128),
    "2.1 edit": Model("qwen-image-2.1", 32, 1, 128),
    "Z-Image": Model("z-image", 30, 0, 32),
    "Qwen-Image": Model("qwen-image", 60, 0, 64),
    "Edit-2511": Model("qwen-image-edit-2511", 60, 1, 64),
}


def extrapolate_depth(model: Model, shallow: float, deep: float) -> float:
    return shallow + (deep - shallow) * (model.depth - DEPTHS[0])


@cache
def count_step(gpu: str, model: Model, weight_format: str, engine: str, depth: int) -> Cost:
    """Count a step after the first. `engine` is "built-in", "Plumbline", or a LoRA type for Plumbline to apply."""
    name = model.variant_name
    with meta_gpu.emulate_gpu(GPUS[gpu]), tempfile.TemporaryDirectory() as directory:
        load = meta_gpu.load_builtin_model if engine == "built-in" else meta_gpu.load_plumbline_model
        patcher = load(name, weight_format, depth)
        if engine in meta_gpu.LORA_TYPES:
            patcher = load_lora(patcher, meta_gpu.save_lora(Path(directory), name, depth, model.lora_rank, engine), 1)
        return meta_gpu.count_steps(patcher, name, meta_gpu.build_conditioning(name, model.reference_count))[-1]


def get_kernel_seconds(gpu: str, model: Model, weight_format: str, engine: str) -> Counter[str]:
    """Return a step's seconds at full depth, by kernel name."""
    dtype = COMPUTE_DTYPES[weight_format]  # GPUs with the same support for it run the same kernels: count them once
    equivalent_gpu = next(name for name in GPUS if (dtype in GPUS[name].tflops) == (dtype in GPUS[gpu].tflops))
    shallow, deep = totals = Counter[str](), Counter[str]()
    for depth, total in zip(DEPTHS, totals, strict=True):
        for kernel, count in count_step(equivalent_gpu, model, weight_format, engine, depth).items():
            name = f"{kernel.name} {kernel.dtype}" if kernel.flops else kernel.name
            total[name] += count * kernel.estimate_seconds(GPUS[gpu])
    return Counter({name: extrapolate_depth(model, shallow[name], deep[name]) for name in shallow | deep})


def format_step_cells(model: Model, weight_format: str, engines: list[str]) -> Iterator[str]:
    """Yield the built-in step's seconds, and each engine's ratio to it. A built-in step is the same with a LoRA."""
    baselines = {gpu: get_kernel_seconds(gpu, model, weight_format, "built-in").total() for gpu in GPUS}
    yield " / ".join(f"{baseline:.2f}" for baseline in baselines.values())
    for engine in engines:
        ratios = (get_kernel_seconds(gpu, model, weight_format, engine).total() / baselines[gpu] for gpu in GPUS)
        yield " / ".join(f"{ratio:.2f}" for ratio in ratios)


def format_profile_cells(model: Model, weight_format: str, engines: list[str]) -> Iterator[str]:
    for engine in ("built-in", *engines):
        slowest = get_kernel_seconds(DEFAULT_GPU, model, weight_format, engine).most_common(14)
        yield ", ".join(f"{name} {1e3 * duration:.1f}" for name, duration in slowest)


def count_steered_steps(model: Model, weight_format: str, depth: int, has_log_sum_exp: bool) -> list[float]:
    """Return the seconds of a plain step, and of one with a negative, with prompt weights, and with two regions."""

    def select_operator(*arguments: torch.Tensor | None) -> object:
        backend = SDPBackend.FLASH_ATTENTION if arguments[-1] is None else SDPBackend.EFFICIENT_ATTENTION
        return grouped_attention._CUDA_KERNELS[backend] if has_log_sum_exp else None

    name, gpu = model.variant_name, GPUS[DEFAULT_GPU]
    with (
        meta_gpu.emulate_gpu(gpu),
        patch.object(grouped_attention, "_select_kernel", select_operator),
        tempfile.TemporaryDirectory() as directory,
    ):
        patcher = meta_gpu.load_plumbline_model(name, weight_format, depth)
        plain = meta_gpu.build_conditioning(name, model.reference_count)
        weights = torch.ones(meta_gpu.TEXT_TOKEN_COUNT)
        weights[20:23], weights[30:33], weights[40:43] = 1.2, 1.4, 0.7
        lora, left_mask = meta_gpu.save_lora(Path(directory), name, depth, 32), torch.zeros(128, 128)
        left_mask[:, :64] = 1
        cases = (
            (patcher, plain),
            (attach_nag(patcher, end_percent=1), plain),
            (patcher, add_prompt_weights(plain, weights, 0.5)),
            (patcher, add_region(add_region(plain, plain, left_mask, lora=lora), plain, 1 - left_mask, lora=lora)),
        )
        return [
            estimate_seconds(meta_gpu.count_steps(steered, name, positive, plain)[-1], gpu)
            for steered, positive in cases
        ]


def format_steering_cells(model: Model, weight_format: str, _: list[str]) -> Iterator[str]:
    """Yield ratios to a plain step: with a log-sum-exp attention kernel, and in parentheses without one."""
    ratios = []
    for has_log_sum_exp in (True, False):
        by_depth = (count_steered_steps(model, weight_format, depth, has_log_sum_exp) for depth in DEPTHS)
        plain, *steered = (extrapolate_depth(model, *pair) for pair in zip(*by_depth, strict=True))
        ratios.append([duration / plain for duration in steered])
    return (f"{fast:.2f} ({slow:.2f})" for fast, slow in zip(*ratios, strict=True))


def print_controlnet_table(models: list[Model]) -> None:
    print_header("ControlNet", "TFLOP of a step", "Ratio to a step without it")
    for kind in meta_gpu.CONTROLNET_DEPTHS:
        name = meta_gpu.CONTROLNET_VARIANTS[kind]
        if any(model.variant_name == name for model in models):
            with meta_gpu.emulate_gpu(GPUS[DEFAULT_GPU]):
                patcher, positive = meta_gpu.load_plumbline_model(name), meta_gpu.build_conditioning(name)
                plain, controlled = (
                    count_teraflops(meta_gpu.count_steps(candidate, name, positive)[-1])
                    for candidate in (patcher, meta_gpu.attach_controlnet(patcher, kind))
                )
            print_row(kind, f"{controlled:.1f}", f"{controlled / plain:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=["step", "profile", "steering", "controlnet"], default="step")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--formats", nargs="+", choices=COMPUTE_DTYPES, default=["bf16", "int8_convrot"])
    parser.add_argument("--loras", nargs="*", choices=meta_gpu.LORA_TYPES, default=["LoRA"])
    options = parser.parse_args()
    if options.table == "controlnet":
        print_controlnet_table([MODELS[label] for label in options.models])
        return
    format_cells, *columns = {
        "step": (format_step_cells, f"Built-in, s on {' / '.join(GPUS)}", "No LoRA", *options.loras),
        "profile": (format_profile_cells, f"Built-in, ms on {DEFAULT_GPU}", "No LoRA", *options.loras),
        "steering": (format_steering_cells, "A negative", "Weights", "Two regions with LoRAs"),
    }[options.table]
    print_header("Model", "Format", *columns)
    for label in options.models:
        for weight_format in options.formats:
            print_row(label, weight_format, *format_cells(MODELS[label], weight_format, ["Plumbline", *options.loras]))


if __name__ == "__main__":
    main()
