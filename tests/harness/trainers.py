"""Adapters created by PEFT and LyCORIS, and the effective weights of their forward passes."""

import copy

import torch
from lycoris import modules
from peft import LoHaConfig, LoKrConfig, LoraConfig, OFTConfig, get_peft_model
from torch import nn

LYCORIS = {
    "locon": (modules.LoConModule, {}),
    "rs-locon": (modules.LoConModule, {"rs_lora": True, "use_scalar": True}),
    "dora-rows": (modules.LoConModule, {"weight_decompose": True}),
    "dora-columns": (modules.LoConModule, {"weight_decompose": True, "wd_on_out": False}),
    "loha": (modules.LohaModule, {}),
    "doha": (modules.LohaModule, {"weight_decompose": True}),
    "lokr": (modules.LokrModule, {"factor": 4}),
    "lokr-both": (modules.LokrModule, {"decompose_both": True}),
    "lokr-full": (modules.LokrModule, {"factor": 8, "full_matrix": True}),
    "dokr-columns": (modules.LokrModule, {"factor": 4, "weight_decompose": True, "wd_on_out": False}),
    "glora": (modules.GLoRAModule, {}),
    "ia3-rows": (modules.IA3Module, {}),
    "ia3-columns": (modules.IA3Module, {"train_on_input": True}),
    "oft": (modules.DiagOFTModule, {"rescaled": True, "constraint": 1e-3}),
    "boft": (modules.ButterflyOFTModule, {"lora_dim": 18}),
}
PEFT = {
    "lora": (LoraConfig, {"r": 4, "lora_alpha": 8}),
    "patterns": (
        LoraConfig,
        {
            "r": 4,
            "lora_alpha": 8,
            "use_rslora": True,
            "rank_pattern": {"to_k": 2},
            "alpha_pattern": {"^to_q": 9, r"\d+\..*\.to_(q|k)": 3, "to_k": 5, "to_v": 1},
        },
    ),
    "dora": (LoraConfig, {"r": 4, "lora_alpha": 2, "use_dora": True}),
    "bias": (LoraConfig, {"r": 4, "lora_alpha": 2, "lora_bias": True, "modules_to_save": ["proj_out"]}),
    "loha": (LoHaConfig, {"r": 4, "alpha": 2}),
    "lokr": (LoKrConfig, {"r": 4, "alpha": 2, "decompose_both": True}),
    "lokr-full": (LoKrConfig, {"r": 64, "alpha": 16, "rank_pattern": {"to_k": 32}}),
    "oft": (OFTConfig, {"oft_block_size": 8}),
    "oft-shared": (OFTConfig, {"oft_block_size": 8, "block_share": True}),
}


def perturb_parameters(parameters):
    """Add noise to `parameters`, many of which are initialized to zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def attach_lycoris(network, kinds, prefix="lycoris_"):
    """Return a copy of `network` with the adapters in `kinds` (adapter kind by layer), and their state dict."""
    network, tensors = copy.deepcopy(network), {}
    torch.manual_seed(0)
    for layer, kind in kinds.items():
        name, (module, options) = prefix + layer.replace(".", "_"), LYCORIS[kind]
        adapter = module(name, network.get_submodule(layer), **{"lora_dim": 4, "alpha": 2} | options)
        perturb_parameters(adapter.parameters())
        adapter.eval().apply_to()
        tensors |= {f"{name}.{key}": tensor for key, tensor in adapter.state_dict().items()}
    return network, tensors


def attach_peft(network, kind, targets):
    config, options = PEFT[kind]
    torch.manual_seed(0)
    with torch.inference_mode(False):
        model = get_peft_model(copy.deepcopy(network), config(target_modules=targets, **options))
        perturb_parameters(parameter for parameter in model.parameters() if parameter.requires_grad)
    return model.eval()


def measure_effective_weights(network, base_network):
    """Return the effective weight and bias in `network` of each adapted linear layer of `base_network`."""
    weights = {}
    for name, layer in base_network.named_modules():
        adapted = network.get_submodule(name)
        if isinstance(layer, nn.Linear) and (type(adapted) is not nn.Linear or "forward" in vars(adapted)):
            bias = adapted(torch.zeros(1, layer.in_features))
            weights[f"{name}.weight"] = (adapted(torch.eye(layer.in_features)) - bias).T
            weights |= {} if layer.bias is None else {f"{name}.bias": bias[0]}
    return weights
