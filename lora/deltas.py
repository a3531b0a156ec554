"""Parse a weight patch into low-rank or Kronecker factors. Patches with other formulas are left to ComfyUI."""

from functools import cache
from typing import Any, NamedTuple

import torch
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter
from torch import Tensor

from ..comfy_compat.patches import WeightPatch, compute_value_key
from .weight_adapters import ADAPTER_TYPES, ScaledAdapter, apply_delta, build_builtin_delta

# The tensor shapes of each variant that `_parse_adapter` supports, for a 6x8 weight.
_LOKR_1 = [{"lokr_w1": (3, 2)}, {"lokr_w1_a": (3, 1), "lokr_w1_b": (1, 2)}]
_LOKR_2 = [{"lokr_w2": (2, 4)}, {"lokr_w2_a": (2, 5), "lokr_w2_b": (5, 4)}]
_EXAMPLE_SHAPES = {
    LoRAAdapter: [{"lora_up.weight": (6, 2), "lora_down.weight": (2, 8)}],
    LoKrAdapter: [first | second for first in _LOKR_1 for second in _LOKR_2],
}


class DeltaFactors(NamedTuple):
    """A delta of `scale * left @ right`, or `scale * kron(left, right)`."""

    left: Tensor
    right: Tensor
    scale: float
    is_kronecker: bool = False

    @property
    def shape(self) -> tuple[int, int] | None:
        (rows, inner), (rank, columns) = self.left.shape, self.right.shape
        return (rows * rank, inner * columns) if self.is_kronecker else (rows, columns) if inner == rank else None

    def add_to_weight(self, weight: Tensor) -> Tensor:
        left, right = self.left.to(weight), self.right.to(weight)
        return weight.add(torch.kron(left, right) if self.is_kronecker else left @ right, alpha=self.scale)


class DeltaFormula(NamedTuple):
    """A trained weight of `scales * (weight + factors)`, as in DoRA. A LoRA has no scales, and (IA)^3 no factors."""

    factors: DeltaFactors | None
    scales_shape: tuple[int, ...] | None = None  # (rows, 1) or (1, columns)


def parse_formula(patch: WeightPatch, shape: tuple[int, int]) -> DeltaFormula | None:
    """Return the formula of `patch`, or None if it is unsupported or does not match `shape`, which ComfyUI reports."""
    if not _is_additive(patch) or (formula := _parse_known_adapter(patch.delta)) is None:
        return None
    rows, columns = patch.weight_slice[2] if patch.weight_slice else shape[0], shape[1]
    valid_shapes = (None, (rows, 1), (1, columns)) if rows == shape[0] else (None, (rows, 1))
    fits = formula.factors is None or formula.factors.shape == (rows, columns)
    return formula if fits and formula.scales_shape in valid_shapes else None


def get_bias_delta(patch: WeightPatch, length: int) -> Tensor | None:
    """Return what `patch` adds to a bias of `length` at strength 1, or None if it is not a plain addition."""
    match patch.delta:
        case ("diff", (Tensor() as difference,)) if _is_additive(patch):
            return (
                difference if difference.shape == (patch.weight_slice[2] if patch.weight_slice else length,) else None
            )
    return None


def compute_scales(patch: WeightPatch, formula: DeltaFormula, weight: Tensor) -> Tensor:
    """Measure the scales by applying `patch` to the fp32 `weight`, because loaders differ in their DoRA formula."""
    adapted = weight if formula.factors is None else formula.factors.add_to_weight(weight)
    axis = 1 if formula.scales_shape == (len(weight), 1) else 0
    dot_products = apply_delta(weight, patch.delta).mul_(adapted).sum(axis, keepdim=True)
    return dot_products / adapted.norm(dim=axis, keepdim=True).square().clamp_min(torch.finfo(torch.float32).tiny)


def _is_additive(patch: WeightPatch) -> bool:
    return (
        patch.model_strength == 1 and patch.function is None and (not patch.weight_slice or patch.weight_slice[0] == 0)
    )


def _parse_known_adapter(delta: Any) -> DeltaFormula | None:
    if isinstance(delta, ScaledAdapter):
        scales, name, *weights = delta.weights
        inner = _parse_known_adapter(ADAPTER_TYPES[name](set(), tuple(weights))) if name else DeltaFormula(None)
        return DeltaFormula(inner.factors, tuple(scales.shape)) if inner and inner.scales_shape is None else None
    adapter_type: type = type(delta)
    return (
        _parse_adapter(delta)
        if adapter_type in _EXAMPLE_SHAPES and _get_adapter_layout(delta) == _get_verified_layout(adapter_type)
        else None
    )


def _get_adapter_layout(adapter: Any) -> object:
    settings = {name: value for name, value in vars(adapter).items() if name not in ("weights", "loaded_keys")}
    return type(adapter), len(getattr(adapter, "weights", ())), compute_value_key(settings)


@cache
def _get_verified_layout(adapter_type: type) -> object:
    """Return the layout of `adapter_type`, or None unless `_parse_adapter` agrees with ComfyUI on every example.

    ComfyUI's adapters store their tensors by position, which a release may change.
    """
    generator, weight = torch.Generator().manual_seed(0), torch.zeros(6, 8)
    for shapes in _EXAMPLE_SHAPES[adapter_type]:
        adapter = build_builtin_delta(
            {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}, alpha=3
        )
        try:
            formula = _parse_adapter(adapter)
            actual = formula and formula.factors and formula.factors.add_to_weight(weight)
            if actual is None or not torch.allclose(actual, apply_delta(weight, adapter), rtol=0.01, atol=0.01):
                return None
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None
    return _get_adapter_layout(adapter)


def _parse_adapter(adapter: Any) -> DeltaFormula | None:
    if type(adapter) is LoRAAdapter:
        left, right, alpha, core, magnitudes, *others = adapter.weights
        rank = len(right)
    else:
        w1, w2, alpha, w1_a, w1_b, w2_a, w2_b, core, magnitudes, *others = adapter.weights
        rank = len(w2_b) if w2 is None else len(w1_b) if w1 is None else alpha
        left, right = (
            a.float() @ b.float().flatten(1) if w is None else w for w, a, b in ((w1, w1_a, w1_b), (w2, w2_a, w2_b))
        )
    if any(part is not None for part in (core, *others)) or left.ndim != 2 or right.ndim != 2:
        return None
    scale = 1 if alpha is None or alpha == rank else float(alpha) / rank
    factors = DeltaFactors(left, right, scale, is_kronecker=type(adapter) is not LoRAAdapter)
    return DeltaFormula(factors, None if magnitudes is None else tuple(magnitudes.shape))
