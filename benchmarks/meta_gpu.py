"""The meta device as ComfyUI's GPU, so that the real loaders and samplers run at full size without arithmetic.

with emulate_gpu(gpu):
    first_step, second_step = count_steps(load_plumbline_model("z-image"), "z-image", build_conditioning("z-image"))
print(seconds(second_step, gpu))
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from common import VARIANTS, Conditioning, load_model, sample_euler

# isort: split
import comfy.sd
import diffusers
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy_kitchen.backends import eager
from comfy_kitchen.registry import registry
from roofline import Cost, GpuSpec, count_kernels
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading import controlnet
from comfyui_plumbline.utils.checkpoint import Checkpoint, Tensors
from comfyui_plumbline.verify.controlnets import CONTROLNET_VARIANTS as CONTROLNET_VARIANTS
from comfyui_plumbline.verify.controlnets import build_controlnet_module
from comfyui_plumbline.verify.files import quantize_state_dict, to_single_file
from comfyui_plumbline.verify.full_size import NO_FILE

META = torch.device("meta")
IMAGE_SIZE = Size(1024, 1024)
TEXT_TOKEN_COUNT = 64
LORA_TYPES = ("LoRA", "LoKr", "DoRA", "LoHa")

_TEXT_WIDTHS = {"qwen-image": 3584, "qwen-image-edit-2511": 3584, "qwen-image-2.1": 4096, "z-image": 2560}
CONTROLNET_DEPTHS = {"InstantX Union": 5, "Qwen-Image Fun": 5, "Z-Image Fun 1": 6, "Z-Image Fun 2.1": 15, "2.1 Fun": 16}
_LORA_TARGETS = re.compile(r"\.\d+\.(attn|attention|\w+_mlp|feed_forward)\.")
_MAX_TRACKED_BYTES = 256


class _ValueTrackingMode(TorchDispatchMode):
    """Small meta tensors, such as sigmas, keep their values. Larger ones read as ones, and as equal to each other."""

    def __init__(self) -> None:
        super().__init__()
        self.values = WeakKeyDictionary[torch.UntypedStorage, Tensor]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if operator.is_view or not (kwargs.get("device") == META or any(tensor.is_meta for tensor in inputs)):
            return operator(*args, **kwargs)
        copies_to_cpu = kwargs.get("device") == torch.device("cpu") or (name == "copy_" and args[0].is_cpu)
        if copies_to_cpu or name in ("_local_scalar_dense", "equal", "nonzero"):
            return self._run_on_cpu(operator, args, kwargs)
        if name == "scaled_dot_product_attention":  # CUDA's kernels return a token-major layout
            return args[0].new_empty(args[0].transpose(1, 2).shape).transpose(1, 2)
        result = operator(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if operator.namespace == "aten" and "empty" not in name and outputs and all(map(_is_small, inputs + outputs)):
            for tensor, values in zip(outputs, tree_leaves(self._run_on_cpu(operator, args, kwargs)), strict=True):
                self._get_values(tensor).copy_(values)
        elif name in ("any", "mm") and _is_small(result):  # no tensor differs, and no noise correlates with a reference
            self._get_values(result).zero_()
        return result

    def _run_on_cpu(self, operator: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._get_values, (args, kwargs))
        return operator(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def _get_values(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if not _is_small(tensor):
            return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        if (storage := tensor.untyped_storage()) not in self.values:
            self.values[storage] = torch.ones(_MAX_TRACKED_BYTES // tensor.itemsize, dtype=tensor.dtype)
        values = self.values[storage].view(tensor.dtype)
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_small(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= _MAX_TRACKED_BYTES


class _CpuGenerator(torch.Generator):
    """A CPU generator for any `device`: stochastic rounding requests one, and the meta device has none."""

    def __new__(cls, device: object = None) -> "_CpuGenerator":
        return super().__new__(cls)


def _get_memory_size(_: object = None, torch_free_too: bool = False) -> Any:
    return (1 << 40, 0) if torch_free_too else 1 << 40


@contextmanager
def emulate_gpu(gpu: GpuSpec) -> Iterator[None]:
    """Make ComfyUI select the kernels of `gpu`, with unlimited memory."""
    return_values = {
        "get_torch_device": META,
        "should_use_bf16": True,
        "should_use_fp16": True,
        "supports_cast": True,
        "supports_fp8_compute": "fp8" in gpu.tflops,
        "supports_nvfp4_compute": "fp4" in gpu.tflops,
        "supports_mxfp8_compute": "fp4" in gpu.tflops,
    }
    load = torch.nn.Module.load_state_dict

    def load_without_copying(module: torch.nn.Module, tensors: Tensors, strict: bool = True, **_: object) -> Any:
        return load(module, tensors, strict, assign=True)

    with ExitStack() as stack:
        for name, value in return_values.items():
            stack.enter_context(patch.object(model_management, name, lambda *_, value=value, **__: value))
        stack.enter_context(
            patch.multiple(model_management, get_free_memory=_get_memory_size, get_total_memory=_get_memory_size)
        )
        stack.enter_context(patch.object(model_management, "current_loaded_models", []))
        stack.enter_context(patch.object(registry, "get_implementation", lambda name, **_: getattr(eager, name)))
        stack.enter_context(patch.object(torch.nn.Module, "load_state_dict", load_without_copying))
        stack.enter_context(patch.object(torch, "Generator", _CpuGenerator))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(_ValueTrackingMode())
        with count_kernels():  # decomposes operators and unwraps quantized tensors for _ValueTrackingMode
            yield


def _allocate_on_cpu(tensors: Tensors) -> Tensors:
    """Replace meta tensors by CPU tensors. A matrix's pages are never touched, so they take no memory."""
    return {
        key: (torch.empty if tensor.ndim > 1 else torch.zeros)(tensor.shape, dtype=tensor.dtype)
        if tensor.is_meta
        else tensor
        for key, tensor in tensors.items()
    }


