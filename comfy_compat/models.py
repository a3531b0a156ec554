"""Construction and inspection of a MODEL: a diffusion model, wrapped in a `BaseModel` and a `ModelPatcher`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import comfy.conds
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import comfy.supported_models_base
import torch
from comfy.latent_formats import LatentFormat
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import nn

from ..utils.checkpoint import Tensors
from .types import Options

ComfyModelConfig: TypeAlias = comfy.supported_models_base.BASE


class Precision(NamedTuple):
    weights: torch.dtype
    compute: torch.dtype


class UnbatchedCond(comfy.conds.CONDConstant):
    """A constant that prevents its conditioning from being batched with another."""

    def can_concat(self, other: object) -> bool:
        return False


class CustomDiffusionModel(nn.Module):
    """A diffusion model that ComfyUI has no class for. `forward` has the built-in Qwen-Image 2.1's signature."""

    dtype: torch.dtype | None

    def forward(
        self,
        x: torch.Tensor,
        timestep: torch.Tensor,
        context: torch.Tensor,
        ref_latents: Sequence[torch.Tensor] | None = None,
        image_slots: Sequence[int] | None = None,
        transformer_options: Options | None = None,
        **conds: Any,
    ) -> torch.Tensor:
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options or {})
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, context, ref_latents, image_slots, transformer_options, **conds)

    def _forward(
        self,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        ref_latents: Sequence[torch.Tensor] | None,
        image_slots: Sequence[int] | None,
        transformer_options: Options,
        **conds: Any,
    ) -> torch.Tensor:
        raise ValueError(
            "This model runs only with Plumbline's patches, and the sampler used the patches of another model. "
            "Connect it as the guider's first model, or pass that model through Plumbline Patch Model."
        )


class CustomBaseModel(comfy.model_base.QwenImage):  # LoRA key maps and reference latents depend on this base
    def __init__(self, config: "CustomModelConfig", device: torch.device | None = None) -> None:
        super().__init__(config, device=device, unet_model=config.diffusion_model_class)


class CustomModelConfig(ComfyModelConfig):
    """The config of a `CustomDiffusionModel`, which receives `unet_config`, `operations`, `dtype` and `device`."""

    diffusion_model_class: type[CustomDiffusionModel]
    base_model_class: type[CustomBaseModel] = CustomBaseModel
    unet_extra_config: Mapping[str, object] = {}
    supported_inference_dtypes = (torch.bfloat16, torch.float32)

    def get_model(self, state_dict: object, prefix: str = "", device: torch.device | None = None) -> CustomBaseModel:
        return self.base_model_class(self, device)


def build_builtin_config(name: str, unet_config: dict[str, Any]) -> ComfyModelConfig:
    """Build the built-in config `name` at any model size. ComfyUI's detection supports only the released sizes."""
    return getattr(comfy.supported_models, name)(unet_config)


def build_model(
    config: ComfyModelConfig,
    precision: Precision,
    quantized: bool,
    fp8_matmuls: bool,
    latent_format: LatentFormat | None,
) -> BaseModel:
    """Build the model without allocating its weights, which would count against the Windows paging file."""
    if quantized:
        config.quant_config = {"mixed_ops": True}
    needs_cast = quantized or precision.weights != precision.compute
    config.set_inference_dtype(precision.weights, precision.compute if needs_cast else None)
    config.latent_format = latent_format or config.latent_format
    config.optimizations["fp8"] = fp8_matmuls
    model = config.get_model({}, device=None if quantized else "meta")  # quantized layers allocate nothing
    model.device = None
    return model


def create_patcher(
    module: nn.Module,
    source: Path | Tensors | None = None,
    dynamic: bool = True,
    devices: tuple[torch.device, torch.device] | None = None,
) -> ModelPatcher:
    """Wrap `module` in a patcher, so that ComfyUI manages its memory.

    Loading one non-dynamic patcher makes ComfyUI fully unload all dynamic ones.
    """
    patcher_class = comfy.model_patcher.CoreModelPatcher if dynamic else ModelPatcher
    devices = devices or (comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device())
    return patcher_class(module, *devices, **get_storage_kwargs(source))


def get_storage_kwargs(source: Path | Tensors | None) -> dict[str, bool]:
    """Return the patcher's `fast_disk` argument, with which newer releases pin less RAM. Tensors record their file."""
    if source is None or "fast_disk" not in inspect.signature(ModelPatcher).parameters:
        return {}
    from comfy.storage import model_fast_disk, state_dict_fast_disk

    if not isinstance(source, Path):
        return {"fast_disk": state_dict_fast_disk(source)}
    files = sorted(source.glob("*.safetensors")) if source.is_dir() else [source]  # file sizes matter too
    return {"fast_disk": model_fast_disk(list(map(str, files)))}


def set_reload_function(patcher: ModelPatcher, load: Callable[..., ModelPatcher], *arguments: object) -> None:
    """Register `load`, which ComfyUI calls to get a copy for another device, or a patchable one (`disable_dynamic`)."""
    patcher.cached_patcher_init = (load, arguments)


def get_unet_config(model: ModelPatcher) -> dict[str, Any]:
    return model.model.model_config.unet_config


def uses_fp8_matmuls(model: ModelPatcher) -> bool:
    return model.model.model_config.optimizations.get("fp8", False)


def get_precision(model: ModelPatcher) -> Precision:
    weights = model.model.get_dtype()
    return Precision(weights, model.get_model_object("manual_cast_dtype") or weights)


def get_diffusion_model(model: ModelPatcher) -> Any:
    diffusion_model = model.model.diffusion_model
    return getattr(diffusion_model, "_orig_mod", diffusion_model)  # under torch.compile


def disable_builtin_kv_cache(model: ModelPatcher) -> None:
    """Stop the built-in Qwen-Image 2.1 from reserving memory for a KV cache that only its own forward pass fills."""
    if hasattr(model.model, "get_writable_model"):
        model.add_object_patch("get_writable_model", lambda *_, **__: None)


def bind_forward_arguments(diffusion_model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a wrapper's arguments by name. After the first three, their order varies by model class and release."""
    names = ["x", "timestep", "context", *list(inspect.signature(type(diffusion_model)._forward).parameters)[4:]]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules
