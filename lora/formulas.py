"""Build a weight's delta from its tensors in a LoRA file, by the formula of their adapter type."""

import math
from collections.abc import Mapping

import torch

from ..utils.checkpoint import Tensors
from .weight_adapters import Delta, DoRAAdapter, FullAdapter, RotationAdapter, ScaledAdapter, build_builtin_delta

Shape = tuple[int, ...]

# The tensors of each adapter type, with a letter per axis: o for output features, i for input features, r for the rank.
# A Kronecker product or a block matrix has a * c outputs and b * d inputs.
_LOKR_1 = [{"lokr_w1": "ab"}, {"lokr_w1_a": "ar", "lokr_w1_b": "rb"}]
_LOKR_2 = [{"lokr_w2": "cd"}, {"lokr_w2_a": "cr", "lokr_w2_b": "rd"}]
_PART_AXES = [
    {"lora_up.weight": "or", "lora_down.weight": "ri"},
    {"hada_w1_a": "or", "hada_w1_b": "ri", "hada_w2_a": "or", "hada_w2_b": "ri"},
    *(first | second for first in _LOKR_1 for second in _LOKR_2),
    {"a1.weight": "ir", "a2.weight": "ri", "b1.weight": "or", "b2.weight": "ri"},  # GLoRA
    {"oft_blocks": "acc"},
    {"oft_blocks": "macc"},  # BOFT
]
_OUTPUT_MAJOR_PARTS = {
    part for layout in _PART_AXES for part, axes in layout.items() if axes[0] in "oa" and part != "oft_blocks"
}
_OUTPUT_MAJOR_PARTS |= {"dora_scale", "diff", "weight"}
_NEUMANN_SERIES = (1, 2, 2, 2, 1)  # coefficients of the powers of Q in PEFT's and OneTrainer's Cayley approximation


def get_rank(parts: Tensors) -> int | None:
    """Return the rank of the adapter in `parts`, or None for an adapter type without one."""
    return (_infer_axis_sizes(_remove_dora_scale(parts)) or {}).get("r")


def is_known_adapter(parts: Tensors) -> bool:
    """Return True if `parts` form one complete adapter, for a layer of any shape."""
    return _infer_axis_sizes(_remove_dora_scale(parts)) is not None and all(
        part.is_floating_point() for part in parts.values()
    )


def has_mixed_types(parts: Tensors) -> bool:
    """Return True if `parts` belong to several adapter types, such as LoRA and LoKr."""
    return (
        sum(any(name.startswith(prefix) for name in parts) for prefix in ("lora_", "lokr_", "hada_", "oft_", "diff"))
        > 1
    )


def build_delta(parts: Tensors, alpha: float | None, shape: Shape) -> Delta | None:
    """Return the delta for a weight of `shape`, or None unless `parts` are exactly those of one adapter type."""
    if not all(tensor.is_floating_point() for name, tensor in parts.items() if name not in ("on_input", "scaled_oft")):
        return None
    if parts.keys() == {"diff"} or parts.keys() == {"lora_down.weight"}:  # the latter is ai-toolkit's "fullrank"
        (diff,) = parts.values()
        return build_builtin_delta({"diff": diff}) if diff.shape == shape else None
    if parts.keys() == {"weight"}:
        return FullAdapter(set(), (parts["weight"],)) if parts["weight"].shape == shape else None
    if len(shape) != 2:
        return None
    if "dora_scale" in parts:
        return _build_dora(parts, alpha, shape)
    if parts.keys() == {"weight", "on_input"}:
        return _build_ia3(parts["weight"], bool(parts["on_input"].any()), shape)
    if parts.keys() - {"scaled_oft"} == {"oft_R.weight"}:
        return _build_oft_v2(parts["oft_R.weight"], "scaled_oft" in parts, shape)
    if "oft_blocks" in parts:
        return _build_oft(parts, alpha, shape)
    return build_builtin_delta(parts, alpha if get_rank(parts) else None) if _matches_shape(parts, shape) else None


