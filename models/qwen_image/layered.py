"""Qwen-Image-Layered: Qwen-Image's transformer over several frames, with an RGBA VAE."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...comfy_compat.models import ComfyModelConfig
from ...core.file_names import Confidence, Evidence, NameRule
from ...core.prompts import QWEN25_VL
from ...core.sigmas import QWEN_SCHEDULER, Schedule
from ...core.sizes import Placement, Size
from ...core.variants import Variant
from ...utils.checkpoint import Checkpoint
from ...utils.messages import log_warning
from .architecture import QwenImage
from .variants import TEXT_TO_IMAGE, VideoVaeFamily

_DEFAULT_LAYER_COUNT = 4  # the official default


class _LayeredFamily(VideoVaeFamily):
    """Frame 0 of a latent is the composite image, and the following frames are its layers."""

    def resolve_reference_size(self, choice: str) -> str:
        return "match_sampler" if choice == "official" else choice  # the pipeline uses the output size

    def arrange_noise(self, noise: Tensor) -> Tensor:
        return noise.reshape_as(noise.transpose(1, 2)).transpose(1, 2).contiguous()  # frames before channels

    def select_output_frames(self, samples: Tensor, frame_count: int) -> Tensor:
        """Drop the composite frame, unless a node has already removed frames, as the built-in workflow does."""
        return samples[:, :, 1:] if samples.shape[2] == frame_count > 1 else samples


class _LayeredVariant(Variant):
    def get_frame_count(self, layers: int, prompt: str, starts_from_image: bool) -> int:
        if starts_from_image:
            raise ValueError(f"{self.name} takes no init_image or mask. Connect the source image to image1.")
        return self._count_output_frames(layers, prompt)

    def _count_output_frames(self, layers: int, prompt: str) -> int:
        if not prompt.strip():
            log_warning(
                "The official pipeline would caption the image, and Plumbline does not. Describe it in the prompt."
            )
        return 1 + (layers or _DEFAULT_LAYER_COUNT)

    def get_vision_placement(self, size: Size, vae_placement: Placement) -> None:
        """Return None: the reference goes to the VAE only, not to the vision tower."""


class _LayeredControlVariant(_LayeredVariant):
    """Generates a single frame: the layer that the prompt describes."""

    def _count_output_frames(self, layers: int, prompt: str) -> int:
        if layers > 1:
            raise ValueError(f"{self.name} generates only the layer that the prompt describes. Set layers to 0.")
        return 1


FAMILY = _LayeredFamily("Qwen-Image-Layered", QWEN25_VL, image_mode="RGBA")

VARIANTS = (
    _LayeredVariant(
        "qwen-image-layered",
        FAMILY,
        "QwenImageLayeredPipeline",
        ("Qwen/Qwen-Image-Layered",),
        TEXT_TO_IMAGE,
        Schedule("official", {"use_dynamic_shifting": True, "time_shift_type": "linear"}, 50, cfg=4, mu_tokens=256),
        default_side=640,
        max_references=1,
        reference_method="negative_index",
    ),
    _LayeredControlVariant(  # as Qwen-Image-Layered-Control.py in modelscope/DiffSynth-Studio runs it
        "qwen-image-layered-control",
        FAMILY,
        "QwenImageLayeredPipeline",
        (),
        TEXT_TO_IMAGE,
        Schedule("official", QWEN_SCHEDULER, steps=30, cfg=4),
        max_references=1,
        reference_method="negative_index",
    ),
)


class QwenImageLayered(QwenImage):
    family, variants, controlnet_classes, default_variant = FAMILY, VARIANTS, (), "qwen-image-layered"
    file_name_rules = (
        NameRule(r"layer(ed)? ?control", variants=("qwen-image-layered-control",)),
        *QwenImage.file_name_rules,
    )
    supported_patches = QwenImage.supported_patches - {"control"}

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"img_mod\.1\.") and checkpoint.has_key_matching("addition_t_embedding")

    def matches_unet_config(self, unet_config: dict[str, Any]) -> bool:
        return unet_config.get("image_model") == "qwen_image" and bool(unet_config.get("use_additional_t_cond"))

    def find_variant_evidence(self, checkpoint: Checkpoint) -> Iterator[Evidence]:
        """Add a hint for the official variant, since only the file name identifies the Layered-Control fine-tune."""
        yield from super().find_variant_evidence(checkpoint)
        yield Evidence(Confidence.HINT, frozenset([self.default_variant]), "its tensors")

    def build_config(self, checkpoint: Checkpoint, variant: Variant) -> ComfyModelConfig:
        config = super().build_config(checkpoint, variant)
        config.unet_config["use_additional_t_cond"] = True
        return config
