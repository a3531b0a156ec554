"""An unusable file is rejected with the specific cause and a list of the user's compatible files."""

import json
import os

import comfy.lora
import comfy.sd
import comfy.utils
import folder_paths
import pytest
import torch

from comfyui_plumbline.loading.checkpoint import read_checkpoint
from comfyui_plumbline.loading.lora import load_lora
from comfyui_plumbline.loading.text_encoder import load_clip
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.loading.vae import load_vae
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.files import build_random_lora
from harness import direct, files

QWEN, QWEN_21, Z, LAYERED = "qwen-image", "qwen-image-2.1", "z-image", "qwen-image-layered"
TO_Q = "transformer_blocks.0.attn.to_q"


@pytest.fixture
def save_model_file(tmp_path, monkeypatch):
    """A function that saves tensors in otherwise empty model directories."""
    for directory in ("loras", "vae", "text_encoders", "controlnet", "model_patches", "diffusion_models"):
        (tmp_path / directory).mkdir()
        monkeypatch.setitem(folder_paths.folder_names_and_paths, directory, ([str(tmp_path / directory)], {".sft"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})

    def save_tensors(name, tensors, **metadata):
        files.save_tensors(tensors, path := tmp_path / f"{name}.sft", **metadata)
        folder_paths.filename_list_cache.clear()
        return path

    return save_tensors


def load_component_weights(pipelines, name, component="transformer"):
    return files.load_weights(pipelines.get_pipeline_directory(name) / component)


def build_lora_pair(layer, width, out_features=None):
    return {
        f"{layer}.lora_A.weight": torch.ones(2, width),
        f"{layer}.lora_B.weight": torch.ones(out_features or width, 2),
    }


def test_only_compatible_vae_is_suggested_or_loaded(pipelines, save_model_file):
    paths = {name: save_model_file(f"vae/{name}", load_component_weights(pipelines, name, "vae")) for name in (QWEN, Z)}
    input_key = "encoder.conv_in.weight"
    rgb = load_component_weights(pipelines, QWEN, "vae")
    paths[LAYERED] = save_model_file(f"vae/{LAYERED}", rgb | {input_key: rgb[input_key][:, [0, 1, 2, 0]]})
    save_model_file("vae/video", {"decoder.conv_in.weight": torch.ones(8, 16, 3, 3, 3)})
    for name in paths:
        for wrong in paths.keys() - {name}:
            with pytest.raises(ValueError, match=rf"Compatible files in models/vae: {name}\.sft\.$"):
                load_vae(paths[wrong], VARIANTS[name].family, torch.float32)


def test_encoder_without_vision_tower_is_not_suggested(pipelines, save_model_file):
    """Qwen3-8B, which other models use, has the same layers as Qwen3-VL-8B without its vision tower."""
    complete = load_component_weights(pipelines, QWEN_21, "text_encoder")
    save_model_file("text_encoders/whole", complete)
    plain = save_model_file(
        "text_encoders/plain", {key: tensor for key, tensor in complete.items() if "visual" not in key}
    )
    wrong = save_model_file("text_encoders/wrong", {"text_model.weight": torch.ones(1)})
    with pytest.raises(ValueError, match=r"text_encoders: whole\.sft\.$"):
        load_clip(wrong, VARIANTS[QWEN_21], 256, torch.float32)
    with capture_messages() as messages:
        load_clip(plain, VARIANTS[QWEN_21], 256, torch.float32)
    assert messages[0].startswith("Warning: plain.sft has no vision tower")


def test_wrong_family_lora_error_suggests_compatible_files(pipelines, save_model_file):
    paths = {
        name: save_model_file(f"loras/{name}", build_random_lora(load_component_weights(pipelines, name), 0)[0])
        for name in (QWEN, QWEN_21, Z)
    }
    save_model_file("loras/wider", build_lora_pair("layers.0.attention.to_q", 999) | build_lora_pair(TO_Q, 999))
    for name in paths:
        for other in paths.keys() - {name}:
            with pytest.raises(ValueError, match="is a LoRA for another model") as exc_info:
                load_lora(pipelines.load_components(name).model, paths[other])
            assert f"layers of {VARIANTS[other].family.name}," in str(exc_info.value)
            assert str(exc_info.value).endswith(f"Compatible files in models/loras: {name}.sft.")
            assert "own LoRA loader" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (build_lora_pair("single_transformer_blocks.0.attn.to_q", 256), "is a LoRA for another model"),  # Flux's
        (build_lora_pair("transformer_blocks.59.attn.to_q", 256), "another model. It has the layers of Qwen-Image,"),
        ({f"{TO_Q}.lokr_w1": torch.ones(4, 4), f"{TO_Q}.lokr_w2": torch.ones(64, 64)}, "two different adapters"),
        ({f"{TO_Q}.vera_lambda_b": torch.ones(256)}, "type that Plumbline does not support"),
        ({f"{TO_Q}.lora_B.weight": torch.ones(256, 2, dtype=torch.int8)}, "type that Plumbline does not support"),
    ],
)
def test_lora_error_names_specific_cause(pipelines, save_model_file, more, message):
    with pytest.raises(ValueError, match=message) as exc_info:
        load_lora(
            pipelines.load_components(QWEN_21).model, save_model_file("loras/a", build_lora_pair(TO_Q, 256) | more)
        )
    assert ("another model" in str(exc_info.value)) == ("another model" in message)


