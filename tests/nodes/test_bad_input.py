"""Each invalid input raises an error that names its cause and its fix, and the next prompt runs."""

import json
import shutil

import pytest
import torch
from PIL import Image

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading import pipeline
from comfyui_plumbline.loading.files import load_checkpoint
from comfyui_plumbline.loading.pipeline import find_pipeline, get_pipeline_file_signatures, load_pipeline
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness import files
from harness.server import create_image

EDIT = "qwen-image-edit-2511"


def rewrite_file(path, change):
    content = change(path.read_bytes())
    path.unlink()
    path.write_bytes(content)


def update_json(path, **settings):
    rewrite_file(path, lambda text: json.dumps(json.loads(text) | settings).encode())


WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
DIRECTORY_DEFECTS = {
    "has no vae directory. Download": lambda folder: shutil.rmtree(folder / "vae"),
    "transformer has its weights as pickles": lambda folder: (folder / WEIGHTS).rename(
        folder / "transformer" / "model.bin"
    ),
    "diffusion_pytorch_model.safetensors is truncated": lambda folder: rewrite_file(
        folder / WEIGHTS, lambda data: data[:-9]
    ),
    "is a FluxPipeline. Choose": lambda folder: update_json(folder / "model_index.json", _class_name="FluxPipeline"),
    "model_index.json is not valid JSON": lambda folder: rewrite_file(
        folder / "model_index.json", lambda data: data[:-9]
    ),
    "lacks 32 weights": lambda folder: update_json(folder / "transformer" / "config.json", num_layers=3),
    "has unexpected keys": lambda folder: update_json(folder / "transformer" / "config.json", num_layers=1),
    "official scheduler": lambda folder: update_json(
        folder / "scheduler" / "scheduler_config.json", _class_name="DDIMScheduler"
    ),
    "is the string 'false'": lambda folder: update_json(
        folder / "scheduler" / "scheduler_config.json", use_dynamic_shifting="false"
    ),
    "outside its directory": lambda folder: (folder / f"{WEIGHTS}.index.json").write_text(
        '{"weight_map": {"a": "../../x"}}'
    ),
}


@pytest.mark.parametrize("message", DIRECTORY_DEFECTS)
def test_broken_pipeline_directory_is_rejected(server, message):
    directory = server.create_symlinked_copy(f"diffusers/broken-{list(DIRECTORY_DEFECTS).index(message)}")
    DIRECTORY_DEFECTS[message](directory)
    server.assert_rejected(message, directory.name, ImageJob())


SCHEDULER, TRANSFORMER = "scheduler/scheduler_config.json", "transformer/config.json"


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (SCHEDULER, "base_shift", float("nan")),
        (SCHEDULER, "shift", 0),
        (SCHEDULER, "max_image_seq_len", 256),
        (SCHEDULER, "max_image_seq_len", 8192.5),
        (SCHEDULER, "shift_terminal", "0,02"),
        ("model_index.json", "sample_sigmas", [0.5, 1]),
        (TRANSFORMER, "num_layers", 10**9),
        (TRANSFORMER, "axes_dims_rope", [64, 64]),
        (TRANSFORMER, "zero_cond_t", "false"),
        ("vae/config.json", "latents_std", [1.0] * 15 + [float("inf")]),
        ("text_encoder/config.json", "text_config", "qwen"),
    ],
)
def test_invalid_config_value_is_named(server, tmp_path, file, key, value):
    directory = server.create_symlinked_copy(tmp_path / "edited")
    update_json(directory / file, **{key: value})
    with pytest.raises(ValueError, match=f"{key} in .*{file} is .* must be"):
        load_pipeline(directory)


def test_numeric_strings_are_parsed_and_config_edit_changes_signature(server, tmp_path, monkeypatch):
    directory = server.create_symlinked_copy(tmp_path / "edited")
    monkeypatch.setattr(pipeline, "list_local_pipelines", lambda: {"edited": directory})
    before = get_pipeline_file_signatures("edited")
    assert get_pipeline_file_signatures("edited") == get_pipeline_file_signatures(None) == before
    update_json(directory / TRANSFORMER, num_layers=2.0, axes_dims_rope=["16", 56.0, " 56"])
    diffusion_model = load_pipeline(directory).model.model.diffusion_model
    assert (len(diffusion_model.transformer_blocks), repr(diffusion_model.pe_embedder.axes_dim)) == (2, "[16, 56, 56]")
    assert get_pipeline_file_signatures("edited") != before


def test_checkpoint_without_encoder_or_vae_is_rejected(server):
    path = server.models_directory / "diffusion_models" / files.save_single_files(server, "qwen-image")["model_name"]
    with pytest.raises(ValueError, match=r"no text encoder or VAE.*Plumbline Load Files"):
        load_checkpoint(path)


