"""The ControlNet node."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io
from torch import Tensor

from ..loading.controlnet import apply_controlnet, find_controlnet, list_controlnet_files
from ..utils.files import FileSignature, get_file_signature
from .base import MODEL_INPUT, build_schema, run_with_messages


def _build_percent_input(name: str, default: float, tooltip: str) -> io.Float.Input:
    return io.Float.Input(name, default=default, min=0.0, max=1.0, step=0.01, tooltip=tooltip)


class ControlNetNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        file_tooltip = "An InstantX or Fun ControlNet for this model, from models/controlnet or models/model_patches."
        strength_tooltip = "The scale of the ControlNet residuals. The authors use 0.7 to 1. At 0 it costs nothing."
        return build_schema(
            "PlumblineControl",
            "ControlNet (Plumbline)",
            "Directs the model with a pose, depth or edge image, or inpaints, through a ControlNet.",
            ["controlnet", "apply controlnet", "fun union", "instantx", "pose", "depth", "canny", "inpaint"],
            inputs=[
                MODEL_INPUT,
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Combo.Input("control_name", list(list_controlnet_files()), tooltip=file_tooltip),
                io.Image.Input("image", optional=True, tooltip="The pose, depth or edge image, at any size."),
                io.Float.Input("strength", default=1.0, min=-10.0, max=10.0, step=0.01, tooltip=strength_tooltip),
                _build_percent_input(
                    "start_percent", 0.0, "The fraction of the sampler's steps after which control begins."
                ),
                _build_percent_input(
                    "end_percent", 1.0, "The fraction of the steps after which it ends. Later steps are faster."
                ),
                io.Image.Input("inpaint_image", optional=True, tooltip="The image to repaint a part of."),
                io.Mask.Input("mask", optional=True, tooltip="1 repaints. It applies to inpaint_image."),
            ],
            outputs=[io.Model.Output(tooltip="The model with the ControlNet. Chain nodes to stack several.")],
        )

    @classmethod
    def fingerprint_inputs(cls, control_name: str | None = None, **_: object) -> list[FileSignature]:
        return [
            get_file_signature(find_controlnet(name))
            for name in ([control_name] if control_name else list_controlnet_files())
        ]

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        vae: VAE,
        control_name: str,
        strength: float,
        start_percent: float,
        end_percent: float,
        image: Tensor | None = None,
        inpaint_image: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> io.NodeOutput:
        path = find_controlnet(control_name)
        return run_with_messages(
            lambda: apply_controlnet(model, vae, path, strength, start_percent, end_percent, image, inpaint_image, mask)
        )
