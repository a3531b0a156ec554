"""Initializes ComfyUI outside its server. Imports are deferred, since torch and ComfyUI read their flags on import."""

import importlib
import os
import platform
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

_MAX_GPUS = 32
_GPU_PROBE_SCRIPT = (
    "import torch; print(any(kind.is_available() for kind in (torch.cuda, torch.xpu, torch.backends.mps)))"
)


def initialize_like_server(flags: list[str]) -> None:
    """Initialize ComfyUI with its command-line `flags`. The allocator must be chosen before torch is imported."""
    import comfy.options

    on_cpu = b"True" not in subprocess.check_output([sys.executable, "-c", _GPU_PROBE_SCRIPT])
    sys.argv[1:] = ["--disable-all-custom-nodes", "--verbose", "ERROR", *["--cpu"] * on_cpu, *flags]
    comfy.options.enable_args_parsing()
    from comfy.cli_args import args

    set_visible_gpus(args)
    for module in ("cuda_malloc", "main"):  # both initialize on import
        importlib.import_module(module)
    importlib.import_module("comfy.utils").set_progress_bar_enabled(False)


def set_visible_gpus(flags: Namespace) -> None:
    """Set the visible GPUs as main.py does when run as a script. On Windows, a process that opens two GPUs can fail."""
    if flags.cuda_device == "all":
        return
    if (visible_devices := flags.cuda_device) is None and (default_device := flags.default_device) is not None:
        visible_devices = ",".join(map(str, sorted(range(_MAX_GPUS), key=lambda gpu: gpu != default_device)))
    if visible_devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = str(visible_devices)
    elif platform.system() == "Windows":
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")


def initialize_comfyui(**flags: object) -> None:
    """Set ComfyUI's `flags`. Call this before importing its other modules, which read the flags once."""
    import torch
    from comfy.cli_args import PerformanceFeature, args

    vars(args).update({"cpu": not (torch.cuda.is_available() or torch.backends.mps.is_available()), **flags})
    args.fast = set(map(PerformanceFeature, args.fast or ()))


def get_worker_flags() -> dict[str, Any]:
    """Return, as plain values, the flags that a worker process needs to compute the same results as this one."""
    from comfy.cli_args import args

    flags = {name: value for name, value in vars(args).items() if isinstance(value, bool | float)}
    return flags | {"fast": [feature.value for feature in args.fast], "async_offload": args.async_offload}


def get_comfyui_directory() -> Path:
    import comfyui_version

    return Path(comfyui_version.__file__).parent


def get_comfyui_version() -> str:
    import comfyui_version

    return comfyui_version.__version__


def resolve_user_directory(flags: list[str]) -> Path:
    """Return the user directory for ComfyUI's command-line `flags`. Call this before importing its other modules."""
    import comfy.options

    sys.argv[1:] = flags
    comfy.options.enable_args_parsing()
    import folder_paths
    from comfy.cli_args import args

    return Path(args.user_directory or folder_paths.get_user_directory()).absolute()
