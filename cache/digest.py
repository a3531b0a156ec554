"""Content hashes of tensors, for use as cache keys."""

import hashlib
import math

import torch

_CHUNK_NUMEL = 1 << 22  # elements hashed at a time, so that a large image is never copied in full


def hash_tensors(*tensors: torch.Tensor, prefix: bytes = b"") -> bytes:
    """Return the SHA-256 of the shapes, dtypes and bytes of `tensors`. `prefix` chains it to an earlier hash."""
    hasher = hashlib.sha256(prefix)
    for tensor in tensors:
        hasher.update(repr((tensor.shape, tensor.dtype)).encode())
        for chunk in tensor.detach().tensor_split(math.ceil((tensor.numel() + 1) / _CHUNK_NUMEL)):
            hasher.update(chunk.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.digest()
