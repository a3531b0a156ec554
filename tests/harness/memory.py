"""Limit the memory use and garbage collection time of a long test run."""

import ctypes
import gc
import platform


def release_memory():
    """Collect garbage and trim the heap. glibc retains freed fragments, gigabytes after a few hundred models."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # ComfyUI collects often, and would walk every imported module each time
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
