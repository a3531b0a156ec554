"""Detection of a checkpoint's component type and model family from its tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import folder_paths

from ...core.prompts import QWEN3, QWEN3_VL, QWEN25_VL, TextEncoderConfig
from ...core.variants import Family
from ...models import ARCHITECTURES
from ...utils.checkpoint import Checkpoint
from ...utils.messages import summarize_names
from ..checkpoint import read_header
from ..model_files import find_file

MODEL, ENCODER, VAE, LORA, CONTROLNET = "diffusion model", "text encoder", "VAE", "LoRA", "ControlNet"

_MAX_SEARCHED_FILES = 200  # newest files per directory: reading thousands of LoRA headers is slow
_INPUT_BY_ROLE: dict[str | None, str] = {
    MODEL: "model_name",
    ENCODER: "clip_name",
    VAE: "vae_name",
    LORA: "Plumbline Load LoRA",
    CONTROLNET: "Plumbline ControlNet",
}


class ComponentInfo(NamedTuple):
    """A checkpoint's component type, and the families that can use it."""

    role: str | None
    families: tuple[Family, ...] = ()
    label: str = ""

    def __str__(self) -> str:
        if self.role is None:
            return "an unrecognized checkpoint"
        if not self.families:
            return f"another model's {self.role}"
        return f"the {self.label or self.families[0].name} {self.role}"


def identify_component(checkpoint: Checkpoint) -> ComponentInfo:
    has_key = checkpoint.has_key_matching
    if has_key(r"lora[_.](A|B|up|down)\b|lokr_w|hada_w|\.diff(_b)?\b") and not has_key(r"\.qweight"):
        return ComponentInfo(LORA)
    if families := tuple(
        family for family, architecture in ARCHITECTURES.items() if architecture.matches_checkpoint(checkpoint)
    ):
        return ComponentInfo(MODEL, families)
    if families := tuple(
        family for family, architecture in ARCHITECTURES.items() if architecture.find_controlnet_class(checkpoint)
    ):
        return ComponentInfo(CONTROLNET, families)
    if has_key(r"(transformer|double|single|input|joint)_blocks\.|noise_refiner\.|control_layers\."):
        return ComponentInfo(MODEL)
    if has_key(r"self_attn\.q_proj\.bias") and has_key(r"embed_tokens"):
        return _build_encoder_info(QWEN25_VL)
    if has_key(r"self_attn\.q_norm") and not has_key(r"pre_feedforward_layernorm|linear_attn"):
        # Qwen3-VL without its vision tower has the same keys as Qwen3.
        return (
            _build_encoder_info(QWEN3_VL) if has_key("deepstack_merger_list") else _build_encoder_info(QWEN3, QWEN3_VL)
        )
    if has_key(r"embed_tokens|text_model\.|encoder\.block\.0"):
        return ComponentInfo(ENCODER)
    if has_key(r"^decoder\."):
        return ComponentInfo(
            VAE, tuple(family for family, architecture in ARCHITECTURES.items() if architecture.matches_vae(checkpoint))
        )
    return ComponentInfo(None)


def _build_encoder_info(*candidates: TextEncoderConfig) -> ComponentInfo:
    return ComponentInfo(
        ENCODER, tuple(family for family in ARCHITECTURES if family.encoder in candidates), candidates[0].label
    )


def format_known_families() -> str:
    *others, last = (family.name for family in ARCHITECTURES)
    return f"{', '.join(others)} or {last}"


def require_component(checkpoint: Checkpoint, role: str, family: Family | None = None) -> ComponentInfo:
    component = identify_component(checkpoint)
    if component.role != role:
        hint = (
            f"Choose it in {_INPUT_BY_ROLE[component.role]} instead."
            if component.families or component.role == LORA
            else "Choose another."
        )
        raise ValueError(
            f"{checkpoint.name} is {'a LoRA' if component.role == LORA else component}, not a {role}. {hint}"
        )
    if family and family not in component.families:
        expected = family.encoder.label if role == ENCODER else family.name
        raise ValueError(
            f"{checkpoint.name} is {component}, and this model needs the {expected} {role}. Choose that file."
        )
    if role == MODEL and not component.families:
        raise ValueError(
            f"{checkpoint.name} is not a {format_known_families()} model. Load it with ComfyUI's own loader."
        )
    return component


@contextmanager
def suggest_compatible_files(is_compatible: Callable[[Checkpoint], object], *directories: str) -> Iterator[None]:
    """Append to a ValueError the files in the model `directories` whose headers satisfy `is_compatible`."""
    try:
        yield
    except ValueError as error:
        suggestions = [
            line for directory in directories if (line := _describe_compatible_files(directory, is_compatible))
        ]
        no_match_message = (
            f"None of the newest files in {' or '.join(f'models/{directory}' for directory in directories)} "
            "is compatible."
        )
        raise ValueError(f"{error} {' '.join(suggestions) or no_match_message}") from None


def _describe_compatible_files(directory: str, is_compatible: Callable[[Checkpoint], object]) -> str | None:
    paths = {name: path for name in folder_paths.get_filename_list(directory) if (path := find_file(directory, name))}
    compatible_names = []
    for name in sorted(paths, key=lambda name: -paths[name].stat().st_mtime)[:_MAX_SEARCHED_FILES]:
        with suppress(ValueError, OSError):
            if is_compatible(read_header(paths[name])):
                compatible_names.append(name)
    return (
        f"Compatible files in models/{directory}: {summarize_names(sorted(compatible_names))}."
        if compatible_names
        else None
    )
