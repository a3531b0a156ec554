"""A fake of comfy-aimdo, the allocator behind dynamic VRAM, for the fake GPU."""

import ctypes
import itertools
import mmap
import weakref
from pathlib import Path

import comfy.model_management
import numpy
import torch
from comfy_aimdo import host_buffer, model_mmap, model_vbar, vram_buffer
from comfy_aimdo import torch as aimdo_torch

from . import fake_malloc_graph
from .fake_gpu import GPU_STATE, assign_device
from .releases import IS_CURRENT

_VBARS, _SEQUENCE_NUMBERS = weakref.WeakSet(), itertools.count(1)
_STAGING_BYTES = 512 << 20  # pages that are never written use no RAM
_ALIGNMENT_BYTES = 512
_MAP_NORESERVE = 0x4000  # Linux's value; the mmap module names it only from Python 3.13


class ModelVBAR:
    """A model's virtual address range. Weights stay resident while they fit; earlier models are evicted first."""

    base_addr = 0  # so an address is an offset into `address_space`

    def __init__(self, size, index, pageout_callback=None):
        self.device, self.resident, self.pinned = torch.device("cuda", index), {}, set()
        self.address_space = _reserve_address_space(size)
        self.next_address, self.pageout_callback = 0, pageout_callback
        self.prioritize()
        _VBARS.add(self)

    def prioritize(self):
        self.priority, self.is_disabled = next(_SEQUENCE_NUMBERS), False

    def set_watermark(self, size):
        assert size == 0
        self.is_disabled = True
        self.free_memory(self.loaded_size())

    def alloc(self, size):
        address = self.next_address
        self.next_address += size + -size % _ALIGNMENT_BYTES
        return self, address, size

    def map_range(self, address, size):
        """Return a tensor over that address range, with a storage of its own for the race detector."""
        return torch.frombuffer(self.address_space, dtype=torch.uint8, offset=address, count=size)

    def get_tensor(self, address, size):
        """Return the resident range. It may span consecutive allocations, which ComfyUI concatenates in place."""
        memory, _ = self.resident[address]
        if size > len(memory):
            memory = self.map_range(address, size)
            memory.untyped_storage().fake_device = self.device
        return memory

    def fault(self, address, size):
        """Pin a weight. Return a signature that changes after an eviction, or None if `size` bytes do not fit."""

        def get_missing_bytes():
            return size + comfy.model_management.minimum_inference_memory() - GPU_STATE.get_free_bytes(self.device)

        if self.is_disabled:
            return None
        if address not in self.resident:
            for other in sorted(_VBARS, key=lambda vbar: vbar.priority):
                if other.priority < self.priority and other.device == self.device:
                    other.free_memory(get_missing_bytes())
            if get_missing_bytes() > 0:
                return None
            memory = self.map_range(address, size)
            assign_device(memory.untyped_storage(), self.device)
            self.resident[address] = memory, (ctypes.c_uint32 * 1)(next(_SEQUENCE_NUMBERS))
        self.pinned.add(address)
        return self.resident[address][1]

    def unpin(self, address, size):
        self.pinned.discard(address)

    def close(self):
        self.pinned.clear()
        self.pageout_callback = None
        self.free_memory(self.loaded_size())

    @torch.inference_mode()
    def free_memory(self, size):
        freed = 0
        while freed < size and (unpinned := self.resident.keys() - self.pinned):
            memory, _ = self.resident.pop(address := max(unpinned))
            if self.pageout_callback:
                self.pageout_callback(address, len(memory))
            memory.fill_(255)  # NaN, to expose reads after eviction
            GPU_STATE.release_tensor(memory)
            freed += len(memory)
        return freed

    def loaded_size(self):
        return sum(len(memory) for memory, _ in self.resident.values())


class HostBuffer:
    """Pinned RAM. `install_fakes` copies these methods to the real class, which ComfyUI has already subclassed."""

    def __init__(self, size, prewarm=0, max_grow_size=0, mark_cold=True):
        self.size, self.address_space = size, _reserve_address_space(max(size, max_grow_size))
        self.last_offset = 0

    def get_raw_address(self):
        return numpy.frombuffer(self.address_space, numpy.uint8).ctypes.data

    def extend(self, size, reallocate=False, register=True):
        """Return the address of the new bytes. With `reallocate` they replace those of the previous call."""
        offset = self.last_offset if reallocate else self.size
        if offset + size > len(self.address_space):
            raise RuntimeError("HostBuffer.extend failed")
        self.last_offset, self.size = offset, offset + size
        return self.get_raw_address() + offset

    def truncate(self, size, do_unregister=True):
        self.size = size


class VRAMBuffer:
    """The staging buffer for weights that are not resident. Weights at the same offset overwrite each other."""

    def __init__(self, size, index):
        self.memory = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu")
        self.memory.untyped_storage().fake_device = torch.device("cuda", index)  # not counted as used VRAM

    def size(self):
        return 0

    def get(self, size, offset):
        assert offset + size <= _STAGING_BYTES
        return self, offset, size


class ModelMMAP:
    """A read-only mapping, like the real one. Without a file handle ComfyUI copies tensors, which is counted."""

    def __init__(self, path):
        with Path(path).open("rb") as file:
            self.bytes = numpy.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), numpy.uint8)

    def get(self):
        return self.bytes.ctypes.data

    def get_file_handle(self):
        return None

    def bounce(self):
        pass


def _reserve_address_space(size):
    return mmap.mmap(-1, int(size) + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)


def _get_tensor(allocation, device):
    owner, address, size = allocation
    return owner.memory[address : address + size] if isinstance(owner, VRAMBuffer) else owner.get_tensor(address, size)


def _get_evictable_bytes(index=None):
    idle_bytes = GPU_STATE.get_free_bytes(torch.device("cuda", index or 0)) if GPU_STATE.vram_full else 0
    return idle_bytes + sum(vbar.loaded_size() for vbar in _VBARS)


def count_pinned_weights():
    return sum(len(vbar.pinned) for vbar in _VBARS)


def install_fakes():
    vars(model_vbar).update(
        ModelVBAR=ModelVBAR, vbars_analyze=_get_evictable_bytes, vbars_reset_watermark_limits=lambda: None
    )
    aimdo_torch.aimdo_to_tensor, vram_buffer.VRAMBuffer, model_mmap.ModelMMAP = _get_tensor, VRAMBuffer, ModelMMAP
    for name in ("__init__", "get_raw_address", "extend", "truncate"):
        setattr(host_buffer.HostBuffer, name, getattr(HostBuffer, name))
    if IS_CURRENT:
        fake_malloc_graph.install_fakes()
