"""Unmerged (bypass) LoRA adapters. Merging into low-precision or quantized weights would round their updates away.

A small-magnitude update also vanishes when it is added to an output that is already rounded to 16 bits: the sum
rounds back to the same value. So the layer's kernel computes its output divided by `DIVISOR`, and the matmul that adds
the update multiplies by it again. That sum is accumulated in fp32, falls between 16-bit values, and is rounded once.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..comfy_compat.layers import build_linear_from_weights, get_dequantized_weights, supports_functional_linear
from ..comfy_compat.patches import apply_weight_patches, map_adapter_weights
from ..kernels.quantized_linear import has_kernel, scaled_matmul, supports_row_scales
from ..models.common.linear import Strengths
from .updates import FactoredDelta, LayerUpdate, OwnedPatch

_NO_STRENGTHS: Strengths = MappingProxyType({})
# Its multiples of bf16's 128 mantissas spread evenly between bf16's values. See benchmarks/lora_precision.py.
DIVISOR = 1.3511
_ROW_ALIGNMENT_BYTES = 16  # required by tensor cores


class _RankSlice(NamedTuple):
    """Columns of the up projection and the matching rows of the down projection. If `down` is None, the input is 1."""

    up: Tensor
    down: Tensor | None = None
    owner: Hashable = None


def _build_rank_slices(rows: slice, update: LayerUpdate, dtype: torch.dtype) -> list[_RankSlice]:
    """Return the LoRAs and bias deltas on `rows`, then zero padding whose last column is for the layer's bias."""
    rank_slices = [
        _RankSlice(
            _scale_factor(factors.left[_to_relative_rows(rows, delta_rows)], factors.scale, dtype), factors.right, owner
        )
        for delta_rows, factors, owner in update.factored_deltas
        if rows.start in delta_rows and not factors.is_kronecker
    ]
    bias_deltas = (bias_delta for bias_delta in update.bias_deltas if rows.start in bias_delta.rows)
    rank_slices += [
        _RankSlice(values[_to_relative_rows(rows, delta_rows), None], None, owner)
        for delta_rows, values, owner in bias_deltas
    ]
    rank = sum(rank_slice.up.shape[1] for rank_slice in rank_slices) + update.has_bias
    padding = update.has_bias + -rank % (_ROW_ALIGNMENT_BYTES // dtype.itemsize)
    return [*rank_slices, _RankSlice(torch.zeros(rows.stop - rows.start, padding))] if padding else rank_slices


class LowRankAdapter(nn.Module):
    """All LoRAs and biases of a layer, as one down projection and one up projection per span of output features."""

    def __init__(self, update: LayerUpdate, dtype: torch.dtype) -> None:
        super().__init__()
        deltas = [delta for delta in update.factored_deltas if not delta.factors.is_kronecker]
        self.has_loras, self.ups = bool(deltas), nn.ModuleList()
        self.spans: list[tuple[slice, slice]] = []  # (output features, hidden columns) for each of `ups`
        self.owner_columns: list[tuple[Hashable, slice]] = []
        self.unpatched_rows: list[slice] = []
        downs, ones = list[Tensor](), list[bool]()
        for rows in _partition_rows(
            update.shape[0], [delta_rows for delta_rows, _, _ in (*deltas, *update.bias_deltas)]
        ):
            if not (rank_slices := _build_rank_slices(rows, update, dtype)):
                self.unpatched_rows.append(rows)
                continue
            start = len(ones)
            for up, down, owner in rank_slices:
                rank = up.shape[1]
                self.owner_columns += [] if owner is None else [(owner, slice(len(ones), len(ones) + rank))]
                downs.append((torch.zeros(rank, update.shape[1]) if down is None else down).to("cpu", dtype))
                ones += [down is None] * rank
            self.ups.append(
                build_linear_from_weights(
                    torch.cat([rank_slice.up.to("cpu", dtype) for rank_slice in rank_slices], dim=1)
                )
            )
            self.spans.append((rows, slice(start, len(ones))))
        self.down = build_linear_from_weights(
            torch.cat(downs), torch.tensor(ones, dtype=dtype) if update.has_bias else None
        )

    def project_down(self, x: Tensor) -> Tensor:
        with get_dequantized_weights(self.down, x) as (down, ones):
            return F.linear(x, down, ones) if self.has_loras or ones is None else ones.repeat(len(x), 1)

    def add_update(self, out: Tensor, beta: float, hidden: Tensor, bias: Tensor | None, strengths: Strengths) -> None:
        for owner, columns in self.owner_columns:
            hidden[:, columns].mul_(strengths.get(owner, 0))
        for (rows, columns), layer in zip(self.spans, self.ups, strict=True):
            with get_dequantized_weights(layer, out) as (stored, _):
                up = stored if bias is None else torch.cat([stored[:, :-1], bias[rows, None]], dim=1)
                out[:, rows].addmm_(hidden[:, columns], up.T, beta=beta)
        _scale_rows(out, self.unpatched_rows, beta)


class KroneckerAdapter(nn.Module):
    """LoKrs on disjoint output features. The right factor acts within channel groups, and the left across them.

    The Kronecker product is never materialized.
    """

    def __init__(self, deltas: Sequence[FactoredDelta], out_features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.targets = [(slice(rows.start, rows.stop), owner) for rows, _, owner in deltas]
        self.left_factors = nn.ModuleList(
            build_linear_from_weights(_scale_factor(factors.left, factors.scale, dtype)) for _, factors, _ in deltas
        )
        self.right_factors: Any = nn.ModuleList(
            build_linear_from_weights(factors.right.to(dtype, copy=True)) for _, factors, _ in deltas
        )
        patched_rows = [delta.rows for delta in deltas]
        self.unpatched_rows = [
            rows
            for rows in _partition_rows(out_features, patched_rows)
            if not any(rows.start in delta_rows for delta_rows in patched_rows)
        ]

    def add_update(self, out: Tensor, beta: float, alpha: float, x: Tensor, strengths: Strengths) -> None:
        for (rows, owner), left_factor, right_factor in zip(
            self.targets, self.left_factors, self.right_factors, strict=True
        ):
            groups = right_factor(x.reshape(len(x), -1, right_factor.in_features))
            if owner is not None:
                groups.view(len(x), -1).mul_(strengths.get(owner, 0))
            with get_dequantized_weights(left_factor, x) as (left_weight, _):
                out_groups = out[:, rows].unflatten(1, (len(left_weight), -1))
                out_groups.baddbmm_(left_weight.expand(len(x), -1, -1), groups, beta=beta, alpha=alpha)
        _scale_rows(out, self.unpatched_rows, beta)


class _ParameterRef(NamedTuple):
    """An index into an adapter's parameters, which ComfyUI replaces when it moves them between devices."""

    parameter_index: int


class UnmergedAdapter(nn.Module):
    """The unmerged patches of one linear layer."""

    def __init__(self, update: LayerUpdate, dtype: torch.dtype) -> None:
        super().__init__()
        self.path, self.parts = update.path, nn.ParameterList()
        self.row_scales, self.column_scales = (
            self._register_tensor(update.row_scales),
            self._register_tensor(update.column_scales),
        )
        self.dense_patches = {
            name: [OwnedPatch(map_adapter_weights(patch, self._register_tensor), owner) for patch, owner in patches]
            for name, patches in update.dense_patches.items()
        }
        lokrs = [delta for delta in update.factored_deltas if delta.factors.is_kronecker]
        self.kroneckers: Any = nn.ModuleList(
            KroneckerAdapter(group, update.shape[0], dtype) for group in _group_disjoint_deltas(lokrs)
        )
        self.low_rank = (
            LowRankAdapter(update, dtype) if update.has_bias or len(lokrs) < len(update.factored_deltas) else None
        )
        self.has_scales, self.addition_count = update.has_scales, len(self.kroneckers) + (self.low_rank is not None)

    @property
    def down(self) -> nn.Module | None:
        """The LoRA down projection, which layers with the same input can compute in one matmul."""
        return self.low_rank.down if self.low_rank is not None and self.low_rank.has_loras else None

    def forward(
        self,
        layer: Any,
        x: Tensor,
        strengths: Strengths = _NO_STRENGTHS,
        hidden: Tensor | None = None,
        quantized: Tensor | None = None,
    ) -> Tensor:
        """Return the patched output of `layer`. `hidden` and `quantized` are `down(x)` and quantized `x`, if known."""
        tokens = x.flatten(0, -2)
        if self._uses_unquantized_matmul(layer) and layer.bias is None and not self.has_scales:
            # Fast path: write the update first, and accumulate the layer's matmul into it.
            out = tokens.new_empty(len(tokens), layer.out_features)
            self._add_update(out, 0, tokens, hidden, None, strengths)
            with get_dequantized_weights(layer, tokens) as (weight, _):
                out.addmm_(
                    tokens, self._apply_dense_patches("weight", weight, strengths).T, beta=min(self.addition_count, 1)
                )
        elif self._uses_unquantized_matmul(layer) or has_kernel(layer):
            out, bias = self._compute_divided_output(layer, tokens, strengths, quantized)
            self._add_update(out, DIVISOR**self.addition_count, tokens, hidden, bias, strengths)
        else:  # layer.forward is hooked or replaced: call it, and add the LoRA update to its output
            out = layer(tokens)
            self._add_update(out, 1, tokens, hidden, None, strengths)
        return out.unflatten(0, x.shape[:-1])

    def _uses_unquantized_matmul(self, layer: Any) -> bool:
        if "weight" in self.dense_patches:
            return True
        return not has_kernel(layer) and (
            supports_functional_linear(layer) or self.has_scales or bool(self.dense_patches)
        )

    def _compute_divided_output(
        self, layer: Any, x: Tensor, strengths: Strengths, quantized: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the layer's scaled matmul divided by `DIVISOR**addition_count`, and separately its bias."""
        row_scales = None if self.row_scales is None else self._resolve_tensor(self.row_scales).to(x.device)
        factor, is_unquantized = DIVISOR**-self.addition_count, self._uses_unquantized_matmul(layer)
        if self.column_scales is not None:  # halved, so that an input near the dtype's maximum cannot overflow
            x = torch.mul(
                x, DIVISOR / 2 * self._resolve_tensor(self.column_scales).to(x.device), out=x.new_empty(x.shape)
            )
            factor, quantized = 2 * factor / DIVISOR, None
        if row_scales is not None and not is_unquantized and supports_row_scales(layer):
            factor, row_scales = factor * row_scales, None
        elif row_scales is not None:
            factor /= DIVISOR
        if is_unquantized:
            out, bias = self._run_unquantized_matmul(layer, x, factor, strengths)
        else:
            out, bias = scaled_matmul(layer, x, factor, quantized)
        if row_scales is not None:
            out *= DIVISOR * row_scales.T
        return out, None if bias is None else self._apply_dense_patches("bias", bias, strengths)

    def _run_unquantized_matmul(
        self, layer: Any, x: Tensor, factor: float, strengths: Strengths
    ) -> tuple[Tensor, Tensor | None]:
        out = x.new_empty(len(x), layer.out_features)
        with get_dequantized_weights(layer, x) as (weight, bias):
            out.addmm_(x, self._apply_dense_patches("weight", weight, strengths).T, beta=0, alpha=factor)
            return out, None if bias is None else bias.clone()  # the next upload may overwrite its buffer

    def _add_update(
        self, out: Tensor, beta: float, x: Tensor, hidden: Tensor | None, bias: Tensor | None, strengths: Strengths
    ) -> None:
        """Write `beta * out + update` to `out`, which stays divided by `DIVISOR` once per remaining addition."""
        for completed_count, kronecker in enumerate(self.kroneckers, start=1):
            factor = DIVISOR ** (completed_count - self.addition_count)
            kronecker.add_update(out, beta * factor, factor, x, strengths)
            beta = 1 / factor
        if self.low_rank is not None:
            self.low_rank.add_update(
                out, beta, self.low_rank.project_down(x) if hidden is None else hidden, bias, strengths
            )

    def _apply_dense_patches(self, name: str, weight: Tensor, strengths: Strengths) -> Tensor:
        patches = [
            map_adapter_weights(patch, self._resolve_tensor)._replace(
                strength=patch.strength * float(strengths.get(owner, 1))
            )
            for patch, owner in self.dense_patches.get(name, ())
            if owner is None or owner in strengths
        ]
        return apply_weight_patches(weight, patches, f"{self.path}.{name}")

    def _register_tensor(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        self.parts.append(nn.Parameter(value.clone(), requires_grad=False))
        return _ParameterRef(len(self.parts) - 1)

    def _resolve_tensor(self, value: object) -> Any:
        return self.parts[value.parameter_index] if isinstance(value, _ParameterRef) else value


def _scale_factor(factor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Return `scale * factor` in `dtype`, rounded once.

    torch multiplies 16-bit values in fp32, so only a `factor` of another dtype needs an fp32 copy.
    """
    return (scale * (factor if factor.dtype == dtype else factor.float())).to(dtype)


def _partition_rows(length: int, ranges: Sequence[range]) -> list[slice]:
    """Split `range(length)` at the start and stop of each of `ranges`."""
    return [
        slice(*pair)
        for pair in pairwise(sorted({0, length}.union(*((delta_rows.start, delta_rows.stop) for delta_rows in ranges))))
    ]


def _to_relative_rows(rows: slice, delta_rows: range) -> slice:
    return slice(rows.start - delta_rows.start, rows.stop - delta_rows.start)


def _group_disjoint_deltas(deltas: Sequence[FactoredDelta]) -> list[list[FactoredDelta]]:
    """Partition `deltas` into groups whose rows do not overlap."""
    groups: list[list[FactoredDelta]] = []
    for delta in sorted(deltas, key=lambda delta: delta.rows.start):
        if group := next((group for group in groups if group[-1].rows.stop <= delta.rows.start), None):
            group.append(delta)
        else:
            groups.append([delta])
    return groups


def _scale_rows(out: Tensor, row_slices: Sequence[slice], beta: float) -> None:
    """Multiply `row_slices` of `out` by `beta` in place. As in `addmm`, a `beta` of 0 also clears NaN."""
    for rows in row_slices:
        if beta == 0:
            out[:, rows] = 0
        else:
            out[:, rows] *= beta
