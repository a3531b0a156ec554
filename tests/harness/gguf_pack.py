"""Write and load GGUF files. ComfyUI-GGUF is on no package index, so a stub is used unless COMFYUI_GGUF_DIR is set."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import comfy.model_detection
import folder_paths
import gguf
import torch

from comfyui_plumbline.loading import patch_model as patch_model_module
from comfyui_plumbline.models import ARCHITECTURES, VARIANTS
from comfyui_plumbline.utils.checkpoint import Checkpoint

from . import files

PACK_DIRECTORY = Path(os.environ.get("COMFYUI_GGUF_DIR") or Path(__file__).with_name("gguf_stub"))
IMAGE_MODELS = {"qwen-image": "qwen_image", "qwen-image-2.1": "qwen_image21", "z-image": "lumina2"}
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_gguf(directory, path):
    """Write the transformer in `directory` to `path` as Q8_0, and return the dequantized weights."""
    writer, dequantized = gguf.GGUFWriter(path, "qwen_image"), {}
    for key, tensor in files.convert_transformer(files.load_weights(directory / "transformer")).items():
        values = tensor.float().numpy()
        if (
            tensor.ndim == 2
            and tensor.shape[1] % 32 == 0
            and any(part in key for part in ("blocks.", "layers.", "refiner."))
        ):
            writer.add_tensor(key, packed := gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
            values = gguf.dequantize(packed, Q8_0)
        else:
            writer.add_tensor(key, values)
        dequantized[key] = torch.tensor(values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return dequantized


def load_and_patch(path, dequantized, name, workflow_file_name=None):
    """Load `path` with ComfyUI-GGUF and apply Patch Model, as if the workflow named `workflow_file_name`."""
    sys.modules.setdefault("comfyui_gguf", ModuleType("comfyui_gguf")).__path__ = [str(PACK_DIRECTORY)]
    loader, variant = importlib.import_module("comfyui_gguf.nodes").UnetLoaderGGUF(), VARIANTS[name]
    config = ARCHITECTURES[variant.family].build_config(Checkpoint(name, dequantized), variant)
    with (
        # ComfyUI detects only the released widths.
        patch.object(comfy.model_detection, "model_config_from_unet", return_value=config),
        patch.object(folder_paths, "get_full_path", lambda _, file: str(path.with_name(file))),
        patch.object(patch_model_module, "find_upstream_model_file", return_value=workflow_file_name or path.name),
    ):
        (model,) = loader.load_unet(path.name, dequant_dtype="target")
        with patch.dict(model.model.model_config.unet_config, image_model=IMAGE_MODELS[name]):
            return patch_model_module.patch_model(model, name)
