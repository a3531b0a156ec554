"""The nodes that load, save and extend photos."""

from typing import Any
from uuid import uuid4

from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from torch import Tensor

from ..comfy_compat.server import call_after_prompt, get_image_directories, get_workflow_metadata
from ..image_io.batch_directory import PhotoDirectory, list_photos
from ..image_io.mask_editor import load_photo_and_mask
from ..image_io.paths import RootDirectories
from ..image_io.results import ResultDirectory
from ..image_io.source import SourceMetadata
from ..image_io.write import FORMATS
from ..retouch.extend import ANCHORS, ASPECTS, MAX_MARGIN, Margins, extend_images
from ..retouch.images import is_transparent, to_color_batch
from ..utils.files import get_file_signature
from ..utils.messages import log_info
from .base import build_schema, run_with_messages

_SOURCE = io.Custom("PLUMBLINE_SOURCE")
_PHOTO_TOOLTIP = "The photo, upright and at its full size. It is RGBA if the photo has transparency."
_SOURCE_TOOLTIP = "The file's name, color profile, depth, dpi and camera data, for Plumbline Save Photo."


def get_roots() -> RootDirectories:
    return RootDirectories(*get_image_directories())


class LoadPhotoNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        input_directory = get_roots().input
        return build_schema(
            "PlumblineLoadPhoto",
            "Load Photo (Plumbline)",
            "Loads a photo upright, with its transparency apart from the mask that you paint on it.",
            ["load image", "open photo", "tiff", "heic", "16 bit", "exif", "mask editor"],
            inputs=[
                io.Combo.Input(
                    "image",  # the mask editor looks for a widget of this name
                    options=[path.name for path in list_photos(input_directory)] if input_directory.is_dir() else [],
                    upload=io.UploadType.image,
                    tooltip="A JPEG, PNG, WebP, TIFF or HEIC. Right-click the node to paint a mask on it.",
                ),
                io.String.Input(
                    "painted_on",
                    default="",
                    optional=True,
                    advanced=True,
                    socketless=True,
                    tooltip="Set by the mask editor: the photo that its copy was made from.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip=_PHOTO_TOOLTIP),
                io.Mask.Output(tooltip="1 where you painted. It is empty if you did not."),
                _SOURCE.Output(display_name="source", tooltip=_SOURCE_TOOLTIP),
            ],
        )

    @classmethod
    def validate_inputs(cls, image: str | None) -> bool | str:
        """Replace ComfyUI's check against the option list, which lacks subdirectories and pasted images."""
        try:
            return (
                image is None
                or get_roots().resolve_read_path(image).is_file()
                or f"{image} is missing. Upload or choose a photo."
            )
        except ValueError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, image: str | None, painted_on: str = "") -> Any:
        if image is None:  # it comes through a link, and may name any file
            return uuid4().hex
        return [get_file_signature(get_roots().resolve_read_path(name)) for name in (image, painted_on)]

    @classmethod
    def execute(cls, image: str, painted_on: str = "") -> io.NodeOutput:
        def load_outputs() -> tuple[Tensor, Tensor, SourceMetadata]:
            photo, mask = load_photo_and_mask(get_roots(), image, painted_on)
            log_info(str(photo))
            return photo.to_tensor(), mask, photo.source

        return run_with_messages(load_outputs)


class LoadDirectoryNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineLoadFolder",
            "Load Folder (Plumbline)",
            "Loads one photo of a directory for each run. Its button queues all those that have no result yet.",
            ["batch", "load images from directory", "image folder", "bulk", "queue all"],
            inputs=[
                io.String.Input("folder", default="photos", tooltip="A folder inside ComfyUI's input folder."),
                io.Int.Input(
                    "index", default=1, min=1, max=10**6, tooltip="Which photo Run loads, in the order of their names."
                ),
                io.String.Input(
                    "skip_done_in",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Skips a photo that has a result in this output directory. The button sets it for you.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip=_PHOTO_TOOLTIP),
                _SOURCE.Output(display_name="source", tooltip=_SOURCE_TOOLTIP),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None, index: int | None, skip_done_in: str | None = "") -> Any:
        if folder is None or index is None or skip_done_in != "":  # linked values and results can change
            return uuid4().hex
        path = PhotoDirectory.from_name(get_roots(), folder).get_path(index)
        return path.name, get_file_signature(path)

    @classmethod
    def execute(cls, folder: str, index: int, skip_done_in: str = "") -> io.NodeOutput:
        def load_outputs() -> tuple[Any, Any]:
            photos = PhotoDirectory.from_name(get_roots(), folder)
            results = (
                ResultDirectory(get_roots().resolve_output_directory(skip_done_in)) if skip_done_in.strip() else None
            )
            photo = photos.claim_and_load(index, results, call_after_prompt) if results else photos.load_photo(index)
            return (photo.to_tensor(), photo.source) if photo else (ExecutionBlocker(None), ExecutionBlocker(None))

        return run_with_messages(load_outputs)


class SavePhotoNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            "PlumblineSavePhoto",
            "Save Photo (Plumbline)",
            "Saves a result with its photo's name, color profile, depth, dpi and camera data. It never overwrites.",
            ["save image", "save jpeg", "export", "keep filename", "16 bit", "icc", "exif"],
            inputs=[
                io.Image.Input("images", tooltip="The results."),
                io.String.Input("folder", default="edited", tooltip="A folder inside ComfyUI's output folder."),
                io.Combo.Input(
                    "format",
                    options=list(FORMATS),
                    tooltip="auto saves a JPEG for a JPEG or HEIC, unless the result has transparency, and else a PNG.",
                ),
                _SOURCE.Input("source", optional=True, tooltip="From Plumbline Load Photo or Load Folder."),
                io.String.Input(
                    "verdict",
                    optional=True,
                    force_input=True,
                    tooltip="From Plumbline Blend, for the directory's log.csv.",
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls, images: Tensor, folder: str, format: str, source: SourceMetadata | None = None, verdict: str = ""
    ) -> io.NodeOutput:
        roots, texts = get_roots(), get_workflow_metadata(cls.hidden)
        results, saved_paths = ResultDirectory(roots.resolve_output_directory(folder)), []
        subdirectory = "/".join(results.path.relative_to(roots.output).parts)

        def save_images() -> tuple[()]:
            for image in to_color_batch(images, "images"):
                saved_paths.append(
                    path := results.save_image(image, is_transparent(image), source, format, texts, verdict)
                )
                log_info(f"Saved {path.relative_to(roots.output).as_posix()}")
            return ()

        output = run_with_messages(save_images)
        output.ui["images"] = [
            {"filename": path.name, "subfolder": subdirectory, "type": "output"} for path in saved_paths
        ]
        return output


class ExtendNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        sides = [
            io.Int.Input(
                side,
                default=0,
                min=0,
                max=MAX_MARGIN,
                advanced=True,
                tooltip=f"Pixels to add at the {side}, before the aspect is reached.",
            )
            for side in ("left", "top", "right", "bottom")
        ]
        return build_schema(
            "PlumblineExtend",
            "Extend (Plumbline)",
            "Adds gray around an image, to an aspect or by pixels, for a model to outpaint.",
            ["outpaint", "pad image", "uncrop", "expand", "aspect ratio", "canvas size"],
            inputs=[
                io.Image.Input("image", tooltip="The photo, at its full size."),
                io.Combo.Input(
                    "aspect", options=list(ASPECTS), tooltip="Width to height. With none, only the pixels are added."
                ),
                io.Combo.Input("anchor", options=list(ANCHORS), tooltip="Where the photo lies in the new aspect."),
                *sides,
            ],
            outputs=[
                io.Image.Output(tooltip="The photo, unchanged, on a larger gray canvas."),
                io.Mask.Output(tooltip="1 on the new part."),
            ],
        )

    @classmethod
    def execute(
        cls, image: Tensor, aspect: str, anchor: str, left: int, top: int, right: int, bottom: int
    ) -> io.NodeOutput:
        margins = Margins(left, top, right, bottom)
        return run_with_messages(lambda: extend_images(to_color_batch(image, "image"), aspect, anchor, margins))
