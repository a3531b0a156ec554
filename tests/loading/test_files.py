"""Single files, quantized or not, match the reference pipeline run on their dequantized weights."""

import json
import os
import shutil
from unittest.mock import DEFAULT, patch

import comfy.memory_management
import comfy.model_management
import comfy.utils
import pytest
import torch
import torch.nn.functional as F

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.latent import serialize_geometry
from comfyui_plumbline.core.geometry import LatentGeometry
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading import checkpoint
from comfyui_plumbline.loading.files import load_checkpoint
from comfyui_plumbline.loading.patch_model import patch_model
from comfyui_plumbline.loading.pipeline import load_pipeline, read_sampling_config
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.loading.vae import load_vae
from comfyui_plumbline.model_patches.attach import attach_sampling_config, get_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness import files
from harness.loras import build_lora_patch, create_lora_factors, override_weights, save_lora
from harness.server import FAMILIES, PARITY_TOLERANCE, WIDE, compute_image_error, create_image

CFG_JOB = ImageJob(negative_prompt="blur", cfg=3)
EDIT_JOB = ImageJob(size=Size(288, 256), references=[create_image(270, 240)], steps=2)
QUANT_FORMATS = ["fp8", "fp8_scaled", "fp8_mixed", "nvfp4", "int8_convrot"]


@pytest.mark.parametrize(
    ("name", "job"),
    [*((name, CFG_JOB) for name in FAMILIES), ("qwen-image-edit-2511", EDIT_JOB), ("qwen-image-2.1", EDIT_JOB)],
)
def test_single_files_match_pipeline_directory(server, name, job):
    assert (
        compute_image_error(
            server.run_job(files.build_files_loader(server, name), job).image, server.run_job(name, job).image
        )
        <= 1e-5
    )


