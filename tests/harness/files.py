"""Convert a tiny diffusers pipeline to single-file checkpoints with the released key names."""

import json
import re

import torch
from comfy.diffusers_convert import convert_vae_state_dict
from comfy.ldm.wan import vae as wan21
from diffusers.loaders import single_file_utils as official
from safetensors.torch import load_file, save_file

from comfyui_plumbline.models.common.wan_state_dict import to_wan_key
from comfyui_plumbline.verify.files import quantize_state_dict


def load_weights(directory):
    return load_file(next(directory.glob("*.safetensors")))


def save_tensors(tensors, path, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata or None)
    return path.name


def _fuse_layers(tensors, parts, fused):
    for key in [key for key in tensors if f".{parts[0]}." in key]:
        tensors[key.replace(parts[0], fused)] = torch.cat([tensors.pop(key.replace(parts[0], part)) for part in parts])


def convert_transformer(tensors):
    """Return `tensors` in the single-file layout. A round trip through diffusers' converter validates the keys."""
    state_dict = dict(tensors)
    if "cap_pad_token" in state_dict:
        _fuse_layers(state_dict, ["to_q", "to_k", "to_v"], "qkv")
        for old, new in {r"all_(\w+)\.2-1": r"\1", r"norm_([qk])": r"\1_norm", r"to_out\.0": "out"}.items():
            state_dict = {re.sub(old, new, key): tensor for key, tensor in state_dict.items()}
    _fuse_layers(state_dict, ["gate_layer", "proj"], "gate_up")
    round_trip = convert_to_diffusers(state_dict)
    assert round_trip.keys() == tensors.keys() and all(torch.equal(round_trip[key], tensors[key]) for key in tensors)
    return state_dict


def convert_to_diffusers(state_dict):
    if "cap_pad_token" in state_dict:
        return official.convert_z_image_transformer_checkpoint_to_diffusers(dict(state_dict))
    return official.convert_qwen_image21_transformer_checkpoint_to_diffusers(dict(state_dict))


def convert_text_encoder(name, tensors):
    if "2.1" in name:
        return tensors  # model.language_model.* and model.visual.*
    if "z-image" in name:
        return {f"model.{key}": tensor for key, tensor in tensors.items()}
    return {key.replace("language_model.", "").replace("model.visual", "visual"): t for key, t in tensors.items()}


def convert_vae(name, tensors):
    if "z-image" in name:
        return convert_vae_state_dict(tensors)
    if "2.1" in name:  # convolutions have a time axis, except those that are 2-D in Wan itself
        conv2d_pattern = re.compile(r"resample|attentions")
        inflated = {
            key: t[:, :, None] if t.ndim == 4 and "weight" in key and not conv2d_pattern.search(key) else t
            for key, t in tensors.items()
        }
        return {to_wan_key(key, nested=True): tensor for key, tensor in inflated.items()}
    sizes = {"dim_mult": [1, 2, 4, 4], "attn_scales": [], "temperal_downsample": [False, True, True]}
    names = wan21.WanVAE(dim=4, z_dim=16, num_res_blocks=2, **sizes).state_dict()
    return {
        wan: tensors[key] for key, wan in official.convert_wan_vae_to_diffusers({key: key for key in names}).items()
    }


def save_single_files(server, name):
    """Save the tiny model `name` as single files if needed, and return their names as Load Files inputs."""
    directory, stem = server.get_pipeline_directory(name), name.replace("-", "_")
    file_names = {
        "model_name": f"{stem}_bf16.safetensors",
        "clip_name": f"{stem}_te.safetensors",
        "vae_name": f"{stem}_vae.safetensors",
    }
    if not (server.models_directory / "vae" / file_names["vae_name"]).exists():
        save_tensors(
            convert_transformer(load_weights(directory / "transformer")),
            server.models_directory / "diffusion_models" / file_names["model_name"],
        )
        save_encoder(
            server, name, convert_text_encoder(name, load_weights(directory / "text_encoder")), file_names["clip_name"]
        )
        save_tensors(
            convert_vae(name, load_weights(directory / "vae")), server.models_directory / "vae" / file_names["vae_name"]
        )
    return file_names


def save_encoder(server, name, tensors, file_name):
    vision = json.loads((server.get_pipeline_directory(name) / "text_encoder" / "config.json").read_text()).get(
        "vision_config", {}
    )
    lists = {key: value for key, value in vision.items() if key.endswith("indexes")}
    return save_tensors(
        tensors, server.models_directory / "text_encoders" / file_name, config=json.dumps({"vision_config": lists})
    )


def save_quantized_model(server, name, kind):
    """Save the transformer in format `kind`. Return the file name and the dequantized diffusers weights."""
    stored, dequantized = quantize_state_dict(
        convert_transformer(load_weights(server.get_pipeline_directory(name) / "transformer")), kind
    )
    path = server.models_directory / "diffusion_models" / f"{name}_{kind}.safetensors"
    return path.name if path.exists() else save_tensors(stored, path), convert_to_diffusers(dequantized)


def build_files_loader(server, name, **inputs):
    """Return a `source` for `ServerHarness.build_graph` that adds a Load Files node with `inputs`."""
    loader_inputs = {"variant": name.removesuffix("-wide"), "dtype": "fp32"} | save_single_files(server, name) | inputs
    return lambda graph: graph.PlumblineLoadFiles(**loader_inputs)
