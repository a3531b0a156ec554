"""Plumbline's patches on built-in models, and built-in patches on Plumbline's models."""

import comfy.sd
import comfy.supported_models
import diffusers
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import qwen_image, qwen_vl, z_image
from safetensors.torch import save_file

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.patch_model import patch_model
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from comfyui_plumbline.verify.tiny_models import randomize_weights
from harness import files
from harness.server import PARITY_TOLERANCE, compute_image_error, create_image

FULL_WIDTH_TRANSFORMERS = {
    "qwen-image-edit-2511": lambda: diffusers.QwenImageTransformer2DModel(num_layers=1, zero_cond_t=True),
    "z-image-turbo": lambda: diffusers.ZImageTransformer2DModel(n_layers=1, cap_feat_dim=256),
}


@pytest.mark.parametrize("name", FULL_WIDTH_TRANSFORMERS)
def test_patch_model_matches_reference_without_modifying_original(server, name):
    """One block of the released width, the minimum that the built-in loader accepts. The file has no 2511 marker."""
    repeat_count = 14 if "qwen" in name else 1  # the built-in loader also requires Qwen's released text width
    job = ImageJob(size=Size(80, 48), steps=2, references=[create_image(60, 200)] * (repeat_count > 1))
    with torch.device("meta"):
        transformer = FULL_WIDTH_TRANSFORMERS[name]()
    randomize_weights(transformer.to_empty(device="cpu"), seed=0)
    file = server.models_directory / "diffusion_models" / f"{name}_real_width.safetensors"
    file.parent.mkdir(exist_ok=True)
    save_file(files.convert_transformer(transformer.state_dict()), file)  # `save_tensors` would copy gigabytes
    if repeat_count > 1:
        # `pos_embed` has no weights, and its RoPE frequencies were created on the meta device.
        transformer.pos_embed = server.load_reference_pipeline(name).transformer.pos_embed
        transformer.txt_norm.register_forward_pre_hook(lambda _, args: args[0].repeat(1, 1, repeat_count))
    pipeline = type(server.load_reference_pipeline(name))(
        **server.load_reference_pipeline(name).components | {"transformer": transformer}
    )
    expected = generate_reference_image(pipeline, job)
    del pipeline, transformer

    def generate_image(select_model, nonce):
        graph = server.create_graph()
        builtin, clip = graph.UNETLoader(unet_name=file.name), server.add_loader(graph, name)[1]
        vae = graph.VAELoader(vae_name=files.save_single_files(server, name)["vae_name"])
        plumbline = graph.PlumblinePatchModel(model=builtin)
        positive, _, latent, _ = server.add_encode(graph, (plumbline, clip, vae), job)
        positive = graph.Widen(conditioning=positive, times=repeat_count)
        sigmas = graph.PlumblineScheduler(model=plumbline, latent=latent, steps=job.steps)
        inputs = {
            "model": graph.Spy(model=select_model(graph, builtin, plumbline), name=nonce),
            "positive": positive,
            "negative": positive,
        }
        samples = graph.SamplerCustom(
            **inputs, cfg=1, sampler=graph.KSamplerSelect(sampler_name="euler"), sigmas=sigmas, latent_image=latent
        )
        return graph.run_and_capture(graph.PlumblineDecode(samples=samples, vae=vae))

    before = generate_image(lambda graph, builtin, plumbline: builtin, "before")
    patched = generate_image(lambda graph, builtin, plumbline: plumbline, "once")
    assert compute_image_error(patched, expected) <= PARITY_TOLERANCE
    assert compute_image_error(patched, expected) < compute_image_error(before, expected)
    assert torch.equal(
        generate_image(lambda graph, builtin, plumbline: graph.PlumblinePatchModel(model=plumbline), "twice"), patched
    )
    assert torch.equal(generate_image(lambda graph, builtin, plumbline: builtin, "after"), before)
    server.client.request("/free", {"free_memory": True, "unload_models": True})
    file.unlink()


