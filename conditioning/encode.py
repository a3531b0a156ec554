"""The implementation of Plumbline Encode, which builds a sampler's positive, negative and latent inputs."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from comfy.sd import CLIP, VAE

from ..core.geometry import LatentGeometry
from ..core.images import check_image
from ..core.sizes import Size, check_aspect, check_output_size, fit_area
from ..core.tiling import TileGrid, TilingConfig
from ..core.variants import Variant
from ..utils.messages import log_info
from .encoders import check_clip, check_vae
from .images import SourceImage, get_image_size
from .latent import Latent, attach_tiling, build_empty_latent, build_image_latent, read_batch_mask
from .prompt import Conditioning, Prompt
from .prompt_weights import parse_weight


def encode_conditioning(
    variant: Variant,
    clip: CLIP,
    vae: VAE,
    prompt: str,
    negative_prompt: str = "",
    output_size: Size | str = "auto",
    batch_size: int = 1,
    images: Mapping[int, torch.Tensor] | None = None,
    init_image: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    reference_size: str = "match_sampler",
    layers: int = 0,
    weighted: bool = False,
    image_weights: str = "",
    control_image: torch.Tensor | None = None,
    tiling: TilingConfig | None = None,
) -> tuple[Conditioning, Conditioning, Latent]:
    """Return the positive, the negative and the initial latent. `images` maps input numbers to references."""
    check_clip(clip, variant.family)
    check_vae(vae, variant.family)
    references = _validate_references(variant, images or {})
    if init_image is not None:
        check_image(init_image, "init_image")
    image = references[0].pixels[None] if init_image is None and references else init_image
    frame_count = variant.get_frame_count(layers, prompt, starts_from_image=init_image is not None or mask is not None)
    mask = None if mask is None else read_batch_mask(mask, image)
    output = _resolve_output_size(variant, output_size, control_image if image is None else image[0])
    total_batch_size = batch_size * (1 if image is None else len(image))
    check_output_size(output, total_batch_size * frame_count, tiled=tiling is not None)
    geometry = LatentGeometry.from_output_size(variant.family, output, frame_count, total_batch_size)
    grid = TileGrid(geometry, tiling)
    first_tile = grid.tiles[0]  # the sampler encodes the others

    weights = _parse_reference_weights(image_weights, len(references))
    positive_prompt = Prompt(variant, clip, vae, prompt, references, reference_size, geometry, weighted, weights)
    log_info(f"{variant.name}, {output}")
    positive_prompt.validate_text("prompt")
    replace(positive_prompt, text=negative_prompt).validate_text("negative_prompt")
    reference_layouts = zip(
        references,
        positive_prompt.get_placements(first_tile),
        positive_prompt.get_reference_crops(first_tile),
        strict=True,
    )
    for number, (reference, placement, crop) in enumerate(reference_layouts, start=1):
        size = grid if crop else f"{placement.resized}{', whole in each tile' if first_tile.parent else ''}"
        weight = f", weight {weights[number - 1] if number <= len(weights) else 1:g}" if weights else ""
        log_info(f"Picture {number}: {reference.size} as {size}{_describe_transparency(reference, variant)}{weight}")
    positive, negative = positive_prompt.encode_texts(first_tile, negative_prompt or variant.template.empty_negative)
    conditionings = positive.to_conditioning(), negative.to_conditioning()
    if init_image is None and mask is None:
        return *conditionings, attach_tiling(build_empty_latent(geometry), tiling)
    init_images = references[:1] if init_image is None else list(map(SourceImage, init_image))
    return *conditionings, attach_tiling(build_image_latent(grid, vae, init_images, mask), tiling)


def _parse_reference_weights(text: str, reference_count: int) -> tuple[float, ...]:
    """Parse the image_weights input `text`. References past the end of the list have weight 1."""
    if re.search(r"\d,\d", text):
        raise ValueError(
            f'image_weights has a comma between two digits in "{text[:40]}", which is ambiguous. Write decimals with a '
            "point, and a space after each comma, as in 1, 0.5."
        )
    weights = tuple(
        parse_weight(word, f"image_weights: {word[:20]}") for word in re.findall(r"[^\s,;，、\ufeff]+", text)
    )
    if len(weights) > reference_count:
        raise ValueError(
            f"image_weights has {len(weights)} weights for {reference_count} references. Give at most one for each, "
            "with a point for decimals, as in 1, 0.5."
        )
    return weights


def _describe_transparency(reference: SourceImage, variant: Variant) -> str:
    """Return how the model sees the reference's alpha, which a node before Encode may have dropped."""
    has_alpha = reference.pixels.shape[-1] == 4
    if "A" in variant.family.image_mode:
        return ", with its transparency" if has_alpha else ", opaque"
    return ", over white" if has_alpha else ""


def _validate_references(variant: Variant, images: Mapping[int, torch.Tensor]) -> tuple[SourceImage, ...]:
    if images and not variant.max_references:
        raise ValueError(
            f"{variant.name} takes no reference images. Load an Edit or 2.1 model, or connect the image to init_image."
        )
    if len(images) > variant.max_references:
        raise ValueError(
            f"{variant.name} takes at most {variant.max_references} reference, and {len(images)} are connected. "
            "Disconnect the rest, or load Edit-2511 or 2.1."
        )
    if len(images) > variant.trained_references:
        log_info(f"{variant.name} was trained for up to {variant.trained_references} references. All are used.")
    for position, (input_number, image) in enumerate(sorted(images.items()), start=1):
        check_image(image, f"image{input_number}")
        if len(image) != 1:
            raise ValueError(
                f"image{input_number} holds a batch of {len(image)}, and each input takes one reference. Connect each "
                "image to its own input, or add RebatchImages with batch_size 1 to edit each separately."
            )
        check_aspect(get_image_size(image[0]), f"image{input_number}")
        if position != input_number:
            log_info(f"image{input_number} is Picture {position} in the prompt, since an earlier input is empty.")
    return tuple(SourceImage(images[input_number][0]) for input_number in sorted(images))


def _resolve_output_size(variant: Variant, choice: Size | str, image: torch.Tensor | None) -> Size:
    if isinstance(choice, Size):
        return choice
    if image is None:
        if choice == "same_as_image":
            raise ValueError("output_size is same_as_image, but no image is connected. Connect one, or choose auto.")
        return Size(variant.default_side, variant.default_side)
    size = get_image_size(image)
    check_aspect(size, "The image")
    return fit_area(size, variant.default_side**2) if choice == "auto" else size
