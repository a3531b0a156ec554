"""ComfyUI's `ConfigurableModule`: a LoRA's `<path>.config` tensor replaces the module at `path` by an object patch."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

CONFIG_SUFFIX = ".config"
SUPPORTS_MODULE_CONFIGS = find_spec("comfy.configurable") is not None


def find_configurable_modules(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if hasattr(module, "with_config")}


def get_module_configs(model: ModelPatcher) -> dict[str, Tensor]:
    """Return, by module path, the config of each object patch that `with_config` can rebuild from that tensor alone."""
    states = {
        path: module.state_dict()
        for path, module in model.object_patches.items()
        if hasattr(module, "with_config") and type(module).__module__.startswith("comfy.")
    }
    return {path: state["config"] for path, state in states.items() if state.keys() == {"config"}}


def apply_module_configs(model: ModelPatcher, configs: Mapping[str, Tensor]) -> None:
    for path, config in configs.items():
        model.add_object_patch(path, model.get_model_object(path).with_config(config))
