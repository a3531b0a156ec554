"""Estimate the time of torch code on a GPU, with the roofline model (Williams, Waterman and Patterson, 2009).

Each operator is one kernel, and takes the longer of two times: that of its FLOPs at the GPU's rate for their dtype,
and that of its bytes at the memory's rate. The count is the same on any device, so meta tensors serve.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from comfy_kitchen.registry import registry
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

# The fraction of a data sheet's rate that a good kernel is assumed to reach.
_TFLOPS_EFFICIENCY = {"bf16": 0.9, "fp32": 0.6, "fp8": 0.85, "int8": 0.7, "fp4": 0.7, "int4": 0.6}
_MEMORY_EFFICIENCY, _LINK_EFFICIENCY = 0.88, 0.8
_SHORTEST_KERNEL = 2e-6  # seconds
_CPU_FLOPS, _CPU_BYTES = 3e11, 1e10  # per second, on a desktop CPU


class GpuSpec(NamedTuple):
    tflops: Mapping[str, float]  # dense, and with fp32 sums; fp16 runs at bf16's rate
    memory: float  # GB/s
    link: float  # GB/s from RAM


# From NVIDIA's white papers on Ampere, Ada and Blackwell. The 5090 has no int4 units, and uses its int8 ones.
GPUS = {
    "RTX 3060": GpuSpec({"bf16": 25.5, "fp32": 12.7, "int8": 102, "int4": 204}, 360, 31.5),
    "RTX 4090": GpuSpec({"bf16": 165, "fp32": 83, "fp8": 330, "int8": 660, "int4": 1321}, 1008, 31.5),
    "RTX 5090": GpuSpec({"bf16": 209.5, "fp32": 105, "fp8": 419, "int8": 838, "fp4": 1676, "int4": 838}, 1792, 63),
}


class Kernel(NamedTuple):
    name: str
    bytes: int  # read and written
    flops: int = 0  # of a matrix product, a convolution or attention
    dtype: str = "bf16"  # in which it multiplies
    location: str = "gpu"  # or "cpu", or "link" for a copy between the two

    def estimate_seconds(self, gpu: GpuSpec) -> float:
        if self.location == "link":
            return self.bytes / (1e9 * gpu.link * _LINK_EFFICIENCY)
        if self.location == "cpu":
            return max(self.flops / _CPU_FLOPS, self.bytes / _CPU_BYTES)
        arithmetic = self.flops / (1e12 * gpu.tflops[self.dtype] * _TFLOPS_EFFICIENCY[self.dtype])
        return max(arithmetic, self.bytes / (1e9 * gpu.memory * _MEMORY_EFFICIENCY), _SHORTEST_KERNEL)


Cost = Counter[Kernel]  # how often each kernel runs


def estimate_seconds(cost: Cost, gpu: GpuSpec) -> float:
    """Return the time of all kernels and copies in `cost`, run serially."""
    return sum(count * kernel.estimate_seconds(gpu) for kernel, count in cost.items())


def count_teraflops(cost: Cost) -> float:
    return sum(count * kernel.flops for kernel, count in cost.items()) / 1e12


@contextmanager
def count_kernels() -> Iterator[Cost]:
    """Yield a counter of the kernels that this thread launches inside the context."""
    mode, get_implementation = _CountingMode(), registry.get_implementation

    def get_counted_implementation(name: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """Wrap a comfy-kitchen kernel for counting, since some bypass torch's dispatcher."""
        run = get_implementation(name, *args, **kwargs)
        return lambda *args, **kwargs: mode.record_kernel(name, run, args, kwargs)

    with mode, patch.object(registry, "get_implementation", get_counted_implementation):
        yield mode.cost


