"""Qwen-Image's ControlNets: InstantX's Union and Inpainting, and Alibaba PAI's Fun Union."""

from torch import nn

from ...comfy_compat.layers import LayerFactory
from ...core.hints import CONTROL_FORMAT, CONTROL_INPAINT_FORMAT, HintFormat
from ...kernels.attention import HEAD_SIZE, add_kernel_selector
from ...utils.checkpoint import Checkpoint
from ..common.controlnet import ControlNet, build_fun_blocks, detect_hint_format
from .block import EPS


class InstantXControlNet(ControlNet):
    """The model's architecture with fewer blocks. Each residual is added after every block of an interval."""

    label, uses_positive_prompt = "InstantX", True

    def __init__(self, checkpoint: Checkpoint, layers: LayerFactory) -> None:
        super().__init__(checkpoint, layers)
        formats = {64: CONTROL_FORMAT, 68: HintFormat(("masked", "kept"), fill=0)}
        self.hint_format = detect_hint_format(checkpoint, "controlnet_x_embedder", formats)
        self.width = checkpoint.get_out_features("img_in.weight")
        self.depth = checkpoint.count_blocks("transformer_blocks")
        width, text_width = self.width, checkpoint.get_out_features("txt_norm.weight")
        time_layers = {
            "linear_1": layers.build_linear(256, width, bias=True),
            "linear_2": layers.build_linear(width, width, bias=True),
        }
        self.time_text_embed = nn.ModuleDict({"timestep_embedder": nn.ModuleDict(time_layers)})
        self.txt_norm = layers.build_rms_norm(text_width, EPS)
        self.txt_in = layers.build_linear(text_width, width, bias=True)
        self.img_in = layers.build_linear(64, width, bias=True)
        self.controlnet_x_embedder = layers.build_linear(
            64 if self.hint_format is CONTROL_FORMAT else 68, width, bias=True
        )
        self.transformer_blocks = nn.ModuleList(_build_block(width, layers) for _ in range(self.depth))
        self.controlnet_blocks = nn.ModuleList(layers.build_linear(width, width, bias=True) for _ in range(self.depth))

    @staticmethod
    def matches_checkpoint(checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"^controlnet_x_embedder\.") and checkpoint.has_key_matching(r"img_mod\.1\.")


class QwenFunControlNet(ControlNet):
    """Uses the model's embedders. Each residual is added after the first block of an interval of model blocks."""

    label = "Fun"

    def __init__(self, checkpoint: Checkpoint, layers: LayerFactory) -> None:
        super().__init__(checkpoint, layers)
        self.hint_format = detect_hint_format(checkpoint, "control_img_in", {132: CONTROL_INPAINT_FORMAT})
        self.width = checkpoint.get_out_features("control_img_in.weight")
        self.depth = checkpoint.count_blocks("control_blocks")
        self.control_img_in = layers.build_linear(132, self.width, bias=True)
        self.control_blocks = build_fun_blocks(
            (_build_block(self.width, layers) for _ in range(self.depth)), self.width, layers
        )

    @staticmethod
    def matches_checkpoint(checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"^control_blocks\.0\.img_mod\.1\.")


def _build_block(width: int, layers: LayerFactory) -> nn.ModuleDict:
    def build_linear(in_features: int = width, out_features: int = width) -> nn.Module:
        return layers.build_linear(in_features, out_features, bias=True)

    projections = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    attn = nn.ModuleDict({name: build_linear() for name in projections} | {"to_out": nn.ModuleList([build_linear()])})
    attn.update({f"norm_{name}": layers.build_rms_norm(HEAD_SIZE, EPS) for name in ("q", "k", "added_q", "added_k")})
    add_kernel_selector(attn)
    block = nn.ModuleDict({"attn": attn})
    for stream in ("img", "txt"):
        mlp = [nn.ModuleDict({"proj": build_linear(width, 4 * width)}), nn.Identity(), build_linear(4 * width, width)]
        block[f"{stream}_mlp"] = nn.ModuleDict({"net": nn.ModuleList(mlp)})
        block[f"{stream}_mod"] = nn.Sequential(nn.SiLU(), build_linear(width, 6 * width))
    return block
