"""The Tiles node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..sampling.tiling.attach import enable_tiling
from .base import MODEL_INPUT, build_schema, run_with_messages


class TilesNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size = "A tile has at most the area of a square with this side. Lower it to save memory."
        overlap = "Pixels that neighboring tiles share. More hides a seam better, and is slower."
        return build_schema(
            "PlumblineTiles",
            "Tiles (Plumbline)",
            "Samples an image of any size in tiles, each with its own part of the references and control images.",
            ["upscale", "enlarge", "tiled diffusion", "ultimate sd upscale", "multidiffusion", "large image", "4k"],
            inputs=[
                MODEL_INPUT,
                io.Int.Input("tile_size", default=1024, min=64, max=4096, step=32, tooltip=size),
                io.Int.Input("overlap", default=128, min=16, max=2048, step=16, tooltip=overlap),
            ],
            outputs=[io.Model.Output(tooltip="The model, for Plumbline Encode and then any sampler.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, tile_size: int, overlap: int) -> io.NodeOutput:
        return run_with_messages(lambda: enable_tiling(model, tile_size, overlap))