_DTYPES = {torch.float32: "fp32", torch.float64: "fp32", torch.int8: "int8", torch.uint8: "fp4"}
_MATMULS = {"linear", "mm", "addmm", "bmm", "baddbmm", "_int_mm"}
_SCALED_MATMULS = {"_scaled_mm", "_scaled_mm_v2", "scaled_mm_nvfp4", "scaled_mm_mxfp8"}
_QUANTIZED_LINEARS = {"int8_linear": "int8", "w4a8_int8_linear": "int8", "convrot_w4a4_linear": "int4"}
_CONVOLUTIONS = {"conv2d", "conv3d", "convolution"}
_FUSED_BY_TORCH = {"linear", "scaled_dot_product_attention", "rms_norm", "layer_norm", "group_norm", *_CONVOLUTIONS}
_OVERWRITE = {"copy_", "fill_", "zero_"}


class _CountingMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.cost, self.within_kernel = Cost(), False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if any(map(is_traceable_wrapper_subclass_type, types)):  # a quantized tensor chooses its kernels first
            return NotImplemented
        if name not in _FUSED_BY_TORCH:
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        writes = operator._schema.is_mutable
        if operator.is_view or "empty" in name or name == "_unsafe_view":
            return operator(*args, **kwargs)
        return self.record_kernel(name, operator, args, kwargs, inplace=writes and "out" not in kwargs)

    def record_kernel(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any, inplace: bool = False) -> Any:
        if self.within_kernel:
            return run(*args, **kwargs)
        self.within_kernel = True
        try:
            result = run(*args, **kwargs)
        finally:
            self.within_kernel = False
        read = _find_tensors([args, {key: value for key, value in kwargs.items() if key != "out"}])
        written = _find_tensors(result) or read[: 2 * inplace]  # rms_rope_ returns nothing
        if written:
            unread = name in _OVERWRITE or kwargs.get("beta") == 0 or name.startswith("new_") or name.endswith("_like")
            self.cost.update(_describe_kernels(name.removesuffix("_"), read, written, unread))
        return result


def _describe_kernels(name: str, read: list[Tensor], written: list[Tensor], first_is_unread: bool) -> Iterator[Kernel]:
    out, on_cpu = written[0], all(tensor.is_cpu for tensor in (*read, *written))
    traffic_bytes, location = sum(map(_count_bytes, [*read[first_is_unread:], *written])), "cpu" if on_cpu else "gpu"
    if name in ("_to_copy", "copy") and read[-1].is_cpu != out.is_cpu:
        yield Kernel("download" if out.is_cpu else "upload", _count_bytes(out), location="link")
    elif name in _QUANTIZED_LINEARS:
        x, weight, dtype = read[0], read[1], _QUANTIZED_LINEARS[name]
        inner = weight.shape[1] * (1 if name == "int8_linear" else 2)
        quantized_bytes = math.prod(x.shape[:-1]) * inner // (2 if dtype == "int4" else 1)
        yield Kernel("quantize", _count_bytes(x) + quantized_bytes, location=location)
        yield Kernel(name, traffic_bytes - _count_bytes(x) + quantized_bytes, 2 * out.numel() * inner, dtype, location)
    elif name in _MATMULS or name in _SCALED_MATMULS:
        x = read["add" in name]
        dtype = _DTYPES.get(x.dtype, "fp8" if x.itemsize == 1 else "bf16")
        yield Kernel(name, traffic_bytes, 2 * out.numel() * x.shape[-1] * (2 if dtype == "fp4" else 1), dtype, location)
    elif name in _CONVOLUTIONS:
        yield Kernel(
            name,
            traffic_bytes,
            2 * out.numel() * math.prod(read[1].shape[1:]),
            _DTYPES.get(out.dtype, "bf16"),
            location,
        )
    elif "scaled_dot_product" in name:
        yield Kernel(
            "attention",
            traffic_bytes,
            4 * read[0].numel() * read[1].shape[-2],
            _DTYPES.get(out.dtype, "bf16"),
            location,
        )
    else:
        yield Kernel(name, traffic_bytes, location=location)


def _find_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _count_bytes(tensor: Tensor) -> int:
    """Return the bytes read from `tensor`, counting a broadcast axis once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
