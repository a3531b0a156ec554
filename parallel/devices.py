"""Parsing and display of the `devices` input."""

import re
from collections.abc import Sequence

import torch

from ..comfy_compat.hidden_gpus import append_hidden_gpu_hint, count_hidden_gpus
from .transport import distributed

MAX_DEVICES = 16
WORKER_DEVICE_TYPES = ("cuda", "cpu")


def format_single_device_message(device: torch.device) -> str:
    return append_hidden_gpu_hint(f"There is one device, {device}, so the model samples normally.")


def get_device_labels(devices: Sequence[str]) -> list[str]:
    """Return the name of each device in messages, such as "GPU 0" or "CPU 1"."""
    names = (re.sub(r"^cpu$", f"CPU {rank}", name) for rank, name in enumerate(devices))
    return [re.sub(r"^cpu ", "the CPU ", name.replace("cuda:", "GPU ")) for name in names]


def join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def count_usable_gpus(default_device: torch.device) -> int:
    """Count the GPUs available to workers, including those that ComfyUI hides by default but not those the user hid."""
    return torch.cuda.device_count() + count_hidden_gpus() if default_device.type == "cuda" else 0


def select_transport(devices: Sequence[str]) -> str:
    return "distributed" if distributed.should_use_nccl(devices) else "shared_memory"


def is_auto(text: str) -> bool:
    return _split_device_names(text) in ([], ["auto"])


def _split_device_names(text: str) -> list[str]:
    return re.findall(r"[^\s,;，]+", text.lower())


def parse_devices(text: str, default_device: torch.device, gpu_count: int) -> tuple[str, ...]:
    names = _split_device_names(text)
    if is_auto(text):
        return (
            tuple(f"cuda:{index}" for index in range(gpu_count))
            if default_device.type == "cuda"
            else (str(default_device),)
        )
    if len(names) > MAX_DEVICES:
        raise ValueError(f"devices lists {len(names)} entries, but the limit is {MAX_DEVICES}. List fewer.")
    if set(names) == {"cpu"}:
        return tuple(names)
    valid_indices, indices = [str(index) for index in range(gpu_count)], [name.removeprefix("cuda:") for name in names]
    for gpu_index in indices:
        if gpu_index not in valid_indices:
            visible = f"ComfyUI sees GPUs {', '.join(valid_indices)}" if valid_indices else "ComfyUI sees no GPU"
            problem = f"'{gpu_index[:20]}' in devices is not a GPU here: {visible}."
            raise ValueError(append_hidden_gpu_hint(f"{problem} Enter auto, GPU indices such as 0,1, or cpu,cpu."))
        if indices.count(gpu_index) > 1:
            raise ValueError(f"GPU {gpu_index} is in devices twice. List each once.")
    return tuple(f"cuda:{gpu_index}" for gpu_index in indices)
