"""Loading of a ControlNet file, and its attachment to a MODEL."""

from pathlib import Path

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ..cache.store import RESULT_CACHE, CacheNamespace
from ..comfy_compat.files import make_checkpoint_writable
from ..comfy_compat.layers import get_layer_factory
from ..comfy_compat.models import create_patcher, get_diffusion_model, get_precision, set_reload_function
from ..comfy_compat.quantization import convert_legacy_quantization, find_quantized_layers
from ..conditioning.control_hint import ControlImages
from ..conditioning.encoders import check_vae
from ..core.variants import Family
from ..model_patches.attach import get_sampling_config
from ..model_patches.controlnet import ControlRequest, attach_control_request, attach_controlnet
from ..models import ARCHITECTURES
from ..models.common.controlnet import ControlNet
from ..utils.checkpoint import Checkpoint, is_finite
from ..utils.files import get_file_signature
from ..utils.messages import log_info
from .checkpoint import read_checkpoint, read_header
from .detection.components import CONTROLNET, identify_component, suggest_compatible_files
from .model_files import get_model_path
from .precision import choose_precision, get_dtype_name
from .state_dict import load_weights, reject_unsupported_quantization

CONTROLNET_DIRECTORIES = ("controlnet", "model_patches")

# ComfyUI drops a node's output before rerunning it, so without this cache a new strength would reload the file.
# The RAM budget already counts these weights as a loaded model, so the cache entries have no size.
CONTROLNETS = CacheNamespace("ControlNets", 3, holds_models=True)


def list_controlnet_files() -> dict[str, tuple[str, str]]:
    """Map each combo option to its (directory, name). A name in both directories is prefixed with the second."""
    files: dict[str, tuple[str, str]] = {}
    for directory in CONTROLNET_DIRECTORIES:
        files |= {
            f"{directory}/{name}" if name in files else name: (directory, name)
            for name in folder_paths.get_filename_list(directory)
        }
    return dict(sorted(files.items()))


def find_controlnet(name: str) -> Path:
    return get_model_path(*list_controlnet_files().get(name, (CONTROLNET_DIRECTORIES[0], name)))


def apply_controlnet(
    model: ModelPatcher,
    vae: VAE,
    path: Path,
    strength: float = 1,
    start_percent: float = 0,
    end_percent: float = 1,
    image: torch.Tensor | None = None,
    inpaint_image: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> ModelPatcher:
    family = get_sampling_config(model).variant.family
    control_images = ControlImages(vae, image, inpaint_image, mask).validate_images()
    check_vae(vae, family)
    if start_percent > end_percent:
        raise ValueError(f"start_percent, {start_percent:g}, is after end_percent, {end_percent:g}. Swap them.")
    header = read_header(path)
    with suggest_compatible_files(lambda other: _detect_controlnet_class(other, family), *CONTROLNET_DIRECTORIES):
        controlnet_class = _detect_controlnet_class(header, family)
    if strength == 0:
        log_info("strength is 0, so the ControlNet is off.")
        return attach_control_request(model, ControlRequest(path, control_images, 0, start_percent, end_percent))
    patcher = get_controlnet_patcher(model, path)
    control_images = control_images.adapt_to_format(patcher.model.hint_format, path.name)
    log_info(f"{family.name} {controlnet_class.label} ControlNet, {patcher.model.depth} blocks")
    request = ControlRequest(path, control_images, strength, start_percent, end_percent)
    return attach_control_request(attach_controlnet(model, str(path), patcher), request)


def get_controlnet_patcher(model: ModelPatcher, path: Path) -> ModelPatcher:
    family = get_sampling_config(model).variant.family
    diffusion_model = get_diffusion_model(model)
    compute_dtype = get_precision(model).compute

    def load_compatible() -> ModelPatcher:
        patcher = load_controlnet(path, family, compute_dtype, disable_dynamic=not model.is_dynamic())
        controlnet, (width, depth) = patcher.model, ARCHITECTURES[family].get_width_and_depth(diffusion_model)
        if controlnet.width != width or depth % controlnet.depth:
            raise ValueError(
                f"{path.name} is {controlnet.width} wide with {controlnet.depth} blocks, which does not fit "
                f"this model, {width} wide with {depth}. Use it with the model that it was made for."
            )
        return patcher

    return RESULT_CACHE.get_or_compute(
        CONTROLNETS, diffusion_model, (_get_file_key(path), compute_dtype), load_compatible
    )


def load_controlnet(
    path: Path, family: Family, compute_dtype: torch.dtype, disable_dynamic: bool = False
) -> ModelPatcher:
    checkpoint = read_checkpoint(path)
    controlnet_class = _detect_controlnet_class(checkpoint, family)
    checkpoint = convert_legacy_quantization(make_checkpoint_writable(checkpoint) if disable_dynamic else checkpoint)
    checkpoint = controlnet_class.drop_unused_weights(ARCHITECTURES[family].convert_state_dict(checkpoint))
    if non_finite_key := next((key for key, tensor in checkpoint.tensors.items() if not is_finite(tensor)), None):
        raise ValueError(
            f"{non_finite_key} in {path.name} contains NaN or infinity. Choose another copy of this ControlNet."
        )
    quantized = bool(find_quantized_layers(checkpoint))
    weight_dtype = (
        compute_dtype if quantized else choose_precision(get_dtype_name(compute_dtype), checkpoint, ()).weights
    )
    controlnet = controlnet_class(checkpoint, get_layer_factory(weight_dtype, compute_dtype, quantized))
    load_weights(controlnet, checkpoint, None if weight_dtype.itemsize == 1 else weight_dtype)
    controlnet.file_signature = _get_file_key(path)
    patcher = create_patcher(controlnet.eval(), path, dynamic=not disable_dynamic)
    set_reload_function(patcher, load_controlnet, path, family, compute_dtype)
    return patcher


def _get_file_key(path: Path) -> tuple[str, int]:
    return str(path), hash(get_file_signature(path))


def _detect_controlnet_class(checkpoint: Checkpoint, family: Family) -> type[ControlNet]:
    reject_unsupported_quantization(checkpoint)
    if controlnet_class := ARCHITECTURES[family].find_controlnet_class(checkpoint):
        return controlnet_class
    component = identify_component(checkpoint)
    if component.role == CONTROLNET and component.families:
        hint = (
            "Choose one that was made for it."
            if ARCHITECTURES[family].controlnet_classes
            else "It supports no ControlNet."
        )
        raise ValueError(f"{checkpoint.name} is {component}, and this model is {family.name}. {hint}")
    raise ValueError(
        f"{checkpoint.name} is not an InstantX or Fun ControlNet for {family.name}. Choose one of those. A control "
        "LoRA goes in Plumbline Load LoRA, and a DiffSynth patch in ComfyUI's own nodes."
    )
