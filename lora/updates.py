"""Partition a linear layer's patches into an unmerged update and the patches that ComfyUI merges."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..comfy_compat.layers import is_cpu_resident, is_quantized, is_unmodified_linear, supports_weight_hooks
from ..comfy_compat.models import get_precision
from ..comfy_compat.patches import WeightPatch, apply_weight_patches, get_original_weight, is_model_merge
from .deltas import DeltaFactors, DeltaFormula, compute_scales, get_bias_delta, parse_formula


class OwnedPatch(NamedTuple):
    """A patch and its `owner`: the hook or region index that sets its strength, or None if it is always active."""

    patch: WeightPatch
    owner: Hashable = None


class FactoredDelta(NamedTuple):
    rows: range
    factors: DeltaFactors
    owner: Hashable = None


class BiasDelta(NamedTuple):
    """An addition to some rows of the bias."""

    rows: range
    values: Tensor
    owner: Hashable = None


@dataclass
class LayerUpdate:
    """The unmerged patches of one linear layer.

    The patched weight is `row_scales * dense_patches(weight) * column_scales + factored_deltas`, and the patched bias
    is `dense_patches(bias) + bias_deltas`.
    """

    path: str
    shape: tuple[int, int]
    has_bias: bool
    factored_deltas: list[FactoredDelta] = field(default_factory=list)
    bias_deltas: list[BiasDelta] = field(default_factory=list)
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    dense_patches: dict[str, list[OwnedPatch]] = field(default_factory=dict)  # by "weight" or "bias"

    @property
    def has_scales(self) -> bool:
        return self.row_scales is not None or self.column_scales is not None

    def __bool__(self) -> bool:
        return bool(self.factored_deltas or self.bias_deltas or self.dense_patches or self.has_scales)


def extract_patches(
    update: LayerUpdate, model: ModelPatcher, layer: Any, name: str, patches: list[OwnedPatch]
) -> list[OwnedPatch]:
    """Move the `patches` of parameter `name` ("weight" or "bias") into `update`. Return those for ComfyUI to merge."""
    if is_cpu_resident(layer):  # ComfyUI never merges patches into such a layer
        patches = [OwnedPatch(patch._replace(merge=False), owner) for patch, owner in patches]
    remaining = (
        _extract_factored_deltas(update, model, layer, patches)
        if name == "weight"
        else _extract_bias_deltas(update, patches)
    )
    if remaining and _needs_dense_patches(model, layer, remaining):
        update.dense_patches[name], remaining = remaining, []
    return remaining


def _extract_bias_deltas(update: LayerUpdate, patches: list[OwnedPatch]) -> list[OwnedPatch]:
    differences = [get_bias_delta(patch, update.shape[0]) for patch, _ in patches]
    if any(difference is None for difference in differences):
        return patches
    for (patch, owner), difference in zip(patches, differences, strict=True):
        if not patch.merge and difference is not None:
            update.bias_deltas.append(
                BiasDelta(_get_patch_rows(patch, update), patch.strength * difference.float(), owner)
            )
    return [owned_patch for owned_patch in patches if owned_patch.patch.merge]


def _extract_factored_deltas(
    update: LayerUpdate, model: ModelPatcher, layer: Any, patches: list[OwnedPatch]
) -> list[OwnedPatch]:
    formulas = _select_unmerged_formulas(patches, update.shape, may_scale=is_unmodified_linear(layer))
    for index, formula in sorted(formulas.items()):
        patch, owner = patches[index]
        rows, factors = _get_patch_rows(patch, update), formula.factors
        if formula.scales_shape:
            key = f"diffusion_model.{update.path}.weight"
            earlier = [owned_patch.patch for owned_patch in patches[:index]]
            weight = apply_weight_patches(get_original_weight(model, key), earlier, key)[rows.start : rows.stop]
            scales = compute_scales(patch, formula, weight).cpu()
            _scale_update(update, rows, 1 + patch.strength * (scales - 1))
            factors = factors and _scale_factors(factors, scales)
        if factors:
            update.factored_deltas.append(
                FactoredDelta(rows, factors._replace(scale=patch.strength * factors.scale), owner)
            )
    return [owned_patch for index, owned_patch in enumerate(patches) if index not in formulas]


def _select_unmerged_formulas(
    patches: Sequence[OwnedPatch], shape: tuple[int, int], may_scale: bool
) -> dict[int, DeltaFormula]:
    """Return the formulas of the patches that can run unmerged, by index.

    Only trailing patches qualify, since any other adapter type depends on all patches before it. Scales also apply to
    all earlier patches, so no merged patch may follow them and no Kronecker product may precede them.
    """
    formulas, has_scales = dict[int, DeltaFormula](), False
    for index, (patch, owner) in reversed(list(enumerate(patches))):
        if (formula := parse_formula(patch, shape)) is None:
            break
        if formula.scales_shape and (patch.merge or owner is not None or not may_scale):
            break
        has_scales |= formula.scales_shape is not None
        if patch.merge:
            may_scale = False
        elif has_scales and (owner is not None or (formula.factors and formula.factors.is_kronecker)):
            break
        else:
            formulas[index] = formula
    return formulas


def _scale_update(update: LayerUpdate, rows: range, scales: Tensor) -> None:
    """Multiply `update` in place by `scales`, which has one value for each of `rows` or for each column."""
    if scales.shape == (len(rows), 1):
        scales = torch.ones(update.shape[0], 1).slice_scatter(scales, start=rows.start, end=rows.stop)
        update.row_scales = scales if update.row_scales is None else update.row_scales * scales
    else:
        update.column_scales = scales if update.column_scales is None else update.column_scales * scales
    for index, (delta_rows, factors, owner) in enumerate(update.factored_deltas):
        delta_scales = scales if len(scales) == 1 else scales[delta_rows.start : delta_rows.stop]
        update.factored_deltas[index] = FactoredDelta(delta_rows, _scale_factors(factors, delta_scales), owner)


def _scale_factors(factors: DeltaFactors, scales: Tensor) -> DeltaFactors:
    left, right = factors.left.cpu(), factors.right.cpu()
    return factors._replace(right=right * scales) if len(scales) == 1 else factors._replace(left=left * scales)


def _get_patch_rows(patch: WeightPatch, update: LayerUpdate) -> range:
    return (
        range(patch.weight_slice[1], patch.weight_slice[1] + patch.weight_slice[2])
        if patch.weight_slice
        else range(update.shape[0])
    )


def _needs_dense_patches(model: ModelPatcher, layer: Any, patches: list[OwnedPatch]) -> bool:
    """Return True if ComfyUI cannot merge `patches`, or an unrequested merge would round below the compute dtype."""
    if is_cpu_resident(layer) or (not supports_weight_hooks(layer) and any(owner is not None for _, owner in patches)):
        return True
    if all(patch.merge for patch, _ in patches) or any(is_model_merge(patch) for patch, _ in patches):
        return False
    compute_dtype = model_management.lora_compute_dtype(model.load_device)  # fp16 on most GPUs, even for fp32 weights
    narrowest = min(layer.weight.dtype.itemsize, compute_dtype.itemsize)
    return is_unmodified_linear(layer) and (is_quantized(layer) or narrowest < get_precision(model).compute.itemsize)