def test_pipeline_directory_code_is_never_executed(server, tmp_path):
    directory = server.create_symlinked_copy("diffusers/with-code")
    for module_directory in (directory, directory / "text_encoder", directory / "transformer"):
        (module_directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_json(directory / "model_index.json", transformer=["custom", "Model"])
    update_json(directory / "text_encoder" / "config.json", auto_map={"AutoModel": "custom.Model"})
    server.run_job(directory.name, ImageJob(steps=1))
    update_json(directory / "model_index.json", _class_name=["custom", "Pipeline"])
    server.assert_rejected("Choose a directory of one of", directory.name, ImageJob(), dtype="bf16")
    assert not (tmp_path / "ran").exists()


def test_path_traversal_in_pipeline_name_is_rejected(server):
    outside = server.client.base / "outside"
    outside.symlink_to(server.get_pipeline_directory("qwen-image"))
    for name in ("../../outside", str(outside)):
        server.assert_rejected(
            "not in", lambda graph, name=name: graph.PlumblineLoadPipeline(pipeline=name), ImageJob()
        )
        with pytest.raises(FileNotFoundError, match="Choose one from the list"):
            find_pipeline(name)


NON_SAFETENSORS_CONTENTS = {
    "a web page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "a GGUF file": b"GGUF\x03\0\0\0" + bytes(100),
    "a pickle or zip archive": b"PK\x03\x04" + bytes(100),
    "empty": b"",
    "not a safetensors file": b"Entry not found",
}


@pytest.mark.parametrize("what", NON_SAFETENSORS_CONTENTS)
def test_non_safetensors_content_is_identified(server, what):
    files.save_single_files(server, "qwen-image")
    path = (
        server.models_directory
        / "diffusion_models"
        / f"impostor{list(NON_SAFETENSORS_CONTENTS).index(what)}.safetensors"
    )
    path.write_bytes(NON_SAFETENSORS_CONTENTS[what])
    server.assert_rejected(
        f"{path.name} is {what}", files.build_files_loader(server, "qwen-image", model_name=path.name), ImageJob()
    )


MODEL_DIRECTORIES = {"model_name": "diffusion_models", "clip_name": "text_encoders", "vae_name": "vae"}


@pytest.mark.parametrize(
    ("slot", "name", "part", "message"),
    [
        ("model_name", "qwen-image", "vae_name", "is the Qwen-Image VAE, not a diffusion model. Choose it in vae_name"),
        ("clip_name", "qwen-image", "model_name", "is the Qwen-Image diffusion model, not a text encoder"),
        ("vae_name", "qwen-image", "clip_name", "is the Qwen2.5-VL text encoder, not a VAE"),
        (
            "clip_name",
            "z-image",
            "clip_name",
            "is the Qwen3 text encoder, .* the Qwen2.5-VL.*Compatible files in .*qwen",
        ),
        (
            "vae_name",
            "qwen-image-2.1",
            "vae_name",
            "is the Qwen-Image 2.1 VAE, and this model needs the Qwen-Image VAE",
        ),
        ("model_name", "z-image", "model_name", "is a Z-Image model, not qwen-image"),
    ],
)
def test_file_in_wrong_input_is_identified(server, slot, name, part, message):
    file = files.save_single_files(server, name)[part]
    if slot != part:
        (server.models_directory / MODEL_DIRECTORIES[slot] / file).symlink_to(
            server.models_directory / MODEL_DIRECTORIES[part] / file
        )
    server.assert_rejected(
        f"{file} {message}", files.build_files_loader(server, "qwen-image", **{slot: file}), ImageJob()
    )


def build_format_marker(kind):
    return torch.tensor(list(json.dumps({"format": kind}).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("part", "dropped", "added", "message"),
    [
        ("model_name", "1.attn.to_k.bias", {}, "lacks 1 weights: transformer_blocks.1.attn.to_k.bias"),
        ("clip_name", "1.mlp.up_proj.weight", {}, "lacks .*up_proj"),
        ("vae_name", "decoder.head.2.bias", {}, "lacks 1 weights"),
        ("model_name", "", {"proj_out.weight": torch.zeros(3, 3)}, "has weights of the wrong shape: proj_out.weight"),
        ("model_name", "", {"proj_out.wscales": torch.zeros(3)}, "is quantized with Nunchaku"),
        ("model_name", "", {"proj_out.comfy_quant": build_format_marker("fp2")}, "is quantized as fp2"),
        ("model_name", "", {"proj_out.scale_weight": torch.ones(())}, "has scaled weights, but no quantization config"),
        ("model_name", "", {"time_text_embed.addition_t_embedding.weight": torch.ones(2, 2)}, "is a .*-Layered model"),
    ],
)
def test_mismatched_weights_are_rejected(server, tmp_path, part, dropped, added, message):
    directory = server.models_directory / MODEL_DIRECTORIES[part]
    tensors = files.load_file(directory / files.save_single_files(server, "qwen-image")[part])
    remaining = {key: tensor for key, tensor in tensors.items() if not (dropped and key.endswith(dropped))}
    file = files.save_tensors(remaining | added, directory / f"{tmp_path.name}.safetensors")
    server.assert_rejected(
        f"{file} {message}", files.build_files_loader(server, "qwen-image", **{part: file}), ImageJob()
    )


@pytest.mark.parametrize("name", [EDIT, "qwen-image-2.1"])
def test_encoder_without_vision_weights_encodes_text_only(server, name):
    tensors = files.convert_text_encoder(name, files.load_weights(server.get_pipeline_directory(name) / "text_encoder"))
    text_only = {key: tensor for key, tensor in tensors.items() if "visual" not in key}
    source = files.build_files_loader(
        server, name, clip_name=files.save_encoder(server, name, text_only, f"{name}-blind.safetensors")
    )
    assert torch.equal(
        server.run_job(source, ImageJob()).image,
        server.run_job(files.build_files_loader(server, name), ImageJob()).image,
    )
    server.assert_rejected("no 'visual.*' weights", source, ImageJob(references=[create_image(64, 64)]))


@pytest.mark.parametrize(
    ("part", "message"), [(1, "needs the Qwen2.5-VL text encoder"), (2, "VAE is not Qwen-Image's")]
)
def test_component_of_another_family_is_rejected(server, part, message):
    def load_mixed_components(graph):
        components = list(server.add_loader(graph, "qwen-image"))
        components[part] = server.add_loader(graph, "z-image")[part]
        return components

    server.assert_rejected(message, load_mixed_components, ImageJob())


@pytest.mark.parametrize(
    ("socket", "output", "message"), [("positive", 0, "comes from Qwen3 "), ("latent", 2, "not made for Qwen-Image")]
)
def test_conditioning_of_another_family_is_rejected(server, socket, output, message):
    foreign = lambda graph: {socket: server.add_encode(graph, server.add_loader(graph, "z-image"), ImageJob())[output]}  # noqa: E731
    server.assert_rejected(message, "qwen-image", ImageJob(), sampler=foreign)


def test_references_are_rejected_by_text_to_image_model(server):
    def encode_edit(graph):
        job = ImageJob(references=[create_image(64, 64)])
        return {"positive": server.add_encode(graph, server.add_loader(graph, EDIT), job)}

    server.assert_rejected("takes no reference images", "qwen-image", ImageJob(), sampler=encode_edit)


@pytest.mark.parametrize(
    ("name", "job", "message"),
    [
        ("qwen-image", ImageJob(size=Size(16384, 16384)), "area at most 8192x8192"),
        ("qwen-image", ImageJob(size=Size(16, 4000)), "limit on its aspect ratio is 200:1"),
        ("qwen-image", ImageJob(size=Size(1024, 1024), batch_size=4096), "holds from 1 to 256 images"),
        ("qwen-image", ImageJob(prompt="fox " * 5000), "limit of 4096 tokens"),
        ("qwen-image", ImageJob(negative_prompt="x" * 10**6), "limit of 4096 tokens"),
        ("z-image", ImageJob(references=[create_image(64, 64)]), "takes no reference images.*init_image"),
        ("qwen-image-edit", ImageJob(references=[create_image(64, 64)] * 2), "at most 1 reference"),
        (EDIT, ImageJob(references=[create_image(1005, 5)]), "image1 is 1005x5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_job_exceeding_a_limit_is_rejected(server, name, job, message):
    server.assert_rejected(message, name, job)


def test_incompatible_encode_inputs_are_rejected(server):
    photo, white, black = create_image(96, 64), Image.new("L", (96, 64), 255), Image.new("L", (64, 64))
    cases = {
        "RebatchImages": lambda graph: {
            "images.image1": graph.RepeatImageBatch(image=server.add_image(graph, photo), amount=2)
        },
        "needs an image to apply to": lambda graph: {"mask": server.add_mask(graph, white)},
        "mask is empty": lambda graph: {
            "mask": server.add_mask(graph, black),
            "init_image": server.add_image(graph, photo),
        },
        "96x64 mask does not fit": lambda graph: {
            "mask": server.add_mask(graph, white),
            "init_image": server.add_image(graph, create_image(64, 200)),
        },
        "no image is connected": {"output_size": "same_as_image"},
    }
    for message, inputs in cases.items():
        server.assert_rejected(message, EDIT, ImageJob(), encode=inputs)


def test_inapplicable_settings_are_rejected(server):
    server.assert_rejected(
        "apply only to Z-Image",
        "qwen-image",
        ImageJob(),
        patch=lambda graph, m: graph.PlumblineTrueCFG(model=m, cfg_truncation=0.5),
    )
    server.assert_rejected(
        "running on the CPU. Set it to cpu", "qwen-image", ImageJob(), sampler={"noise_device": "gpu"}
    )
