"""Node schemas. Saved workflows depend on every id, name, choice and order here."""

from comfy_api.latest import ComfyExtension, io

from ..comfy_compat.server import show_node_message
from ..utils.messages import default_listeners
from .controlnet import ControlNetNode
from .convert_routes import add_convert_routes
from .encode import EncodeNode
from .guidance import NegativeNode, RegionNode
from .loaders import LoadCheckpointNode, LoadFilesNode, LoadPipelineNode, PatchModelNode
from .lora import LoadLoraNode
from .parallel import ParallelNode
from .photo_routes import add_photo_routes
from .photos import ExtendNode, LoadDirectoryNode, LoadPhotoNode, SavePhotoNode
from .retouch import BlendNode, CropNode
from .sampling import DecodeNode, SamplerNode, SchedulerNode, TrueCFGNode
from .tiles import TilesNode
from .verify import VerifyNode


class PlumblineExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_photo_routes()
        add_convert_routes()
        default_listeners.append(show_node_message)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadPipelineNode,
            LoadFilesNode,
            LoadCheckpointNode,
            PatchModelNode,
            LoadLoraNode,
            ControlNetNode,
            NegativeNode,
            TilesNode,
            EncodeNode,
            RegionNode,
            SamplerNode,
            TrueCFGNode,
            SchedulerNode,
            DecodeNode,
            LoadPhotoNode,
            LoadDirectoryNode,
            SavePhotoNode,
            ExtendNode,
            CropNode,
            BlendNode,
            ParallelNode,
            VerifyNode,
        ]
