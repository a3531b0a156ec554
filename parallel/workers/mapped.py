"""Read-only memory mapping of safetensors files. Workers share the pages, and Windows commits no memory for them."""

import mmap
import warnings
from pathlib import Path

import torch

from ...loading.header import parse_header
from ...utils.checkpoint import Tensors


def load_memory_mapped(path: Path) -> tuple[Tensors, dict[str, str]]:
    meta_tensors, metadata = parse_header(path, path.name)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors, offset = {}, len(memory) - sum(tensor.nbytes for tensor in meta_tensors.values())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        for key, meta_tensor in meta_tensors.items():
            if not meta_tensor.numel():
                tensors[key] = torch.empty_like(meta_tensor, device="cpu")
                continue
            flat = torch.frombuffer(memory, dtype=meta_tensor.dtype, count=meta_tensor.numel(), offset=offset)
            # Copy a misaligned tensor, because kernels require alignment.
            tensors[key] = (flat.clone() if offset % meta_tensor.itemsize else flat).view(meta_tensor.shape)
            offset += meta_tensor.nbytes
    return tensors, metadata
