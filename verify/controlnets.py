"""Tiny ControlNets and their reference images.

diffusers has pipelines for InstantX and for Z-Image. For the other two, the formula of their authors' code
(aigc-apps/VideoX-Fun) is implemented here with hooks on diffusers' blocks.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import Tensor, nn

from ..conditioning.images import to_image_tensor
from ..core.sizes import Size
from ..utils.dependencies import import_from_diffusers
from .reference_pipeline import ImageJob, generate_random_image, generate_reference_image
from .tiny_models import randomize_weights

# The variant that each kind is checked on.
CONTROLNET_VARIANTS = {
    "InstantX Union": "qwen-image",
    "InstantX Inpainting": "qwen-image",
    "Qwen-Image Fun": "qwen-image",
    "2.1 Fun": "qwen-image-2.1",
    "Z-Image Fun 1": "z-image",
    "Z-Image Fun 2.0": "z-image",
    "Z-Image Fun 2.1": "z-image",
}
_REFINERS = {"1": None, "2.0": "control_layers", "2.1": "control_noise_refiner"}


@dataclass(frozen=True)
class ControlNetInputs:
    image: Image.Image | None = None
    inpaint_image: Image.Image | None = None
    mask: Image.Image | None = None
    strength: float = 0.8

    def to_node_inputs(self) -> dict[str, Any]:
        """Return the fields as inputs of Plumbline ControlNet."""
        return {
            name: to_image_tensor(value) if isinstance(value, Image.Image) else value
            for name, value in vars(self).items()
        }


def build_controlnet_inputs(kind: str) -> ControlNetInputs:
    """Return every input that a `kind` ControlNet accepts. The mask's edge is not aligned to latent pixels."""
    image, inpaint_image = generate_random_image(Size(150, 100), 1), generate_random_image(Size(130, 90), 2)
    mask = Image.new("L", inpaint_image.size)
    ImageDraw.Draw(mask).ellipse((26, 22, 104, 87), fill=255)
    if kind in ("InstantX Union", "Z-Image Fun 1"):
        return ControlNetInputs(image)
    return ControlNetInputs(None if kind == "InstantX Inpainting" else image, inpaint_image, mask)


def build_tiny_controlnet(kind: str, transformer: Any, depth: int = 2, seed: int = 7) -> nn.Module:
    """Return a ControlNet for the diffusers `transformer`, with random weights that bf16 represents exactly."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        controlnet = build_controlnet_module(kind, transformer, depth)
        randomize_weights(controlnet, seed)
        return nn.Module.to(nn.Module.to(controlnet, torch.bfloat16), torch.float32).requires_grad_(False)


def build_controlnet_module(kind: str, transformer: Any, depth: int) -> nn.Module:
    config = transformer.config
    if kind.startswith("InstantX"):
        sizes = {name: config[name] for name in ("num_attention_heads", "joint_attention_dim")}
        extra_channels = 4 * kind.endswith("Inpainting")
        return import_from_diffusers("QwenImageControlNetModel")(
            num_layers=depth, extra_condition_channels=extra_channels, **sizes
        )
    if kind.startswith("Z-Image"):
        refiner = _REFINERS[kind.split()[-1]]
        return import_from_diffusers("ZImageControlNetModel")(
            control_layers_places=list(range(0, config.n_layers, config.n_layers // depth)),
            control_refiner_layers_places=[0, 1],
            control_in_dim=33 if refiner else 16,
            add_control_noise_refiner=refiner,
            **{name: config[name] for name in ("dim", "n_heads", "n_kv_heads")},
        )
    width = transformer.img_in.out_features
    blocks = nn.ModuleList(copy.deepcopy(transformer.transformer_blocks[0]) for _ in range(depth))
    blocks[0].before_proj = nn.Linear(width, width)
    for block in blocks:
        block.after_proj = nn.Linear(width, width)
    return nn.ModuleDict({"control_img_in": nn.Linear(129 if "2.1" in kind else 132, width), "control_blocks": blocks})


def save_controlnet(controlnet: nn.Module, path: Path) -> Path:
    """Save with the released files' keys, omitting the layers that Z-Image's pipeline shares from its transformer."""
    tensors = {
        key: t
        for key, t in controlnet.state_dict().items()
        if key.startswith("control") or hasattr(controlnet, "txt_in")
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, path)
    return path


def generate_controlnet_reference(
    pipeline: Any, job: ImageJob, *controls: tuple[nn.Module, ControlNetInputs], **pipeline_kwargs: Any
) -> Tensor:
    """Run `generate_reference_image` with `controls`. Only the Qwen Fun ControlNets can be stacked."""
    (controlnet, control_inputs), components = controls[0], pipeline.components
    if isinstance(controlnet, nn.ModuleDict):
        with ExitStack() as stack:
            for controlnet, control_inputs in controls:
                stack.enter_context(
                    _apply_fun_controlnet(
                        pipeline, controlnet, _encode_fun_hint(pipeline, control_inputs, job), control_inputs.strength
                    )
                )
            uncached = {"use_kv_cache": False} if "21" in type(pipeline).__name__ else {}  # as in the authors' pipeline
            return generate_reference_image(pipeline, job, **uncached | pipeline_kwargs)
    name = type(pipeline).__name__.replace("Pipeline", f"ControlNet{'Inpaint' if control_inputs.mask else ''}Pipeline")
    controlnet_pipeline = import_from_diffusers(name)(**components, controlnet=controlnet)
    controlnet_pipeline.set_progress_bar_config(disable=True)
    pipeline_kwargs = {
        "control_image": control_inputs.image,
        "controlnet_conditioning_scale": control_inputs.strength,
    } | pipeline_kwargs
    if name.startswith("Z"):
        inpainting = (
            {"image": control_inputs.inpaint_image, "mask_image": control_inputs.mask} if control_inputs.mask else {}
        )
        with _inject_refiner_residuals(controlnet_pipeline):
            return generate_reference_image(controlnet_pipeline, job, **inpainting | pipeline_kwargs)
    inpainting = (
        {"control_image": control_inputs.inpaint_image, "control_mask": control_inputs.mask}
        if control_inputs.mask
        else {}
    )
    posterior = import_module("diffusers.models.autoencoders.vae").DiagonalGaussianDistribution
    with patch.object(posterior, "sample", lambda self, *_: self.mode()):  # only these two pipelines sample it
        return generate_reference_image(controlnet_pipeline, job, **pipeline_kwargs | inpainting)


@contextmanager
def _inject_refiner_residuals(pipeline: Any) -> Iterator[None]:
    """Add the refiner residuals to the transformer's tokens, as the authors do. diffusers adds them only to a copy."""
    hidden_states: list[Tensor] = []
    with (
        pipeline.controlnet.control_layers[0].register_forward_pre_hook(lambda _, args: hidden_states.append(args[1])),
        pipeline.transformer.layers[0].register_forward_pre_hook(lambda _, args: (hidden_states[-1], *args[1:])),
    ):
        yield


