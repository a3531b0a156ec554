"""Two fake CUDA devices that compute real values, so that ComfyUI's GPU and dynamic VRAM code runs on a CPU.

Every tensor stays in RAM. A storage is tagged with its device, `.device` reports the tag, and mixing devices raises as
in CUDA. Transfers, host synchronizations and races between streams are counted. Kernels, speed and out-of-memory errors
are not modeled. It patches torch permanently, so it needs a separate process.
"""

import importlib
import sys
import traceback
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from . import fake_streams as streams

CPU = torch.device("cpu")
SMALL_WEIGHT_BYTES = 16 * 1024  # ComfyUI reloads smaller weights for each prompt, and never pins them

_SYNCHRONIZING_OPS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "equal",
    "nonzero",
    "masked_select",
}
_DEVICE_AGNOSTIC_OPS = {"expand_as", "view_as", "reshape_as", "is_same_size", "result_type", "__set__", "_parse_to"}
_DEVICE_AGNOSTIC_OPS |= {"_has_compatible_shallow_copy_type"}
_MATMUL_OPS = {"linear", "mm", "addmm", "addmm_", "matmul", "scaled_dot_product_attention"}
_CROSS_DEVICE_OPS = {"copy_", "new_tensor", "tensor_split", "__getitem__", "__setitem__"}


@dataclass
class FakeGpuState:
    """The configuration and counters of the fake GPUs. Sizes are per device."""

    total_bytes: int = 64 << 30
    vram_full: bool = False  # idle models' weights fill the free VRAM, and are evicted on demand
    casts_fp8: bool = True
    used_bytes: Counter = field(default_factory=Counter)  # by device
    counts: Counter = field(default_factory=Counter)
    waits: list = field(default_factory=list)  # source locations where the host synchronized with a device
    races: list = field(default_factory=list)  # source locations of unsynchronized accesses across streams
    rogues: list = field(default_factory=list)  # source locations of allocations that outlived a malloc graph scope

    def get_free_bytes(self, device):
        return max(0, self.total_bytes - self.used_bytes[device])

    def release_tensor(self, tensor):
        """Stop counting `tensor` before it is garbage-collected: ComfyUI holds views of evicted weights."""
        tensor.untyped_storage().release()


GPU_STATE = FakeGpuState()
ALLOCATION_HOOKS = []  # called with each storage that torch allocates on a GPU


def _get_storage(tensor):
    return getattr(tensor, "_qdata", tensor).untyped_storage()


def _get_device(tensor):
    return getattr(_get_storage(tensor), "fake_device", CPU)


def _parse_device(name):
    device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _tag_tensor(tensor, device):
    if hasattr(tensor, "_qdata"):
        for name in tensor.__tensor_flatten__()[0]:
            _tag_tensor(getattr(tensor, name), device)
    elif (
        device.type == "cuda" and not tensor.is_meta and not hasattr(storage := tensor.untyped_storage(), "fake_device")
    ):
        if tensor.dtype.is_floating_point and tensor.itemsize == 1 and not GPU_STATE.casts_fp8:
            raise TypeError(f"This device does not support {tensor.dtype}.")
        assign_device(storage, device)
        for hook in ALLOCATION_HOOKS:
            hook(storage)
    return tensor


def assign_device(storage, device):
    """Tag `storage` with `device`, and count it as used memory until it is released."""
    storage.fake_device = device
    GPU_STATE.used_bytes[device] += storage.nbytes()
    storage.release = weakref.finalize(storage, GPU_STATE.used_bytes.subtract, {device: storage.nbytes()})


