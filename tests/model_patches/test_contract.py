"""Every input that the installed ComfyUI's forward passes read is implemented, rejected or reported."""

import ast

import pytest
import torch

from comfyui_plumbline.comfy_compat.builtin_source import get_readable_names, parse_builtin_model
from comfyui_plumbline.model_patches import contract
from comfyui_plumbline.models import ARCHITECTURES
from comfyui_plumbline.utils.messages import capture_messages
from harness.builtin_models import load_model_pair
from harness.direct import run_sampler

MODEL_CLASSES = {"qwen_image": "QwenImageTransformer2DModel", "qwen_image21": "QwenImage21Transformer2DModel"}
MODEL_CLASSES |= {"lumina": "NextDiT"}
# Arguments that only other models of the same class, or other packs, set. They get the warning.
REPORTED_ARGUMENTS = {"additional_t_cond", "clip_text_pooled", "direct_context", "ref_contexts", "ref_frames"}
REPORTED_ARGUMENTS |= {"siglip_feats"}
BY_MODULE = {architecture.builtin_module: architecture for architecture in reversed(ARCHITECTURES.values())}


def find_keys(tree, variable_suffix):
    """Return the literal keys that are looked up in any variable whose name ends with `variable_suffix`."""
    keys = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=key))
                | ast.Call(ast.Attribute(ast.Name(id=name), "get" | "pop"), [ast.Constant(value=key), *_])
                | ast.Compare(ast.Constant(value=key), [ast.In() | ast.NotIn()], [ast.Name(id=name)])
                | ast.Compare(ast.Tuple([ast.Constant(value=key), _]), [ast.In()], [ast.Name(id=name)])
            ) if name.endswith(variable_suffix):
                keys.add(key)
    return keys


def find_arguments(tree, class_name):
    (model,) = (node for node in tree.body if getattr(node, "name", None) == class_name)
    methods = [node for node in model.body if getattr(node, "name", None) in ("forward", "_forward")]
    parameters = {argument.arg for method in methods for argument in method.args.args} - {"self", "timesteps"}
    return parameters.union(*(find_keys(method, "kwargs") for method in methods))


@pytest.mark.parametrize("module", MODEL_CLASSES)
def test_every_input_of_the_builtin_model_is_classified(module):
    tree, architecture = parse_builtin_model(module), BY_MODULE[module]
    if not tree.body:
        pytest.skip(f"This ComfyUI has no {module}")
    options, patches = find_keys(tree, "transformer_options"), find_keys(tree, "patches")
    assert "patches" in options and patches
    assert options <= contract.SUPPORTED_OPTIONS
    assert patches <= architecture.supported_patches
    assert ("rope_options" in options) == ("rope_options" in architecture.supported_patches)
    assert find_keys(tree, "patches_replace") <= {"dit"}
    assert find_keys(tree, "blocks_replace") <= {architecture.replaceable_block_type}
    arguments = find_arguments(tree, MODEL_CLASSES[module])
    assert arguments <= contract.SUPPORTED_ARGUMENTS | REPORTED_ARGUMENTS
    assert options | arguments <= get_readable_names(module)


@pytest.mark.parametrize("module", MODEL_CLASSES)
def test_every_configurable_module_is_classified(module):
    if not parse_builtin_model(module).body:
        pytest.skip(f"This ComfyUI has no {module}")
    builtin = load_model_pair(BY_MODULE[module].variants[0].name)[1].model.diffusion_model
    names = {path.rpartition(".")[2] for path, child in builtin.named_modules() if hasattr(child, "with_config")}
    assert names <= contract.SUPPORTED_CONFIGURABLE_MODULES


def test_option_of_a_later_release_warns_once(monkeypatch):
    monkeypatch.setattr(contract, "get_readable_names", lambda module: get_readable_names(module) | {"new_option"})
    model = load_model_pair("z-image")[0].clone()
    model.model_options["transformer_options"] |= {"new_option": 2, "option_of_another_pack": 3}
    with capture_messages() as messages:
        run_sampler(model)
    (message,) = messages
    assert "The model option 'new_option' has no effect" in message


def test_unsupported_argument_warns():
    model = load_model_pair("qwen-image")[0].clone()

    def add_argument(apply_model, call):
        return apply_model(call["input"], call["timestep"], **call["c"], additional_t_cond=torch.ones(1))

    model.set_model_unet_function_wrapper(add_argument)
    with capture_messages() as messages:
        run_sampler(model)
    assert "The conditioning input 'additional_t_cond' has no effect" in messages[0]


def test_unknown_configurable_module_warns():
    class Configured(torch.nn.Identity):
        def with_config(self, encoded_config):
            return self

    model = load_model_pair("z-image")[0].clone()
    model.add_object_patch("diffusion_model.new_module", Configured())
    with capture_messages() as messages:
        run_sampler(model)
    assert "The LoRA key 'diffusion_model.new_module.config' has no effect" in messages[0]


def test_patched_attribute_of_the_builtin_model_warns():
    model = load_model_pair("qwen-image")[0].clone()
    model.add_object_patch("diffusion_model.patch_size", 4)
    model.add_object_patch("diffusion_model.setting_of_another_pack", 1)
    with capture_messages() as messages:
        run_sampler(model)
    (message,) = messages
    assert "The model setting 'patch_size' has no effect" in message
