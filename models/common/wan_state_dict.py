"""Key conversion for the Qwen VAEs, from diffusers' keys to the Wan keys that single files and ComfyUI use."""

import re

from ...utils.checkpoint import Checkpoint

_RESNET_KEYS = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}
_OUTER_KEYS = {
    "quant_conv": "conv1",
    "post_quant_conv": "conv2",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
}
RESNETS_PER_STAGE = 2  # in the encoder; a decoder stage has one more


def is_wan_vae(checkpoint: Checkpoint, latent_channels: int) -> bool:
    conv_in = checkpoint.tensors.get("decoder.conv_in.weight", checkpoint.tensors.get("decoder.conv1.weight"))
    return conv_in is not None and conv_in.shape[1:2] == (latent_channels,) and checkpoint.has_key_matching(r"\.gamma$")


def to_wan_key(key: str, nested: bool) -> str:
    """Convert a diffusers `key` to Wan's. Stages are flat in Qwen-Image (Wan 2.1) and `nested` in 2.1 (Wan 2.2)."""
    key = re.sub(r"(?<=\d\.)(norm[12]|conv[12]|conv_shortcut)(?=\.)", lambda match: _RESNET_KEYS[match[0]], key)
    key = re.sub(rf"\b({'|'.join(_OUTER_KEYS)})(?=\.)", lambda match: _OUTER_KEYS[match[0]], key)

    def convert_stage(match: re.Match[str]) -> str:
        direction, stage_index = match["direction"], int(match["stage"])
        stage_length = RESNETS_PER_STAGE + (direction == "up") + 1
        layer_index = int(match["resnet"] or stage_length - 1)
        return (
            f"{direction}samples.{stage_index}.{direction}samples.{layer_index}"
            if nested
            else f"{direction}samples.{stage_index * stage_length + layer_index}"
        )

    stage_pattern = r"(?P<direction>up|down)_blocks\.(?P<stage>\d+)\.(resnets\.(?P<resnet>\d+)|(up|down)sampler(s\.0)?)"
    return re.sub(stage_pattern, convert_stage, key).replace("down_blocks", "downsamples")
