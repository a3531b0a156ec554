"""ComfyUI's weight adapters, and adapters whose formula it lacks or computes differently from the trainers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.weight_adapter
import torch
import torch.nn.functional as F
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import LoKrAdapter, LoRAAdapter, WeightAdapterBase

from ..comfy_compat.patches import WeightSlice

Target = str | tuple[str, WeightSlice]  # a weight's key, or some rows of a fused one
Delta = Any  # a weight adapter, or one of ComfyUI's patch tuples

# Their `h` computes the output delta without materializing the weight delta.
_LOW_RANK_TYPES = (LoRAAdapter, LoKrAdapter)


class _TrainedWeightAdapter(WeightAdapterBase):
    """An adapter that computes the trained weight. The strength interpolates from the original weight to it."""

    def __init__(self, loaded_keys: set[str], weights: tuple[Any, ...]) -> None:
        self.loaded_keys, self.weights = loaded_keys, weights

    def compute_trained_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the trained weight without modifying the fp32 `weight`."""
        raise NotImplementedError

    def calculate_weight(
        self,
        weight: torch.Tensor,
        key: str,
        strength: float,
        strength_model: float,
        offset: WeightSlice | None,
        function: Callable[[torch.Tensor], torch.Tensor],
        *_: object,
        **__: object,
    ) -> torch.Tensor:
        original = weight.float()
        # In place, because `weight` may be a row slice of a fused weight.
        return weight.add_(function((self.compute_trained_weight(original) - original).mul_(strength)))

    def _cast_first_tensor(self, like: torch.Tensor) -> torch.Tensor:
        return comfy.model_management.cast_to_device(self.weights[0], like.device, like.dtype)


class FullAdapter(_TrainedWeightAdapter):
    """A fully fine-tuned weight, as in PEFT's modules_to_save. Weights: (weight,)."""

    name = "full"

    def compute_trained_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return self._cast_first_tensor(weight)


class RotationAdapter(_TrainedWeightAdapter):
    """OFTv2 (Qiu et al., 2025), which rotates each block of the layer's input. Weights: (rotations,)."""

    name = "oftv2"

    def compute_trained_weight(self, weight: torch.Tensor) -> torch.Tensor:
        rotations = self._cast_first_tensor(weight)
        return torch.einsum("obj,bij->obi", weight.unflatten(1, (len(rotations), -1)), rotations).flatten(1)


class ScaledAdapter(_TrainedWeightAdapter):
    """An inner adapter, then a scale per row or column. Weights: (scales, inner class name or None, *inner weights)."""

    name = "scaled"

    @classmethod
    def wrap_adapter(cls, inner: WeightAdapterBase | None, scales: torch.Tensor) -> "ScaledAdapter":
        return cls(set(), (scales, None) if inner is None else (scales, type(inner).__name__, *inner.weights))

    def compute_trained_weight(self, weight: torch.Tensor) -> torch.Tensor:
        _, name, *weights = self.weights
        adapted = apply_delta(weight, ADAPTER_TYPES[name](set(), tuple(weights))) if name else weight
        return adapted * self.compute_scales(adapted)

    def compute_scales(self, adapted: torch.Tensor) -> torch.Tensor:
        return self._cast_first_tensor(adapted)


class DoRAAdapter(ScaledAdapter):
    """DoRA (Liu et al., 2024), by rows or columns. ComfyUI's version computes the row norm before the update."""

    name = "dora"

    def compute_scales(self, adapted: torch.Tensor) -> torch.Tensor:
        magnitude = self._cast_first_tensor(adapted)
        norm = adapted.norm(dim=1 if magnitude.shape[1] == 1 else 0, keepdim=True)
        return magnitude / (norm + torch.finfo(norm.dtype).eps)


ADAPTER_TYPES: dict[str, type[WeightAdapterBase]] = {
    adapter.__name__: adapter
    for adapter in (*comfy.weight_adapter.adapters, FullAdapter, RotationAdapter, ScaledAdapter, DoRAAdapter)
}


def is_serializable_adapter(delta: Delta) -> bool:
    """Return True if `delta` can be reconstructed from its class and its `weights` tuple alone."""
    return type(delta) in ADAPTER_TYPES.values() and vars(delta).keys() - {"loaded_keys"} == {"weights"}