def _encode_fun_hint(pipeline: Any, control_inputs: ControlNetInputs, job: ImageJob) -> Tensor:
    """Return hint tokens with the channels: control image latent, mask (1 where preserved), masked image latent."""
    vae, vae_scale = pipeline.vae, pipeline.vae_scale_factor
    mean, std = (torch.tensor(vae.config[name]).view(1, -1, 1, 1) for name in ("latents_mean", "latents_std"))

    def to_pixels(image: Image.Image) -> Tensor:
        resized = np.array(image.convert("RGB").resize(job.size, Image.Resampling.LANCZOS))
        return torch.from_numpy(resized).movedim(-1, 0)[None] / 127.5 - 1

    def encode_image(image: Image.Image | None, keep_mask: Tensor | int = 1) -> Tensor:
        if image is None:
            return torch.zeros(1, mean.shape[1], job.size.height // vae_scale, job.size.width // vae_scale)
        opaque = F.pad(to_pixels(image) * keep_mask, (0, 0, 0, 0, 0, vae_scale == 16), value=1)
        encoded = vae.encode(opaque[:, :, None].to(vae.device, vae.dtype)).latent_dist.mode()
        return (encoded[:, :, 0].cpu() - mean) / std

    keep_mask = (to_pixels(control_inputs.mask or Image.new("L", job.size, 255))[:, :1] < 0).float()
    hint = torch.cat(
        [
            encode_image(control_inputs.image),
            F.interpolate(keep_mask, scale_factor=1 / vae_scale),
            encode_image(control_inputs.inpaint_image, keep_mask),
        ],
        1,
    )
    return F.pixel_unshuffle(hint, 16 // vae_scale).flatten(2).mT.to(vae.device, vae.dtype)


@contextmanager
def _apply_fun_controlnet(pipeline: Any, controlnet: Any, hint: Tensor, strength: float) -> Iterator[None]:
    """Apply a Fun ControlNet through hooks on `pipeline.transformer`.

    c = before_proj(embedded hint) + x. Then c = block(c), and after_proj(c) is added after every nth model block.
    """
    blocks, residuals = pipeline.transformer.transformer_blocks, {}

    def run_controlnet(_: object, __: object, block_kwargs: dict[str, Any]) -> None:
        block_kwargs, x = dict(block_kwargs), block_kwargs["hidden_states"]
        # Pad with zeros for 2.1's prefix tokens.
        embedded = F.pad(controlnet.control_img_in(hint), (0, 0, x.shape[1] - hint.shape[1], 0))
        c = controlnet.control_blocks[0].before_proj(embedded) + x
        for target_block, block in zip(
            blocks[:: len(blocks) // len(controlnet.control_blocks)], controlnet.control_blocks, strict=True
        ):
            c = block(**block_kwargs | {"hidden_states": c})
            if isinstance(c, tuple):
                block_kwargs["encoder_hidden_states"], c = c
            residuals[target_block] = strength * block.after_proj(c)

    def add_residual(block: nn.Module, _: object, out: Any) -> Any:
        residual = residuals.get(block, 0)
        return (out[0], out[1] + residual) if isinstance(out, tuple) else out + residual

    with ExitStack() as stack:
        stack.enter_context(blocks[0].register_forward_pre_hook(run_controlnet, with_kwargs=True))
        for block in blocks:
            stack.enter_context(block.register_forward_hook(add_residual))
        yield
