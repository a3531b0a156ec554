"""A state dict with its metadata, and its validation against a module."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .messages import log_info, summarize_names

Tensors = dict[str, torch.Tensor]
Shapes = Mapping[str, tuple[int, ...]]

_COMMON_PARAMETER_NAMES = ("weight", "bias", "input_scale", "scale_input")  # input scales leave the weight unchanged


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)  # config.json, or a file's "config" metadata

    def rename_keys(self, rename: Callable[[str], str | None]) -> "Checkpoint":
        """Return a checkpoint with each key mapped by `rename`. Keys that map to None are dropped."""
        return replace(self, tensors={new: t for key, t in self.tensors.items() if (new := rename(key)) is not None})

    def has_key_matching(self, pattern: str) -> bool:
        """Return True if any key matches the regular expression `pattern`."""
        return any(map(re.compile(pattern).search, self.tensors))

    def get_out_features(self, key: str) -> int:
        """Return the first dimension of tensor `key`, which none of ComfyUI's quantized formats packs."""
        if key not in self.tensors:
            _reject_unknown_quantization(self, [key])
            raise _build_missing_keys_error(self, [key])
        return self.tensors[key].shape[0]

    def count_blocks(self, prefix: str) -> int:
        """Return the number of indexed blocks under `prefix`."""
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in self.tensors)
        return 1 + max((int(match[1]) for match in matches if match), default=-1)


def is_finite(tensor: torch.Tensor) -> bool:
    """Return True if `tensor`, of any dtype, contains no NaN or infinity."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    return all(extreme.isfinite() for extreme in (tensor.bfloat16() if tensor.itemsize == 1 else tensor).aminmax())


def validate_checkpoint(
    checkpoint: Checkpoint, shapes: Shapes, packed_keys: set[str] | frozenset[str] = frozenset()
) -> None:
    """Raise ValueError unless the tensors match `shapes`. `packed_keys` are quantized, so their shapes may differ."""
    tensors, name = checkpoint.tensors, checkpoint.name
    _reject_unknown_quantization(checkpoint, shapes.keys() - packed_keys, known_keys=shapes.keys())
    if missing := sorted(shapes.keys() - tensors.keys()):
        raise _build_missing_keys_error(checkpoint, missing)
    unexpected = sorted(tensors.keys() - shapes.keys() - packed_keys)
    if any(tensors[key].ndim > 1 for key in unexpected):  # unexpected matrices indicate another architecture
        raise ValueError(
            f"{name} has unexpected keys for this architecture: {summarize_names(unexpected)}. Choose another file."
        )
    if mismatched := [key for key, shape in shapes.items() if key not in packed_keys and tensors[key].shape != shape]:
        raise ValueError(f"{name} has weights of the wrong shape: {summarize_names(mismatched)}. Choose another file.")
    if unexpected:
        log_info(f"The official model has no {summarize_names(unexpected)}, so that part of {name} is unused.")


def _reject_unknown_quantization(
    checkpoint: Checkpoint, expected_keys: Iterable[str], known_keys: Container[str] = ()
) -> None:
    """Raise ValueError for weights in an unknown quantization format, which would load as noise."""
    tensors, unknown_keys = checkpoint.tensors, list[str]()
    weights = {key.removesuffix(".weight"): tensors.get(key) for key in expected_keys if key.endswith(".weight")}
    for key, tensor in tensors.items():
        layer, _, parameter_name = key.partition(".weight.") if ".weight." in key else key.rpartition(".")
        if layer in weights and key == f"{layer}.weight":
            unknown_keys += [] if tensor.is_floating_point() else [key]
        elif layer in weights and key not in known_keys and parameter_name not in _COMMON_PARAMETER_NAMES:
            unknown_keys += [key] if (weight := weights[layer]) is None or weight.itemsize == 1 else []
    if unknown_keys:
        raise ValueError(
            f"{checkpoint.name} stores its weights in an unknown quantization format: "
            f"{summarize_names(unknown_keys, 3)}. Its model card may name a loader that supports it."
        )


def _build_missing_keys_error(checkpoint: Checkpoint, keys: list[str]) -> ValueError:
    """Build the error for missing `keys`. The file passed header validation, so downloading it again would not help."""
    return ValueError(
        f"{checkpoint.name} lacks {len(keys)} weights: {summarize_names(keys)}. It may be one shard of several, "
        "or a model that Plumbline does not support. Choose another file."
    )


def iter_parameter_shapes(module: nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each parameter's key and shape, including those that ComfyUI's linear layers create lazily on load."""
    for path, layer in module.named_modules():
        if hasattr(layer, "in_features"):
            yield f"{path}.weight", (layer.out_features, layer.in_features)
            if layer.bias is not None or getattr(layer, "comfy_need_lazy_init_bias", False):
                yield f"{path}.bias", (layer.out_features,)
        else:
            yield from ((key, tuple(weight.shape)) for key, weight in layer.named_parameters(path, recurse=False))
