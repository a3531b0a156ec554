"""Probe nodes for test_comfyui_features.py, and mocks of the hardware that some ComfyUI features require."""

import gc
import inspect
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import comfy.model_base
import torch
from comfy.cli_args import args as flags
from comfy.model_management import current_loaded_models
from safetensors.torch import load_file, save_file

from . import PROBES, get_pack_module, register_node

LEAF_CLASS_NAMES = {"EmbedND", "ComfyAttention", "TargetEmbeddings"}
MODEL_MODULE_NAMES = [f"comfy.ldm.{name}.model" for name in ("lumina", "qwen_image", "qwen_image21")]
PATCHES, CALL_COUNTS = ExitStack(), Counter()


@register_node(model="MODEL", clip="CLIP", vae="VAE")
def FastDisk(model, clip, vae):
    gc.collect()
    entries = (entry for entry in current_loaded_models if entry.real_model() is clip.cond_stage_model)
    fast_disk_flags = [patcher.fast_disk for patcher in (model, clip.patcher, vae.patcher)]
    return {"ui": {"result": fast_disk_flags, "dead": [sum(entry.is_dead() for entry in entries)]}}


@register_node(model="MODEL")
def PreviewDecoder(model):
    return {"ui": {"result": [model.get_model_object("latent_format").taesd_decoder_name]}}


@register_node(("MODEL",), model="MODEL")
def MasklessAttention(model):
    """Drop the attention mask unless full precision is requested, as KJNodes' Sage patch does."""

    def override_attention(attend, q, k, v, heads, mask=None, **kwargs):
        return attend(q, k, v, heads, None if kwargs.get("low_precision_attention", True) else mask, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override_attention
    return (model,)


@register_node(("MODEL",), model="MODEL", kind="STRING", gain="FLOAT")
def Amplify(model, kind, gain):
    """Multiply by `gain` the tensor that passes through the built-in 2.1 model's hook `kind`."""
    model = model.clone()
    if kind == "attn1_patch":
        model.set_model_patch(lambda q, k, v, **_: {"v": gain * v}, kind)
    elif kind == "replacement":
        replacement = lambda inputs, extra: {"img": gain * extra["original_block"](inputs)["img"]}  # noqa: E731
        model.set_model_patch_replace(replacement, "dit", "single_block", 0)
    else:
        model.set_model_patch(lambda inputs: inputs | {"img": gain * inputs["img"]}, kind)
    return (model,)


@register_node(("MODEL",), model="MODEL")
def Overflow(model):
    model = model.clone()
    model.set_model_patch(lambda inputs: inputs | {"img": inputs["img"] * torch.inf}, "post_input")
    return (model,)


def change_signatures():
    """Add a required argument to the methods of ComfyUI's transformer modules, except leaves and entry points."""

    def add_argument(method):
        return lambda self, *args, a_new_argument, **kwargs: method(self, *args, **kwargs)

    for module in filter(None, map(sys.modules.get, MODEL_MODULE_NAMES)):  # 0.30 has no qwen_image21
        for module_class in vars(module).values():
            if (
                isinstance(module_class, type)
                and issubclass(module_class, torch.nn.Module)
                and module_class.__name__ not in LEAF_CLASS_NAMES
            ):
                entry_points = ("forward", "_forward", "reset_prefix_cache") if "_forward" in vars(module_class) else ()
                for name, method in list(vars(module_class).items()):
                    if inspect.isfunction(method) and name[:2] != "__" and name not in entry_points:
                        PATCHES.enter_context(patch.object(module_class, name, add_argument(method)))


def quantize_file(path, kind):
    """Save `path` quantized to `kind`, and its dequantized weights. Only the newest comfy-kitchen supports w4a8."""
    stored, dequantized = get_pack_module("verify.files").quantize_state_dict(load_file(path), kind)
    for tensors, suffix in ((stored, kind), (dequantized, "dequantized")):
        save_file({key: t.contiguous().clone() for key, t in tensors.items()}, f"{path}.{suffix}")


def mock_fast_storage():
    """Report every existing file as being on a fast disk."""
    PATCHES.enter_context(patch("comfy.storage.fast_storage", lambda path: Path(path).is_file()))


def mock_int8_attention():
    """Replace comfy-kitchen's CUDA kernel with exact attention, so that the image can be compared, and count calls."""

    def compute_attention(q, k, v, scale=None, attn_mask=None):
        CALL_COUNTS["int8_attention"] += 1
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale)

    replacements = {
        "comfy.ldm.modules.attention.COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE": True,
        "comfy_kitchen.int8_attention_is_available": lambda device=None: True,
        "comfy_kitchen.int8_attention": compute_attention,
        "comfy_kitchen.prequantize_int8_attention": compute_attention,
        "comfy_kitchen.int8_attention_from_prequantized": lambda output: output,
    }
    for target, replacement in replacements.items():
        PATCHES.enter_context(patch(target, replacement))


def count_prefix_cache_requests():
    get_writable_model = comfy.model_base.QwenImage21.get_writable_model

    def count_call(*args, **kwargs):
        CALL_COUNTS["get_writable_model"] += 1
        return get_writable_model(*args, **kwargs)

    PATCHES.enter_context(patch.object(comfy.model_base.QwenImage21, "get_writable_model", count_call))


def set_flags(**values):
    PATCHES.enter_context(patch.multiple(flags, **values))


def undo_patches():
    PATCHES.close()
    CALL_COUNTS.clear()


def count_tensor_bytes():
    gc.collect()
    return sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)


PROBES.update(
    get_call_counts=CALL_COUNTS.copy,
    quantize_file=quantize_file,
    set_flags=set_flags,
    count_tensor_bytes=count_tensor_bytes,
)
PROBES.update(change_signatures=change_signatures, count_prefix_cache_requests=count_prefix_cache_requests)
PROBES.update(mock_fast_storage=mock_fast_storage, mock_int8_attention=mock_int8_attention, undo_patches=undo_patches)
gc.freeze()  # exclude imported objects, or each collection takes half a second
