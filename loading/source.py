"""The source file of a MODEL.

The built-in loaders cache a model after its file has changed, although its weights may be mapped from that file.
"""

from pathlib import Path

import comfy.sd
from comfy.model_patcher import ModelPatcher

from ..utils.files import get_file_signature
from .header import SAFETENSORS_SUFFIXES
from .transformer import load_transformer

_SIGNATURE_ATTRIBUTE = "plumbline_stamp"  # set on a model: its file's signature when first seen


def get_source_path(model: ModelPatcher) -> Path | None:
    """Return the safetensors file or directory that `load_transformer` or a built-in loader read `model` from."""
    loader, arguments, *_ = model.cached_patcher_init or (None, [])
    if loader not in (load_transformer, comfy.sd.load_diffusion_model, comfy.sd.load_checkpoint_guess_config):
        return None
    path = Path(arguments[0])
    return path if path.is_dir() or path.suffix.lower() in SAFETENSORS_SUFFIXES else None


def reload_if_changed(model: ModelPatcher) -> ModelPatcher:
    """Return `model` or, if its file has changed, a clone with the same patches on the reloaded weights."""
    signature = get_file_signature(path) if (path := get_source_path(model)) else None
    if signature is None or vars(model.model).setdefault(_SIGNATURE_ATTRIBUTE, signature) == signature:
        return model
    load, arguments, *output = model.cached_patcher_init
    reloaded = load(*arguments)[output[0]] if output else load(*arguments)
    clone = model.clone(model_override=reloaded.get_clone_model_override())
    clone.parent, clone.clone_base_uuid, clone.size = reloaded, reloaded.clone_base_uuid, reloaded.model_size()
    return clone
