"""Model descriptions. A family is an architecture, and a variant is one released model of that architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import prompts
from .guidance import CFGRule
from .nag import NagConfig
from .sigmas import Schedule
from .sizes import Placement, Size, fit_area

MAX_REFERENCES = 16
MAX_DISTILLED_STEPS = 16
MAX_LAYERS = 32


@dataclass(frozen=True, eq=False)
class Family:
    """The properties of an architecture. A family that differs from these defaults overrides them in a subclass."""

    name: str
    encoder: prompts.TextEncoderConfig
    channels: int = 16
    vae_scale: int = 8  # pixels per latent pixel side
    patch_size: int = 2  # latent pixels per token side
    size_multiple: int = 16  # sampled sizes are multiples of this many pixels
    image_mode: str = "RGB"  # the Pillow mode of the VAE's input and output
    cfg_rule: CFGRule = field(default_factory=CFGRule)
    nag: NagConfig = field(default_factory=NagConfig)
    reused_noise_effect: str | None = None  # if set, an edit never starts from the noise that generated its reference
    supports_joint_targets: bool = False  # it also samples a (B, C, targets, H, W) latent of several images
    # Mappings between diffusers' layer names, which LoRAs use, and the names in `diffusion_model`.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # a fused layer, and its layers in output order
    aliases: Mapping[str, str] = field(default_factory=dict)  # a regular expression, and its replacement

    def get_latent_shape(self, latent_size: Size, batch_size: int = 1, frame_count: int = 1) -> tuple[int, ...]:
        return batch_size, self.channels, latent_size.height, latent_size.width

    @property
    def latent_ndim(self) -> int:
        return len(self.get_latent_shape(Size(1, 1)))

    def accepts_latent(self, samples: Tensor) -> bool:
        """Return True if `samples` has the channels and axes that the family samples."""
        has_target_axis = self.supports_joint_targets and samples.ndim == self.latent_ndim + 1
        return samples.shape[1] == self.channels and (samples.ndim == self.latent_ndim or has_target_axis)

    def resolve_reference_size(self, choice: str) -> str:
        """Return the effective value of the reference_size input `choice`."""
        return choice

    def get_noise_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which the official pipeline generates noise."""
        return compute_dtype

    def arrange_noise(self, noise: Tensor) -> Tensor:
        """Reorder `noise` from the official pipeline's generation order to the latent's layout."""
        return noise

    def select_output_frames(self, samples: Tensor, frame_count: int) -> Tensor:
        return samples


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    family: Family
    pipeline: str  # its class in diffusers
    hub_ids: tuple[str, ...]
    template: prompts.PromptTemplate
    schedule: Schedule
    marker: str | None = None  # the key of an empty tensor that identifies the variant in ComfyUI's files
    default_side: int = 1024
    max_references: int = 0
    trained_references: int = 10
    vision_side: int | None = None  # None if the vision tower receives the same image as the VAE
    reference_method: str = "index"  # ComfyUI's name for the references' RoPE positions and timestep

    def get_frame_count(self, layers: int, prompt: str, starts_from_image: bool) -> int:
        """Return the latent's frame count. Raise ValueError for inputs that the variant does not support."""
        if layers:
            raise ValueError(f"{self.name} makes no layers. Set layers to 0, or load Qwen-Image-Layered.")
        return 1

    def get_vision_placement(self, size: Size, vae_placement: Placement) -> Placement | None:
        """Return the placement of a reference of `size` for the vision tower, or None if only the VAE receives it."""
        if self.vision_side is None:
            return vae_placement
        return Placement(resized := fit_area(size, self.vision_side**2), resized)

    @property
    def is_distilled(self) -> bool:
        return (self.schedule.steps or 0) <= MAX_DISTILLED_STEPS


@dataclass(frozen=True)
class SamplingConfig:
    """The variant and schedules of a loaded model, which are attached to its MODEL."""

    variant: Variant
    official: Schedule  # from the pipeline directory if it has one, else the variant's
    distilled: Schedule | None = None  # from a distilled LoRA or merge
    loras: tuple[str, ...] = ()  # the names that Plumbline Load LoRA applied, in order, as in its dropdown

    def __str__(self) -> str:
        if not (schedule := self.distilled):
            return self.variant.name
        return f"{self.variant.name}, {schedule.name}" + (f" in {schedule.steps} steps" if schedule.steps else "")