def get_caller_location(*skipped_files):
    """Return "file:line" of the innermost frame outside this module and `skipped_files`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(frame for frame in frames if frame.f_code.co_filename not in (__file__, *skipped_files))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _record_sync():
    GPU_STATE.waits.append(get_caller_location())


def _synchronize_device(*_):
    _record_sync()
    streams.synchronize_all()


def _enqueue_operation(name, tensors, results, device):
    """Record the operation `name` on the current stream. Views and shape queries access no memory."""
    input_storages, stream = {id(_get_storage(tensor)) for tensor in tensors}, streams.current_stream()
    allocated = [result for result in results if id(_get_storage(result)) not in input_storages]
    is_inplace = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if allocated or is_inplace:
        stream.clock[streams.MATMUL_COUNT] += name in _MATMUL_OPS
        for position, tensor in enumerate(() if name.endswith("_like") else tensors):
            if _get_device(tensor) != CPU and stream.record_access(
                _get_storage(tensor), writes=is_inplace and position == 0
            ):
                GPU_STATE.races.append(get_caller_location())
    for result in allocated:  # the allocator may reuse memory that this stream's earlier work still uses
        stream.record_access(_get_storage(_tag_tensor(result, device)), writes=True)


def _count_copy(source, device, non_blocking):
    size = getattr(source, "_qdata", source).nbytes
    if hasattr(_get_storage(source), "_comfy_tensor_file_slice") and size > SMALL_WEIGHT_BYTES:
        GPU_STATE.counts["read from files"] += size
    if _get_device(source) != device:
        GPU_STATE.counts[f"sent to {device}"] += size
        GPU_STATE.counts[f"matrices sent to {device}"] += size * (source.ndim <= 2)  # weights, not the KV cache
        if device != CPU and size > SMALL_WEIGHT_BYTES:
            streams.current_stream().record_upload(
                lambda: GPU_STATE.counts.update({"sent while nothing computes": size})
            )
        if device == CPU and not non_blocking:
            _record_sync()


def _move_tensor(tensor, device, non_blocking=False, **options):
    if _get_device(tensor) == device:
        return _tag_tensor(tensor.to(**options), device)
    _count_copy(tensor, device, non_blocking)
    if not hasattr(tensor, "_qdata"):
        return _tag_tensor(tensor.to(**options | {"copy": True}), device)
    names, context = tensor.__tensor_flatten__()
    copy = type(tensor).__tensor_unflatten__({name: getattr(tensor, name).clone() for name in names}, context, 0, 0)
    return _tag_tensor(copy.to(dtype=options["dtype"]) if "dtype" in options else copy, device)


def _emulate_to(tensor, *args, device=None, **options):
    options = {name: value for name, value in options.items() if value is not None}
    for value in args:
        if isinstance(value, torch.Tensor):
            device, options["dtype"] = "meta" if value.is_meta else _get_device(value), value.dtype
        elif isinstance(value, torch.dtype):
            options["dtype"] = value
        elif isinstance(value, bool):
            options["non_blocking"] = value
        elif value is not None:
            device = value
    device = _get_device(tensor) if device is None else _parse_device(device)
    if tensor.is_meta or device.type == "meta":
        return tensor.to("meta", **options)
    return _move_tensor(tensor, device, **options)


_TRANSFER_OPS = {
    "to": _emulate_to,
    "type_as": _emulate_to,
    "cpu": lambda tensor: _emulate_to(tensor, CPU),
    "cuda": lambda tensor, device=0, **options: _emulate_to(tensor, device, **options),
    "pin_memory": lambda tensor: tensor.clone(),
    "is_pinned": lambda tensor: False,
    "record_stream": lambda tensor, stream: None,
}


def _check_operation(name, args, tensors):
    """Count an operation on a GPU tensor, record any host synchronization, and raise where CUDA would."""
    GPU_STATE.counts["operations"] += 1
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda device type tensor to numpy")
    indexing = name in ("__getitem__", "__setitem__")
    indices = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, torch.Tensor)] if indexing else []
    if name in _SYNCHRONIZING_OPS or any(index.dtype == torch.bool and _get_device(index) != CPU for index in indices):
        _record_sync()
    if any(index.ndim and _get_device(index) not in (CPU, _get_device(args[0])) for index in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    devices = {str(_get_device(t)) for t in tensors if (t.ndim or _get_device(t) != CPU) and not t.is_meta}
    if len(devices) > 1 and name not in _CROSS_DEVICE_OPS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {sorted(devices)}")


def _compute_efficient_attention(q, k, v, bias, compute_log_sum_exp):
    """Emulate the memory-efficient attention kernel, with its constraints on `bias` and its padded log-sum-exp."""
    assert compute_log_sum_exp and bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2])
    assert bias.stride(-1) == 1 and all(stride % 8 == 0 for stride in (*bias.stride()[:3], bias.storage_offset()))
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    GPU_STATE.counts["efficient attention"] += 1
    return output, torch.nn.functional.pad(log_sum, (0, -q.shape[2] % 32), value=torch.inf)


_CUDA_ATTENTION = {
    "_scaled_dot_product_flash_attention": torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    "_scaled_dot_product_efficient_attention": _compute_efficient_attention,
}


class FakeCudaMode(TorchFunctionMode):
    """Intercepts torch calls to emulate CUDA devices. It applies only to the thread that enters it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cpu", "is_cuda") and (device := _get_device(args[0])) != CPU:
                return {"device": device, "is_cpu": False, "is_cuda": True}[attribute]
            return function(*args)
        if name in _DEVICE_AGNOSTIC_OPS:
            return function(*args, **kwargs)
        if name in _TRANSFER_OPS:
            return _TRANSFER_OPS[name](*args, **kwargs)
        if name == "_fused_sdp_choice":
            return int(SDPBackend.FLASH_ATTENTION if args[3] is None else SDPBackend.EFFICIENT_ATTENTION)
        function = _CUDA_ATTENTION.get(name, function)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device = next((device for device in map(_get_device, tensors) if device != CPU), CPU)
        if device != CPU:
            _check_operation(name, args, tensors)
        if name in ("copy_", "__setitem__") and isinstance(args[-1], torch.Tensor):
            _count_copy(args[-1], _get_device(args[0]), kwargs.get("non_blocking"))
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            device = _parse_device(kwargs["device"])
            kwargs["device"] = CPU if device.type == "cuda" else device
            if name == "as_tensor" and tensors:
                return _move_tensor(function(*args, **kwargs), device)
        result = function(*args, **kwargs)
        if device.type == "cuda":
            _enqueue_operation(
                name, tensors, [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)], device
            )
        return result


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class _DeviceContext(nullcontext):
    """`torch.cuda.device`, which torch also uses in isinstance checks."""


