"""Read a GGUF file into a state dict."""

import gguf
import torch

from .dequant import PackedTensor


def read_gguf(path):
    tensors = {}
    for entry in gguf.GGUFReader(path).tensors:
        stored, shape = torch.tensor(entry.data), torch.Size(entry.shape.tolist()[::-1])
        tensors[entry.name] = (
            stored if stored.is_floating_point() else PackedTensor.from_tensor(stored, entry.tensor_type, shape)
        )
    return tensors
