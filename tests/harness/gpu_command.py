"""Run the `gpu` command on the fake GPU, with dynamic VRAM: `python -m harness.gpu_command COMFYUI`.

It is reduced to one family, two formats and a tiny VAE. Workers and the timed servers are omitted, since the fake GPU
exists only in this process.
"""

import os
import runpy
import sys
from pathlib import Path

import torch

import comfyui_plumbline
from comfyui_plumbline.comfy_compat import startup

from . import fake_gpu

FAMILY, FORMATS = "Qwen-Image 2.1", ("fp8_mixed", "int8_convrot")


def start_on_fake_gpu(flags, start=startup.initialize_like_server):
    fake_gpu.install_fakes()
    fake_gpu.GPU_STATE.total_bytes = 24 << 30
    torch.cuda.get_device_properties().total_memory = fake_gpu.GPU_STATE.total_bytes
    torch.cuda.reset_peak_memory_stats = lambda: None
    torch.cuda.memory_allocated = torch.cuda.max_memory_allocated = lambda: 0
    startup._GPU_PROBE_SCRIPT = "print(True)"
    start([*flags, "--cuda-malloc", "--disable-dynamic-vram", "--use-pytorch-cross-attention"])

    import comfy.memory_management
    import comfy.model_patcher

    from . import fake_aimdo

    fake_aimdo.install_fakes()
    comfy.memory_management.aimdo_enabled = True
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    reduce_checks()
    os.unlink = delete_unless_mapped
    fake_gpu.FakeCudaMode().__enter__()


def reduce_checks():
    from comfyui_plumbline.core.sizes import Size
    from comfyui_plumbline.verify import checks, gpu

    def print_workload(report, workload, parent, flags, vram_limits):
        print(f"Timed {workload.variant} with limits {[limit >> 30 for limit in vram_limits]}")

    checks.ARCHITECTURES = {
        family: architecture for family, architecture in checks.ARCHITECTURES.items() if family.name == FAMILY
    }
    checks.FORMATS = gpu.FORMATS = FORMATS
    gpu._SIZE, gpu._build_two_worker_patch, gpu.time_workload = Size(64, 64), None, print_workload
    gpu._load_full_size_vae = lambda check: check.load_components(check.dtype).vae


def delete_unless_mapped(path, *, dir_fd=None, delete=os.unlink):
    """Delete `path`, or raise PermissionError if it is memory-mapped, as Windows does."""
    directory = Path(f"/proc/self/fd/{dir_fd}").readlink() if dir_fd else ""
    if f"{Path(directory, path)}\n" in Path("/proc/self/maps").read_text():
        raise PermissionError(f"{path} is mapped.")
    delete(path, dir_fd=dir_fd)


if __name__ == "__main__":
    startup.initialize_like_server = start_on_fake_gpu
    sys.argv[1:] = ["--comfyui", sys.argv[1], "gpu", *sys.argv[2:]]
    runpy.run_path(f"{comfyui_plumbline.__path__[0]}/__main__.py", run_name="__main__")
