"""Validation of the model, patches and conditionings of a sampling run, and the errors that it raises."""

from typing import Any

import torch
from comfy.model_patcher import ModelPatcher

from ..cache.keys import find_replaced_methods
from ..comfy_compat.models import get_diffusion_model, get_precision, is_compiled
from ..comfy_compat.types import Cond, Options
from ..conditioning.prompt import PromptRecord, find_encoding
from ..core.variants import Family, Variant
from ..kernels.attention import find_low_precision_source
from ..models import ARCHITECTURES
from ..models.architecture import Architecture
from ..utils.messages import log_warning, summarize_names

_REPLACED_METHOD_HINT = "Remove the node that does it, or use that node with a model from a built-in loader."


def check_diffusion_model(diffusion_model: Any, family: Family) -> None:
    if replaced := list(find_replaced_methods(diffusion_model)):
        raise ValueError(
            f"Another node has replaced {summarize_names(replaced, 3)}. Plumbline computes {family.name} itself, "
            f"and would never call that code. {_REPLACED_METHOD_HINT}"
        )
    if any(map(is_compiled, diffusion_model.modules())):
        log_warning(
            "Blocks that are compiled one by one run uncompiled here. TorchCompileModel compiles the whole model."
        )


def check_hooks(options: Options, architecture: Architecture) -> None:
    """Raise ValueError for patches in `options` that `architecture` never calls. The built-in models ignore those."""
    requested = {name for name, patches in options.get("patches", {}).items() if patches}
    requested |= {"rope_options"} if options.get("rope_options") else set()
    unsupported = [f"'{name}'" for name in sorted(requested - architecture.supported_patches)]
    block_types = {
        block[0] if name == "dit" else name
        for name, blocks in options.get("patches_replace", {}).items()
        for block in blocks
    }
    # Nodes that support many models register replacements for every block type.
    if architecture.replaceable_block_type not in block_types:
        unsupported += [f"'{block_type}' block replacement" for block_type in sorted(block_types)]
    if unsupported:
        nag_hint = " For NAGuidance, use Plumbline Negative." * ("attn1_output_patch" in requested)
        raise ValueError(
            f"{architecture.family.name} does not support the model patch {', '.join(unsupported)}, which would have "
            f"no effect. Remove the node that adds it.{nag_hint}"
        )


def check_conditioning(cond: Cond, model: ModelPatcher, variant: Variant) -> None:
    family = variant.family
    encoder, width = family.encoder.label, ARCHITECTURES[family].get_text_width(get_diffusion_model(model))
    actual_encoder = PromptRecord.from_options(cond).encoder
    if actual_encoder not in (None, encoder) or cond["cross_attn"].shape[-1] != width:
        raise ValueError(
            f"This conditioning comes from {actual_encoder or 'another encoder'} and is "
            f"{cond['cross_attn'].shape[-1]} wide; {variant.name} needs {encoder}, {width} wide. "
            "Encode the prompt with the CLIP that was loaded with this model."
        )
    # Control LoRAs pass an image to a text-to-image model through the built-in ReferenceLatent, which is allowed.
    references = cond.get("reference_latents") or []
    if references and not (
        variant.max_references or (variant.template.image_placeholder and not _has_encoded_references(cond))
    ):
        raise ValueError(f"{variant.name} takes no reference images. Encode the prompt for this model, without them.")
    if any(latent.shape[1] != family.channels for latent in references):
        raise ValueError(f"A reference latent is not {family.name}'s. Encode it with the VAE of this model.")
    if cond.get("control") is not None and "control" not in ARCHITECTURES[family].supported_patches:
        raise ValueError(f"{family.name} takes no ControlNet through its conditioning. Remove Apply ControlNet.")


def _has_encoded_references(cond: Cond) -> bool:
    return bool((encoding := find_encoding(cond)) and encoding.prompt.references)


def build_no_text_error(family: Family) -> ValueError:
    return ValueError(
        f"The sampler evaluates a conditioning that has no text, such as Empty Conditioning, and {family.name} needs "
        "text. Connect Plumbline Encode's output instead; its prompt may be empty. Empty Conditioning works only as "
        "the negative at CFG 1, with a sampler other than the cfg_pp ones."
    )


def build_non_finite_error(step: int, model: ModelPatcher) -> FloatingPointError:
    causes = []
    if get_precision(model).compute == torch.float16:
        causes.append("The model ran in fp16, which overflows above 65,504: set dtype to bf16 or fp32.")
    if kernel_source := find_low_precision_source(model):
        causes.append(f"8-bit attention, such as SageAttention, can overflow: sample without {kernel_source}.")
    cause = " ".join(causes) or "A damaged model file or too strong a LoRA is the likely cause: try without the LoRA."
    return FloatingPointError(f"Step {step} gave NaN or infinite values, so the image would be black. {cause}")
