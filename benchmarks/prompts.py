"""Time whole prompts on a GPU through a real server, with the built-in nodes and with Plumbline's.

The model files have the released sizes and random weights. Unrecognized flags are passed to ComfyUI.
"""

import argparse
from functools import partial
from pathlib import Path

from common import HAS_GPU, OUTPUT_DIRECTORY

from comfyui_plumbline.verify import timing
from comfyui_plumbline.verify.report import Report


def main() -> None:
    workloads = {workload.variant: workload for workload in timing.WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", nargs="+", choices=workloads, default=[*workloads])
    parser.add_argument("--vram-limits", nargs="+", type=int, default=[], metavar="GB", help="also time with this VRAM")
    parser.add_argument("--directory", type=Path, default=OUTPUT_DIRECTORY, help="for up to 30 GB of temporary files")
    options, comfyui_flags = parser.parse_known_args()
    if not HAS_GPU:
        parser.error("torch finds no CUDA device. Run step_cost.py for counted figures instead.")
    options.directory.mkdir(parents=True, exist_ok=True)
    report, vram_limits = Report(partial(print, flush=True)), [limit * timing.GIB for limit in options.vram_limits]
    for name in options.models:
        with report.capture_errors(name):
            timing.time_workload(report, workloads[name], options.directory.resolve(), comfyui_flags, vram_limits)
    raise SystemExit(not report.passed)


if __name__ == "__main__":
    main()
