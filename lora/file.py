"""Parse a LoRA file from any trainer into per-weight updates with canonical part names."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..comfy_compat.files import mark_keep_mapped
from ..utils.checkpoint import Checkpoint, Tensors, is_finite
from ..utils.messages import log_warning, summarize_names
from .formulas import get_rank
from .key_mapping import group_keys_by_layer, is_encoder_layer
from .peft_config import read_config_scales

_NON_ADAPTER_PARTS = {"", "weight", "bias", "alpha"}  # parts that a full model may also have
_BIAS_PARTS = {"diff_b": "diff", "lora_up.bias": "diff", "bias": "weight"}  # to the equivalent weight part
_EMBEDDING_PREFIXES = ("bundle_emb.", "emb_params")  # textual inversion, from OneTrainer and ai-toolkit


@dataclass(frozen=True)
class FileUpdate:
    """The tensors of a LoRA file for one weight or bias."""

    layer: str  # as named in the file
    parts: Tensors
    keys: list[str]
    alpha: float | None = None
    parameter_name: str = "weight"


def has_adapter_keys(checkpoint: Checkpoint) -> bool:
    """Return False if every key could also belong to a full model."""
    layers = group_keys_by_layer(key for key in checkpoint.tensors if not key.startswith(_EMBEDDING_PREFIXES))
    return _is_t_lora(checkpoint) or any(parts.keys() - _NON_ADAPTER_PARTS for parts in layers.values())


def _is_t_lora(checkpoint: Checkpoint) -> bool:
    return any(key.endswith(".lambda_layer") for key in checkpoint.tensors)


def parse_updates(checkpoint: Checkpoint, path: Path, normalize_name: Callable[[str], str]) -> list[FileUpdate]:
    """Return one update per copy of each weight. `normalize_name` maps every alias of a layer to one name."""
    embeddings = [key for key in checkpoint.tensors if key.startswith(_EMBEDDING_PREFIXES)]
    layers = group_keys_by_layer(checkpoint.tensors.keys() - embeddings)
    if _is_t_lora(checkpoint):
        raise ValueError(f"{checkpoint.name} is a T-LoRA, which changes with the timestep. Only LyCORIS can run it.")
    if embeddings:
        log_warning(
            f"{checkpoint.name} also contains textual inversion embeddings, which cannot be applied: "
            f"{summarize_names(embeddings, 2)}."
        )
    updates = [update for layer, parts in layers.items() for update in _iter_layer_updates(checkpoint, layer, parts)]
    updates = _apply_config_alphas(_attach_orphan_alphas(updates, normalize_name), path, checkpoint)
    return [split_update for update in updates for split_update in _split_weight_and_bias(update, checkpoint.name)]


def _attach_orphan_alphas(updates: list[FileUpdate], normalize_name: Callable[[str], str]) -> list[FileUpdate]:
    """Attach each alpha to its layer, where a converter has named the layer in two different ways."""
    orphans = {normalize_name(update.layer): update for update in updates if not update.parts}
    named = [(normalize_name(update.layer), update) for update in updates if update.parts]
    if unused := sorted(orphans[name].keys[0] for name in orphans.keys() - dict(named)):
        log_warning(f"These alphas have no weights to scale: {summarize_names(unused, 2)}.")
    return [replace(u, alpha=orphans[name].alpha) if u.alpha is None and name in orphans else u for name, u in named]


def _apply_config_alphas(updates: list[FileUpdate], path: Path, checkpoint: Checkpoint) -> list[FileUpdate]:
    scales: dict[str, float] = {}
    for component, is_encoder in (("transformer", False), ("text_encoder", True)):
        without_alpha = [
            update for update in updates if update.alpha is None and is_encoder_layer(update.layer) == is_encoder
        ]
        ranks = {
            update.layer: _get_update_rank(update)
            for update in without_alpha
            if _get_update_rank(update) or _needs_config(update)
        }
        scales |= read_config_scales(path, checkpoint, ranks, component)
    return [_apply_scale(u, scales[u.layer]) if u.alpha is None and u.layer in scales else u for u in updates]


def _iter_layer_updates(checkpoint: Checkpoint, layer: str, keys: dict[str, list[str]]) -> Iterator[FileUpdate]:
    for index in range(max(map(len, keys.values()))):
        part_keys = {part: duplicates[index] for part, duplicates in keys.items() if index < len(duplicates)}
        parts = {part: _load_tensor(checkpoint, key) for part, key in part_keys.items() if part != "alpha"}
        alpha = checkpoint.tensors[keys["alpha"][0]] if "alpha" in keys else None
        if alpha is not None and alpha.numel() != 1:
            parts["alpha"], alpha = alpha, None  # no adapter type matches it, so it is reported
        yield FileUpdate(layer, parts, list(part_keys.values()), None if alpha is None else float(alpha))


def _load_tensor(checkpoint: Checkpoint, key: str) -> torch.Tensor:
    tensor = checkpoint.tensors[key]
    if tensor.is_floating_point() and tensor.itemsize == 1:
        tensor = tensor.bfloat16()  # represents every fp8 value, and supports arithmetic
    if not is_finite(tensor):
        raise ValueError(_format_non_finite_error(checkpoint.name, key))
    return mark_keep_mapped(tensor)


def _get_update_rank(update: FileUpdate) -> int | None:
    return get_rank({name: tensor for name, tensor in update.parts.items() if name not in _BIAS_PARTS})


def _needs_config(update: FileUpdate) -> bool:
    """Return True if `update` needs PEFT's config even without a rank: for a full LoKr's scale, or OFT's settings."""
    return "lokr_w1" in update.parts or "oft_R.weight" in update.parts


def _apply_scale(update: FileUpdate, scale: float) -> FileUpdate:
    if rank := _get_update_rank(update):
        return replace(update, alpha=scale * rank)
    return replace(update, parts={k: t.float() * scale if k == "lokr_w1" else t for k, t in update.parts.items()})


def _split_weight_and_bias(update: FileUpdate, file_name: str) -> Iterator[FileUpdate]:
    rank, alpha = _get_update_rank(update), update.alpha
    if rank and alpha is not None and not math.isfinite(alpha):  # without a rank, alpha may be arbitrary
        raise ValueError(_format_non_finite_error(file_name, f"{update.layer}.alpha"))
    if weight := {name: tensor for name, tensor in update.parts.items() if name not in _BIAS_PARTS}:
        yield replace(update, parts=weight)
    for name in sorted(update.parts.keys() & _BIAS_PARTS.keys()):
        scale = alpha / rank if name == "lora_up.bias" and rank and alpha is not None else 1
        yield replace(update, parts={_BIAS_PARTS[name]: update.parts[name].float() * scale}, parameter_name="bias")


def _format_non_finite_error(file_name: str, key: str) -> str:
    return f"{key} in {file_name} holds NaN or infinity, so its training diverged. Select an earlier LoRA checkpoint."