@pytest.mark.parametrize("kind", QUANT_FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_transformer_matches_reference(server, family, kind, record_property):
    """On the CPU, fp8 and nvfp4 weights are dequantized exactly and activations are not quantized.

    int8_convrot also quantizes activations, by the same rule as its weights. Both enter the matmul symmetrically, so
    that adds about the weight rounding error. The tolerance is twice that error.
    """
    name = family + WIDE
    file, dequantized = files.save_quantized_model(server, name, kind)
    with override_weights(server.load_reference_pipeline(name).transformer, dequantized):
        expected = generate_reference_image(server.load_reference_pipeline(name), ImageJob())
    image = server.run_job(files.build_files_loader(server, name, model_name=file), ImageJob()).image
    weight_rounding_error = compute_image_error(server.get_reference_image(name, ImageJob()), expected)
    record_property("error", compute_image_error(image, expected))
    assert compute_image_error(image, expected) <= (
        2 * weight_rounding_error if kind == "int8_convrot" else PARITY_TOLERANCE
    )
    assert weight_rounding_error > PARITY_TOLERANCE


@pytest.mark.parametrize("kind", QUANT_FORMATS)
@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_text_encoder_matches_dequantized_weights(server, name, kind):
    """ComfyUI never quantizes a text encoder's activations, so every format is exact."""
    state_dict, dequantized = files.quantize_state_dict(
        files.convert_text_encoder(name, files.load_weights(server.get_pipeline_directory(name) / "text_encoder")), kind
    )
    sources = [
        files.save_encoder(server, name, t, f"{name}_{kind}_{i}.safetensors")
        for i, t in enumerate((state_dict, dequantized))
    ]
    graph = server.create_graph()
    quantized, exact = graph.run_and_capture(
        *(
            server.add_encode(graph, files.build_files_loader(server, name, clip_name=s)(graph), ImageJob())
            for s in sources
        )
    )
    for source in sources:
        (server.models_directory / "text_encoders" / source).unlink()
    assert compute_image_error(quantized["states"], exact["states"]) <= 1e-5


@pytest.mark.parametrize("kind", ["fp8", "fp8_scaled", "int8_convrot"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_files_run_in_bf16_and_offloaded(server, family, kind):
    name = family + WIDE
    file, _ = files.save_quantized_model(server, name, kind)
    exact, half = (files.build_files_loader(server, name, model_name=file, dtype=dtype) for dtype in ("fp32", "bf16"))
    image = server.run_job(half, ImageJob()).image
    assert compute_image_error(image, server.run_job(exact, ImageJob()).image) < 0.05
    assert torch.equal(
        server.run_job(half, ImageJob(), patch=lambda graph, model: graph.Offload(model=model)).image, image
    )


def build_renamed_file_loader(server, name, file_name, extra=None, prefix="", **metadata):
    tensors = files.convert_transformer(files.load_weights(server.get_pipeline_directory(name) / "transformer")) | (
        extra or {}
    )
    tensors = {prefix + key: tensor for key, tensor in tensors.items()}
    file = files.save_tensors(tensors, server.models_directory / "diffusion_models" / file_name, **metadata)
    return files.build_files_loader(server, name, model_name=file, variant="auto")


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("marked.safetensors", {"extra": {"__index_timestep_zero__": torch.zeros(0)}}),
        ("My_QWEN_Edit_2511.safetensors", {}),
        ("titled.safetensors", {"modelspec.title": "Qwen-Image-Edit-2511"}),
        ("prefixed_2511.safetensors", {"prefix": "model.diffusion_model."}),
    ],
)
def test_2511_is_detected_and_uses_zero_reference_timestep(server, file_name, options):
    result = server.run_job(build_renamed_file_loader(server, "qwen-image-edit-2511", file_name, **options), EDIT_JOB)
    assert result.get_messages("PlumblineLoadFiles").startswith("qwen-image-edit-2511")
    assert (
        compute_image_error(result.image, server.get_reference_image("qwen-image-edit-2511", EDIT_JOB))
        <= PARITY_TOLERANCE
    )
    assert (
        compute_image_error(result.image, server.get_reference_image("qwen-image-edit-2509", EDIT_JOB))
        > 10 * PARITY_TOLERANCE
    )


def test_ambiguous_file_name_requires_variant(server):
    source = build_renamed_file_loader(server, "qwen-image", "myEditMix.safetensors")
    server.assert_rejected("Set variant to one of: qwen-image-edit, qwen-image-edit-2509", source, ImageJob())


def test_merged_lightning_file_selects_schedule(server):
    spy = server.create_spy()
    source = build_renamed_file_loader(server, "qwen-image", "qwen_image_fp8_lightning_4steps_v1.0.safetensors")
    server.run_job(source, ImageJob(steps=0, cfg=0), patch=spy)
    assert [call["sigma"] for call in spy.calls] == pytest.approx([1, 0.9, 0.75, 0.5])


def test_unexpected_vector_is_reported_and_ignored(server):
    source = build_renamed_file_loader(
        server, "z-image", "z_image_base_old.safetensors", {"norm_final.weight": torch.ones(384)}
    )
    result = server.run_job(source, ImageJob())
    assert "no norm_final.weight" in result.get_messages("PlumblineLoadFiles")
    assert compute_image_error(result.image, server.get_reference_image("z-image", ImageJob())) <= PARITY_TOLERANCE


def test_z_image_qk_norm_uses_official_epsilon(server):
    """The epsilon affects the image only when queries have a small magnitude."""
    tensors = files.load_weights(server.get_pipeline_directory("z-image") / "transformer")
    small_weights = {key: tensor / 512 for key, tensor in tensors.items() if key.endswith("to_q.weight")}
    file = files.save_tensors(
        files.convert_transformer(tensors | small_weights),
        server.models_directory / "diffusion_models" / "quiet.safetensors",
    )
    with override_weights(server.load_reference_pipeline("z-image").transformer, small_weights):
        expected = generate_reference_image(server.load_reference_pipeline("z-image"), ImageJob())
    assert (
        compute_image_error(
            server.run_job(files.build_files_loader(server, "z-image", model_name=file), ImageJob()).image, expected
        )
        <= PARITY_TOLERANCE
    )


def test_fp16_gives_finite_image_or_raises(server):
    assert (
        compute_image_error(
            server.run_job("z-image-turbo", ImageJob(), dtype="fp16").image,
            server.get_reference_image("z-image-turbo", ImageJob()),
        )
        < 0.01
    )
    large_weights = {"img_in.bias": torch.full([384], 1e5).bfloat16()}
    file = files.save_tensors(
        files.load_weights(server.get_pipeline_directory("qwen-image") / "transformer") | large_weights,
        server.models_directory / "diffusion_models" / "loud.safetensors",
    )
    assert (
        server.run_job(files.build_files_loader(server, "qwen-image", model_name=file), ImageJob())
        .image.isfinite()
        .all()
    )
    for steps in (1, 3):
        source = files.build_files_loader(server, "qwen-image", model_name=file, dtype="fp16")
        server.assert_rejected("Step 1 gave NaN.*fp16.*set dtype to bf16", source, ImageJob(steps=steps))


def test_vae_overflow_raises(server):
    tensors = files.convert_vae("qwen-image", files.load_weights(server.get_pipeline_directory("qwen-image") / "vae"))
    tensors["conv2.bias"] = torch.full([16], torch.inf)
    source = files.build_files_loader(
        server, "qwen-image", vae_name=files.save_tensors(tensors, server.models_directory / "vae" / "inf.safetensors")
    )
    server.assert_rejected("Decoding gave NaN.*--fp32-vae", source, ImageJob())


def test_sharded_symlinked_directory_loads_from_extra_path(server, tmp_path):
    directory = server.create_symlinked_copy("../elsewhere/models--Qwen/snapshots/abc")
    shutil.rmtree(directory / "transformer")
    server.load_reference_pipeline("qwen-image").transformer.save_pretrained(tmp_path, max_shard_size="10MB")
    (directory / "transformer").symlink_to(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    result = server.run_job("models--Qwen/snapshots/abc", CFG_JOB)
    assert compute_image_error(result.image, server.get_reference_image("qwen-image", CFG_JOB)) <= PARITY_TOLERANCE
    missing = sorted(tmp_path.glob("*.safetensors"))[1]
    missing.unlink()
    server.assert_rejected(f"{missing.name} is missing", "models--Qwen/snapshots/abc", ImageJob(), dtype="bf16")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_edited_scheduler_config_is_used_in_any_encoding(server, encoding):
    directory = server.create_symlinked_copy(f"diffusers/edited-{encoding}")
    config = directory / "scheduler" / "scheduler_config.json"
    settings = json.loads(config.read_text()) | {"use_dynamic_shifting": False, "shift": "3", "shift_terminal": None}
    settings |= {"max_image_seq_len": "8192", "num_train_timesteps": 1000.0}
    config.unlink()
    config.write_text(json.dumps(settings, indent=2), encoding, newline="\r\n")
    spy = server.create_spy()
    server.run_job(directory.name, ImageJob(steps=4), patch=spy)
    assert [call["sigma"] for call in spy.calls] == pytest.approx([1, 0.9, 0.75, 0.5])


@pytest.mark.parametrize("name", FAMILIES)
def test_dynamic_vram_lazy_layers_load(server, name, monkeypatch):
    """Dynamic VRAM is the default on NVIDIA GPUs. Only its file reader and its patcher need a GPU."""
    directory, expected = server.get_pipeline_directory(name), server.get_reference_image(name, ImageJob())
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(comfy.utils, "load_safetensors", lambda path: (files.load_file(path), {}))
    model, clip, vae = load_pipeline(directory, "fp32")
    reload, arguments = model.cached_patcher_init  # as ComfyUI does for TorchCompileModel and hooks
    reloaded = attach_sampling_config(reload(*arguments, disable_dynamic=True), get_sampling_config(model))
    encoded = encode_conditioning(VARIANTS[name], clip, vae, ImageJob.prompt, "", ImageJob.size)
    for patcher in (model, reloaded):
        assert (
            compute_image_error(
                decode_latent(run_sampling(patcher, *encoded, 0, ImageJob.steps, 1), vae, "keep")[0], expected
            )
            <= PARITY_TOLERANCE
        )


@pytest.mark.parametrize(
    ("settings", "second_sigma"), [({}, 0.75), ({"use_dynamic_shifting": False, "shift_terminal": None}, 0.5)]
)
def test_distilled_pipeline_uses_own_scheduler_unless_equal_to_base(server, tmp_path, settings, second_sigma):
    directory = server.create_symlinked_copy(tmp_path / "Qwen-Image-Lightning-2steps")
    config = directory / "scheduler" / "scheduler_config.json"
    settings = json.loads(config.read_text()) | settings
    config.unlink()
    config.write_text(json.dumps(settings))
    schedule = read_sampling_config(directory).distilled
    assert schedule.compute_sigmas(schedule.steps, 4096).tolist() == pytest.approx([1, second_sigma, 0])


ONE_STEP_JOB = ImageJob(size=Size(48, 32), steps=1)


def save_all_in_one(server, name, file_name):
    """Save a CheckpointSave-style file with a scaled fp8 encoder. Return a loader of its separate files."""
    file_names, comfyui_name = files.save_single_files(server, name), VARIANTS[name].family.encoder.comfyui_name
    encoder = checkpoint.read_checkpoint(server.models_directory / "text_encoders" / file_names["clip_name"])
    quantized = files.quantize_state_dict(encoder.tensors, "fp8_scaled")[0]
    components = {
        "model.diffusion_model.": files.load_file(
            server.models_directory / "diffusion_models" / file_names["model_name"]
        ),
        f"text_encoders.{comfyui_name}.transformer.": quantized,
        f"text_encoders.{comfyui_name}.": {"logit_scale": torch.ones(())},
        "vae.": files.load_file(server.models_directory / "vae" / file_names["vae_name"]),
    }
    tensors = {prefix + key: tensor for prefix, component in components.items() for key, tensor in component.items()}
    files.save_tensors(tensors, server.models_directory / "checkpoints" / file_name, **encoder.metadata)
    return files.build_files_loader(
        server, name, clip_name=files.save_encoder(server, name, quantized, f"te_of_{file_name}")
    )


def test_all_in_one_file_matches_separate_files_and_is_read_once(server, monkeypatch):
    separate_files = save_all_in_one(server, "qwen-image", "Qwen-AIO-2steps.safetensors")
    source = lambda graph: graph.PlumblineLoadCheckpoint(ckpt_name="Qwen-AIO-2steps.safetensors", dtype="fp32")  # noqa: E731
    result = server.run_job(source, ImageJob(size=ONE_STEP_JOB.size, steps=0, cfg=0))
    assert "qwen-image, few-step in 2 steps" in result.get_messages("PlumblineLoadCheckpoint")
    expected = server.run_job(
        separate_files, ImageJob(size=ONE_STEP_JOB.size, steps=2), sampler={"schedule": "lightning"}
    )
    assert torch.equal(result.image, expected.image)

    reads, read_tensors = [], checkpoint.read_tensors
    monkeypatch.setattr(checkpoint, "read_tensors", lambda path: reads.append(path) or read_tensors(path))
    model, clip, vae = load_checkpoint(server.models_directory / "checkpoints" / "Qwen-AIO-2steps.safetensors")
    assert len(reads) == 1
    for patcher in (model, clip.patcher, vae.patcher):  # as workers and other devices load them
        reload, arguments = patcher.cached_patcher_init
        assert reload(*arguments).model.state_dict().keys() == patcher.model.state_dict().keys()


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_quantization_metadata_accepts_optional_prefix(server, tmp_path, prefix):
    state_dict, _ = files.quantize_state_dict(
        files.load_weights(server.get_pipeline_directory("qwen-image") / "transformer"), "fp8_mixed"
    )
    layer = "transformer_blocks.1.img_mlp.net.2"
    layer_configs = {
        prefix + key.removesuffix(".comfy_quant"): json.loads(state_dict.pop(key).numpy().tobytes())
        for key in list(state_dict)
        if key.endswith(".comfy_quant")
    }
    tensors = {f"model.diffusion_model.{key}": tensor for key, tensor in state_dict.items()}
    files.save_tensors(tensors, tmp_path / "a.sft", _quantization_metadata=json.dumps({"layers": layer_configs}))
    diffusion_model = load_transformer(tmp_path / "a.sft", VARIANTS["qwen-image"], "fp32").model.diffusion_model
    expected = state_dict[f"{layer}.weight"].float() * state_dict[f"{layer}.weight_scale"]
    assert torch.equal(diffusion_model.get_submodule(layer).weight.dequantize(), expected)


def run_save_graph(server, graph, prefix):
    server.client.run(graph.prompt)
    return next((server.client.base / "output").glob(f"{prefix}_*.safetensors"))


def test_saved_checkpoint_round_trips(server):
    graph = server.create_graph()
    model, clip, vae = server.add_loader(graph, "qwen-image-2.1-turbo")
    graph.CheckpointSave(model=model, clip=clip, vae=vae, filename_prefix="whole")
    file = files.load_file(run_save_graph(server, graph, "whole"))
    # The tiny model's vision tower differs from the released depth, which only its config records.
    config = json.loads(
        (server.get_pipeline_directory("qwen-image-2.1-turbo") / "text_encoder" / "config.json").read_text()
    )
    name = files.save_tensors(
        file, server.models_directory / "checkpoints" / "whole.safetensors", config=json.dumps(config)
    )
    result = server.run_job(lambda graph: graph.PlumblineLoadCheckpoint(ckpt_name=name, dtype="fp32"), ONE_STEP_JOB)
    assert result.get_messages("PlumblineLoadCheckpoint").startswith(
        "qwen-image-2.1-turbo is chosen by its saved variant marker"
    )
    assert compute_image_error(result.image, server.run_job("qwen-image-2.1-turbo", ONE_STEP_JOB).image) <= 1e-5


def test_saved_model_keeps_variant_and_schedule(server):
    """This holds without metadata. Patch Model sets the variant, and the built-in loader applies the LoRA."""
    graph = server.create_graph()
    lora = save_lora(server, "Qwen-Image-Lightning-8steps-V1.1", create_lora_factors(server, "qwen-image"))
    model = graph.PlumblinePatchModel(model=server.add_loader(graph, "qwen-image"), variant="qwen-image-edit-2511")
    graph.ModelSave(model=graph.LoraLoaderModelOnly(model=model, lora_name=lora), filename_prefix="kept")
    tensors = files.load_file(run_save_graph(server, graph, "kept"))
    assert "model.diffusion_model.__index_timestep_zero__" in tensors
    name = files.save_tensors(tensors, server.models_directory / "diffusion_models" / "kept.safetensors")
    messages = server.run_job(
        files.build_files_loader(server, "qwen-image", model_name=name, variant="auto"), ONE_STEP_JOB
    ).get_messages
    assert "qwen-image-edit-2511, lightning in 8 steps" in messages("PlumblineLoadFiles")


def test_third_party_distilled_lora_selects_schedule_only_if_applied(server):
    distilled_lora = save_lora(
        server, "fast/Qwen-Image-Lightning-4steps-V2.0", create_lora_factors(server, "qwen-image", "to_q", seed=1)
    )
    (server.models_directory / "loras").touch()
    style = save_lora(server, "ink", create_lora_factors(server, "qwen-image", "to_q", seed=2))
    graph = server.create_graph()
    plain = server.add_loader(graph, "qwen-image")
    styled = graph.LoraLoaderModelOnly(model=plain, lora_name=style)
    builtin = graph.LoraLoaderModelOnly(model=styled, lora_name=distilled_lora)

    def add_power_loras(on):
        entries = [{"on": True, "lora": style, "strength": 1}, {"on": on, "lora": distilled_lora, "strength": 0.8}]
        return graph.PowerLoras(model=plain, lora_1=entries[0], lora_2=entries[1])

    with_lora = [
        builtin,
        add_power_loras(True),
        graph.LoraLoaderBypassModelOnly(model=plain, lora_name=distilled_lora),
        graph.ComfySwitchNode(switch=True, on_true=builtin, on_false=styled),
    ]
    without_lora = [
        add_power_loras(False),
        graph.LoraLoaderModelOnly(model=styled, lora_name=distilled_lora, strength_model=0),
        graph.ComfySwitchNode(switch=False, on_true=builtin, on_false=styled),
    ]
    latent = graph.EmptySD3LatentImage(width=64, height=64)
    schedules = graph.run_and_capture(
        *(graph.PlumblineScheduler(model=model, latent=latent) for model in with_lora + without_lora)
    )
    assert [len(sigmas) - 1 for sigmas in schedules] == [4] * len(with_lora) + [50] * len(without_lora)
    assert schedules[0].tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])


