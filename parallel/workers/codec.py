"""Message serialization for worker pipes: JSON, with tensors in safetensors format. Pickle is never used.

Scalars and lists are native JSON. Any other value is an object whose single key names its type.
"""

import json
import struct
from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import safetensors.torch
import torch

Frame = tuple[bytes, bytes]  # the JSON, and the tensors

_FRAME_HEADER = struct.Struct("<QQ")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_BUILTIN_DECODERS = {"tuple": tuple, "dict": dict, "frozenset": frozenset, "path": Path, "dtype": _DTYPES.__getitem__}


class Codec:
    """Serializes plain data, tensors, and the registered dataclasses, NamedTuples and enums. It rejects other types."""

    def __init__(self, *types: type, constants: Mapping[str, object] = MappingProxyType({})) -> None:
        """Register `types` by class name. Both ends have the `constants`, so only their names are sent."""
        self.constants = constants
        self.types = {message_type.__name__: message_type for message_type in types}
        if duplicates := [
            message_type.__name__ for message_type in types if self.types[message_type.__name__] is not message_type
        ]:
            raise TypeError(f"Message types need unique class names. Rename one of each: {', '.join(duplicates)}.")
        self._names = {message_type: name for name, message_type in self.types.items()}

    def pack(self, message: object) -> Frame:
        tensors: dict[str, torch.Tensor] = {}
        keys: dict[Hashable, str] = {}  # a ControlNet passes one tensor to many blocks; it is sent once

        def encode_value(value: Any) -> Any:
            if name := self._names.get(type(value)):
                return {name: list(map(encode_value, _get_constructor_arguments(value)))}
            match value:
                case None | str() | int() | float():
                    return value
                case list():
                    return list(map(encode_value, value))
                case tuple() if not hasattr(value, "_fields"):
                    return {"tuple": list(map(encode_value, value))}
                case frozenset():
                    return {"frozenset": list(map(encode_value, value))}
                case Mapping():
                    return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
                case slice():
                    return {"slice": encode_value([value.start, value.stop, value.step])}
                case Path() | torch.dtype():
                    return {"path" if isinstance(value, Path) else "dtype": str(value)}
                case torch.Tensor():
                    view = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
                    if (key := keys.setdefault(view, str(len(keys)))) not in tensors:
                        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                    return {"tensor": key}
            if name := next((name for name, constant in self.constants.items() if constant is value), None):
                return {"constant": name}
            raise TypeError(f"{type(value).__name__} is not a registered message type.")

        frame = json.dumps(encode_value(message)).encode(), safetensors.torch.save(tensors)
        tensors.clear()  # `encode_value` is in a reference cycle, which would retain them until the next collection
        return frame

    def unpack(self, frame: Frame) -> Any:
        tensors = safetensors.torch.load(frame[1])
        decoders: dict[str, Any] = _BUILTIN_DECODERS | {
            "tensor": tensors.__getitem__,
            "slice": lambda parts: slice(*parts),
        }

        def decode_value(tagged: dict[str, Any]) -> Any:
            ((name, content),) = tagged.items()
            if name == "constant":
                return self.constants[content]
            if name in decoders:
                return decoders[name](content)
            if (message_type := self.types.get(name)) is None:
                raise TypeError(f"{name} is not a registered message type.")
            if is_dataclass(message_type):  # by name, since fields may be keyword-only
                return message_type(**dict(zip(_get_field_names(message_type), content, strict=True)))
            return message_type(*content)

        return json.loads(frame[0], object_hook=decode_value)


def is_plain_data(value: Any, tensors: bool = True) -> bool:
    """Return True if the third-party `value` is plain data that any codec can serialize, optionally with `tensors`."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain_data(item, tensors) for key, item in value.items())
    if isinstance(value, list | tuple):
        return not hasattr(value, "_fields") and all(is_plain_data(item, tensors) for item in value)
    return value is None or isinstance(value, str | int | float) or (tensors and isinstance(value, torch.Tensor))


def write_frame(pipe: IO[bytes], frame: Frame) -> None:
    pipe.writelines([_FRAME_HEADER.pack(*map(len, frame)), *frame])
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> Frame:
    """Read one frame from `pipe`. Raise EOFError if the other end has closed it."""
    json_length, tensor_length = _FRAME_HEADER.unpack(_read_exactly(pipe, _FRAME_HEADER.size))
    return _read_exactly(pipe, json_length), _read_exactly(pipe, tensor_length)


def _read_exactly(pipe: IO[bytes], length: int) -> bytes:
    if len(data := pipe.read(length)) < length:
        raise EOFError
    return data


def _get_constructor_arguments(value: Any) -> list[Any]:
    if isinstance(value, Enum):
        return [value.value]
    return [getattr(value, name) for name in _get_field_names(value)] if is_dataclass(value) else list(value)


def _get_field_names(message_type: Any) -> list[str]:
    return [field.name for field in fields(message_type) if field.init]
