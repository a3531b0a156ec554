"""In-process sampling from random text embeddings, for tests of the transformer alone."""

import comfy.samplers
import torch

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.lora.weight_adapters import build_builtin_delta
from comfyui_plumbline.model_patches.attach import DEVICE_WRAPPER_KEY, get_sampling_config
from comfyui_plumbline.model_patches.session import WRAPPER_KEY

SIGMAS = (1.0, 0.6, 0.0)


def create_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_latent(model, height=8, width=12, batch=1, seed=0):
    family = get_sampling_config(model).variant.family
    return create_noise(*family.get_latent_shape(Size(width, height), batch), seed=seed)


def create_conditioning(tokens=7, seed=1, **extras):
    return [[create_noise(1, tokens, 256, seed=seed), extras]]


def run_sampler(model, positive=None, negative=None, cfg=1, guider=None, sigmas=SIGMAS, start=None):
    start = create_latent(model) if start is None else start
    if guider is None:
        guider = comfy.samplers.CFGGuider(model)
        guider.set_conds(positive or create_conditioning(), negative or create_conditioning(5, seed=2))
        guider.set_cfg(cfg)
    euler = comfy.samplers.sampler_object("euler")
    return guider.sample(start, torch.zeros_like(start), euler, torch.tensor(sigmas), disable_pbar=True)


def attach_random_lora(model):
    """Return a clone of `model` with a LoRA on every linear layer, including those whose outputs are cached."""
    model = model.clone()
    for seed, (key, weight) in enumerate(model.model.state_dict().items()):
        if weight.ndim == 2 and key.endswith(".weight"):
            up, down = create_noise(len(weight), 2, seed=seed), create_noise(2, weight.shape[1], seed=seed + 1)
            model.add_patches({key: build_builtin_delta({"lora_up.weight": up, "lora_down.weight": down})}, 0.01)
    return model


def remove_wrappers(model):
    """Return a clone of `model` that runs the built-in forward pass. ComfyUI's loader rejects models this small."""
    model = model.clone()
    for wrappers in model.wrappers.values():
        for key in (WRAPPER_KEY, DEVICE_WRAPPER_KEY):
            wrappers.pop(key, None)
    return model
