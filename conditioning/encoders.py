"""Text encoder and VAE calls, cached by content. They accept both Plumbline's and built-in CLIP and VAE objects."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from comfy import model_management
from comfy.sd import CLIP, VAE

from ..cache.keys import get_clip_key, get_vae_key
from ..cache.store import RESULT_CACHE, CacheNamespace
from ..core.prompts import TextEncoderConfig
from ..core.variants import MAX_REFERENCES, Family, Variant
from ..models.common.text_encoders import find_clip_model
from .images import ResizedImage, convert_mode, to_image_tensor
from .text_encoder import (
    EncodedSegment,
    PromptEmbedding,
    VisionTokens,
    concat_segments,
    encode_segment,
    encode_vision_tokens,
)
from .tokenizer import TokenRuns, tokenize_prompt

EMBEDDING_CACHE = CacheNamespace("embeddings", 32)
LATENT_CACHE = CacheNamespace("latents", 32)
VISION_TOKEN_CACHE = CacheNamespace("vision tokens", 2 * MAX_REFERENCES)  # per image, independent of its position
SEGMENT_CACHE = CacheNamespace("encoder states", 2 * MAX_REFERENCES)  # per image and all that precedes it


def check_clip(clip: CLIP, family: Family) -> None:
    if find_clip_model(clip.cond_stage_model, family.encoder) is None:
        raise ValueError(
            f"{family.name} needs the {family.encoder.label} text encoder, and this CLIP has a different one. "
            "Connect the CLIP that was loaded with the model."
        )
    if clip.layer_idx is not None or clip.patcher.forced_hooks is not None:
        raise ValueError("Plumbline Encode applies neither CLIP Set Last Layer nor CLIP hooks. Remove that node.")


def check_vae(vae: VAE, family: Family) -> None:
    latent_layout = vae.latent_channels, 2 + vae.latent_dim
    if latent_layout != (family.channels, family.latent_ndim) or vae.output_channels != len(family.image_mode):
        raise ValueError(f"This VAE is not {family.name}'s. Connect the VAE that was loaded with the model.")


def embed_prompts(
    clip: CLIP, variant: Variant, prompts: Sequence[str], images: Sequence[ResizedImage]
) -> list[PromptEmbedding]:
    encoder, device = variant.family.encoder, clip.patcher.load_device
    network = find_clip_model(clip.cond_stage_model, encoder).transformer
    dtype = getattr(clip.cond_stage_model, "compute_dtype", torch.float32)
    tokens = [tokenize_prompt(variant.template, prompt, len(images)) for prompt in prompts]
    context = TextEncoderContext(
        network, encoder, get_clip_key(clip), device, dtype, tokens[0][:-1], images, cache(clip.load_model)
    )
    with model_management.cuda_device_context(device):
        return [context.embed_tokens(runs[-1], variant.template.drop_count) for runs in tokens]


@dataclass
class TextEncoderContext:
    """A text encoder and the images that precede the user's prompt. All prompts share the KV cache of this prefix."""

    network: Any
    encoder: TextEncoderConfig
    model_key: Hashable | None  # identifies the weights and their patches; None disables caching
    device: torch.device
    dtype: torch.dtype
    token_runs: TokenRuns  # the tokens before each image
    images: Sequence[ResizedImage]
    load_model: Callable[[], object] = lambda: None

    def embed_tokens(self, prompt_tokens: tuple[int, ...], drop_count: int) -> PromptEmbedding:
        def compute_embedding() -> PromptEmbedding:
            return concat_segments(
                [*self._image_segments, self._encode_segment(self._image_segments, prompt_tokens, None)],
                self.encoder,
                drop_count,
            )

        embedding = RESULT_CACHE.get_or_compute(
            EMBEDDING_CACHE,
            self.network,
            self._build_cache_key(self._get_prefix_key(len(self.images)), prompt_tokens, drop_count),
            compute_embedding,
        )
        return embedding._replace(states=embedding.states.clone())  # other nodes may change it in place

    @cached_property
    def _image_segments(self) -> list[EncodedSegment]:
        segments: list[EncodedSegment] = []
        for count, (tokens, image) in enumerate(zip(self.token_runs, self.images, strict=True), start=1):
            compute = partial(self._encode_segment, segments, tokens, image)
            segments.append(
                RESULT_CACHE.get_or_compute(
                    SEGMENT_CACHE, self.network, self._build_cache_key(self._get_prefix_key(count)), compute
                )
            )
        return segments

    def _encode_segment(
        self, previous_segments: Sequence[EncodedSegment], tokens: Sequence[int], image: ResizedImage | None
    ) -> EncodedSegment:
        self.load_model()
        network, encoder, device, vision_tokens = self.network, self.encoder, self.device, None
        if image:
            vision_tokens = RESULT_CACHE.get_or_compute(
                VISION_TOKEN_CACHE, network, self._build_cache_key(image.cache_key), partial(self._encode_image, image)
            )
        return encode_segment(network, encoder, previous_segments, tokens, vision_tokens, device, self.dtype)

    def _encode_image(self, image: ResizedImage) -> VisionTokens:
        return encode_vision_tokens(self.network, self.encoder, convert_mode(image.image, "RGB"), self.device)

    def _get_prefix_key(self, count: int) -> Hashable:
        return self.token_runs[:count], tuple(image.cache_key for image in self.images[:count])

    def _build_cache_key(self, *inputs: Hashable) -> Hashable | None:
        return self.model_key and (self.model_key, self.dtype, self.encoder.has_image_slots, *inputs)


def encode_image_latent(vae: VAE, family: Family, image: ResizedImage) -> torch.Tensor:
    return encode_latent_cached(vae, (image.cache_key, family.image_mode), lambda: build_vae_input(family, image))


def build_vae_input(family: Family, image: ResizedImage) -> torch.Tensor:
    return to_image_tensor(convert_mode(image.image, family.image_mode))


def encode_latent_cached(vae: VAE, key: Hashable, get_pixels: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Return the VAE latent of the pixels that `key` identifies. `get_pixels` is called only on a cache miss."""
    vae_key = get_vae_key(vae)
    cache_key = vae_key and (vae_key, key)
    return RESULT_CACHE.get_or_compute(
        LATENT_CACHE, vae.first_stage_model, cache_key, lambda: vae.encode(get_pixels()).float()
    ).clone()
