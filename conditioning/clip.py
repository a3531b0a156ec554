"""The tokenizer and text encoder of Plumbline's CLIP, which give built-in encode nodes the official embedding too."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ..cache.keys import get_loaded_encoder_key
from ..comfy_compat.types import Cond
from ..core import prompts
from ..core.sizes import Placement
from ..core.variants import Variant
from ..models import VARIANTS
from ..models.common.text_encoders import ClipModel, find_clip_model
from .encoders import TextEncoderContext
from .images import SourceImage
from .prompt import build_embedding_extras
from .tokenizer import tokenize_prompt

_REQUEST_KEY = "plumbline"  # in the dictionary that `tokenize_with_weights` returns
_BUILTIN_IMAGE_PREFIX = re.compile(rf"^(Picture \d+: {re.escape(prompts.VISION_PLACEHOLDER)})+")


class Tokenizer:
    def __init__(self, variant: Variant, **_: object) -> None:
        self.variant = variant

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return no tensors to the save nodes, because the vocabulary ships with ComfyUI."""
        return {}

    def tokenize_with_weights(
        self,
        text: str,
        return_word_ids: bool = False,
        images: Sequence[torch.Tensor] = (),
        llama_template: str | None = None,
        keep_vision: bool = False,
        **_: object,
    ) -> dict[str, Any]:
        """Tokenize `text`. With `keep_vision` there are no reference latents, so the embedding keeps vision tokens."""
        variant = self.variant
        family_templates = (other.template for other in VARIANTS.values() if other.family is variant.family)
        numbered_templates = {
            "{}".join(template.get_prefix_and_suffix(0)): template
            for template in family_templates
            if template.image_placeholder.startswith("Picture")
        }
        if llama_template in numbered_templates:  # TextEncodeQwenImageEditPlus
            variant = replace(variant, template=numbered_templates[llama_template])
            text = _BUILTIN_IMAGE_PREFIX.sub("", text)
        elif llama_template is not None or (images and not variant.template.image_placeholder):
            raise ValueError(
                f"This node uses a prompt template that {variant.name} was not trained on. Use Plumbline Encode, "
                "or connect a CLIP from the built-in Load CLIP."
            )
        runs = tokenize_prompt(variant.template, text, len(images))
        token_weights = [[(token, 1.0) for run in runs for token in run]]
        return {
            variant.family.encoder.comfyui_name: token_weights,
            _REQUEST_KEY: (variant, text, runs, images, keep_vision),
        }


class TextEncoder(ClipModel):
    def __init__(
        self, variant: Variant, build: Callable[..., torch.nn.Module], compute_dtype: torch.dtype, **arguments: Any
    ) -> None:
        super().__init__(variant.family.encoder, build, **arguments)
        self.compute_dtype = compute_dtype

    def encode_token_weights(self, tokens: dict[str, Any]) -> tuple[torch.Tensor, None, Cond]:
        variant, text, runs, images, keep_vision = tokens[_REQUEST_KEY]
        encoder = replace(variant.family.encoder, has_image_slots=False) if keep_vision else variant.family.encoder
        wrapper = find_clip_model(self, encoder)
        if wrapper.layer != "last":
            raise ValueError(f"{variant.name} reads a fixed layer of its encoder. Remove CLIP Set Last Layer.")
        source_images = [SourceImage(image[0]) for image in images]
        resized_images = [
            source_image.resize_lazily(Placement(source_image.size, source_image.size))
            for source_image in source_images
        ]
        model_key, device = get_loaded_encoder_key(self), wrapper.execution_device
        context = TextEncoderContext(
            wrapper.transformer, encoder, model_key, device, self.compute_dtype, runs[:-1], resized_images
        )
        embedding = context.embed_tokens(runs[-1], variant.template.drop_count)
        return embedding.states, None, build_embedding_extras(embedding, variant, text)

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "Plumbline's CLIP only encodes prompts, and has not loaded the layers that generate text. "
            "For this node, load the same file with the built-in Load CLIP."
        )
