"""Hidden GPUs: on Windows, ComfyUI exposes only the first GPU unless a flag or CUDA_VISIBLE_DEVICES is set."""

import os
import platform
import re
import subprocess
import sys

from comfy.cli_args import args


def _is_single_gpu_forced() -> bool:
    """Return True if ComfyUI set CUDA_VISIBLE_DEVICES=0 itself, and False if the process inherited it."""
    inherited = getattr(sys.modules.get("nt"), "environ", {})  # the startup environment; os.environ is a copy
    return _is_only_first_gpu_visible() and "CUDA_VISIBLE_DEVICES" not in map(str.upper, inherited)


def _is_only_first_gpu_visible() -> bool:
    no_flag = args.cuda_device is None and args.default_device is None
    return platform.system() == "Windows" and no_flag and os.environ.get("CUDA_VISIBLE_DEVICES") == "0"


FORCED_SINGLE_GPU = _is_single_gpu_forced()


def count_hidden_gpus() -> int:
    """Return the number of GPUs that ComfyUI's Windows default hides. A worker process can still open them."""
    return max(_count_installed_gpus() - 1, 0) if FORCED_SINGLE_GPU else 0


def append_hidden_gpu_hint(message: str) -> str:
    """Return `message`, plus how to enable the other GPUs if they are hidden from workers too."""
    if FORCED_SINGLE_GPU or not _is_only_first_gpu_visible() or (gpu_count := _count_installed_gpus()) < 2:
        return message
    return (
        f"{message} This machine has {gpu_count} GPUs, but on Windows ComfyUI uses only the first, to avoid a bug in "
        "NVIDIA's driver. To use them all, start it with --cuda-device all, and leave CUDA_VISIBLE_DEVICES unset."
    )


def _count_installed_gpus() -> int:
    # nvidia-smi ignores CUDA_VISIBLE_DEVICES.
    return len(re.findall(r"^GPU \d+:", subprocess.getoutput("nvidia-smi -L"), re.MULTILINE))
