"""Loading of an autoencoder checkpoint as a VAE and its latent format."""

from pathlib import Path

import comfy.sd
import torch
from comfy.latent_formats import LatentFormat
from comfy.model_patcher import ModelPatcher

from ..comfy_compat.models import set_reload_function
from ..core.variants import Family
from ..models import ARCHITECTURES
from ..utils.checkpoint import Checkpoint
from .checkpoint import read_checkpoint
from .detection.components import VAE, require_component, suggest_compatible_files
from .split import extract_component


def load_vae(
    path: Path, family: Family, dtype: torch.dtype | None, file: Checkpoint | None = None
) -> tuple[comfy.sd.VAE, LatentFormat]:
    checkpoint = extract_component(file or read_checkpoint(path), VAE)
    with suggest_compatible_files(lambda other: require_component(extract_component(other, VAE), VAE, family), "vae"):
        require_component(checkpoint, VAE, family)
    vae, latent_format = ARCHITECTURES[family].load_vae(checkpoint, dtype)
    set_reload_function(vae.patcher, _load_patcher, path, family, dtype)
    return vae, latent_format


def _load_patcher(path: Path, family: Family, dtype: torch.dtype | None, **_: object) -> ModelPatcher:
    return load_vae(path, family, dtype)[0].patcher
