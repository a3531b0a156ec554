"""The inputs of the built-in forward passes that Plumbline implements, and a warning for any other that is set.

Model patches are checked by `check_hooks`, which rejects any that the architecture does not list.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from comfy.model_patcher import ModelPatcher

from ..comfy_compat.builtin_source import get_attribute_names, get_readable_names
from ..models.architecture import Architecture

# Keys of `transformer_options`.
SUPPORTED_OPTIONS = frozenset(
    {
        "cond_or_uncond",  # selects the built-in 2.1's allocation scope, and does not change the result
        "optimized_attention_override",
        "patches",
        "patches_replace",
        "qwen_image21_cache",
        "rope_options",
        "seamless_tiling",
        # The forward pass writes these, for patches and attention to read.
        "block_index",
        "block_type",
        "img_slice",
        "reference_image_num_tokens",
        "torus",
        "total_blocks",
    }
)
# Arguments of the model's `forward`, which come from the conditioning.
SUPPORTED_ARGUMENTS = frozenset(
    {
        "attention_mask",
        "context",
        "control",
        "image_slots",
        "num_tokens",  # Z-Image's built-in pass receives it and does not use it
        "prefix_cache",  # storage for the built-in 2.1's KV cache; Plumbline has a separate one
        "ref_latents",
        "ref_latents_method",
        "timestep",
        "transformer_options",
        "x",
    }
)
# Children of the model that a file or LoRA configures through a `.config` key.
SUPPORTED_CONFIGURABLE_MODULES = frozenset({"comfy_attention", "target_embeddings"})
# Plain attributes of the model that a node sets through an object patch.
SUPPORTED_ATTRIBUTES = frozenset({"default_ref_method"})


def get_contract_warnings(arguments: Mapping[str, Any], model: ModelPatcher, architecture: Architecture) -> list[str]:
    """Return a warning for each input that is set, read by the installed built-in model, and ignored by Plumbline."""
    return [
        f"{description} has no effect, because Plumbline's {architecture.family.name} does not implement it. "
        "Update Plumbline, or use the built-in loader without Plumbline Patch Model."
        for description in _find_unsupported_inputs(arguments, model, architecture.builtin_module)
    ]


def _find_unsupported_inputs(arguments: Mapping[str, Any], model: ModelPatcher, builtin_module: str) -> Iterator[str]:
    readable = get_readable_names(builtin_module)
    for kind, values, supported in (
        ("model option", arguments["transformer_options"], SUPPORTED_OPTIONS),
        ("conditioning input", arguments, SUPPORTED_ARGUMENTS),
    ):
        for name in sorted(readable.intersection(values) - supported):
            value = values[name]
            if value is not None and not (isinstance(value, list | tuple | dict) and not value):
                yield f"The {kind} '{name}'"
    for path, patch in model.object_patches.items():
        parent, _, name = path.rpartition(".")
        if hasattr(patch, "with_config") and name not in SUPPORTED_CONFIGURABLE_MODULES:
            yield f"The LoRA key '{path}.config'"
        is_setting = parent == "diffusion_model" and isinstance(patch, str | int | float)
        if is_setting and name in get_attribute_names(builtin_module) - SUPPORTED_ATTRIBUTES:
            yield f"The model setting '{name}'"
