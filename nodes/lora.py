"""The Load LoRA node."""

from typing import Any, NoReturn

from comfy_api.latest import io

from ..comfy_compat.patches import mark_new_patches_for_merge
from ..loading.lora import get_lora_file_signatures, load_lora_with_clip
from ..loading.model_files import get_model_path
from ..utils.files import FileSignature
from ..utils.messages import log_info
from .base import MODEL_INPUT, build_schema, run_with_messages
from .loaders import build_file_input

_MERGE_TOOLTIP = (
    "Merge it into the weights, as the built-in loader does. Steps are faster, but rounding alters a weak LoRA."
)


class _MissingClip:
    """The CLIP output when no CLIP is connected. It raises only if a node uses it."""

    def __getattr__(self, _: str) -> NoReturn:
        raise AttributeError("Plumbline Load LoRA gives a CLIP only if it is given one. Connect its clip input.")


class LoadLoraNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "The LoRA's strength. Negative values subtract it."
        return build_schema(
            "PlumblineLoadLora",
            "Load LoRA (Plumbline)",
            "Applies every key of a LoRA, or names those that do not match. A distilled LoRA brings its own schedule.",
            ["qwen lora", "z-image lora", "lightning", "lokr", "dora", "lycoris"],
            inputs=[
                MODEL_INPUT,
                build_file_input("lora_name", "loras", "The LoRA"),
                io.Float.Input("strength", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip=tooltip),
                io.Clip.Input("clip", optional=True, tooltip="Only for a LoRA that also trains the text encoder."),
                io.Boolean.Input("merge", default=False, optional=True, advanced=True, tooltip=_MERGE_TOOLTIP),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the LoRA. Chain nodes to stack several."),
                io.Clip.Output(tooltip="The text encoder with its part of the LoRA. Needs the clip input."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: object) -> list[FileSignature]:
        return get_lora_file_signatures(lora_name)

    @classmethod
    def execute(
        cls, model: Any, lora_name: str, strength: float, clip: Any = None, merge: bool = False
    ) -> io.NodeOutput:
        def apply_lora() -> tuple[Any, Any]:
            patched, encoder = load_lora_with_clip(model, clip, get_model_path("loras", lora_name), strength)
            if merge and patched is not model:
                mark_new_patches_for_merge(patched, base=model)
                log_info(
                    "Merged, for faster steps. Rounding weakens a small update, or adds noise to quantized weights."
                )
            return patched, encoder or _MissingClip()

        return run_with_messages(apply_lora)
