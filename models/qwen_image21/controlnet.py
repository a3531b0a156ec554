"""Qwen-Image 2.1's ControlNet: Alibaba PAI's Fun Union."""

from ...comfy_compat.layers import LayerFactory
from ...core.hints import CONTROL_INPAINT_FORMAT
from ...utils.checkpoint import Checkpoint
from ..common.controlnet import ControlNet, build_fun_blocks, detect_hint_format
from .model import build_block, detect_mlp_config


class Qwen21FunControlNet(ControlNet):
    label = "Fun"

    def __init__(self, checkpoint: Checkpoint, layers: LayerFactory) -> None:
        super().__init__(checkpoint, layers)
        self.hint_format = detect_hint_format(checkpoint, "control_img_in", {129: CONTROL_INPAINT_FORMAT})
        self.width = checkpoint.get_out_features("control_img_in.weight")
        self.depth = checkpoint.count_blocks("control_blocks")
        blocks = (
            build_block(self.width, *detect_mlp_config(checkpoint, "control_blocks"), layers) for _ in range(self.depth)
        )
        self.control_img_in = layers.build_linear(129, self.width, bias=True)
        self.control_blocks = build_fun_blocks(blocks, self.width, layers)

    @staticmethod
    def matches_checkpoint(checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"^control_blocks\.0\.img_mlp\.out\.")
