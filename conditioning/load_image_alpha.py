"""Recover the alpha channel that the built-in Load Image node leaves out of its IMAGE output."""

from pathlib import PurePath

import torch
from torch import Tensor

from ..comfy_compat.graph import PromptNode, get_executing_node
from ..utils.messages import log_info

_LOADER_TYPES = ("LoadImage", "LoadImageOutput")
_OPAQUE_SUFFIXES = (".jpg", ".jpeg")
_MASK_EDITOR_PREFIX = "clipspace"  # of the files in which the mask editor stores a painted mask as alpha


def restore_alpha(image: Tensor, input_name: str) -> Tensor:
    """Return `image` with its file's alpha, if the running node's `input_name` is linked directly to Load Image.

    Alpha that serves as a mask is not transparency: the mask editor wrote it, or it feeds the node's `mask` input.
    """
    node = get_executing_node()
    if node is None or (loader := node.input_nodes.get(input_name)) is None or loader.class_type not in _LOADER_TYPES:
        return image
    label = input_name.rpartition(".")[2]
    if (filename := loader.constant_inputs.get("image")) is None:
        log_info(
            f"{label}: Load Image's file name is linked, so transparency is not read. Plumbline Load Photo reads it."
        )
        return image
    if filename.lower().endswith(_OPAQUE_SUFFIXES):  # saves decoding a large photo again for each prompt
        return image
    from nodes import LoadImage  # importing it loads most of ComfyUI, which a worker process does not need

    _, transparency = LoadImage().load_image(filename)
    if not transparency.any() or transparency.shape != image.shape[:-1]:
        return image
    if PurePath(filename).name.startswith(_MASK_EDITOR_PREFIX) or _is_mask_input_from(node, loader):
        log_info(
            f"{label}: the alpha of {filename} is a mask. For both a mask and transparency, use Plumbline Load Photo."
        )
        return image
    log_info(f"{label}: transparency was read from {filename}.")
    return torch.cat([image, 1 - transparency[..., None].to(image)], dim=-1)


def _is_mask_input_from(node: PromptNode, loader: PromptNode) -> bool:
    """Return True if the `mask` input of `node` is computed from the MASK output of `loader`."""
    if (source := node.input_nodes.get("mask")) is None:
        return False
    mask_output = [loader.id, 1]
    upstream_inputs = (value for other in (source, *source.iter_ancestors()) for value in other.inputs.values())
    return node.inputs["mask"] == mask_output or mask_output in upstream_inputs
