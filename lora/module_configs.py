"""A LoRA's `.config` tensors, matched to the configurable modules of a model."""

from torch import Tensor, nn

from ..comfy_compat.later_features import TARGET_EMBEDDINGS
from ..comfy_compat.module_configs import CONFIG_SUFFIX, SUPPORTS_MODULE_CONFIGS, find_configurable_modules
from ..core.variants import Variant
from ..kernels.attention import KERNEL_CONFIG_SUFFIX
from ..utils.checkpoint import Checkpoint, Tensors, is_finite
from ..utils.messages import log_warning, summarize_names
from .key_mapping import flatten_layer_name


def match_module_configs(checkpoint: Checkpoint, variant: Variant, model: nn.Module) -> Tensors:
    """Return the checkpoint's validated configs, keyed as ComfyUI's `load_lora` expects them.

    An unmatched attention kernel only affects speed, so it warns. Any other unmatched config raises ValueError.
    """
    modules = {flatten_layer_name(path): (path, module) for path, module in find_configurable_modules(model).items()}
    configs, unmatched = Tensors(), []
    for key, tensor in checkpoint.tensors.items():
        if not key.endswith(CONFIG_SUFFIX):
            continue
        if (name := flatten_layer_name(key.removesuffix(CONFIG_SUFFIX))) not in modules:
            unmatched.append(key)
            continue
        path, module = modules[name]
        config = configs[path + CONFIG_SUFFIX] = tensor.clone()  # the module must not keep the file mapped
        try:
            if name == TARGET_EMBEDDINGS:
                _check_target_embeddings(config, variant.family.channels)
            module.with_config(config)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{key} in {checkpoint.name} is invalid ({error}). Download the LoRA again.") from error
    if required := [key for key in unmatched if not key.endswith(KERNEL_CONFIG_SUFFIX)]:
        cause = (
            f"{variant.name} has no such configurable module. Select a LoRA that was trained for this model, or update "
            "ComfyUI and Plumbline."
            if SUPPORTS_MODULE_CONFIGS
            else "this ComfyUI cannot apply a LoRA's .config keys. Update ComfyUI."
        )
        raise ValueError(f"{checkpoint.name} needs {summarize_names(required, 3)}, but {cause}")
    if unmatched:
        cause = f"for modules that {variant.name} lacks" if SUPPORTS_MODULE_CONFIGS else "which needs a newer ComfyUI"
        log_warning(f"{checkpoint.name} selects a faster attention kernel, {cause}. The default kernel is used.")
    return configs


def _check_target_embeddings(embeddings: Tensor, channel_count: int) -> None:
    if embeddings.ndim != 2 or embeddings.shape[1] != channel_count:
        raise ValueError(f"it has shape {tuple(embeddings.shape)}, expected (targets, {channel_count})")
    if not is_finite(embeddings):
        raise ValueError("it holds NaN or infinity")
