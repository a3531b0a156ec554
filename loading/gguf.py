"""ComfyUI-GGUF support: records the loader's arguments, so that a worker process can load the same model."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import comfy.model_detection
import comfy.model_management as manager
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from ..cache.digest import hash_tensors
from ..comfy_compat.models import ComfyModelConfig, Precision, get_diffusion_model
from ..comfy_compat.sampling import override_attribute
from ..utils.checkpoint import Tensors
from .model_files import find_file, get_search_paths
from .source import get_source_path

_SOURCE_ATTACHMENT = "plumbline_gguf"  # attachment key of (path, GgufLoaderConfig)
_PACKAGE = "comfyui_gguf"
_MODULES = ("nodes.py", "ops.py", "loader.py", "dequant.py")  # identify the package under any directory name
_SAMPLE_BYTES = 64  # per weight


class GgufLoaderConfig(NamedTuple):
    package_directory: Path  # ComfyUI-GGUF's directory
    settings: dict[str, Any]  # the inputs of its advanced loader
    weights_digest: str  # distinguishes these weights from another file's


def is_gguf_layer(layer: Any) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer.weight, "tensor_type")


def get_gguf_format(layer: Any) -> str | None:
    """Return the GGML quantization type of `layer`, such as Q4_K, or None if its weight is not from a GGUF file."""
    return getattr(getattr(layer.weight, "tensor_type", None), "name", None)


def attach_gguf_source(model: ModelPatcher, name: str | None) -> ModelPatcher:
    """Record the GGUF file `name` from the workflow on a clone of `model`, because its loader records no path."""
    path = find_file("diffusion_models", name) if name and name.lower().endswith(".gguf") else None
    layers = _find_quantized_layers(model) if path else []
    if not layers or not _is_gguf_package(package_directory := Path(inspect.getfile(type(layers[0]))).parent):
        return model
    dtypes = {key: str(getattr(layers[0], key) or "default") for key in ("dequant_dtype", "patch_dtype")}
    settings: dict[str, Any] = {key: dtype.removeprefix("torch.") for key, dtype in dtypes.items()}
    settings["patch_on_device"] = bool(getattr(model, "patch_on_device", False))
    model = model.clone()
    model.set_attachments(
        _SOURCE_ATTACHMENT, (path, GgufLoaderConfig(package_directory, settings, _compute_weights_digest(model)))
    )
    return model


def get_model_source(model: ModelPatcher) -> tuple[Path | None, GgufLoaderConfig | None]:
    """Return the path that `model` can be reloaded from and, for a GGUF file, its loader config."""
    return model.get_attachment(_SOURCE_ATTACHMENT) or (get_source_path(model), None)


def find_gguf_package() -> Path | None:
    directories = (directory for root in get_search_paths("custom_nodes") for directory in sorted(root.glob("*")))
    return next(
        (directory for directory in directories if directory.suffix != ".disabled" and _is_gguf_package(directory)),
        None,
    )


def load_gguf(
    path: Path, gguf: GgufLoaderConfig, precision: Precision, build_config: Callable[[Tensors], ComfyModelConfig]
) -> ModelPatcher:
    """Call ComfyUI-GGUF's loader in a worker, overriding ComfyUI's architecture and dtype detection."""
    sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE)).__path__ = [str(gguf.package_directory)]
    loader = importlib.import_module(f"{_PACKAGE}.nodes").UnetLoaderGGUF()
    cast_dtype = None if precision.compute == precision.weights else precision.compute
    with (
        override_attribute(folder_paths, "get_full_path", lambda *_: str(path)),
        override_attribute(
            comfy.model_detection, "model_config_from_unet", lambda tensors, *_, **__: build_config(tensors)
        ),
        override_attribute(manager, "unet_dtype", lambda *_, **__: precision.weights),
        override_attribute(manager, "unet_manual_cast", lambda *_, **__: cast_dtype),
    ):
        (model,) = loader.load_unet(path.name, **gguf.settings)
    if _compute_weights_digest(model) != gguf.weights_digest:
        raise ValueError(
            f"{path.name} does not contain the weights that ComfyUI loaded. If it has changed, restart ComfyUI."
        )
    return model


def _is_gguf_package(directory: Path) -> bool:
    return all((directory / name).is_file() for name in _MODULES)


def _find_quantized_layers(model: ModelPatcher) -> list[Any]:
    """Return the GGML-quantized layers. LoRAs are never merged into them, so their bytes equal the file's."""
    return [
        layer
        for _, layer in sorted(get_diffusion_model(model).named_modules())
        if is_gguf_layer(layer) and layer.is_ggml_quantized()
    ]


def _compute_weights_digest(model: ModelPatcher) -> str:
    weights = (layer.weight.as_subclass(torch.Tensor).flatten() for layer in _find_quantized_layers(model))
    return hash_tensors(*(weight[:_SAMPLE_BYTES] for weight in weights)).hex()