def get_output_chunk(parts: Tensors, index: int, count: int) -> Tensors:
    """Return the parts for chunk `index` of `count` equal chunks of output features.

    If the adapter type cannot be split, some chunk's parts do not match its shape. Column-wise DoRA is such a type,
    since a column's norm spans all chunks: only the first chunk gets its magnitudes.
    """
    chunked_parts = (
        _OUTPUT_MAJOR_PARTS - {"weight"} if "on_input" in parts and parts["on_input"].any() else _OUTPUT_MAJOR_PARTS
    )
    return {name: t.tensor_split(count)[index].clone() if name in chunked_parts else t for name, t in parts.items()}


def _remove_dora_scale(parts: Tensors) -> Tensors:
    return {name: tensor for name, tensor in parts.items() if name != "dora_scale"}


def _infer_axis_sizes(parts: Tensors) -> dict[str, int] | None:
    """Return the size of each axis by the first layout that matches `parts`, or None if the sizes are inconsistent."""
    for layout in _PART_AXES:
        if layout.keys() == parts.keys() and all(parts[name].ndim == len(axes) for name, axes in layout.items()):
            sizes = {pair for name, axes in layout.items() for pair in zip(axes, parts[name].shape, strict=True)}
            return dict(sizes) if len(dict(sizes)) == len(sizes) and all(size for _, size in sizes) else None
    return None


def _matches_shape(parts: Tensors, shape: Shape) -> bool:
    def multiply_sizes(sizes: Mapping[str, int], axes: str) -> int:
        return math.prod(sizes.get(axis, 1) for axis in axes)

    sizes = _infer_axis_sizes(parts)
    return sizes is not None and (multiply_sizes(sizes, "oac"), multiply_sizes(sizes, "ibd")) == shape


def _build_dora(parts: Tensors, alpha: float | None, shape: Shape) -> Delta | None:
    inner_parts, magnitude = _remove_dora_scale(parts), parts["dora_scale"]
    magnitude = magnitude[:, None] if magnitude.ndim == 1 else magnitude
    if magnitude.shape not in ((shape[0], 1), (1, shape[1])) or not _matches_shape(inner_parts, shape):
        return None
    return DoRAAdapter.wrap_adapter(build_delta(inner_parts, alpha, shape), magnitude)


def _build_ia3(scale_offset: torch.Tensor, on_input: bool, shape: Shape) -> Delta | None:
    """Build an (IA)^3 adapter from LyCORIS's format."""
    if scale_offset.shape != (shape[on_input],):
        return None
    return ScaledAdapter.wrap_adapter(None, 1 + scale_offset.float().unsqueeze(0 if on_input else 1))


def _build_oft(parts: Tensors, constraint: float | None, shape: Shape) -> Delta | None:
    """Build LyCORIS's OFT or BOFT. ComfyUI's adapters drop the rescale, and apply the strength twice."""
    blocks = {name: t for name, t in parts.items() if name != "rescale"}
    rescale = parts.get("rescale", torch.ones(shape[0], 1))
    if not _matches_shape(blocks, (shape[0], 1)) or rescale.shape != (shape[0], 1):
        return None
    return ScaledAdapter.wrap_adapter(build_builtin_delta(blocks, (constraint or 0) * shape[0]), rescale)


def _build_oft_v2(triangles: torch.Tensor, is_scaled: bool, shape: Shape) -> Delta | None:
    """Build OFTv2. Each row of `triangles` is the upper triangle of a block's skew-symmetric Q, or of all blocks'."""
    if triangles.ndim != 2:
        return None
    size = math.isqrt(2 * triangles.shape[1]) + 1
    if size * (size - 1) != 2 * triangles.shape[1] or shape[1] % size or len(triangles) not in (1, shape[1] // size):
        return None
    q, (rows, columns) = torch.zeros(shape[1] // size, size, size), torch.triu_indices(size, size, 1)
    q[:, rows, columns] = triangles.float() / (2 * math.sqrt(size - 1) if is_scaled else 1)
    powers = [factor * (q - q.mT).matrix_power(power) for power, factor in enumerate(_NEUMANN_SERIES)]
    return RotationAdapter(set(), (sum(powers),))
