"""Compare one forward pass of each family with diffusers' transformer, tightly enough to detect a wrong epsilon.

The inputs of each norm are scaled down until their variance is near its epsilon. All dimensions differ, so that swapped
axes are detected.
"""

import re
from functools import partial

import comfy.latent_formats
import comfy.samplers
import diffusers
import pytest
import torch

from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.kernels import dispatch
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from comfyui_plumbline.verify.tiny_models import randomize_weights

TOLERANCE = 3e-6  # 10x the rounding error, and below the difference between exact and tanh GELU
NORM_INPUT_SCALE = 2e-3
NORM_INPUT_PATTERN = r"img_in|txt_in\.(weight|bias|out_layer)|x_embedder|cap_embedder\.1|pad_token|_norm2"
NORM_INPUT_PATTERN += r"|to_[qk]|add_[qk]_proj|to_out|to_add_out|net\.2|img_mlp\.out|w2"
TEXT_WIDTH = 48


def create_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build_qwen_image_case(sigmas, at_t0):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": TEXT_WIDTH}
    official = scale_norm_inputs(diffusers.QwenImageTransformer2DModel(**sizes, zero_cond_t=at_t0))
    latents = [create_noise(2, 16, 1, *latent_size) for latent_size in ((6, 10), (14, 4), (4, 8))]
    x, text, pipeline = latents[0], NORM_INPUT_SCALE * create_noise(2, 7, TEXT_WIDTH), diffusers.QwenImagePipeline
    patches = torch.cat([pipeline._pack_latents(latent, 2, 16, *latent.shape[-2:]) for latent in latents], dim=1)
    shapes = [(1, latent.shape[-2] // 2, latent.shape[-1] // 2) for latent in latents]
    (out,) = official(patches, text, timestep=sigmas, img_shapes=[shapes] * 2, return_dict=False)
    velocity = pipeline._unpack_latents(out[:, :15], 6, 10, vae_scale_factor=1)
    return official, x, [text, {"reference_latents": latents[1:]}], velocity


def build_qwen21_case(sigmas):
    sizes = {"num_layers": 2, "num_attention_heads": 2, "context_in_dim": TEXT_WIDTH}
    official = scale_norm_inputs(diffusers.QwenImage21Transformer2DModel(**sizes))
    latents = [create_noise(2, 64, *latent_size) for latent_size in ((2, 6), (4, 2), (4, 6))]
    x, text = latents[-1], NORM_INPUT_SCALE * create_noise(2, 14, TEXT_WIDTH)
    is_image = torch.tensor([[marker == "#" for marker in "...###..##...." + "######"]] * 2)  # a # is 4 tokens
    tokens = torch.cat([latent.flatten(2).mT for latent in latents], dim=1)
    shapes = [(1, *latent.shape[-2:]) for latent in latents]
    (out,) = official(tokens, text, sigmas, [shapes] * 2, is_image, return_dict=False)
    cond = [text[:, ~is_image[0, :14]], {"reference_latents": latents[:-1], "image_slots": [3, 5]}]
    return official, x, cond, out[:, -24:].mT.reshape(x.shape)


def build_z_image_case(sigmas):
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "cap_feat_dim": TEXT_WIDTH}
    official = scale_norm_inputs(diffusers.ZImageTransformer2DModel(**sizes))
    x, text = create_noise(2, 16, 10, 14), NORM_INPUT_SCALE * create_noise(2, 37, TEXT_WIDTH)  # both are padded
    (out,) = official(list(x[:, :, None]), 1 - sigmas, list(text), return_dict=False)
    return official, x, [text, {}], -torch.stack(out)[:, :, 0]


def scale_norm_inputs(official):
    randomize_weights(official, seed=0)
    for name, weight in official.named_parameters():
        if re.search(NORM_INPUT_PATTERN, name):
            weight.mul_(NORM_INPUT_SCALE)
    return official.eval()


CASES = {  # each returns (diffusers transformer, latent, ComfyUI conditioning, expected velocity)
    "qwen-image-edit-2509": partial(build_qwen_image_case, at_t0=False),
    "qwen-image-edit-2511": partial(build_qwen_image_case, at_t0=True),
    "qwen-image-2.1": build_qwen21_case,
    "z-image": build_z_image_case,
}


def predict_velocity(model, x, sigmas, cond, **options):
    def sample_velocity(denoise, _, __, extra_args, **___):
        return (x - denoise(x, sigmas, **extra_args)) / sigmas.view(-1, *[1] * (x.ndim - 1))

    guider = comfy.samplers.CFGGuider(model.clone())
    guider.model_options["transformer_options"] |= options
    guider.set_conds([cond], [cond])
    return guider.sample(x, torch.zeros_like(x), comfy.samplers.KSAMPLER(sample_velocity), torch.tensor([sigmas[0], 0]))


@pytest.mark.parametrize("sigmas", [(0.75, 0.75), (0.75, 0.125)], ids=["one timestep", "one for each image"])
@pytest.mark.parametrize("name", CASES)
def test_velocity_matches_diffusers(tmp_path, monkeypatch, name, sigmas):
    sigmas, variant = torch.tensor(sigmas), VARIANTS[name]
    official, x, cond, expected = CASES[name](sigmas)
    official.save_pretrained(tmp_path)
    model = load_transformer(tmp_path, variant, "fp32", latent_format=comfy.latent_formats.LatentFormat())
    predict_actual = partial(
        predict_velocity, attach_sampling_config(model, SamplingConfig(variant, variant.schedule)), x, sigmas, cond
    )
    assert compute_max_error(predict_actual(), expected) <= TOLERANCE
    assert compute_max_error(predict_actual(qwen_image21_cache={"device": "off"}), expected) <= TOLERANCE
    monkeypatch.setattr(dispatch, "is_on_accelerator", lambda _: True)  # as on a GPU
    assert compute_max_error(predict_actual(), expected) <= TOLERANCE