@pytest.mark.parametrize(
    ("name", "module", "tokenizer"),
    [("qwen-image-edit-2511", qwen_image, "QwenImageTokenizer"), ("z-image", z_image, "ZImageTokenizer")],
)
def test_encode_matches_with_builtin_clip(server, name, module, tokenizer):
    """The CLIP is constructed as the built-in loader does, except for the sizes, which that loader hard-codes."""
    _, plumbline, vae = load_pipeline(server.get_pipeline_directory(name), "fp32")
    encoder_name = VARIANTS[name].family.encoder.comfyui_name
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    builtin = comfy.sd.CLIP(
        ClipTarget(getattr(module, tokenizer), module.te()), model_options={f"{encoder_name}_model_config": sizes}
    )
    encoder, images = getattr(builtin.cond_stage_model, encoder_name), {}
    if module is qwen_image:
        encoder.transformer.visual = qwen_vl.Qwen2VLVisionTransformer(80, 256, 64, 1, 2, ops=encoder.operations)
        encoder.transformer.visual.fullatt_block_indexes, images = [1], {1: to_image_tensor(create_image(100, 60))}
    encoder.transformer.load_state_dict(
        files.convert_text_encoder(name, files.load_weights(server.get_pipeline_directory(name) / "text_encoder")),
        assign=True,
    )
    first, second = (
        encode_conditioning(VARIANTS[name], clip, vae, r"\(a\) fox", "", Size(96, 64), images=images)
        for clip in (plumbline, builtin)
    )
    assert compute_image_error(second[0][0][0], first[0][0][0]) <= 1e-6


def build_builtin_model(**settings):
    model = comfy.supported_models.QwenImage({"disable_unet_model_creation": True} | settings).get_model({})
    model.diffusion_model = torch.nn.Module()
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def test_patch_model_detects_layered_and_rejects_other_models():
    layered = patch_model(build_builtin_model(image_model="qwen_image", use_additional_t_cond=True))
    assert get_sampling_config(layered).variant.name == "qwen-image-layered"
    with pytest.raises(ValueError, match="is not Qwen-Image,"):
        patch_model(build_builtin_model(image_model="flux"))


def apply_builtin_controlnet(server, graph, components, positive):
    hint = {
        "image": server.add_image(graph, create_image(96, 64)),
        "vae": components[2],
        "control_net": graph.TinyQwenControlNet(),
    }
    return components, graph.ControlNetApplyAdvanced(positive=positive, negative=positive, **hint)


def build_control_patch(family):
    def apply_patch(server, graph, components, positive):
        hint = {
            "image": server.add_image(graph, create_image(96, 64)),
            "vae": components[2],
            "model_patch": graph.TinyModelPatch(family=family),
        }
        return graph.QwenImageDiffsynthControlnet(model=components, **hint), positive

    return apply_patch


def apply_scale_rope(server, graph, components, positive):
    return graph.ScaleROPE(model=components, scale_x=2), positive


def generate_with_patch(server, name, patch, unpatched=False):
    graph = server.create_graph()
    components = server.add_loader(graph, name)
    positive, negative, latent, _ = server.add_encode(graph, components, ImageJob())
    model, positive = patch(server, graph, components, positive)
    model = graph.Unpatched(model=model) if unpatched else model
    return graph.run_and_capture(
        graph.VAEDecode(
            samples=server.add_builtin_sampler(graph, model, (positive, negative, latent), ImageJob()),
            vae=components[2],
        )
    )


PATCHES = {
    "qwen ControlNet": ("qwen-image", apply_builtin_controlnet),
    "qwen control patch": ("qwen-image", build_control_patch("qwen-image")),
    "z-image control patch": ("z-image", build_control_patch("z-image")),
    "z-image ScaleROPE": ("z-image", apply_scale_rope),
}


@pytest.mark.parametrize("case", PATCHES)
def test_builtin_patch_matches_builtin_forward(server, case):
    """On an even grid in fp32, the built-in model's RoPE positions are also correct."""
    name, patch = PATCHES[case]
    image = generate_with_patch(server, name, patch)
    assert compute_image_error(image, generate_with_patch(server, name, patch, unpatched=True)) <= PARITY_TOLERANCE
    assert compute_image_error(image, server.get_reference_image(name, ImageJob())) > 10 * PARITY_TOLERANCE


@pytest.mark.parametrize("kind", ["post_input", "attn1_patch", "double_block", "function wrapper"])
def test_qwen_matches_reference_on_odd_grid_with_third_party_patches(server, kind):
    job = ImageJob(size=Size(80, 48), references=[create_image(60, 200)])
    assert (
        server.measure_error(
            "qwen-image-edit-2511", job, patch=lambda graph, model: graph.ApplyThirdPartyPatch(model=model, kind=kind)
        )
        <= PARITY_TOLERANCE
    )


def test_qwen21_rejects_controlnet_in_conditioning(server):
    with pytest.raises(Exception, match=r"Qwen-Image 2\.1 takes no ControlNet"):
        generate_with_patch(server, "qwen-image-2.1", apply_builtin_controlnet)
