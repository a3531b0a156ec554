"""Match a LoRA's updates to the weights of a model, applying duplicated layers once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ..utils.messages import log_info, log_warning, summarize_names
from .file import FileUpdate
from .formulas import Shape, build_delta, get_output_chunk, has_mixed_types
from .key_mapping import WeightInfo, flatten_layer_name, get_encoder_weights, normalize_encoder_name
from .weight_adapters import Delta, Target, compute_sketch

Deltas = dict[Target, Delta]
# Layers that cannot affect an embedding if the loaded encoder lacks them.
_UNUSED_ENCODER_PREFIXES = ("lm_head", "norm", "visual_")
_DUPLICATE_TOLERANCE = 0.02  # relative; copies that were each rounded to bf16 differ by less


@dataclass
class MatchResult:
    deltas: Deltas = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # keys that match no weight
    indivisible: list[str] = field(default_factory=list)  # fused layers that cannot be split among separate weights
    duplicates: list[str] = field(default_factory=list)  # one key of each copy that equals another
    overridden: list[str] = field(default_factory=list)  # of each copy that differs from the diffusers-named one
    conflicting: list[str] = field(default_factory=list)  # of each copy that differs from one of equal precedence


class _Assignment(NamedTuple):
    """The assignment of an update to a weight, or to one chunk of a fused weight's rows."""

    precedence: int
    delta: Delta
    weight: WeightInfo
    chunk_index: int

    def compute_chunk_sketch(self) -> torch.Tensor:
        return compute_sketch(self.delta, self.weight.shape).chunk(len(self.weight.chunk_names) or 1)[self.chunk_index]


def match_updates(
    updates: list[FileUpdate], weights: Mapping[str, WeightInfo], normalize_name: Callable[[str], str]
) -> MatchResult:
    """Match `updates` to `weights`. `normalize_name` converts a file's layer name to the name in `weights`."""
    result, assignments = MatchResult(), dict[str, _Assignment]()

    def get_precedence(update: FileUpdate) -> int:
        """Return 0 for the highest precedence. As in diffusers, the split original beats renamed and fused copies."""
        weight = weights.get(f"{normalize_name(update.layer)}.{update.parameter_name}")
        return (
            2
            if weight and weight.chunk_names
            else int(normalize_name(update.layer) == flatten_layer_name(update.layer))
        )

    for update in sorted(updates, key=get_precedence):
        name = f"{normalize_name(update.layer)}.{update.parameter_name}"
        weight = weights.get(name)
        if weight and has_mixed_types(update.parts):
            result.conflicting.append(update.layer)
            continue
        if weight is None or (delta := build_delta(update.parts, update.alpha, weight.shape)) is None:
            result.unmatched += update.keys
            continue
        candidates = {
            chunk: _Assignment(get_precedence(update), delta, weight, i)
            for i, chunk in enumerate(weight.chunk_names or [name])
        }
        assigned = candidates.keys() & assignments.keys()
        if differing := [
            assignments[chunk] for chunk in assigned if not _is_duplicate(assignments[chunk], candidates[chunk])
        ]:
            is_tied = any(assignment.precedence == get_precedence(update) for assignment in differing)
            (result.conflicting if is_tied else result.overridden).append(update.keys[0])
        elif assigned:
            result.duplicates.append(update.keys[0])
        if weight.target and not assigned:
            result.deltas[weight.target] = delta
        elif len(assigned) < len(candidates):
            chunk_deltas = _split_update(update, {chunk: weights[chunk].shape for chunk in candidates})
            if None in chunk_deltas.values():
                result.indivisible.append(update.layer)
            result.deltas |= {
                target: chunk_deltas[chunk]
                for chunk in candidates
                if chunk not in assigned and (target := weights[chunk].target)
            }
        assignments |= {chunk: assignment for chunk, assignment in candidates.items() if chunk not in assigned}
    return result


def match_encoder(updates: list[FileUpdate], encoder: nn.Module, file_name: str) -> Deltas:
    weights = get_encoder_weights(encoder)
    absent = tuple(
        prefix for prefix in _UNUSED_ENCODER_PREFIXES if not any(name.startswith(prefix) for name in weights)
    )
    used = [update for update in updates if not normalize_encoder_name(update.layer).startswith(absent)]
    if len(used) < len(updates):
        log_info(f"{len(updates) - len(used)} of the LoRA's layers target unused parts of the text encoder")
    return validate_match(match_updates(used, weights, normalize_encoder_name), file_name, "this text encoder")


def validate_match(result: MatchResult, file_name: str, model_name: str) -> Deltas:
    if result.unmatched:
        raise ValueError(
            f"{len(result.unmatched)} keys of {file_name} match no weight in {model_name}: "
            f"{summarize_names(result.unmatched, 20)}. They target layers that it lacks, or use an adapter type that "
            "Plumbline does not support. Check the requirements on the LoRA's download page."
        )
    if result.conflicting:
        raise ValueError(
            f"{file_name} contains two different adapters for the same layers: {summarize_names(result.conflicting)}. "
            "Save each adapter to a separate file."
        )
    if result.indivisible:
        raise ValueError(
            f"{file_name} was trained on fused layers, in a way that cannot be divided among this model's separate "
            f"ones: {summarize_names(result.indivisible, 2)}. Load a single-file model in which they are fused."
        )
    if result.duplicates:
        log_info(f"{len(result.duplicates)} layers are in the file twice, and are applied once")
    if result.overridden:
        log_warning(
            f"{file_name} contains two different copies of some layers. As in diffusers, the copies with "
            f"diffusers' names are applied, and these are ignored: {summarize_names(result.overridden, 2)}."
        )
    return result.deltas


def _is_duplicate(one: _Assignment, other: _Assignment) -> bool:
    first, second = one.compute_chunk_sketch(), other.compute_chunk_sketch()
    return bool((first - second).norm() <= _DUPLICATE_TOLERANCE * first.norm())


def _split_update(update: FileUpdate, shapes: Mapping[str, Shape]) -> dict[str, Delta | None]:
    return {
        chunk: build_delta(get_output_chunk(update.parts, index, len(shapes)), update.alpha, shape)
        for index, (chunk, shape) in enumerate(shapes.items())
    }
