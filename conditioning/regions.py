"""Regional prompts. A region's prompt is encoded at sampling time, when the size is known."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher

from ..core.geometry import LatentGeometry
from ..core.masks import read_mask
from ..utils.messages import log_info
from .prompt import Conditioning, Prompt, find_encoding

REGIONS_KEY = "plumbline_regions"  # in a conditioning
MAX_REGIONS = 8

RegionalLoraPatcher = Callable[[ModelPatcher, int], ModelPatcher]  # adds a LoRA's patches under an owner ID


@dataclass(frozen=True, eq=False)
class Region:
    prompt: Prompt
    mask: torch.Tensor  # (H, W), of any size
    strength: float
    lora: RegionalLoraPatcher | None

    def compute_token_mask(self, geometry: LatentGeometry, frame_count: int) -> torch.Tensor:
        """Return the fraction of each target token that the mask covers."""
        root, family = geometry.root, geometry.family
        # Resize to the latent pixels that the output covers, then pad like an image.
        covered = root.output_size.divide_ceil(family.vae_scale)
        latent_mask = F.adaptive_avg_pool2d(self.mask[None], (covered.height, covered.width))
        padded = root.padded_size.divide_ceil(family.vae_scale)
        latent_mask = F.pad(
            latent_mask, (0, padded.width - covered.width, 0, padded.height - covered.height), mode="replicate"
        )
        tile_mask = geometry.crop_tensor(latent_mask)[:, : geometry.latent_size.height, : geometry.latent_size.width]
        return F.avg_pool2d(tile_mask, family.patch_size, ceil_mode=True).flatten().repeat(frame_count)


def attach_region(
    conditioning: Conditioning,
    text: str,
    mask: torch.Tensor,
    strength: float = 1,
    lora: RegionalLoraPatcher | None = None,
) -> Conditioning:
    if (encoding := next(filter(None, (find_encoding(extras) for _, extras in conditioning)), None)) is None:
        raise ValueError(
            "Plumbline Region needs the text encoder of its prompt. Connect positive from Plumbline Encode."
        )
    prompt = replace(encoding.prompt, text=text)
    prompt.validate_text()
    if len(masks := read_mask(mask, prompt.initial_geometry.root.output_size)) > 1:
        raise ValueError(f"A region takes one mask, and this is a batch of {len(masks)}. Chain a Region for each.")
    if any(len(extras.get(REGIONS_KEY, ())) >= MAX_REGIONS for _, extras in conditioning):
        raise ValueError(f"An image may have {MAX_REGIONS} regions at most. Merge the masks of similar regions.")
    if strength == 0:
        log_info("strength is 0, so the region is off.")
        return conditioning
    log_info(f"The region covers {masks.mean():.0%} of the image.")
    region = Region(prompt, masks[0], strength, lora)
    return [[states, extras | {REGIONS_KEY: (*extras.get(REGIONS_KEY, ()), region)}] for states, extras in conditioning]
