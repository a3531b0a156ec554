"""Timestep embeddings and RoPE frequencies stay in fp32 when a model is cast."""

import pytest
import torch
from comfy.model_management import load_models_gpu
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.models.common.linear import LinearExecutor
from comfyui_plumbline.models.qwen_image21.transformer import embed_timestep
from comfyui_plumbline.sampling.sample import run_sampling
from harness import files
from harness.server import FAMILIES, create_image

CASTS = {
    "bfloat16": lambda module: module.to(torch.bfloat16),
    "half": lambda module: module.half(),
    "none": lambda module: module,
}


def record_inputs(module):
    recorded = []
    module.register_forward_pre_hook(lambda _, args: recorded.append(args))
    return recorded


@pytest.mark.parametrize("cast", CASTS)
def test_qwen21_timestep_embedding_is_bit_exact_after_cast(server, cast):
    model = load_pipeline(server.get_pipeline_directory("qwen-image-2.1"), "fp32").model
    sigmas = torch.linspace(0, 1, 41)
    transformer = CASTS[cast](model.model.diffusion_model)
    model.partially_load(torch.device("cpu"), 0.1)
    recorded = record_inputs(transformer.time_text_embed.timestep_embedder.linear_1)
    embed_timestep(transformer, sigmas, torch.float32, LinearExecutor({}))
    assert torch.equal(
        recorded[0][0], server.load_reference_pipeline("qwen-image-2.1").transformer.time_text_embed.time_proj(sigmas)
    )
    assert (
        transformer.state_dict().keys()
        == files.load_weights(server.get_pipeline_directory("qwen-image-2.1") / "transformer").keys()
    )


@pytest.mark.parametrize("cast", ["bfloat16", "half"])
@pytest.mark.parametrize("name", ["qwen-image-edit", "qwen-image-2.1", "z-image"])
def test_text_encoder_rope_frequencies_are_unchanged_by_cast(server, name, cast):
    """The weights are restored after the cast, so only a non-persistent tensor could remain rounded."""
    images = {1: to_image_tensor(create_image(512, 512))} if VARIANTS[name].max_references else {}

    def encode_after_cast(cast_module):
        _, clip, vae = load_pipeline(server.get_pipeline_directory(name), "fp32")
        weights = dict(clip.cond_stage_model.state_dict())
        cast_module(clip.cond_stage_model).load_state_dict(weights, assign=True)
        conditioning = encode_conditioning(VARIANTS[name], clip, vae, "a fox " * 500, "", Size(512, 512), images=images)
        return conditioning[0][0][0]

    assert torch.equal(encode_after_cast(CASTS[cast]), encode_after_cast(CASTS["none"]))


@pytest.mark.parametrize("name", FAMILIES)
def test_diffusion_model_has_no_buffers(server, name):
    assert list(load_pipeline(server.get_pipeline_directory(name), "bf16").model.model.diffusion_model.buffers()) == []


@pytest.mark.parametrize("foreign_patch", [False, True])
def test_qwen_rope_is_fp32_and_accurate_at_4800_pixels_in_bf16(server, foreign_patch):
    model, clip, vae = load_pipeline(server.get_pipeline_directory("qwen-image"), "bf16")
    if foreign_patch:
        model.set_model_patch(lambda inputs: inputs, "post_input")
    recorded = []
    model.set_model_patch(lambda *_, pe, **__: recorded.append(pe) or {}, "attn1_patch")
    positive, negative, latent = encode_conditioning(VARIANTS["qwen-image"], clip, vae, "a fox", "", Size(4816, 48))
    run_sampling(model, positive, negative, latent, seed=0, steps=1, true_cfg_scale=1)
    rope = QwenEmbedRope(10000, [16, 56, 56], scale_rope=True)
    image, text = rope([(1, 3, 301)], device=torch.device("cpu"), max_txt_seq_len=positive[0][0].shape[1])
    assert recorded[0].dtype == torch.float32
    torch.testing.assert_close(
        recorded[0][0, 0, :, :, :, 0], torch.view_as_real(torch.cat([text, image])), atol=5e-5, rtol=0
    )


def test_checkpoint_weights_are_not_upcast(server):
    model = load_pipeline(server.get_pipeline_directory("qwen-image")).model
    load_models_gpu([model])
    assert {weight.dtype for weight in model.model.diffusion_model.state_dict().values()} == {torch.bfloat16}
    assert model.model.get_dtype_inference() == torch.float32  # ComfyUI's choice on a CPU