@cache
def _build_transformer(variant_name: str, depth: int | None) -> torch.nn.Module:
    """Return diffusers' module on the meta device. `depth` is the block count, or None for the released one."""
    with torch.device("meta"):
        if variant_name == "z-image":
            module = diffusers.ZImageTransformer2DModel(n_layers=depth or 30)
        elif variant_name == "qwen-image-2.1":
            module = diffusers.QwenImage21Transformer2DModel(num_layers=depth or 32)
        else:
            module = diffusers.QwenImageTransformer2DModel(num_layers=depth or 60, zero_cond_t="2511" in variant_name)
    return torch.nn.Module.to(module, torch.bfloat16)


@cache
def _build_checkpoint(variant_name: str, weight_format: str, depth: int | None) -> Tensors:
    tensors = to_single_file(VARIANTS[variant_name].family, _build_transformer(variant_name, depth).state_dict())
    return _allocate_on_cpu(tensors if weight_format == "bf16" else quantize_state_dict(tensors, weight_format)[0])


def load_plumbline_model(variant_name: str, weight_format: str = "bf16", depth: int | None = None) -> ModelPatcher:
    checkpoint = Checkpoint(variant_name, dict(_build_checkpoint(variant_name, weight_format, depth)))
    return load_model(NO_FILE, variant_name, "bf16", file=checkpoint)


def load_builtin_model(variant_name: str, weight_format: str = "bf16", depth: int | None = None) -> ModelPatcher:
    model = comfy.sd.load_diffusion_model_state_dict(dict(_build_checkpoint(variant_name, weight_format, depth)))
    if model is None:
        raise SystemExit(f"This ComfyUI has no built-in {variant_name}. Set COMFYUI_DIR to a current checkout.")
    return model


def save_lora(directory: Path, variant_name: str, depth: int, rank: int, lora_type: str = "LoRA") -> Path:
    """Write an adapter for every attention and MLP layer of the blocks. Its values do not affect the cost."""
    tensors, path = Tensors(), directory / "lora.safetensors"
    for key, weight in _build_transformer(variant_name, depth).state_dict().items():
        if weight.ndim != 2 or not _LORA_TARGETS.search(key):
            continue
        (rows, columns), layer = weight.shape, f"transformer.{key.removesuffix('.weight')}"
        up, down = (rows, rank), (rank, columns)
        shapes = {
            "LoRA": {"lora_up.weight": up, "lora_down.weight": down},
            "LoKr": {"lokr_w1": (16, 16), "lokr_w2": (rows // 16, columns // 16)},
            "DoRA": {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": (rows, 1)},
            "LoHa": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
        }[lora_type]
        tensors |= {f"{layer}.{name}": torch.full(shape, 0.01, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, path)
    return path


def build_latent(variant_name: str) -> Tensor:
    family = VARIANTS[variant_name].family
    return torch.zeros(family.get_latent_shape(IMAGE_SIZE.divide_ceil(family.vae_scale)))


def build_conditioning(variant_name: str, reference_count: int = 0) -> Conditioning:
    extras: dict[str, Any] = {
        "reference_latents": [build_latent(variant_name)] * reference_count,
        "reference_latents_method": "index_timestep_zero",
    }
    if variant_name == "qwen-image-2.1":
        extras["image_slots"] = list(range(8, 8 + 6 * reference_count, 6))
    return [[torch.randn(1, TEXT_TOKEN_COUNT, _TEXT_WIDTHS[variant_name]), extras if reference_count else {}]]


class _StubVae:
    """Encodes every image to the same latent."""

    def __init__(self, variant_name: str) -> None:
        latent, family = build_latent(variant_name), VARIANTS[variant_name].family
        self.latent, self.downscale_ratio, self.first_stage_model = latent, family.vae_scale, torch.nn.Module()
        self.latent_channels, self.latent_dim = latent.shape[1], latent.ndim - 2
        self.output_channels = len(family.image_mode)

    def encode(self, _: Tensor) -> Tensor:
        return self.latent

    def spacial_compression_encode(self) -> int:
        return self.downscale_ratio


def attach_controlnet(model: ModelPatcher, kind: str) -> ModelPatcher:
    """Attach a bf16 ControlNet of the released size."""
    variant_name = CONTROLNET_VARIANTS[kind]
    with torch.device("meta"):
        module = build_controlnet_module(kind, _build_transformer(variant_name, None), CONTROLNET_DEPTHS[kind])
    tensors = _allocate_on_cpu({key: tensor.bfloat16() for key, tensor in module.state_dict().items()})
    for key, tensor in tensors.items():
        if key.startswith("control_noise_refiner") and "after_proj" in key:  # zeros would mark Z-Image's version 2.0
            tensor.fill_(1)
    readers = dict.fromkeys(("read", "read_header", "writable"), lambda _: Checkpoint(kind, tensors))
    with patch.multiple(controlnet, **readers, is_finite=lambda _: True):
        image = torch.zeros(1, *IMAGE_SIZE, 3)
        return controlnet.apply_controlnet(model, _StubVae(variant_name), Path(__file__), image=image)


def count_steps(
    model: ModelPatcher, variant_name: str, positive: Conditioning, negative: Conditioning | None = None
) -> list[Cost]:
    """Return the cost of each step of a two-step run. The first includes loading and all per-run work."""
    totals, noise, sigmas = [Cost()], build_latent(variant_name), torch.linspace(1, 0, 3)
    with count_kernels() as cost:
        sample_euler(model, positive, negative or positive, noise, sigmas, 1, lambda *_: totals.append(cost.copy()))
    return [after - before for before, after in pairwise(totals)]
