"""Detection of the family that a LoRA was trained for, from its layer names and shapes."""

import re
from collections.abc import Callable, Mapping

from ...core.variants import Variant
from ...lora.file import FileUpdate
from ...lora.formulas import is_known_adapter
from ...lora.key_mapping import WeightInfo, flatten_layer_name, group_keys_by_layer, is_encoder_layer
from ...lora.matching import MatchResult
from ...models import ARCHITECTURES
from ...utils.checkpoint import Checkpoint
from ...utils.messages import summarize_names

_BLOCK_LAYER_PATTERN = re.compile(r"(blocks|layers|refiner)_\d+_")
# The axis that each factor shares with the weight.
_SHARED_AXES = {"lora_up.weight": 0, "hada_w1_a": 0, "lora_down.weight": -1, "hada_w1_b": -1}


def build_wrong_family_error(
    name: str, updates: list[FileUpdate], match: MatchResult, variant: Variant
) -> ValueError | None:
    """Return the error for a LoRA of another model, or None if it may only be of an unsupported type."""
    layers = [flatten_layer_name(update.layer) for update in updates if is_known_adapter(update.parts)]
    block_layers = list(filter(_BLOCK_LAYER_PATTERN.search, layers))
    patterns = {
        family: architecture.block_layer_pattern
        for family, architecture in ARCHITECTURES.items()
        if architecture.block_layer_pattern
    }
    candidate_families = [
        family for family, pattern in patterns.items() if all(re.match(pattern, layer) for layer in block_layers)
    ]
    has_foreign_layers = variant.family in patterns and variant.family not in candidate_families
    if not layers or (match.deltas and not has_foreign_layers):
        return None
    other_families = [
        family.name for family in candidate_families if block_layers and variant.family not in candidate_families
    ]
    origin = (
        f"It has the layers of {other_families[0]}, and {variant.name}"
        if other_families
        else f"This one, {variant.name},"
    )
    return ValueError(
        f"{name} is a LoRA for another model. {origin} has no matching layer for "
        f"{summarize_names(match.unmatched, 2)}. Choose one that was trained for this model."
    )


def is_lora_compatible(
    header: Checkpoint, weights: Mapping[str, WeightInfo], normalize_name: Callable[[str], str]
) -> bool:
    """Return True if `weights` has every layer that the LoRA `header` targets, with a matching shape."""

    def is_layer_compatible(layer: str, parts: dict[str, list[str]]) -> bool:
        weight = weights.get(f"{normalize_name(layer)}.weight")
        shared_axes = (
            (header.tensors[parts[part][0]].shape, axis) for part, axis in _SHARED_AXES.items() if part in parts
        )
        return weight is not None and all(
            len(shape) == 2 and shape[axis] == weight.shape[axis] for shape, axis in shared_axes
        )

    layers = {
        layer: parts for layer, parts in group_keys_by_layer(header.tensors).items() if not is_encoder_layer(layer)
    }
    return bool(layers) and all(is_layer_compatible(layer, parts) for layer, parts in layers.items())
