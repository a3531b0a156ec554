"""A prompt with its references, which can be re-encoded for any sampled size."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from comfy.sd import CLIP, VAE

from ..comfy_compat.types import Cond
from ..core.geometry import LatentGeometry, compute_reference_placement
from ..core.sizes import Placement, Size
from ..core.variants import Variant
from ..utils.messages import log_info, log_warning
from . import prompt_weights
from .encoders import embed_prompts, encode_image_latent
from .images import SourceImage
from .latent import read_geometry, serialize_geometry
from .text_encoder import PromptEmbedding
from .tokenizer import check_length, map_to_tokens

Conditioning = list[list[Any]]

_ENCODING_KEY = "plumbline_encoding"
# Save Conditioning rejects `image_slots`, a list of ints, and the built-in model accepts no other type. Its error
# quotes the first key that it rejects, so this key comes first and gives the cause and the fix.
_UNSAVABLE_SLOTS = "reference positions of a 2.1 edit (remove Save Conditioning, or encode without references)"


class PromptRecord(NamedTuple):
    """The values that Plumbline stores in a conditioning's options, each None if it is absent.

    Each field has its own key, `plumbline_<field>`, because Save Conditioning accepts only tensors and scalars. The
    keys are in users' files, so the fields cannot be renamed.
    """

    encoder: str | None = None  # the text encoder's label
    has_words: bool | None = None  # lets a sampler at CFG 1 warn that the negative prompt is unused
    weights: torch.Tensor | None = None  # per token
    reference_weights: torch.Tensor | None = None
    variable: torch.Tensor | None = None  # per token, True if variety may change it
    has_tile_references: bool | None = None  # a reference latent covers one tile of the output
    additions: str | None = None  # JSON counts of the patches on the model that Encode received

    @classmethod
    def from_options(cls, options: Cond) -> "PromptRecord":
        return cls._make(options.get(f"plumbline_{field}") for field in cls._fields)

    def to_options(self) -> Cond:
        return {f"plumbline_{field}": value for field, value in self._asdict().items() if value is not None}


def build_embedding_extras(embedding: PromptEmbedding, variant: Variant, text: str) -> Cond:
    slots = {key: list(embedding.slots) for key in (_UNSAVABLE_SLOTS, "image_slots")} if embedding.slots else {}
    return PromptRecord(variant.family.encoder.label, has_words=bool(text.strip())).to_options() | slots


@dataclass(frozen=True, eq=False)
class Prompt:
    variant: Variant
    clip: CLIP
    vae: VAE
    text: str
    references: tuple[SourceImage, ...]
    reference_size: str
    initial_geometry: LatentGeometry
    weighted: bool = False  # parse weight syntax in `text`
    reference_weights: tuple[float, ...] = ()

    @cached_property
    def parsed_text(self) -> prompt_weights.WeightedText:
        check_length(self.text)
        return prompt_weights.parse_weighted(self.text) if self.weighted else prompt_weights.parse_literal(self.text)

    def validate_text(self, input_name: str = "prompt") -> None:
        """Validate the text, which came from the node input `input_name`, and list its weights."""
        try:
            parsed_text = self.parsed_text
        except ValueError as error:
            raise ValueError(f"{input_name}: {error}") from None
        if self.weighted and parsed_text.text:
            log_info(f"Weights in {input_name}: {prompt_weights.format_weights(parsed_text)}")
        elif prompt_weights.has_weight_syntax(self.text):
            log_warning(
                "The prompt seems to contain weights, which are read as text. Turn on weighted in Plumbline Encode."
            )

    def get_reference_crops(self, geometry: LatentGeometry) -> list[LatentGeometry | None]:
        """Return for each reference the tile to crop it to, or None unless it is aligned with the whole output."""
        if (parent := geometry.parent) is None:
            return [None] * len(self.references)
        return [geometry if placement == parent.placement else None for placement in self.get_placements(parent)]

    def get_placements(self, geometry: LatentGeometry) -> list[Placement]:
        initial_output_size = geometry.output_size if geometry.parent else self.initial_geometry.output_size
        return [
            compute_reference_placement(size, self.reference_size, geometry, initial_output_size)
            for size in self._get_reference_sizes(geometry)
        ]

    def get_vision_placements(self, geometry: LatentGeometry) -> list[Placement | None]:
        return list(
            map(self.variant.get_vision_placement, self._get_reference_sizes(geometry), self.get_placements(geometry))
        )

    def _get_reference_sizes(self, geometry: LatentGeometry) -> list[Size]:
        crops = zip(self.references, self.get_reference_crops(geometry), strict=True)
        return [crop.output_size if crop else image.size for image, crop in crops]

    def encode_texts(self, geometry: LatentGeometry, *other_texts: str) -> list["EncodedPrompt"]:
        """Encode this prompt, then each of `other_texts`, with the same references.

        The VAE runs last, so that a GPU with little VRAM does not offload and reload the text encoder.
        """
        crops = zip(self.references, self.get_reference_crops(geometry), strict=True)
        references = [image.crop_to_tile(crop) if crop else image for image, crop in crops]
        vae_images = list(map(SourceImage.resize_lazily, references, self.get_placements(geometry)))
        vision_images = [
            image if placement == image.placement else image.source.resize_lazily(placement)  # reuse the resized image
            for image, placement in zip(vae_images, self.get_vision_placements(geometry), strict=True)
            if placement
        ]
        prompts = [replace(self, text=text) for text in (self.text, *other_texts)]
        embeddings = embed_prompts(
            self.clip, self.variant, [prompt.parsed_text.text for prompt in prompts], vision_images
        )
        latents = [encode_image_latent(self.vae, self.variant.family, image) for image in vae_images]
        pairs = zip(prompts, embeddings, strict=True)
        return [EncodedPrompt(prompt, embedding, latents, geometry) for prompt, embedding in pairs]


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    prompt: Prompt
    embedding: PromptEmbedding
    latents: list[torch.Tensor]
    geometry: LatentGeometry  # the geometry that it was encoded for

    def build_extras(self) -> Cond:
        prompt = self.prompt
        extras = {"pooled_output": None, **build_embedding_extras(self.embedding, prompt.variant, prompt.text)}
        references = {"reference_latents": list(self.latents)} if self.latents else {}
        return (
            extras
            | serialize_geometry(prompt.initial_geometry)
            | references
            | self._build_record().to_options()
            | {_ENCODING_KEY: _EncodingHandle(self)}
        )

    def _build_record(self) -> PromptRecord:
        prompt, image_spans = self.prompt, self.embedding.image_spans
        (text, character_weights), template = prompt.parsed_text, prompt.variant.template
        weights, variable = (torch.full(self.embedding.states.shape[1:2], start) for start in (1.0, False))
        token_weights = map_to_tokens(template, text, len(image_spans), character_weights, 1.0)[-len(weights) :]
        quoted = map_to_tokens(template, text, len(image_spans), prompt_weights.get_quoted_mask(text), False)[
            -len(weights) :
        ]
        weights[-len(token_weights) :] = torch.tensor(token_weights)
        variable[-len(token_weights) :] = ~torch.tensor(quoted)
        for span, weight in zip(image_spans, prompt.reference_weights, strict=False):
            weights[span] = weight
        return PromptRecord(
            weights=weights,
            reference_weights=torch.tensor(prompt.reference_weights),
            variable=variable,
            has_tile_references=any(prompt.get_reference_crops(self.geometry)),
        )

    def to_conditioning(self) -> Conditioning:
        return [[self.embedding.states, self.build_extras()]]

    def matches_references(self, cond: Cond) -> bool:
        """Return True if `cond` starts with `self.latents`, by identity: built-in nodes never modify them in place."""
        cond_latents = (cond.get("reference_latents") or [])[: len(self.latents)]
        return list(map(id, self.latents)) == list(map(id, cond_latents))


class _EncodingHandle(str):
    """A string that holds an `EncodedPrompt` in a conditioning. Save Conditioning accepts only tensors and scalars."""

    encoding: EncodedPrompt

    def __new__(cls, encoding: EncodedPrompt) -> "_EncodingHandle":
        handle = super().__new__(cls, "Plumbline Encode")
        handle.encoding = encoding
        return handle


def find_encoding(cond: Cond) -> EncodedPrompt | None:
    """Return the encoding in `cond`, or None if `cond` came from another node or from a file."""
    return getattr(cond.get(_ENCODING_KEY), "encoding", None)


def has_prompt_text(conditioning: Conditioning) -> bool:
    """Return True if `conditioning` has a non-empty prompt and was not zeroed."""
    return any(PromptRecord.from_options(extras).has_words and states.any() for states, extras in conditioning)


def _check_loaded_conditioning(cond: Cond, geometry: LatentGeometry) -> None:
    """Raise or warn if `cond` came from Load Conditioning, which has no images to encode again for `geometry`."""
    if PromptRecord.from_options(cond).has_tile_references:
        raise ValueError(
            "This conditioning was saved after Plumbline Tiles, and holds only the first tile of its references. "
            "Connect Plumbline Encode directly to the sampler."
        )
    saved_geometry = read_geometry(cond)
    if saved_geometry and cond.get("reference_latents") and saved_geometry.latent_size != geometry.root.latent_size:
        log_warning(
            f"The loaded conditioning's references stay as encoded for {saved_geometry.output_size}. "
            f"To align them, encode for {geometry.root.output_size}."
        )


def reencode_cond(cond: Cond, geometry: LatentGeometry) -> Cond:
    """Return `cond` re-encoded for `geometry`, preserving the entries that other nodes added."""
    if (encoding := find_encoding(cond)) is None:
        _check_loaded_conditioning(cond, geometry)
        return cond
    prompt, encoded_geometry = encoding.prompt, encoding.geometry
    has_same_crops = prompt.get_reference_crops(geometry) == prompt.get_reference_crops(encoded_geometry)
    if has_same_crops and prompt.get_placements(geometry) == prompt.get_placements(encoded_geometry):
        return cond
    states, encoded_states = cond["cross_attn"], encoding.embedding.states
    is_zeroed = states.shape == encoded_states.shape and not states.any()
    vision_placements = prompt.get_vision_placements(geometry)
    has_same_embedding = vision_placements == prompt.get_vision_placements(encoded_geometry) and (
        has_same_crops or not any(vision_placements)
    )
    if not (encoding.matches_references(cond) and (states is encoded_states or is_zeroed or has_same_embedding)):
        if not has_same_crops:
            raise ValueError(
                "Another node changed a conditioning, so its references cannot be encoded again for each tile. "
                "Connect Plumbline Encode directly to the sampler."
            )
        log_warning(
            "Another node changed a conditioning, so its references stay as encoded for "
            f"{encoded_geometry.output_size}. To align them, encode for {geometry.output_size}."
        )
        return cond
    if not geometry.parent:
        log_info(f"Prompt and references were encoded again for {geometry.output_size}.")
    references = tuple(SourceImage(image.pixels) for image in prompt.references)  # rehash: pixels may have changed
    (reencoded,) = replace(prompt, references=references).encode_texts(geometry)
    if not has_same_embedding:
        states = torch.zeros_like(reencoded.embedding.states) if is_zeroed else reencoded.embedding.states
    appended = cond["reference_latents"][len(encoding.latents) :]
    return cond | reencoded.build_extras() | {"cross_attn": states, "reference_latents": reencoded.latents + appended}
