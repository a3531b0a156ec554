"""Convert the arguments of `diffusion_model.forward` to `ForwardInputs`.

Any node between the sampler and the transformer may have changed the text, a reference or the timestep. So conditions
are compared with the cached ones by value, which costs one device synchronization before the forward pass starts.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ..models.common.inputs import Condition, ForwardInputs
from ..models.common.job import SamplingJob
from .attention_guidance import GUIDANCE_KEY, TEXT_NOISE_KEY, AttentionGuidanceSchedule
from .controlnet import iterate_active_controls


class NonFiniteLatentError(FloatingPointError):
    def __init__(self, step: int) -> None:
        self.step = step  # the step that produced NaN or infinite values, counted from 1


class _CachedCondition(NamedTuple):
    condition: Condition
    signature: object  # pytree structure, tensor shapes and dtypes, and non-tensor values
    tensors: list[Tensor]
    guided_conditions: dict[Hashable, Condition]  # `condition` with each combination of guidance and variety noise

    @classmethod
    def from_condition(cls, condition: Condition) -> "_CachedCondition":
        leaves, structure = tree_flatten(vars(condition))
        signature = structure, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        return cls(condition, signature, [x for x in leaves if isinstance(x, Tensor)], {})

    def compute_mismatch(self, other: "_CachedCondition") -> Tensor:
        return torch.stack([(a != b).any() for a, b in zip(self.tensors, other.tensors, strict=True)]).any()

    def get_step_condition(self, step: int, schedule: AttentionGuidanceSchedule, noise: Tensor | None) -> Condition:
        """Return the condition with the attention guidance and variety noise of `step` applied."""
        text, guidance = self.condition.text, schedule.get_guidance(step)
        noise = (
            noise if step < schedule.variety_step_count and noise is not None and noise.shape == text.shape else None
        )
        if (key := (schedule.base_guidance, guidance, noise is None)) not in self.guided_conditions:
            self.guided_conditions[key] = replace(
                self.condition, text=text if noise is None else text + noise, attention_guidance=guidance
            )
        return self.guided_conditions[key]


class InputReader:
    def __init__(self, job: SamplingJob) -> None:
        self.job = job
        self.cached_conditions: list[_CachedCondition] = []  # LRU, newest first; eviction frees the derived tensors

    def read_inputs(self, arguments: Mapping[str, Any]) -> ForwardInputs:
        """Build `ForwardInputs` from `arguments`, which is keyed by the parameter names of the built-in `forward`."""
        x, timestep = arguments["x"], arguments["timestep"]
        incoming = _CachedCondition.from_condition(_extract_condition(arguments))
        candidates = [cached for cached in self.cached_conditions if cached.signature == incoming.signature]
        scalars = [
            *timestep.float().aminmax(),
            ~x.isfinite().all(),
            *(cached.compute_mismatch(incoming) for cached in candidates),
        ]
        min_timestep, max_timestep, is_non_finite, *mismatches = torch.stack(
            [scalar.float() for scalar in scalars]
        ).tolist()
        if is_non_finite:
            raise NonFiniteLatentError(max(self.job.get_step_index(max_timestep), 1))
        entry = next((cached for cached, mismatch in zip(candidates, mismatches, strict=True) if not mismatch), None)
        if entry is None:  # clone the tensors, since another node may later modify them in place
            entry = _CachedCondition.from_condition(
                Condition(**tree_map_only(Tensor, Tensor.clone, vars(incoming.condition)))
            )
        self.cached_conditions = [entry, *(cached for cached in self.cached_conditions if cached is not entry)][
            : self.job.condition_cache_size
        ]
        condition = entry.condition
        if GUIDANCE_KEY in arguments:
            condition = entry.get_step_condition(
                self.job.get_step_index(max_timestep), arguments[GUIDANCE_KEY], arguments.get(TEXT_NOISE_KEY)
            )
        controls = tuple(iterate_active_controls(self.job, max_timestep, x, arguments))
        residuals = tuple((arguments.get("control") or {}).get("input", ()))
        return ForwardInputs(
            x, timestep, max_timestep if min_timestep == max_timestep else None, condition, controls, residuals
        )


def _extract_condition(arguments: Mapping[str, Any]) -> Condition:
    references, slots = (tuple(arguments.get(name) or ()) for name in ("ref_latents", "image_slots"))
    return Condition(
        arguments["context"], references, arguments.get("attention_mask"), slots, arguments.get("ref_latents_method")
    )