def build_builtin_delta(parts: Mapping[str, torch.Tensor], alpha: float | None = None) -> Delta:
    """Return ComfyUI's delta for one layer. `parts` must use ComfyUI's names, such as lora_up.weight or diff."""
    tensors = {f"layer.{name}": tensor for name, tensor in parts.items()}
    if alpha is not None:
        tensors["layer.alpha"] = torch.tensor(alpha, dtype=torch.float64)
    return comfy.lora.load_lora(tensors, {"layer": "layer.weight"}, log_missing=False)["layer.weight"]


def build_config_deltas(tensors: Mapping[str, torch.Tensor]) -> dict[Target, Delta]:
    """Return the patches from which `add_patches` configures modules. Each key of `tensors` ends in `.config`."""
    return comfy.lora.load_lora(dict(tensors), {}, log_missing=False)


def apply_delta(weight: torch.Tensor, delta: Delta, strength: float = 1.0) -> torch.Tensor:
    """Return a copy of `weight` with `delta` applied at `strength`."""
    return comfy.lora.calculate_weight([(strength, delta, 1.0, None, None)], weight.clone(), "weight")


def compute_sketch(delta: Delta, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the output change that `delta` causes for a fixed random layer and input, for comparing deltas."""
    x = torch.randn(shape[1] if len(shape) > 1 else 1, generator=torch.Generator().manual_seed(0))
    if type(delta) in _LOW_RANK_TYPES:
        return delta.h(x, None)
    weight = x.sin().expand(shape[0], -1).reshape(shape).contiguous()
    return (apply_delta(weight, delta) - weight).reshape(shape[0], -1) @ x


class _UnmergedClip(comfy.sd.CLIP):
    """A CLIP that encodes with unmerged LoRAs, since merging into bf16 or fp8 would round a small update away.

    Its patcher holds them as usual, so cloning, merging or saving it gives the same result as the built-in LoRA loader.
    """

    unmerged_clip: comfy.sd.CLIP

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        self.unmerged_clip.load_model(*args, **kwargs)
        return self.patcher

    def state_dict_for_saving(self) -> Any:
        super().load_model()
        return super().state_dict_for_saving()


def attach_clip_lora(clip: comfy.sd.CLIP, deltas: Mapping[Target, Delta], strength: float) -> comfy.sd.CLIP:
    result = _UnmergedClip(no_init=True)
    result.__dict__ = vars(clip.clone())
    result.add_patches(deltas, strength)
    result.unmerged_clip = (clip.unmerged_clip if isinstance(clip, _UnmergedClip) else clip).clone()
    patcher, merged = result.unmerged_clip.patcher, {}
    for key, delta in deltas.items():
        path, _, name = str(key).rpartition(".")
        layer = clip.cond_stage_model.get_submodule(path)
        if name == "weight" and hasattr(layer, "in_features") and type(layer).__module__ == "comfy.ops":
            original_forward = patcher.get_model_object(f"{path}.forward")
            patcher.add_object_patch(
                f"{path}.forward", partial(_forward_with_delta, layer, original_forward, delta, strength)
            )
            patcher.add_object_patch(f"{path}.comfy_force_forward", True)  # or a fused kernel could bypass it
        else:
            merged[key] = delta
    if merged:
        patcher.add_patches(merged, strength)
    return result


def _forward_with_delta(
    layer: Any, original_forward: Callable[..., torch.Tensor], delta: Delta, strength: float, x: torch.Tensor
) -> Any:
    if type(delta) in _LOW_RANK_TYPES:
        weights = tuple(part.to(x.device) if isinstance(part, torch.Tensor) else part for part in delta.weights)
        return original_forward(x).add_(type(delta)(set(), weights).h(x, None), alpha=strength)
    cast = comfy.ops.cast_bias_weight(layer, dtype=torch.float32, device=x.device, offloadable=True)
    weight = cast[0].dequantize() if isinstance(cast[0], QuantizedTensor) else cast[0]
    weight_delta = apply_delta(weight, delta, strength).sub_(weight).to(x.dtype)
    comfy.ops.uncast_bias_weight(layer, *cast)
    return original_forward(x).add_(F.linear(x, weight_delta))
