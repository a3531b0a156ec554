"""The Crop and Blend nodes."""

from collections.abc import Sequence

from comfy import model_management
from comfy_api.latest import io
from torch import Tensor

from ..retouch.blend import DEFAULT_FEATHER, MAX_FEATHER
from ..retouch.crop import MAX_CONTEXT, MAX_GROW, MAX_MEGAPIXELS, PARTS_CHOICES, CropRegion, crop_image
from ..retouch.lists import blend_lists, split_by_part
from ..retouch.mode_selection import BlendMode
from .base import build_schema, run_with_messages

_REGION = io.Custom("PLUMBLINE_REGION")


class CropNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineCrop",
            "Crop (Plumbline)",
            "Cuts out a mask with its surroundings, at a size that suits the models. Plumbline Blend puts it back.",
            ["inpaint crop", "crop by mask", "retouch", "only masked", "detailer"],
            inputs=[
                io.Image.Input("image", tooltip="The photo, at its full size."),
                io.Mask.Input("mask", tooltip="1 where the photo may change. It may be soft, or in several parts."),
                io.Float.Input(
                    "context",
                    default=1.0,
                    min=0.0,
                    max=MAX_CONTEXT,
                    step=0.1,
                    tooltip="How much the model sees around the mask. 1 adds half the mask's box on each side.",
                ),
                io.Float.Input(
                    "megapixels",
                    default=1.0,
                    min=0.01,
                    max=MAX_MEGAPIXELS,
                    step=0.01,
                    tooltip="The area of the crop. 1 is 1024x1024.",
                ),
                io.Int.Input(
                    "grow",
                    default=0,
                    min=0,
                    max=MAX_GROW,
                    optional=True,
                    tooltip="Widens the mask by this many pixels of the photo, for a tight mask.",
                ),
                io.Combo.Input(
                    "parts",
                    options=list(PARTS_CHOICES),
                    default="separate",
                    optional=True,
                    tooltip="separate gives parts of the mask that lie far apart a crop each, to be edited in turn.",
                ),
            ],
            outputs=[
                io.Image.Output(is_output_list=True, tooltip="The crop of each part, for Plumbline Encode."),
                io.Mask.Output(is_output_list=True, tooltip="The mask, cropped to match."),
                _REGION.Output(display_name="region", tooltip="Where the crop came from, for Plumbline Blend."),
            ],
        )

    @classmethod
    def execute(
        cls, image: Tensor, mask: Tensor, context: float, megapixels: float, grow: int = 0, parts: str = "separate"
    ) -> io.NodeOutput:
        return run_with_messages(
            lambda: split_by_part(
                *crop_image(
                    image,
                    mask,
                    context,
                    megapixels,
                    grow,
                    parts,
                    model_management.throw_exception_if_processing_interrupted,
                )
            )
        )


class BlendNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineBlend",
            "Blend (Plumbline)",
            "Puts an edit back into its photo, and keeps the photo's own pixels wherever it can.",
            ["inpaint stitch", "uncrop", "composite", "retouch", "color match", "pixel drift", "align", "relight"],
            inputs=[
                io.Image.Input("original", tooltip="The photo, at its full size."),
                io.Image.Input("edited", tooltip="What the model made of the photo, or of its crop."),
                _REGION.Input("region", optional=True, tooltip="From Plumbline Crop, if the edit is of its crop."),
                io.Mask.Input(
                    "mask", optional=True, tooltip="1 where the photo may change. With none, the change is found."
                ),
                io.Boolean.Input(
                    "align", default=True, optional=True, advanced=True, tooltip="Undoes the edit's shift and zoom."
                ),
                io.Boolean.Input(
                    "match_color", default=True, optional=True, advanced=True, tooltip="Undoes the edit's color cast."
                ),
                io.Int.Input(
                    "feather",
                    default=DEFAULT_FEATHER,
                    min=0,
                    max=MAX_FEATHER,
                    optional=True,
                    advanced=True,
                    tooltip="The width of the seam, in pixels of the edit. It never reaches outside a mask.",
                ),
                io.Combo.Input(
                    "take",
                    options=[take.value for take in BlendMode],
                    default="auto",
                    optional=True,
                    tooltip="What to take from the edit: the part that changed, its light and color, its detail "
                    "(for an enlargement), its cut-out, or the whole of it. auto chooses, and says which.",
                ),
                io.Boolean.Input(
                    "match_grain",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Adds the photo's grain to the edited pixels.",
                ),
            ],
            is_input_list=True,  # to gather the edits of one photo's crops
            outputs=[
                io.Image.Output(is_output_list=True, tooltip="The photo with the edit, at the photo's size."),
                io.Mask.Output(
                    display_name="changed", is_output_list=True, tooltip="How much of each pixel comes from the edit."
                ),
                io.Image.Output(
                    display_name="layer",
                    is_output_list=True,
                    tooltip="The change alone, as RGBA, to lay over the photo.",
                ),
                io.String.Output(
                    display_name="verdict",
                    is_output_list=True,
                    tooltip="What was taken, and any warning. A line for each edit.",
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        original: Sequence[Tensor],
        edited: Sequence[Tensor],
        region: Sequence[CropRegion | None] = (None,),
        mask: Sequence[Tensor | None] = (None,),
        align: Sequence[bool] = (True,),
        match_color: Sequence[bool] = (True,),
        feather: Sequence[int] = (DEFAULT_FEATHER,),
        take: Sequence[str] = ("auto",),
        match_grain: Sequence[bool] = (True,),
    ) -> io.NodeOutput:
        options = (
            align,
            match_color,
            feather,
            take,
            match_grain,
            [model_management.throw_exception_if_processing_interrupted],
        )
        return run_with_messages(lambda: blend_lists(original, edited, region, mask, *options))
