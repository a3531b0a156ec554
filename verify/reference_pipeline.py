"""The official diffusers pipelines, which generate all reference images at test time."""

import inspect
import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

from ..core.sizes import Size
from ..utils.dependencies import import_from_diffusers

_IMAGE_PAD_TOKEN_ID = 151655
_MEGAPIXEL = 1024**2


@dataclass(frozen=True)
class ImageJob:
    prompt: str = "a red fox in the snow"
    negative_prompt: str = ""
    size: Size = Size(96, 64)  # noqa: RUF009
    steps: int = 3
    cfg: float = 1  # the true CFG scale
    seed: int = 0
    batch_size: int = 1
    references: Sequence[Image.Image] = ()
    reference_area: int | None = None  # the official pipelines use one megapixel; None is the output's area


def load_reference_pipeline(directory: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Load a pipeline using only diffusers' classes and safetensors files, so that no code in `directory` runs."""
    pipeline_class = import_from_diffusers(json.loads((directory / "model_index.json").read_bytes())["_class_name"])
    pipeline = pipeline_class.from_pretrained(directory, dtype=dtype, use_safetensors=True, local_files_only=True)
    pipeline.set_progress_bar_config(disable=True)
    if "Edit" in pipeline_class.__name__:
        pipeline.text_encoder.register_forward_pre_hook(_mark_vision_tokens, with_kwargs=True)
    return pipeline


def _mark_vision_tokens(
    _: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Add `mm_token_type_ids`, which the Edit pipelines omit.

    Without it, transformers 5 gives image tokens 1-D RoPE positions, unlike in training.
    """
    return args, {"mm_token_type_ids": (kwargs["input_ids"] == _IMAGE_PAD_TOKEN_ID).int()} | kwargs


def generate_reference_image(pipeline: Any, job: ImageJob, **pipeline_kwargs: Any) -> torch.Tensor:
    """Run `job` through `pipeline`, and return (batch, height, width, channels) images in [0, 1]."""
    parameters, area = inspect.signature(pipeline.__call__).parameters, job.reference_area or job.size.area
    arguments: dict[str, Any] = {
        "prompt": job.prompt,
        "width": job.size.width,
        "height": job.size.height,
        "num_inference_steps": job.steps,
        "num_images_per_prompt": job.batch_size,
        "generator": torch.Generator().manual_seed(job.seed),
        "output_type": "pt",
    }
    if "true_cfg_scale" in parameters:
        arguments |= {
            "true_cfg_scale": job.cfg,
            "negative_prompt": (job.negative_prompt or " ") if job.cfg > 1 else None,
        }
    else:
        arguments |= {"guidance_scale": job.cfg - 1, "negative_prompt": job.negative_prompt}
    if "layers" in parameters:  # Layered takes its size from `calculate_dimensions`, which is patched below
        arguments = {key: value for key, value in arguments.items() if key in parameters} | {"resolution": 1024}
    if job.references:
        arguments["image"] = list(job.references) if len(job.references) > 1 else job.references[0]
    with ExitStack() as stack:
        module = inspect.getmodule(type(pipeline))
        stack.enter_context(patch.object(module, "randn_tensor", _draw_fp32_noise))
        if calculate_dimensions := getattr(module, "calculate_dimensions", None):
            mock = stack.enter_context(patch.object(module, "calculate_dimensions"))
            mock.side_effect = lambda target_area, aspect: (
                job.size
                if "layers" in parameters
                else calculate_dimensions(area if target_area == _MEGAPIXEL else target_area, aspect)
            )
        images = pipeline(**arguments | pipeline_kwargs).images
    return (torch.cat(images) if "layers" in parameters else images).movedim(1, -1).float().cpu()


def generate_reference_latent(pipeline: Any, job: ImageJob) -> torch.Tensor:
    """Return the VAE decoder's (batch, channels, height, width) input, which is what ComfyUI's samplers return."""
    with patch.object(pipeline.vae, "decode", side_effect=_StopBeforeDecode) as decode, suppress(_StopBeforeDecode):
        generate_reference_image(pipeline, job)
    return decode.call_args.args[0].squeeze(2).float().cpu()


class _StopBeforeDecode(Exception):
    """Stops a pipeline before it decodes."""


def _draw_fp32_noise(
    shape: Sequence[int], generator: torch.Generator, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """Draw in fp32 and cast, so that runs in different dtypes start from the same noise."""
    return torch.randn(shape, generator=generator).to(device, dtype)


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative error in the L2 norm."""
    if actual.shape != expected.shape:
        raise ValueError(f"The image is {tuple(actual.shape)}, and {tuple(expected.shape)} was expected.")
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def compute_max_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the max absolute error over the max of `abs(expected)`. Unlike the L2 norm, it exposes one wrong token."""
    return float((actual - expected).abs().max() / expected.abs().max())


def generate_random_image(size: Size, seed: int = 0, mode: str = "RGB") -> Image.Image:
    """Return low-frequency noise plus white noise, which is sensitive to both translation and the resampling filter."""
    generator = torch.Generator().manual_seed(seed)
    low_frequency = torch.nn.functional.interpolate(
        torch.rand(1, len(mode), 5, 5, generator=generator), size[::-1], mode="bicubic"
    )
    pixels = 0.8 * low_frequency[0] + 0.2 * torch.rand(low_frequency[0].shape, generator=generator)
    return Image.fromarray(pixels.clamp(0, 1).mul(255).byte().movedim(0, -1).numpy())