def _get_memory_info(device=None):
    return 0 if GPU_STATE.vram_full else GPU_STATE.get_free_bytes(_parse_device(device or 0)), GPU_STATE.total_bytes


def install_fakes():
    """Patch `torch.cuda`; call this before importing ComfyUI. The GPUs report Ampere, which has no fp8 matmul."""
    for name in ("torchvision", "torch._dynamo", "comfy_kitchen", "diffusers.models.autoencoders"):
        importlib.import_module(name)  # import before patching, or these would look for a CUDA driver
    properties = SimpleNamespace(
        major=8, minor=6, name="Fake GPU", total_memory=GPU_STATE.total_bytes, is_integrated=False
    )
    driver = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
    return_values = {
        **dict.fromkeys(("set_device", "empty_cache", "ipc_collect", "_lazy_init", "manual_seed_all")),
        "current_blas_handle": 0,
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        "current_device": 0,
        "device_count": 2,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_allocator_backend": "native",
        "memory_stats": Counter(),
        "cudart": driver,
    }
    for name, return_value in return_values.items():
        setattr(torch.cuda, name, lambda *_, return_value=return_value, **__: return_value)
    vars(torch.cuda).update({name: getattr(streams, name) for name in ("Stream", "Event", "stream", "current_stream")})
    vars(torch.cuda).update(mem_get_info=_get_memory_info, synchronize=_synchronize_device, device=_DeviceContext)
    torch.Generator = _Generator
    torch.version.cuda, torch.backends.cudnn.version = "13.0", lambda: 92400

    from comfy_kitchen import registry
    from comfy_kitchen.tensor import QuantizedTensor

    for backend in ("cuda", "triton"):
        registry.disable(backend)
    original_new = QuantizedTensor.__new__

    def create_on_cpu(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return original_new(*args, **kwargs)

    QuantizedTensor.__new__ = staticmethod(create_on_cpu)
