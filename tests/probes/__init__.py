"""Test-only nodes that inspect and modify the server's state."""

import copy
import importlib
import json
import os
import sys
import uuid
from collections import defaultdict
from pathlib import Path

import comfy.ldm.lumina.controlnet
import comfy.ldm.qwen_image.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.samplers
import folder_paths
import nodes
import torch
from comfy.controlnet import ControlNet
from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet
from safetensors.torch import save_file

CPU = torch.device("cpu")
RECORDED_CALLS = defaultdict(list)


def get_pack_module(module):
    return next(
        loaded_module for name, loaded_module in sys.modules.items() if name.endswith(f"comfyui-plumbline.{module}")
    )


def register_node(returns=(), **inputs):
    def register_function(function):
        attributes = {"INPUT_TYPES": staticmethod(lambda: {"required": {k: (v,) for k, v in inputs.items()}})}
        attributes |= {"RETURN_TYPES": returns, "FUNCTION": "run", "run": staticmethod(function)}
        if not returns:
            attributes |= {"OUTPUT_NODE": True, "IS_CHANGED": staticmethod(lambda **_: float("nan"))}
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), attributes)

    return register_function


NODE_CLASS_MAPPINGS = {}


@register_node(value="*")
def Capture(value):
    if isinstance(value, list):  # a conditioning
        references = value[0][1].get("reference_latents", [])
        value = {"states": value[0][0], **{f"reference{i}": latent for i, latent in enumerate(references)}}
    tensors = value if isinstance(value, dict) else {"tensor": value}
    path = Path(folder_paths.get_output_directory(), f"{uuid.uuid4()}.safetensors")
    save_file({key: t.contiguous().clone() for key, t in tensors.items() if isinstance(t, torch.Tensor)}, path)
    return {"ui": {"file": [str(path)]}}


