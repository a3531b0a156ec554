"""Parsing and validation of a safetensors header, without memory-mapping the file.

The safetensors library maps the whole file, which Windows counts against the paging file. ComfyUI's reader avoids that,
but does little validation. The format: https://github.com/huggingface/safetensors#format
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

DOWNLOAD_AGAIN = "Download it again."
SAFETENSORS_SUFFIXES = (".safetensors", ".sft")

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {  # the dtypes that `read_tensors` supports
    "F8_E8M0": torch.uint8,  # mxfp8 scales, which ComfyUI's layers accept as uint8
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_OTHER_FORMAT_MESSAGES = {
    rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)": "a web page. Download the file itself, from a /resolve/ link.",
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run 'git lfs pull', or download the file itself.",
    rb"GGUF": "a GGUF file. Load it with ComfyUI-GGUF, and pass a model through Plumbline Patch Model.",
    rb"PK\x03\x04|\x80[\x02-\x05][^\x00]{4}": "a pickle or zip archive, which could run code. Use a safetensors file.",
    rb"\Z": f"empty. {DOWNLOAD_AGAIN}",
}


class SafetensorsHeader(NamedTuple):
    tensors: dict[str, torch.Tensor]  # on the meta device, in the file's order
    metadata: dict[str, str]


class _InvalidFileError(Exception):
    """An invalid file. The message is a predicate, to be prefixed with the file name."""


def parse_header(path: Path, name: str) -> SafetensorsHeader:
    """Parse the header at `path`, and raise if the file is truncated or invalid. Error messages call it `name`."""
    if not path.is_file():
        raise FileNotFoundError(f"{name} is missing, or is a broken symbolic link. {DOWNLOAD_AGAIN}")
    try:
        header = _parse_header(path)
    except _InvalidFileError as error:
        raise ValueError(f"{name} {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:  # JSON with another schema
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"{name} is damaged ({reason}). {DOWNLOAD_AGAIN}") from error
    if path.suffix.lower() not in SAFETENSORS_SUFFIXES:  # ComfyUI would unpickle it
        raise ValueError(f"{name} is a safetensors file with another extension. Rename it to end in .safetensors.")
    return header


def _parse_header(path: Path) -> SafetensorsHeader:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        length = int.from_bytes(start[:8], "little")
        if length > _MAX_HEADER_BYTES or start[8:9] != b"{":
            messages = (
                message
                for pattern, message in _OTHER_FORMAT_MESSAGES.items()
                if re.match(pattern, start, re.IGNORECASE)
            )
            raise _InvalidFileError(f"is {next(messages, f'not a safetensors file. {DOWNLOAD_AGAIN}')}")
        _check_length(size, 8 + length)
        file.seek(8)
        entries = json.loads(file.read(length).decode())
    metadata = entries.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata has non-string values")
    tensors, data_bytes = _build_meta_tensors(entries)
    _check_length(size, expected_size := 8 + length + data_bytes)
    if size > expected_size:
        raise ValueError(f"{size - expected_size:,} bytes follow its last tensor")
    return SafetensorsHeader(tensors, metadata)


def _build_meta_tensors(entries: dict[str, Any]) -> tuple[dict[str, torch.Tensor], int]:
    """Return meta tensors for `entries`, whose data must be contiguous, and their total size in bytes."""
    tensors, end = {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise _InvalidFileError(f"stores {key} as {entry['dtype']}, which ComfyUI cannot read. Use another file.")
        tensors[key] = torch.empty(entry["shape"], dtype=dtype, device="meta")
        start, end = end, end + math.prod(entry["shape"]) * dtype.itemsize
        if entry["data_offsets"] != [start, end]:
            raise ValueError(f"{key} has invalid data_offsets")
    return tensors, end


def _check_length(size: int, required_size: int) -> None:
    if size < required_size:
        raise _InvalidFileError(
            f"is truncated: it has {size:,} bytes, and needs at least {required_size:,}. {DOWNLOAD_AGAIN}"
        )
