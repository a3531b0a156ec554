"""Cropping of other nodes' conditioning to a tile. Plumbline's references and hints are encoded for each tile."""

from itertools import chain

import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher

from ...comfy_compat.types import Branches, Cond, Options
from ...conditioning.prompt import find_encoding
from ...core.geometry import LatentGeometry
from ...core.sizes import get_latent_size
from ...model_patches.attention_guidance import attach_region_order
from ...model_patches.controlnet import get_control_requests
from ...models.common.seamless import SEAMLESS_OPTION
from .comfy_sampler import crop_controlnet, find_image_patches


def crop_branches(tile: LatentGeometry, branches: Branches) -> Branches:
    """Crop each cond to `tile`. Drop those whose mask lies outside it, unless that would leave a branch empty."""
    cropped = {
        name: [_crop_cond(tile, cond) for cond in conds] for name, conds in attach_region_order(branches).items()
    }
    return {name: [c for c in conds if "mask" not in c or c["mask"].any()] or conds for name, conds in cropped.items()}


def check_model_options(model_options: Options) -> None:
    """Raise ValueError for an option or patch that would treat each of several tiles as the whole image."""
    if model_options["transformer_options"].get(SEAMLESS_OPTION):
        raise ValueError(
            "Seamless Tiling would wrap each tile of Plumbline Tiles at its own edges, not at those of the image. "
            "Remove one of the two nodes, or raise tile_size until the image fits in one tile."
        )
    if patch_names := find_image_patches(model_options):
        raise ValueError(
            f"The model patch {patch_names[0]} would give its whole image to every tile. Remove the node that adds it, "
            "and apply the ControlNet with Plumbline ControlNet, whose image follows the tiles."
        )


def has_image_conditioning(model: ModelPatcher, branches: Branches, tile: LatentGeometry) -> bool:
    """Return True if a reference or a ControlNet conditions `tile` on its region of the image."""
    return any(request.strength for request in get_control_requests(model)) or any(
        cond.get("control") is not None
        or ((encoding := find_encoding(cond)) is not None and any(encoding.prompt.get_reference_crops(tile)))
        or any(get_latent_size(latent) == tile.root.latent_size for latent in cond.get("reference_latents") or ())
        for cond in chain(*branches.values())
    )


def _crop_cond(tile: LatentGeometry, cond: Cond) -> Cond:
    cond, latent_size = dict(cond), tile.root.latent_size
    if "area" in cond:
        raise ValueError("A conditioning's area cannot follow the tiles. Use a mask instead.")
    if (mask := cond.get("mask")) is not None:
        planes = mask.reshape(-1, 1, *mask.shape[-2:]).float()
        cond["mask"] = tile.crop_tensor(F.interpolate(planes, latent_size[::-1], mode="bilinear"))[:, 0]
    if cond.get("control") is not None:
        cond["control"] = crop_controlnet(cond["control"], tile)
    if references := cond.get("reference_latents"):
        encoded_count = len(encoding.latents) if (encoding := find_encoding(cond)) else 0
        appended = [
            tile.crop_tensor(latent) if get_latent_size(latent) == latent_size else latent
            for latent in references[encoded_count:]
        ]
        cond["reference_latents"] = [*references[:encoded_count], *appended]
    return cond
