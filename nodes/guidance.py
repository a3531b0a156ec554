"""The attention guidance nodes, Negative and Region, which work at CFG 1."""

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from torch import Tensor

from ..conditioning.prompt import Conditioning
from ..conditioning.regions import attach_region
from ..loading.lora import get_lora_file_signatures
from ..loading.model_files import get_model_path
from ..loading.regional_lora import RegionalLoraFile
from ..sampling.sample import attach_nag
from ..utils.files import FileSignature
from .base import MODEL_INPUT, build_schema, run_with_messages

_NO_LORA = "none"


def _build_nag_input(name: str, maximum: float, tooltip: str) -> io.Float.Input:
    advanced = name != "scale"
    tooltip += " 0 is the model's default."
    return io.Float.Input(
        name,
        default=0.0,
        min=0.0,
        max=maximum,
        step=0.01,
        optional=advanced,
        advanced=advanced or None,
        tooltip=tooltip,
    )


class NegativeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineNegative",
            "Negative (Plumbline)",
            "Makes the sampler's negative prompt work at CFG 1, at little cost.",
            ["nag", "normalized attention guidance", "negative prompt", "turbo negative"],
            inputs=[
                MODEL_INPUT,
                _build_nag_input("scale", 50, "The guidance scale away from the negative prompt. 1 is off."),
                _build_nag_input("tau", 10, "Caps the guided attention's norm at this multiple of the unguided one."),
                _build_nag_input("alpha", 1, "The blend weight of the guided attention."),
                _build_nag_input("end_percent", 1, "The fraction of the steps after which it stops."),
            ],
            outputs=[io.Model.Output(tooltip="The model, for Plumbline Sampler or any built-in sampler.")],
        )

    @classmethod
    def execute(
        cls, model: ModelPatcher, scale: float, tau: float = 0, alpha: float = 0, end_percent: float = 0
    ) -> io.NodeOutput:
        return run_with_messages(lambda: attach_nag(model, scale, tau, alpha, end_percent))


class RegionNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        strength = "The weight of the region's prompt, relative to the main prompt. At 0 the region is off."
        return build_schema(
            "PlumblineRegion",
            "Region (Plumbline)",
            "Gives a part of the image its own prompt and, optionally, its own LoRA.",
            ["regional prompt", "attention couple", "two characters", "masked lora", "regional lora"],
            inputs=[
                io.Conditioning.Input("positive", tooltip="From Plumbline Encode, or from another Region."),
                io.String.Input(
                    "prompt", multiline=True, tooltip="What is in the region. The main prompt also applies."
                ),
                io.Mask.Input("mask", tooltip="1 inside the region. It may be soft, and overlap others."),
                io.Float.Input("strength", default=1.0, min=0.0, max=100.0, step=0.05, tooltip=strength),
                io.Combo.Input(
                    "lora_name",
                    [_NO_LORA, *folder_paths.get_filename_list("loras")],
                    tooltip="A LoRA that acts only here.",
                ),
                io.Float.Input(
                    "lora_strength", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip="The LoRA's strength."
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="The positive with the region. Chain nodes for several.")],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: object) -> list[FileSignature]:
        return get_lora_file_signatures(lora_name)

    @classmethod
    def execute(
        cls, positive: Conditioning, prompt: str, mask: Tensor, strength: float, lora_name: str, lora_strength: float
    ) -> io.NodeOutput:
        has_lora = lora_name != _NO_LORA and lora_strength != 0
        lora = RegionalLoraFile(get_model_path("loras", lora_name), lora_strength) if has_lora else None
        return run_with_messages(lambda: attach_region(positive, prompt, mask, strength, lora))