def test_patch_model_reads_gguf_file_name_from_prompt(server):
    graph = server.create_graph()
    model, clip, _ = server.add_loader(graph, "qwen-image")
    loaded = graph.StripModelMetadata(source=model, unet_name="edit/qwen-image-edit-2511-Q8_0.gguf")
    lora = save_lora(server, "edit_2509_ink", create_lora_factors(server, "qwen-image", "to_q"))
    styled = graph.LoraLoader(model=loaded, clip=clip, lora_name=lora)
    patched = graph.PlumblinePatchModel(model=graph.ComfySwitchNode(switch=True, on_true=styled, on_false=model))
    graph.run_and_capture(
        graph.PlumblineScheduler(model=patched, latent=graph.EmptySD3LatentImage(width=64, height=64))
    )
    assert graph.get_messages("PlumblinePatchModel").startswith("qwen-image-edit-2511 is chosen by its name")


def overwrite_file(path, source):
    """Overwrite `path` with `source` in place, preserving its mtime as `cp -p` and Explorer can."""
    before = path.stat()
    path.write_bytes(source.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("devices", [None, "cpu,cpu"])
def test_file_overwritten_while_loaded_is_fully_reloaded(server, devices):
    """The new file is smaller, so reading the old memory mapping would crash the process."""
    models, loras = server.models_directory / "diffusion_models", server.models_directory / "loras"
    old = files.load_file(models / files.save_single_files(server, "qwen-image")["model_name"])
    live, new = f"live_{bool(devices)}.safetensors", "replacement.safetensors"
    # The fp32 file stays memory-mapped, because it needs no cast.
    files.save_tensors({key: tensor.float() for key, tensor in old.items()}, models / live)
    if not (models / new).exists():
        files.save_tensors({key: tensor.flip(0) for key, tensor in old.items()}, models / new)
    lora = save_lora(server, f"live_{bool(devices)}", create_lora_factors(server, "qwen-image", seed=3))
    new_lora = save_lora(server, "replacement", create_lora_factors(server, "qwen-image", "to_v", seed=4))

    def generate_image(model_name, lora_name, devices=None):
        def apply_patches(graph, model):
            model = build_lora_patch(lora_name)(graph, model)
            return graph.PlumblineParallel(model=model, devices=devices, split="cfg") if devices else model

        return server.run_job(
            files.build_files_loader(server, "qwen-image", model_name=model_name), ONE_STEP_JOB, patch=apply_patches
        ).image

    images = [generate_image(live, lora, devices)]
    for path, source, names in (
        (models / live, models / new, (new, lora)),
        (loras / lora, loras / new_lora, (new, new_lora)),
    ):
        overwrite_file(path, source)
        images.append(generate_image(live, lora, devices))
        assert (
            compute_image_error(images[-1], generate_image(*names))
            <= 1e-5
            < compute_image_error(images[-1], images[-2])
        )


def test_patch_model_reloads_builtin_model_after_file_change(server, tmp_path):
    path, variant = tmp_path / "qwen_image_bf16.safetensors", VARIANTS["qwen-image"]
    tensors = files.load_weights(server.get_pipeline_directory("qwen-image") / "transformer")
    files.save_tensors(tensors, path)
    builtin = load_transformer(path, variant, "fp32")  # without a sampling config, as from the built-in loader
    builtin.add_patches({"diffusion_model.img_in.bias": (torch.ones(384),)})
    assert patch_model(builtin).model is builtin.model
    files.save_tensors(tensors | {"img_in.bias": torch.zeros(384)}, path)
    reloaded = patch_model(builtin)
    assert not reloaded.model.diffusion_model.img_in.bias.any()
    assert reloaded.patches.keys() == builtin.patches.keys() and reloaded.clone_base_uuid != builtin.clone_base_uuid


def test_upscaling_vae_decodes_at_twice_the_size(server, tmp_path):
    tensors = files.convert_vae("qwen-image", files.load_weights(server.get_pipeline_directory("qwen-image") / "vae"))
    last = {key: tensor for key, tensor in tensors.items() if key.startswith("decoder.head.2.")}
    files.save_tensors(tensors, tmp_path / "plain.sft")
    files.save_tensors(tensors | {key: t.repeat_interleave(4, 0) for key, t in last.items()}, tmp_path / "double.sft")
    family = VARIANTS["qwen-image"].family
    plain, double = (load_vae(tmp_path / name, family, torch.float32)[0] for name in ("plain.sft", "double.sft"))
    samples = torch.randn(1, 16, 1, 4, 6, generator=torch.Generator().manual_seed(0))
    latent = {"samples": samples} | serialize_geometry(LatentGeometry.from_output_size(family, Size(45, 30)))
    expected = F.interpolate(decode_latent(latent, plain)[0].movedim(-1, 1), scale_factor=2).movedim(1, -1)
    assert expected.shape == (1, 60, 90, 3)
    torch.testing.assert_close(decode_latent(latent, double)[0], expected)

    autoencoder, outcomes = double.first_stage_model, [comfy.model_management.OOM_EXCEPTION("out of memory"), DEFAULT]
    with patch.object(autoencoder, "decode", wraps=autoencoder.decode, side_effect=outcomes) as decode_mock:
        torch.testing.assert_close(decode_latent(latent, double)[0], expected)
    assert decode_mock.call_count == 2  # the untiled attempt, and one tile
