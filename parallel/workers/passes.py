"""Serialization of forward passes. Conditions are large and rarely change, so each group has an LRU cache of them."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...comfy_compat.types import Options
from ...kernels.attention_backends import serialize_override
from ...models.common.inputs import Condition, ControlInput, ForwardInputs
from .codec import is_plain_data
from .messages import ForwardPass

_FP16_ACCUMULATION = "allow_fp16_accumulation"  # KJNodes' torch settings enable it per run; added in torch 2.7


class PassSender:
    """Tracks what one process group has cached, and omits that from the passes sent to it."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self.cached_slots: dict[Hashable, int] = {}  # least recently used first
        self.hints: dict[int, list[Tensor]] = {}  # the control tensors last sent, by slot

    def serialize_pass(self, inputs: ForwardInputs, options: Options, batch_slice: slice) -> ForwardPass:
        def slice_batch(x: Tensor) -> Tensor:
            return x[batch_slice] if x.shape[:1] == inputs.x.shape[:1] else x

        key, condition = (inputs.condition, batch_slice.start, batch_slice.stop), None
        if (slot := self.cached_slots.pop(key, None)) is None:
            slot = (
                len(self.cached_slots)
                if len(self.cached_slots) < self.slot_count
                else self.cached_slots.pop(next(iter(self.cached_slots)))
            )
            condition = Condition(**tree_map_only(Tensor, slice_batch, vars(inputs.condition)))
        self.cached_slots[key] = slot
        options = serialize_override(options)
        plain_options = {name: value for name, value in options.items() if is_plain_data({name: value}, tensors=False)}
        payload = tree_map_only(Tensor, slice_batch, inputs)._replace(condition=condition)
        hints = [x for x in tree_leaves(payload.controls) if isinstance(x, Tensor)]
        previous_hints = self.hints.get(slot, [])
        if len(hints) == len(previous_hints) and all(map(torch.equal, hints, previous_hints)):
            payload = payload._replace(controls=tree_map_only(Tensor, lambda _: None, payload.controls))
        self.hints[slot] = hints
        return ForwardPass(payload, slot, plain_options | {"prefetch_dynamic_vbars": False})


class PassReceiver:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.conditions: dict[int, Condition] = {}
        self.controls: dict[int, tuple[ControlInput, ...]] = {}

    def deserialize_pass(self, forward_pass: ForwardPass) -> ForwardInputs:
        moved: dict[int, Tensor] = {}  # a ControlNet passes one tensor to many blocks

        def to_device(x: Tensor) -> Tensor:
            if id(x) not in moved:
                moved[id(x)] = x.to(self.device)
            return moved[id(x)]

        if (condition := forward_pass.inputs.condition) is not None:
            self.conditions[forward_pass.slot] = Condition(**tree_map_only(Tensor, to_device, vars(condition)))
        inputs = tree_map_only(Tensor, to_device, forward_pass.inputs)
        self.controls[forward_pass.slot] = controls = tuple(
            self._restore_control(control, forward_pass.slot, index) for index, control in enumerate(inputs.controls)
        )
        return inputs._replace(condition=self.conditions[forward_pass.slot], controls=controls)

    def _restore_control(self, control: ControlInput, slot: int, index: int) -> ControlInput:
        if control.hint is not None:
            return control
        return self.controls[slot][index]._replace(file=control.file, strength=control.strength)


def get_torch_settings() -> dict[str, Any]:
    matmul = torch.backends.cuda.matmul
    return {_FP16_ACCUMULATION: getattr(matmul, _FP16_ACCUMULATION)} if hasattr(matmul, _FP16_ACCUMULATION) else {}


def set_torch_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        setattr(torch.backends.cuda.matmul, name, value)
