"""The Encode node, which outputs conditioning and a latent."""

from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io

from ..conditioning.encode import encode_conditioning
from ..conditioning.load_image_alpha import restore_alpha
from ..conditioning.model_config import get_model_config
from ..core.geometry import REFERENCE_SIZES
from ..core.sizes import MAX_SIDE, MIN_SIDE, Size
from ..core.variants import MAX_LAYERS, MAX_REFERENCES
from ..diagnostics.missing_patches import record_applied_patches
from ..model_patches.attach import get_sampling_config
from ..model_patches.controlnet import get_first_control_image
from .base import MODEL_INPUT, build_schema, run_with_messages


def _build_output_size_input() -> io.DynamicCombo.Input:
    sides = [
        io.Int.Input(
            side, default=1024, min=MIN_SIDE, max=MAX_SIDE, tooltip=f"The {side} in pixels. Any value is exact."
        )
        for side in ("width", "height")
    ]
    return io.DynamicCombo.Input(
        "output_size",
        [io.DynamicCombo.Option(*option) for option in (("auto", []), ("same_as_image", []), ("custom", sides))],
        tooltip="auto is the model's own area, in the aspect of the image if there is one. "
        "The image is init_image, else the first reference, else the control image.",
    )


def _build_images_input() -> io.Autogrow.Input:
    socket = io.Image.Input("image", tooltip="One reference, RGB or RGBA. The prompt may call it by its number.")
    names = [f"image{number + 1}" for number in range(MAX_REFERENCES)]
    template = io.Autogrow.TemplateNames(socket, names, min=0)
    return io.Autogrow.Input("images", template, optional=True, tooltip="References, for Edit and 2.1 models.")


class EncodeNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineEncode",
            "Encode (Plumbline)",
            "Encodes the prompts and references as the official pipeline does, at the size that is sampled.",
            ["qwen text encode", "qwen image edit", "z-image prompt", "reference images", "inpaint", "empty latent"],
            inputs=[
                MODEL_INPUT,
                io.Clip.Input("clip", tooltip="The model's text encoder, from a Plumbline or built-in loader."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    tooltip="What to generate. Brackets and braces are literal text, unless weighted is on.",
                ),
                io.String.Input(
                    "negative_prompt",
                    multiline=True,
                    tooltip="Used when true CFG is above 1, or with Plumbline Negative.",
                ),
                _build_output_size_input(),
                io.Int.Input("batch_size", default=1, min=1, max=4096, tooltip="How many images to make at once."),
                _build_images_input(),
                io.Image.Input(
                    "init_image", optional=True, tooltip="An image to start from, with a mask or denoise below 1."
                ),
                io.Mask.Input(
                    "mask", optional=True, tooltip="1 repaints. It applies to init_image, else the first reference."
                ),
                io.Combo.Input(
                    "reference_size",
                    list(REFERENCE_SIZES),
                    optional=True,
                    advanced=True,
                    tooltip="match_sampler aligns references with the output, at whatever size is sampled. "
                    "official is one megapixel. original keeps their own size.",
                ),
                io.Int.Input(
                    "layers",
                    default=0,
                    min=0,
                    max=MAX_LAYERS,
                    optional=True,
                    advanced=True,
                    tooltip="Qwen-Image-Layered only: how many layers to make. 0 is the official 4.",
                ),
                io.Boolean.Input(
                    "weighted", default=False, optional=True, tooltip="Reads (words:1.4) in the prompts as a weight."
                ),
                io.String.Input(
                    "image_weights", default="", optional=True, tooltip="A weight for each reference, as in 1, 0.5."
                ),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive", tooltip="The prompt, with the references."),
                io.Conditioning.Output(
                    display_name="negative", tooltip="The negative prompt, with the same references."
                ),
                io.Latent.Output(tooltip="Empty, or the starting image. It records the requested size."),
                io.Model.Output(tooltip="The input model, unchanged. Connect it to the sampler."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        clip: CLIP,
        vae: VAE,
        prompt: str,
        negative_prompt: str,
        output_size: dict[str, Any],
        batch_size: int,
        images: dict[str, torch.Tensor] | None = None,
        init_image: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        reference_size: str = "match_sampler",
        layers: int = 0,
        weighted: bool = False,
        image_weights: str = "",
        **unknown_inputs: object,
    ) -> io.NodeOutput:
        # ComfyUI passes a link to a socket that the schema lacks under its full name.
        if unknown_inputs:
            raise ValueError(
                f"Plumbline Encode takes at most {MAX_REFERENCES} references, on image1 to image{MAX_REFERENCES}. "
                f"Disconnect {', '.join(name.removeprefix('images.') for name in unknown_inputs)}."
            )
        size_rule = output_size["output_size"]

        def encode_inputs() -> tuple[Any, ...]:
            references = {
                int(name.removeprefix("image")): restore_alpha(image, f"images.{name}")
                for name, image in (images or {}).items()
                if image is not None
            }
            positive, negative, latent = encode_conditioning(
                get_sampling_config(model).variant,
                clip,
                vae,
                prompt,
                negative_prompt,
                output_size=Size(output_size["width"], output_size["height"]) if size_rule == "custom" else size_rule,
                batch_size=batch_size,
                images=references,
                init_image=None if init_image is None else restore_alpha(init_image, "init_image"),
                mask=mask,
                reference_size=reference_size,
                layers=layers,
                weighted=weighted,
                image_weights=image_weights,
                control_image=get_first_control_image(model),
                tiling=get_model_config(model).tiling,
            )
            return record_applied_patches(positive, model), negative, latent, model

        return run_with_messages(encode_inputs)
