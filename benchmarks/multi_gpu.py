"""A step on two devices against one, at CFG 1, in paired rounds: on the GPUs, or without any on one CPU core each.

On a CPU the link is emulated by delaying what a worker sends. Its rate keeps a real GPU's bytes per FLOP: at x8,
the bytes of plain Ulysses take a quarter of one device's step. That tests the schedule, and not CUDA's streams.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from common import (
    HAS_GPU,
    NARROW_TEXT_WIDTH,
    VARIANTS,
    format_median,
    load_model,
    print_header,
    print_row,
    sample_euler,
    save_random_transformer,
)

# isort: split
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from comfyui_plumbline.parallel import dispatch, planner, residency, speeds
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers import process
from comfyui_plumbline.verify.reference_pipeline import compute_max_error


class Model(NamedTuple):
    variant: str
    heads: int
    depth: int
    references: int = 0


class Case(NamedTuple):
    link: float = 0  # the fraction of one device's step that the bytes of plain Ulysses take
    batch: int = 1
    half_speed: bool = False
    scheme: str | None = None  # overrides the planner's choice
    chunks: int = planner.MAX_CHUNKS


MODELS = {
    "z-image": Model("z-image-turbo", 30, 30),
    "2.1": Model("qwen-image-2.1", 32, 32),
    "2.1-edit": Model("qwen-image-2.1", 32, 32, references=1),
    "qwen-image": Model("qwen-image", 24, 60),
    "2511": Model("qwen-image-edit-2511", 24, 60, references=1),
}
CASES = {
    "unthrottled": Case(),
    "x16": Case(0.125),
    "x8": Case(0.25),
    "x4": Case(0.5),
    "x2": Case(1),
    "batch": Case(0.5, batch=2),
    "half-speed": Case(half_speed=True),
    "x8-ulysses": Case(0.25, scheme="ulysses"),
    "x8-blocking": Case(0.25, scheme="ulysses", chunks=1),
}
TEXT_TOKEN_COUNT = 32


def read_clock() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_step(patcher: ModelPatcher, model: Model, side: int, batch: int, steps: int) -> tuple[float, torch.Tensor]:
    """Return the seconds of a run's last step, including IPC, and the run's latent. `side` is in tokens."""
    family, generator, seconds = VARIANTS[model.variant].family, torch.Generator().manual_seed(0), []
    latent_size = (1,) * (patcher.get_model_object("latent_format").latent_dimensions - 2) + (
        side * family.patch_size,
    ) * 2
    noise, *references = (torch.randn(n, family.channels, *latent_size, generator=generator) for n in [batch, 1, 1])
    extras = {"reference_latents": references[: model.references]} if model.references else {}
    prompt = [[torch.randn(1, TEXT_TOKEN_COUNT, NARROW_TEXT_WIDTH, generator=generator), extras]]

    def time_forward(executor: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        start, result = read_clock(), executor(*args, **kwargs)
        seconds.append(read_clock() - start)
        return result

    patcher = patcher.clone()
    patcher.add_wrapper(WrappersMP.PREDICT_NOISE, time_forward)
    result = sample_euler(patcher, prompt, prompt, noise, torch.linspace(1, 0, steps + 1))
    return seconds[-1], result


@contextmanager
def emulate_case(case: Case, directory: Path, ulysses_rate: float) -> Iterator[None]:
    """Throttle the link and the second core as `case` specifies. Each case has its own device speeds file."""
    (directory / "rate").write_text(str(ulysses_rate / case.link if case.link else math.inf))
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(speeds, "get_speeds_path", lambda: directory / f"{case.link}-{case.half_speed}.json")
        )
        stack.enter_context(patch.object(planner, "SCHEMES", [case.scheme] if case.scheme else planner.SCHEMES))
        stack.enter_context(patch.object(planner, "MAX_CHUNKS", case.chunks))
        for cached in (planner.select_plan, planner._select_group_config):
            cached.cache_clear()
        if case.half_speed:  # a busy loop takes half of the second worker's core
            busy_loop = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.callback(busy_loop.kill)
            os.sched_setaffinity(busy_loop.pid, {sorted(os.sched_getaffinity(0))[1]})
        yield


def pin_workers() -> None:
    for worker, core in zip(residency.pool_manager.pool.workers, sorted(os.sched_getaffinity(0)), strict=False):
        for thread in os.listdir(f"/proc/{worker.popen.pid}/task"):  # noqa: PTH208
            os.sched_setaffinity(int(thread), {core})


def format_plan(selected: planner.Plan) -> str:
    team, *others = selected.groups
    shares, chunks = (
        ":".join(f"{100 * part:.0f}" for part in parts) for parts in (team.token_fractions, team.chunk_fractions)
    )
    return "one image per device" if others else f"{team.scheme}, shares {shares}, chunks {chunks}"


def benchmark_model(name: str, options: argparse.Namespace, directory: Path) -> None:
    model = MODELS[name]
    model = model._replace(heads=options.heads or model.heads, depth=options.depth or model.depth)
    single = load_model(save_random_transformer(*model[:3]), model.variant, options.dtype)
    devices = "auto" if HAS_GPU else "cpu,cpu"
    if not HAS_GPU:  # starts the workers
        (directory / "rate").write_text("inf")
        with patch.object(speeds, "get_speeds_path", lambda: directory / "start.json"):
            time_step(parallelize_model(single, devices, "sequence", options.transport), model, 2, 1, 1)
        pin_workers()
    tokens = options.side**2 * (1 + model.references * ("2.1" not in name))
    ulysses_bytes = model.depth * tokens * 128 * model.heads * single.model_dtype().itemsize
    results = {case: [] for case in options.cases}
    time_step(single, model, 2, 1, 1)  # reads the weights
    steps = max(options.steps, 2 if name == "2.1-edit" else 1)  # its first step may also compute the reference
    for _ in range(options.rounds):
        baselines = {}
        for case_name in options.cases:
            case = CASES[case_name]
            if case.batch not in baselines:
                baselines[case.batch] = time_step(single, model, options.side, case.batch, steps)
            single_seconds, expected = baselines[case.batch]
            ulysses_rate = case.batch * ulysses_bytes / single_seconds  # at which those bytes take a whole step
            with (
                emulate_case(case, directory, ulysses_rate),
                patch.object(dispatch, "describe_plan", wraps=planner.describe_plan) as describe_spy,
            ):
                parallel = parallelize_model(single, devices, "sequence" if case.scheme else "auto", options.transport)
                seconds, result = time_step(parallel, model, options.side, case.batch, steps)
            reports = residency.pool_manager.pool.step_statistics if describe_spy.called else [(0, 0, 0)]
            _, wait_seconds, sent_bytes = min(reports, key=lambda report: report[1])
            description = format_plan(describe_spy.call_args.args[0]) if describe_spy.called else "one device"
            error = compute_max_error(result, expected)
            results[case_name].append((single_seconds, seconds, wait_seconds / seconds, sent_bytes, error, description))
    for case_name, rounds in results.items():
        single_times, parallel_times, wait_fractions, sent_bytes, errors, description = zip(*rounds, strict=True)
        speedups = [
            single_seconds / parallel_seconds
            for single_seconds, parallel_seconds in zip(single_times, parallel_times, strict=True)
        ]  # in pairs: a machine's speed drifts
        figures = (
            format_median(single_times),
            format_median(speedups),
            f"{statistics.median(wait_fractions):.0%}",
            f"{sent_bytes[0] / 1e6:.0f}",
        )
        print_row(name, case_name, *figures, f"{max(errors):.0e}", description[-1])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["z-image", "2.1-edit"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["unthrottled", "batch"] if HAS_GPU else [*CASES])
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--heads", type=int, help="a smaller head count, which narrows the model")
    parser.add_argument("--depth", type=int, default=None if HAS_GPU else 6)
    parser.add_argument("--side", type=int, default=64 if HAS_GPU else 32, help="in tokens; 64 is 1024x1024")
    parser.add_argument("--steps", type=int, default=4 if HAS_GPU else 1, help="of which the last is timed")
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16", help="fp32 if the CPU lacks bf16 kernels")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if HAS_GPU and torch.cuda.device_count() < 2:
        raise SystemExit("There is one GPU. Hide it with CUDA_VISIBLE_DEVICES= to measure two ranks on the CPU.")
    torch.set_num_threads(1)
    print_header("Model", "Case", "One device, s", "Speed-up", "Waiting", "MB sent", "Largest difference", "Plan")
    with tempfile.TemporaryDirectory() as directory:
        if not HAS_GPU:
            process.ENTRY_POINT = Path(__file__).with_name("throttled_worker.py")
            os.environ["PLUMBLINE_LINK_RATE"] = str(Path(directory, "rate"))
        for name in options.models:
            benchmark_model(name, options, Path(directory))
    residency.release_pool()


if __name__ == "__main__":
    main()