@register_node(("MODEL",), model="MODEL", name="STRING")
def Spy(model, name):
    """Record each forward pass under `name`. It uses torch hooks, since a wrapper would disable the pack's caches."""

    def record_forward(_, args, kwargs):
        references = [list(latent.shape[-2:]) for latent in kwargs.get("ref_latents", [])]
        call = {"batch": len(args[0]), "sigma": args[1][0].item(), "timestep": str(args[1].dtype), "dtypes": []}
        RECORDED_CALLS[name].append(
            call | {"references": references, "text": kwargs["context"].shape[1], "streamed": []}
        )

    def record_linear(layer, args):
        if RECORDED_CALLS[name]:
            RECORDED_CALLS[name][-1]["dtypes"].append(str(args[0].dtype))
            RECORDED_CALLS[name][-1]["streamed"].append(layer.comfy_cast_weights)

    def wrap_sampling(executor, *args, **kwargs):
        transformer = executor.class_obj.model_patcher.model.diffusion_model
        hooks = [transformer.register_forward_pre_hook(record_forward, with_kwargs=True)]
        hooks += [
            m.register_forward_pre_hook(record_linear) for m in transformer.modules() if hasattr(m, "in_features")
        ]
        try:
            return executor(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    model = model.clone()
    model.add_wrapper_with_key("outer_sample", "spy", wrap_sampling)
    return (model,)


@register_node(("CLIP",), clip="CLIP", name="STRING")
def SpyOnClip(clip, name):
    holder = getattr(clip.cond_stage_model, clip.cond_stage_model.clip)
    layer = holder.transformer.model.layers[0].mlp
    layer.register_forward_pre_hook(lambda _, args: RECORDED_CALLS[name].append(str(args[0].dtype)))
    return (clip,)


@register_node(("MODEL",), model="MODEL")
def Offload(model):
    """Emulate --novram, which cannot be combined with --cpu."""

    def prepare_sampling(executor, patcher, *args, **kwargs):
        prepared = executor(patcher, *args, **kwargs)
        patcher.detach()
        patcher.partially_load(patcher.load_device, 0.1)
        return prepared

    def wrap_sampling(executor, *args, **kwargs):
        try:
            return executor(*args, **kwargs)
        finally:
            comfy.model_management.unload_all_models()

    model = model.clone()
    model.add_wrapper_with_key("prepare_sampling", "offload", prepare_sampling)
    model.add_wrapper_with_key("outer_sample", "offload", wrap_sampling)
    return (model,)


@register_node(("MODEL",), model="MODEL", kind="STRING")
def ApplyThirdPartyPatch(model, kind):
    """Patch `model` as a third-party node would, with the mechanism named by `kind`."""
    model = model.clone()
    if kind == "attention":  # halves every score
        override = lambda attend, q, k, v, *args, **kwargs: attend(q / 2, k, v, *args, **kwargs)  # noqa: E731
        model.model_options["transformer_options"]["optimized_attention_override"] = override
    elif kind == "function wrapper":
        model.set_model_unet_function_wrapper(lambda apply, call: apply(call["input"], call["timestep"], **call["c"]))
    elif kind == "later time":
        model.add_wrapper_with_key("diffusion_model", kind, lambda run, x, t, *a, **k: run(x, t * 0.5, *a, **k))
    elif kind == "multigpu":
        model.set_additional_models("multigpu", [model.clone()])
    elif kind == "no source":
        model.cached_patcher_init = None
    elif kind == "attn1_patch":
        model.set_model_patch(lambda *_, **__: {}, kind)
    else:
        model.set_model_patch(lambda inputs: inputs, kind)
    return (model,)


@register_node(("MODEL",), model="MODEL")
def Unpatched(model):
    """Restore the built-in forward pass. The built-in loader rejects models this small."""
    model = model.clone()
    for wrappers in model.wrappers.values():
        for key in ("plumbline", "plumbline_where"):
            wrappers.pop(key, None)
    return (model,)


@register_node(("MODEL",), source="MODEL", unet_name="STRING")
def StripModelMetadata(source, unet_name):
    """Return a clone of `source` with no record of its variant or file, like a model from ComfyUI-GGUF."""
    model = source.clone()
    model.attachments, model.cached_patcher_init = {}, None
    return (model,)


@register_node(("MODEL",), model="MODEL", lora_1="*", lora_2="*")
def PowerLoras(model, **entries):
    """Load LoRAs from `entries` in the input format of rgthree's Power Lora Loader."""
    for entry in entries.values():
        if entry["on"]:
            model, _ = nodes.LoraLoader().load_lora(model, None, entry["lora"], entry["strength"], 0)
    return (model,)


@register_node(("CONDITIONING",), conditioning="CONDITIONING", times="INT")
def Widen(conditioning, times):
    return ([[states.repeat(1, 1, times), extras] for states, extras in conditioning],)


@register_node(("GUIDER",), model="MODEL", positive="CONDITIONING", negative="CONDITIONING")
def EndingCFG(model, positive, negative):
    """Return a guider that applies CFG only in the first step."""

    class Guider(comfy.samplers.CFGGuider):
        def predict_noise(self, x, sigmas, *args, **kwargs):
            self.cfg = 3 if sigmas[0] == 1 else 1
            return super().predict_noise(x, sigmas, *args, **kwargs)

    guider = Guider(model)
    guider.set_conds(positive, negative)
    return (guider,)


@register_node(("VAE",), vae="VAE")
def FailFirstDecode(vae):
    """Raise an out-of-memory error in the autoencoder's first `decode` call, which is the untiled attempt."""
    errors = [comfy.model_management.OOM_EXCEPTION("out of memory")]

    def decode(*args, **kwargs):
        if errors:
            raise errors.pop()
        return vae.first_stage_model.decode(*args, **kwargs)

    failing_vae = copy.copy(vae)
    failing_vae.first_stage_model = copy.copy(vae.first_stage_model)
    failing_vae.first_stage_model.decode = decode
    return (failing_vae,)


def randomize_module(module):
    from comfyui_plumbline.verify.tiny_models import randomize_weights

    randomize_weights(module, seed=0)
    return module


@register_node(("CONTROL_NET",))
def TinyQwenControlNet():
    sizes = {"num_layers": 1, "num_attention_heads": 3, "joint_attention_dim": 256}
    network = comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel(
        **sizes, operations=comfy.ops.manual_cast, dtype=torch.float32
    )
    latents = comfy.latent_formats.Wan21()
    return (
        ControlNet(
            randomize_module(network), compression_ratio=1, latent_format=latents, load_device=CPU, extra_conds=[]
        ),
    )


@register_node(("MODEL_PATCH",), family="STRING")
def TinyModelPatch(family):
    options = {"dim": 384, "operations": comfy.ops.manual_cast, "dtype": torch.float32}
    if family == "z-image":
        network = comfy.ldm.lumina.controlnet.ZImage_Control(n_heads=3, n_kv_heads=3, **options)
    else:
        network = QwenImageBlockWiseControlNet(num_layers=2, **options)
    return (comfy.model_patcher.ModelPatcher(randomize_module(network), CPU, CPU),)


@register_node(name="STRING", arguments="STRING")
def Probe(name, arguments):
    return {"ui": {"result": [PROBES[name](**json.loads(arguments))]}}


PROBES = {
    "release_memory": lambda: importlib.import_module(".memory", __name__).release_memory(),
    "get_recorded_calls": lambda name: RECORDED_CALLS[name],
    "set": lambda module, name, value: setattr(get_pack_module(module), name, value),
    "environ": lambda **settings: os.environ.update(settings),
    "loaded": lambda: [type(entry.model.model).__name__ for entry in comfy.model_management.current_loaded_models],
}
