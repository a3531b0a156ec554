"""Detection of LoRAs applied by third-party nodes: the prompt names candidates, and the patches confirm them."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...comfy_compat.patches import WeightPatch, get_weight_patches, is_model_merge
from ...utils.files import FileSignature, get_file_signature
from ..checkpoint import read_checkpoint, read_header
from ..model_files import find_file
from .upstream_files import get_upstream_model_nodes, iter_lora_name_candidates

MatrixSignature = tuple[torch.Size, tuple[float, ...]]  # a matrix's shape and first values

_SIGNATURE_COUNT, _SIGNATURE_LENGTH = 16, 32


def find_third_party_loras(model: ModelPatcher, stop_at_switch: bool = False) -> list[str]:
    """Return the LoRA files that upstream third-party nodes name. Some omit the directory or the extension."""
    if not (model.patches or _may_have_bypass_lora(model)):
        return []
    nodes = (
        node
        for node in reversed(get_upstream_model_nodes(stop_at_switch))
        if not node.class_type.startswith("Plumbline")
    )
    if not (
        texts := [text.replace("\\", "/") for node in nodes for text in iter_lora_name_candidates(node.constant_inputs)]
    ):
        return []
    lora_paths = {name: PureWindowsPath(name) for name in folder_paths.get_filename_list("loras")}
    aliases = {alias: name for name, path in lora_paths.items() for alias in (path.stem, path.name)}
    aliases |= {
        path.with_suffix(suffix).as_posix(): name for name, path in lora_paths.items() for suffix in ("", path.suffix)
    }
    return list(dict.fromkeys(aliases[text] for text in texts if text in aliases))


def get_lora_metadata(name: str) -> dict[str, str]:
    return _read_metadata(path, get_file_signature(path)) if (path := find_file("loras", name)) else {}


def get_lora_strength(name: str, model: ModelPatcher) -> float:
    """Return the strength of LoRA `name`, or 0 if `model` lacks its matrices, as when a switch bypasses its loader."""
    if strengths := [patch.strength for _, patch in _find_patches(name, model)]:
        return max(0, *strengths)
    return float(_may_have_bypass_lora(model) and name in find_third_party_loras(model, stop_at_switch=True))


def count_applications(name: str, model: ModelPatcher) -> int:
    """Return how many times the model's weight patches hold the LoRA `name` at a positive strength."""
    counts = Counter((key, patch.weight_slice) for key, patch in _find_patches(name, model) if patch.strength > 0)
    return max(counts.values(), default=0)


def _find_patches(name: str, model: ModelPatcher) -> Iterator[tuple[str, WeightPatch]]:
    """Yield the weight key and the patch for each patch that holds a sampled matrix of the LoRA `name`."""
    path = find_file("loras", name)
    signatures = _read_matrix_signatures(path, get_file_signature(path)) if path else frozenset()
    shapes = {shape for shape, _ in signatures}
    for key, patches in get_weight_patches(model).items():
        for patch in patches:
            matrices = () if is_model_merge(patch) else _iter_tensors(getattr(patch.delta, "weights", patch.delta))
            if any(matrix.shape in shapes and _get_matrix_signature(matrix) in signatures for matrix in matrices):
                yield key, patch


def _may_have_bypass_lora(model: ModelPatcher) -> bool:
    """Return True if `model` has injections or wrappers, where a bypass loader can hold a LoRA without patches."""
    return bool(model.injections or any(model.wrappers.get(WrappersMP.DIFFUSION_MODEL, {}).values()))


@lru_cache(maxsize=32)
def _read_metadata(path: Path, _: FileSignature) -> dict[str, str]:
    try:
        return read_header(path).metadata
    except (ValueError, OSError):  # the third-party loader reads it or reports the error
        return {}


@lru_cache(maxsize=32)
def _read_matrix_signatures(path: Path, _: FileSignature) -> frozenset[MatrixSignature]:
    try:
        matrices = [tensor for _, tensor in sorted(read_checkpoint(path).tensors.items()) if tensor.ndim == 2]
    except (ValueError, OSError):
        return frozenset()
    signatures = map(_get_matrix_signature, matrices[:: 1 + len(matrices) // _SIGNATURE_COUNT])
    return frozenset(signature for signature in signatures if any(signature[1]))  # zeros match any LoRA


def _get_matrix_signature(matrix: torch.Tensor) -> MatrixSignature:
    return matrix.shape, tuple(matrix.flatten()[:_SIGNATURE_LENGTH].float().tolist())


def _iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        yield from (tensor for item in value for tensor in _iter_tensors(item))
