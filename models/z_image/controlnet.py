"""Z-Image's ControlNets: Alibaba PAI's Fun Union and Tile, in versions 1, 2.0, 2.1 and 2.1 lite."""

from torch import nn

from ...comfy_compat.layers import LayerFactory
from ...core.hints import CONTROL_FORMAT, CONTROL_INPAINT_FORMAT
from ...kernels.attention import HEAD_SIZE, add_kernel_selector
from ...utils.checkpoint import Checkpoint
from ..common.controlnet import ControlNet, build_fun_blocks, detect_hint_format

_EMBEDDER, _REFINER = "control_x_embedder", "control_noise_refiner"
_HINT_FORMATS = {64: CONTROL_FORMAT, 132: CONTROL_INPAINT_FORMAT}  # by input features: version 1, later versions
_EPS = 1e-5


class ZImageFunControlNet(ControlNet):
    label = "Fun"

    def __init__(self, checkpoint: Checkpoint, layers: LayerFactory) -> None:
        super().__init__(checkpoint, layers)
        self.hint_format = detect_hint_format(checkpoint, _EMBEDDER, _HINT_FORMATS)
        self.width = checkpoint.get_out_features(f"{_EMBEDDER}.weight")
        self.depth = checkpoint.count_blocks("control_layers")
        width, is_version_1 = self.width, self.hint_format is CONTROL_FORMAT
        self.control_x_embedder = layers.build_linear(64 if is_version_1 else 132, width, bias=True)
        self.control_layers = build_fun_blocks((_build_block(width, layers) for _ in range(self.depth)), width, layers)
        refiner = [_build_block(width, layers) for _ in range(checkpoint.count_blocks(_REFINER))]
        self.control_noise_refiner = (
            nn.ModuleList(refiner) if is_version_1 else build_fun_blocks(refiner, width, layers)
        )

    @staticmethod
    def matches_checkpoint(checkpoint: Checkpoint) -> bool:
        return checkpoint.has_key_matching(r"^control_(all_)?x_embedder\.") and checkpoint.has_key_matching(
            r"^control_layers\.0\.adaLN_mod"
        )

    @staticmethod
    def drop_unused_weights(checkpoint: Checkpoint) -> Checkpoint:
        """Drop the refiner of version 2.0. By mistake it was trained with its main blocks as the refiner instead."""
        output = checkpoint.tensors.get(f"{_REFINER}.0.after_proj.weight")
        if detect_hint_format(checkpoint, _EMBEDDER, _HINT_FORMATS) is CONTROL_FORMAT or (
            output is not None and output.float().any()
        ):
            return checkpoint
        return checkpoint.rename_keys(lambda key: None if key.startswith(_REFINER) else key)


def _build_block(width: int, layers: LayerFactory) -> nn.ModuleDict:
    hidden, linear = width * 8 // 3, layers.build_linear
    attention = nn.ModuleDict({"qkv": linear(width, 3 * width), "out": linear(width, width)})
    attention.update({name: layers.build_rms_norm(HEAD_SIZE, _EPS) for name in ("q_norm", "k_norm")})
    add_kernel_selector(attention)
    mlp = nn.ModuleDict({"w1": linear(width, hidden), "w2": linear(hidden, width), "w3": linear(width, hidden)})
    modulation = nn.Sequential(linear(min(width, 256), 4 * width, bias=True))
    norms = {
        f"{sublayer}_norm{index}": layers.build_rms_norm(width, _EPS)
        for sublayer in ("attention", "ffn")
        for index in (1, 2)
    }
    return nn.ModuleDict({"attention": attention, "feed_forward": mlp, "adaLN_modulation": modulation, **norms})