def test_wrong_family_controlnet_error_suggests_compatible_files(pipelines, save_model_file):
    save_model_file("model_patches/right", files.load_file(pipelines.get_controlnet("2.1 Fun")[1]))
    wrong = save_model_file("controlnet/wrong", files.load_file(pipelines.get_controlnet("Z-Image Fun 1")[1]))
    with pytest.raises(
        ValueError, match=r"the Z-Image ControlNet, .* Compatible files in models/model_patches: right\.sft\."
    ):
        pipelines.apply_controlnet("2.1 Fun", path=wrong)


@pytest.mark.parametrize(
    ("value", "dtype"), [(torch.nan, torch.float32), (-torch.inf, torch.bfloat16), (torch.nan, torch.float8_e4m3fn)]
)
def test_non_finite_controlnet_error_names_key(pipelines, save_model_file, value, dtype):
    tensors = files.load_file(pipelines.get_controlnet("2.1 Fun")[1])
    key = next(key for key in tensors if key.endswith("1.after_proj.weight"))
    tensors[key][3, 5] = value
    with pytest.raises(ValueError, match=rf"{key} in bad\.sft contains NaN"):
        pipelines.apply_controlnet(
            "2.1 Fun", path=save_model_file("controlnet/bad", tensors | {key: tensors[key].to(dtype)})
        )


@pytest.mark.parametrize("layer", ["img_in", TO_Q])
@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight._data": torch.int8, "weight._scale": None}, "quantized with quanto"),
        ({"_weight_qdata": torch.int8, "_weight_scale": None}, "quantized with torchao"),
        ({"trellis": torch.int16, "suh": None}, "quantized with EXL3"),
        ({"weight_packed": torch.int32, "weight_scale": None}, "quantized with compressed-tensors"),
        ({"codes": torch.uint8, "book": None}, "unknown quantization format"),
        ({"weight": torch.int8, "step": None}, "unknown quantization format"),
        ({"weight": torch.int8}, "unknown quantization format"),
        ({"weight": torch.float8_e4m3fn, "row_gain": None}, "unknown quantization format"),
    ],
)
def test_unsupported_quantization_is_rejected_without_download_hint(pipelines, save_model_file, layer, parts, message):
    tensors = load_component_weights(pipelines, QWEN_21)
    weight = tensors.pop(f"{layer}.weight")
    tensors |= {f"{layer}.{name}": weight.to(dtype) if dtype else weight[:, 0] for name, dtype in parts.items()}
    with pytest.raises(ValueError, match=message) as exc_info:
        load_transformer(save_model_file("diffusion_models/a", tensors), VARIANTS[QWEN_21], "fp32")
    assert "Download" not in str(exc_info.value)


def test_pickle_directory_error_names_pickles(tmp_path):
    (tmp_path / "diffusion_pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match="has its weights as pickles"):
        read_checkpoint(tmp_path)


def test_mxfp8_loads_with_e8m0_scales(pipelines, save_model_file):
    state_dict, dequantized = files.quantize_state_dict(load_component_weights(pipelines, QWEN_21), "mxfp8")
    state_dict |= {key: t.view(torch.float8_e8m0fnu) for key, t in state_dict.items() if key.endswith(".weight_scale")}
    path = save_model_file("diffusion_models/a", state_dict)
    diffusion_model = load_transformer(path, VARIANTS[QWEN_21], "fp32").model.diffusion_model
    assert torch.equal(diffusion_model.get_submodule(TO_Q).weight.dequantize(), dequantized[f"{TO_Q}.weight"])
    with path.open("rb") as file:
        dtypes = {entry["dtype"] for entry in json.loads(file.read(int.from_bytes(file.read(8), "little"))).values()}
    assert "F8_E8M0" in dtypes <= comfy.utils._TYPES.keys()  # the dtypes of the dynamic VRAM reader


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be overwritten")
def test_builtin_loader_lora_is_unaffected_by_file_overwrite(pipelines, save_model_file):
    old, new = (
        save_model_file(f"loras/{seed}", build_random_lora(load_component_weights(pipelines, QWEN_21), seed)[0])
        for seed in (0, 1)
    )
    model, lora = pipelines.load_components(QWEN_21).model.clone(), comfy.utils.load_torch_file(str(old))
    layers = {key.removesuffix(".lora_A.weight") for key in lora if key.endswith(".lora_A.weight")}
    targets = {layer: layer.replace("transformer.", "diffusion_model.", 1) + ".weight" for layer in layers}
    assert len(model.add_patches(comfy.lora.load_lora(lora, targets), 0.5)) == len(layers)
    before = direct.run_sampler(model)
    with old.open("r+b") as file:
        file.write(new.read_bytes())
    assert torch.equal(direct.run_sampler(model), before)
    assert torch.equal(direct.run_sampler(model.clone()), before)  # as after a change to any later node
