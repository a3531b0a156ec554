"""The benchmark harness: it starts ComfyUI, builds models and conditioning, samples, and prints tables.

Import it before any module of ComfyUI or of the pack.
"""

import platform
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "scripts"), str(ROOT / "tests")]
import environment

environment.enter_environment()

import diffusers
import torch
import transformers
from torch import Tensor

from comfyui_plumbline.comfy_compat.startup import initialize_comfyui

initialize_comfyui(use_pytorch_cross_attention=True, bf16_unet=True, bf16_vae=True)

import comfy.samplers
import comfy.utils
from comfy.model_patcher import ModelPatcher

from comfyui_plumbline.conditioning.prompt import PromptRecord
from comfyui_plumbline.conditioning.regions import REGIONS_KEY, Region
from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.loading.regional_lora import RegionalLoraFile
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.verify.tiny_models import randomize_weights

OUTPUT_DIRECTORY = ROOT / "output" / "benchmarks"
HAS_GPU = torch.cuda.is_available()
NARROW_TEXT_WIDTH = 256  # of the transformers that `save_random_transformer` writes

Conditioning = list[list[Any]]  # ComfyUI's format: pairs of text states and extras

comfy.utils.PROGRESS_BAR_ENABLED = False
for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.set_verbosity_error()


def load_model(path: Path, variant_name: str, dtype: str, **loader_options: Any) -> ModelPatcher:
    variant = VARIANTS[variant_name]
    return attach_sampling_config(
        load_transformer(path, variant, dtype, **loader_options), SamplingConfig(variant, variant.schedule)
    )


def save_random_transformer(variant_name: str, head_count: int, depth: int) -> Path:
    """Return a diffusers directory with random weights, cached across runs. Z-Image's `depth` includes a refiner."""
    directory = OUTPUT_DIRECTORY / f"{variant_name}-{head_count}x{depth}"
    if (directory / "config.json").exists():
        return directory
    qwen_config = {"num_layers": depth, "num_attention_heads": head_count}
    with torch.device("meta"):
        if "z-image" in variant_name:
            config = {"dim": 128 * head_count, "n_heads": head_count, "n_kv_heads": head_count, "n_layers": depth - 1}
            module = diffusers.ZImageTransformer2DModel(**config, n_refiner_layers=1, cap_feat_dim=NARROW_TEXT_WIDTH)
        elif "2.1" in variant_name:
            module = diffusers.QwenImage21Transformer2DModel(**qwen_config, context_in_dim=NARROW_TEXT_WIDTH)
        else:
            module = diffusers.QwenImageTransformer2DModel(**qwen_config, joint_attention_dim=NARROW_TEXT_WIDTH)
    randomize_weights(torch.nn.Module.to(module, torch.bfloat16).to_empty(device="cpu"), 0)
    module.save_pretrained(directory, max_shard_size="100GB")
    return directory


def add_prompt_weights(conditioning: Conditioning, token_weights: Tensor, *reference_weights: float) -> Conditioning:
    ((states, extras),) = conditioning
    image_weights = torch.tensor(reference_weights) if reference_weights else None
    return [[states, extras | PromptRecord(weights=token_weights, reference_weights=image_weights).to_options()]]


def add_region(
    conditioning: Conditioning, region_prompt: Conditioning, mask: Tensor, strength: float = 1, lora: Path | None = None
) -> Conditioning:
    """Append a region whose prompt is already encoded, so that no text encoder is needed."""
    ((states, extras),), ((region_states, region_extras),) = conditioning, region_prompt
    encoding = SimpleNamespace(extras=lambda: region_extras, embedding=SimpleNamespace(states=region_states))
    region = Region(SimpleNamespace(encode=lambda _: [encoding]), mask, strength, lora and RegionalLoraFile(lora, 1))
    return [[states, extras | {REGIONS_KEY: (*extras.get(REGIONS_KEY, ()), region)}]]


def sample_euler(
    model: ModelPatcher,
    positive: Conditioning,
    negative: Conditioning,
    noise: Tensor,
    sigmas: Tensor,
    cfg: float = 1,
    callback: Callable[..., None] | None = None,
) -> Tensor:
    """Sample from an empty latent through ComfyUI's own guider. `callback` runs after each step."""
    guider, sampler = comfy.samplers.CFGGuider(model), comfy.samplers.sampler_object("euler")
    guider.set_conds(positive, negative)
    guider.set_cfg(cfg)
    return guider.sample(noise, torch.zeros_like(noise), sampler, sigmas, callback=callback, disable_pbar=True, seed=0)


def format_median(values: Sequence[float]) -> str:
    """Format the median of `values`, and half their range as a percentage of it."""
    median = statistics.median(values)
    return f"{median:#.3g}" + f" ±{(max(values) - min(values)) / 2 / median:.0%}" * (len(values) > 1)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*columns: str) -> None:
    """Print the hardware and library versions, and then the header of a Markdown table."""
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    processor = cpu_info.partition("model name\t: ")[2].partition("\n")[0] or platform.machine()
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"{processor}, {torch.get_num_threads()} threads"
    print(f"\n{hardware}; torch {torch.__version__}, diffusers {diffusers.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
