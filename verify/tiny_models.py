"""diffusers pipeline directories with random weights, a few layers and a few heads.

Classes, tensor names, vocabulary, head sizes, RoPE axes, latent statistics and schedulers are the real ones.
"""

from pathlib import Path

import torch
import transformers

from ..core.variants import Variant
from ..models import ARCHITECTURES
from ..models.common.tiny import CHAT_TEMPLATE
from ..utils.dependencies import import_from_diffusers


def save_tiny_pipeline(variant: Variant, directory: Path, vocabulary: Path, heads: int = 3, depth: int = 2) -> Path:
    """Save a tiny pipeline to `directory`. `vocabulary` is the directory of the Qwen tokenizer that ComfyUI ships."""
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(vocabulary, chat_template=CHAT_TEMPLATE)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        components = ARCHITECTURES[variant.family].build_tiny_components(variant, tokenizer, heads, depth)
        for seed, name in enumerate(("transformer", "text_encoder", "vae")):
            randomize_weights(components[name], seed)
            torch.nn.Module.to(components[name], torch.bfloat16)
    import_from_diffusers(variant.pipeline)(**components).save_pretrained(directory)
    return directory


@torch.no_grad()
def randomize_weights(module: torch.nn.Module, seed: int) -> None:
    """Randomize `module`, preserving activation scale. No norm weight stays 1 and no bias 0, which could hide a bug."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        weight.copy_(scale_noise(name, torch.randn(weight.shape, generator=generator)))


def scale_noise(name: str, noise: torch.Tensor) -> torch.Tensor:
    """Turn standard normal `noise` into a plausible value for the parameter `name`."""
    if name.endswith(("embed_tokens.weight", "pad_token")):
        return noise
    if noise.squeeze().ndim > 1:
        scale = 8 if "add_v_proj" in name else 1  # otherwise Qwen's few text tokens barely affect the image
        return scale * noise * noise[0].numel() ** -0.5
    return 0.1 * noise + (not name.endswith(("bias", "text_norm.weight")))
