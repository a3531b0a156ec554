"""Loading of a pipeline's transformer, text encoder and VAE."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ..comfy_compat.models import get_diffusion_model, get_precision
from ..core.variants import SamplingConfig
from ..model_patches.attach import attach_sampling_config
from ..models import ARCHITECTURES
from ..utils.checkpoint import Checkpoint
from ..utils.messages import log_info
from .precision import choose_text_dtype, get_dtype_name
from .saving import install_save_hook
from .text_encoder import load_clip
from .transformer import load_transformer
from .vae import load_vae


class PipelineComponents(NamedTuple):
    model: ModelPatcher
    clip: CLIP
    vae: VAE


class ComponentFile(NamedTuple):
    path: Path  # ComfyUI and the workers reload the component from this path
    file: Checkpoint


def load_components(
    sampling_config: SamplingConfig, sources: Sequence[ComponentFile], dtype: str, text_dtype: str
) -> PipelineComponents:
    variant, (transformer, encoder, autoencoder) = sampling_config.variant, sources
    vae_dtype = torch.float32 if dtype == "fp32" else None
    vae, latent_format = load_vae(autoencoder.path, variant.family, vae_dtype, autoencoder.file)
    model = load_transformer(transformer.path, variant, dtype, latent_format, file=transformer.file)
    install_save_hook(model)
    compute_dtype = get_precision(model).compute
    text_compute_dtype = choose_text_dtype(text_dtype, compute_dtype)
    width = ARCHITECTURES[variant.family].get_text_width(get_diffusion_model(model))
    clip = load_clip(encoder.path, variant, width, text_compute_dtype, file=encoder.file)
    log_info(f"{sampling_config}, {get_dtype_name(compute_dtype)}, text in {get_dtype_name(text_compute_dtype)}")
    return PipelineComponents(attach_sampling_config(model, sampling_config), clip, vae)
