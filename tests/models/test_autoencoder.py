"""Qwen-Image 2.1's autoencoder must match diffusers' output with fewer FLOPs."""

import copy

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from comfyui_plumbline.loading.vae import load_vae
from comfyui_plumbline.models.qwen_image21.autoencoder import Autoencoder
from comfyui_plumbline.models.qwen_image21.variants import FAMILY as QWEN_21
from comfyui_plumbline.verify.reference_pipeline import compute_max_error, compute_relative_error
from comfyui_plumbline.verify.tiny_models import randomize_weights

LATENT_SHAPES = [(1, 1, 1), (1, 1, 4), (2, 5, 3)]  # batch, height, width


def build_tiny_vae(**config):
    official = diffusers.AutoencoderKLQwenImage21(base_dim=8, decoder_base_dim=12, **config).eval()
    randomize_weights(official, seed=0)
    return official


@pytest.fixture(scope="module")
def official():
    return build_tiny_vae()


def build_autoencoder(official):
    autoencoder = Autoencoder(official.config.base_dim, official.config.decoder_base_dim)
    autoencoder.load_state_dict(official.state_dict(), assign=True)
    return autoencoder


def create_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def encode_official(official, pixels):
    return official.encode(pixels[:, :, None]).latent_dist.mode()[:, :, 0]


def decode_official(official, latent):
    return official.decode(latent[:, :, None]).sample[:, :, 0]


@pytest.mark.parametrize(("batch", "height", "width"), LATENT_SHAPES)
def test_encode_matches_diffusers(official, batch, height, width):
    pixels = create_noise(batch, 4, 16 * height, 16 * width).tanh()
    assert compute_max_error(build_autoencoder(official).encode(pixels), encode_official(official, pixels)) <= 1e-5


@pytest.mark.parametrize(("batch", "height", "width"), LATENT_SHAPES)
def test_decode_matches_diffusers_and_does_not_mutate_input(official, batch, height, width):
    latent = create_noise(batch, QWEN_21.channels, height, width)
    decoded = build_autoencoder(official).decode(latent).clamp(-1, 1)
    assert torch.equal(latent, create_noise(*latent.shape))
    assert compute_max_error(decoded, decode_official(official, latent)) <= 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_error_is_at_most_diffusers_error(official, dtype):
    half = torch.nn.Module.to(copy.deepcopy(official), dtype)
    fp32_vae, latent = copy.deepcopy(half).float(), create_noise(1, QWEN_21.channels, 6, 6).to(dtype)
    expected = decode_official(fp32_vae, latent.float())
    actual, official_output = build_autoencoder(half).decode(latent).clamp(-1, 1), decode_official(half, latent)
    assert compute_relative_error(actual.float(), expected) <= compute_relative_error(official_output.float(), expected)


def test_zero_activations_stay_finite_in_fp16():
    zero_bias_vae = torch.nn.Module.to(build_tiny_vae(), torch.float16)
    zero_bias_vae.encoder.conv_in.bias.zero_()
    assert build_autoencoder(zero_bias_vae).encode(torch.zeros(1, 4, 16, 16, dtype=torch.float16)).isfinite().all()


def test_full_size_decode_uses_fewer_flops_than_diffusers():
    def count_flops(decode):
        with FlopCounterMode(display=False) as counter:
            decode(torch.empty(1, QWEN_21.channels, 64, 64))
        return counter.get_total_flops()

    with torch.device("meta"):
        official = diffusers.AutoencoderKLQwenImage21()
        assert count_flops(build_autoencoder(official).decode) <= 0.85 * count_flops(
            lambda latent: decode_official(official, latent)
        )


def test_non_residual_autoencoder_is_rejected(tmp_path):
    build_tiny_vae(is_residual=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks .* weights"):
        load_vae(tmp_path, QWEN_21, None)
