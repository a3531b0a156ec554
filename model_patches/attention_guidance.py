"""Attach attention guidance (prompt weights, regions, NAG) and variety noise to a sampler's conditionings."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from comfy.conds import CONDRegular
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.models import UnbatchedCond
from ..comfy_compat.types import Branches, Cond
from ..conditioning.model_config import get_model_config
from ..conditioning.prompt import PromptRecord
from ..conditioning.regions import REGIONS_KEY, Region
from ..conditioning.variety import Variety
from ..core.geometry import LatentGeometry
from ..core.hints import count_initial_steps
from ..models.common.attention_guidance import NO_ATTENTION_GUIDANCE, AttentionGuidance, GuidanceText
from ..utils.messages import log_warning

GUIDANCE_KEY, TEXT_NOISE_KEY = "plumbline_attention_guidance", "plumbline_text_noise"  # keys of `model_conds`

_REGION_ORDER_KEY = "plumbline_region_order"  # in a tile's conditionings: all regions of the whole image
_VARIETY_STEP_FRACTION = 0.2  # the first steps determine the composition, and the rest use the unmodified prompt


class AttentionGuidanceSchedule(NamedTuple):
    """The attention guidance of one conditioning, as a function of the step."""

    nag_guidance: AttentionGuidance  # `base_guidance` plus the negative prompt
    nag_step_count: int
    base_guidance: AttentionGuidance
    variety_step_count: int

    def get_guidance(self, step: int) -> AttentionGuidance:
        return self.nag_guidance if step < self.nag_step_count else self.base_guidance


def attach_region_order(branches: Branches) -> Branches:
    """Record all regions in each conditioning, so that any subset of them has the same LoRAs and region indices.

    A tile omits the conditionings whose masks miss it, and concurrent tiles share one patched model.
    """
    regions = tuple(_collect_regions(branches))
    return {name: [cond | {_REGION_ORDER_KEY: regions} for cond in conds] for name, conds in branches.items()}


def apply_region_loras(model: ModelPatcher, branches: Branches) -> ModelPatcher:
    for region_index, region in enumerate(_collect_regions(branches)):
        model = region.lora(model, region_index) if region.lora else model
    return model


def attach_attention_guidance(
    branches: Branches,
    model: ModelPatcher,
    geometry: LatentGeometry,
    x: torch.Tensor,
    steps: int,
    variety: Variety | None,
) -> Branches:
    """Return `branches` with guidance and variety noise in `model_conds`. A conditioning with neither is unchanged."""
    region_texts = dict(_iterate_region_texts(branches, geometry, frame_count=x.shape[2:-2].numel()))
    nag = get_model_config(model).nag
    negative = _find_negative_text(branches) if nag and nag.scale != 1 else None

    def attach_to_cond(cond: Cond, is_positive: bool) -> Cond:
        texts = tuple(region_texts[region] for region in cond.get(REGIONS_KEY, ()) if region in region_texts)
        record = PromptRecord.from_options(cond)
        base_guidance = nag_guidance = AttentionGuidance(
            _to_floats(record.weights), _to_floats(record.reference_weights), texts
        )
        if is_positive and nag and negative:
            nag_guidance = replace(base_guidance, texts=(*texts, negative), nag=nag)
        noise_conds: dict[str, Any] = (
            {TEXT_NOISE_KEY: CONDRegular(variety.generate_noise(cond, geometry))} if is_positive and variety else {}
        )
        if not (nag_guidance or noise_conds):
            return cond
        if nag_guidance and not cond.get("attention_mask", torch.ones(1)).all():
            raise ValueError(
                "Prompt weights, regions and Plumbline Negative do not support a padded prompt. "
                "Encode it with Plumbline Encode."
            )
        schedule = AttentionGuidanceSchedule(
            nag_guidance,
            count_initial_steps(nag.end if nag else 0, steps),
            base_guidance,
            count_initial_steps(_VARIETY_STEP_FRACTION, steps),
        )
        return cond | {"model_conds": cond["model_conds"] | noise_conds | {GUIDANCE_KEY: UnbatchedCond(schedule)}}

    return {name: [attach_to_cond(cond, name == "positive") for cond in conds] for name, conds in branches.items()}


def get_initial_guidance(cond: Cond) -> AttentionGuidance:
    """Return the guidance of `cond` at step 0, which has the longest sequence."""
    return (
        cond["model_conds"][GUIDANCE_KEY].cond.get_guidance(0)
        if GUIDANCE_KEY in cond["model_conds"]
        else NO_ATTENTION_GUIDANCE
    )


def _collect_regions(branches: Branches) -> list[Region]:
    """Return the regions in index order."""
    groups = (cond.get(_REGION_ORDER_KEY) or cond.get(REGIONS_KEY, ()) for cond in chain(*branches.values()))
    return list(dict.fromkeys(chain(*groups)))


def _iterate_region_texts(
    branches: Branches, geometry: LatentGeometry, frame_count: int
) -> Iterator[tuple[Region, GuidanceText]]:
    """Yield each region with its encoded text. Regions outside `geometry`, which may be a tile, are skipped."""
    used_regions = {region for cond in chain(*branches.values()) for region in cond.get(REGIONS_KEY, ())}
    for region_index, region in enumerate(_collect_regions(branches)):
        if region in used_regions and (mask := region.compute_token_mask(geometry, frame_count)).any():
            (encoding,) = region.prompt.encode_texts(geometry)
            text = _extract_text(encoding.build_extras() | {"cross_attn": encoding.embedding.states})
            yield (
                region,
                text._replace(mask=mask, strength=region.strength, lora_owner=region_index if region.lora else None),
            )


def _find_negative_text(branches: Branches) -> GuidanceText | None:
    negatives = [
        cond
        for cond in branches.get("negative", ())
        if PromptRecord.from_options(cond).has_words is not False and cond["cross_attn"].any()
    ]
    if not negatives:
        log_warning(
            "Plumbline Negative does nothing, since the sampler's negative is empty. Type what to avoid into Encode."
        )
        return None
    if len(negatives) > 1 or len(negatives[0]["cross_attn"]) > 1:
        raise ValueError("Plumbline Negative takes one negative prompt, but received several. Merge them into one.")
    return _extract_text(negatives[0])


def _extract_text(cond: Cond) -> GuidanceText:
    start = max(cond.get("image_slots") or [0])
    return GuidanceText(cond["cross_attn"][:, start:], _to_floats(PromptRecord.from_options(cond).weights)[start:])


def _to_floats(weights: torch.Tensor | None) -> tuple[float, ...]:
    return () if weights is None else tuple(weights.tolist())
