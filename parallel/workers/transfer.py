"""Serialization of a MODEL: its file path, which each worker loads, and its weight patches."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comfy.model_patcher import ModelPatcher

from ...comfy_compat.models import ComfyModelConfig, get_precision, uses_fp8_matmuls
from ...comfy_compat.module_configs import apply_module_configs, get_module_configs
from ...comfy_compat.patches import WeightPatches, clone_with_patches, get_weight_patches
from ...core.variants import SamplingConfig
from ...loading.gguf import get_model_source, load_gguf
from ...loading.transformer import load_transformer
from ...lora.weight_adapters import ADAPTER_TYPES, is_serializable_adapter
from ...model_patches.attach import attach_sampling_config, get_sampling_config
from ...models import ARCHITECTURES, VARIANTS
from ...utils.checkpoint import Checkpoint, Tensors
from ...utils.files import FileSignature, get_file_signature
from .codec import is_plain_data
from .messages import ApplyPatches, LoadModel, SerializedAdapter


def serialize_model(model: ModelPatcher) -> LoadModel:
    source, gguf = get_model_source(model)
    assert source is not None
    variant = get_sampling_config(model).variant.name
    return LoadModel(source, get_file_signatures(source), variant, get_precision(model), uses_fp8_matmuls(model), gguf)


def list_weight_files(source: Path) -> list[Path]:
    return sorted(source.glob("*.safetensors")) if source.is_dir() else [source]


def get_file_signatures(source: Path) -> list[FileSignature]:
    return list(map(get_file_signature, list_weight_files(source)))


def deserialize_model(request: LoadModel) -> ModelPatcher:
    variant = VARIANTS[request.variant]

    def build_config(tensors: Tensors) -> ComfyModelConfig:
        return ARCHITECTURES[variant.family].build_config(Checkpoint(request.path.name, tensors), variant)

    if request.gguf:
        model = load_gguf(request.path, request.gguf, request.precision, build_config)
    else:
        model = load_transformer(
            request.path, variant, request.precision, disable_dynamic=True, fp8_matmuls=request.fp8_matmuls
        )
    return attach_sampling_config(model, SamplingConfig(variant, variant.schedule))


def can_serialize_patches(model: ModelPatcher) -> bool:
    deltas = (patch.delta for key_patches in get_weight_patches(model).values() for patch in key_patches)
    return all(is_plain_data(delta.weights if is_serializable_adapter(delta) else delta) for delta in deltas)


def serialize_patches(model: ModelPatcher) -> ApplyPatches:
    def serialize_delta(delta: Any) -> Any:
        return delta if isinstance(delta, tuple) else SerializedAdapter(type(delta).__name__, delta.weights)

    return ApplyPatches(
        _map_deltas(serialize_delta, get_weight_patches(model)), get_module_configs(model), model.force_cast_weights
    )


def deserialize_patches(base: ModelPatcher, request: ApplyPatches) -> ModelPatcher:
    def deserialize_delta(delta: Any) -> Any:
        return ADAPTER_TYPES[delta.kind](set(), delta.weights) if isinstance(delta, SerializedAdapter) else delta

    model = clone_with_patches(base, _map_deltas(deserialize_delta, request.patches), uuid.uuid4())
    model.force_cast_weights = request.force_cast
    apply_module_configs(model, request.module_configs)
    return model


def _map_deltas(transform: Callable[[Any], Any], patches: WeightPatches) -> WeightPatches:
    return {
        key: [patch._replace(delta=transform(patch.delta)) for patch in key_patches]
        for key, key_patches in patches.items()
    }
