"""Copies of a VAE share its weights and may compute differently, as those of Seamless Tiling (VAE) do."""

import copy

import pytest
import torch

from comfyui_plumbline.cache.keys import get_vae_key
from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.encoders import encode_latent_cached
from comfyui_plumbline.conditioning.latent import attach_tiling
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.tiling import TilingConfig
from comfyui_plumbline.model_patches.attach import get_sampling_config
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.direct import create_noise
from harness.releases import requires_current

IMAGE = (255 * create_noise(1, 64, 64, 3).sigmoid()).round() / 255  # Encode rounds to 8 bits


def apply_seamless_node(vae, tile_x, tile_y):
    from comfy_extras.nodes_seamless import SeamlessTilingVAE

    return SeamlessTilingVAE.execute(vae, tile_x, tile_y)[0]


@pytest.mark.parametrize(
    "attributes", [{"process_input": lambda image: image}, {"pad_channel_value": 0.0}], ids=lambda names: str(*names)
)
def test_modified_copy_does_not_get_the_cached_latent_of_its_parent(pipelines, attributes):
    vae = pipelines.load_components("qwen-image-2.1").vae
    vars(modified := copy.copy(vae)).update(attributes)
    parent_latent = encode_latent_cached(vae, "image", lambda: IMAGE)
    assert torch.equal(encode_latent_cached(modified, "image", lambda: IMAGE), modified.encode(IMAGE))
    assert not torch.equal(parent_latent, modified.encode(IMAGE))


def test_unmodified_copy_shares_the_cache_key(pipelines):
    vae = pipelines.load_components("qwen-image-2.1").vae
    cache_key = get_vae_key(vae)
    vae.encode(IMAGE), vae.model_size()
    assert get_vae_key(copy.copy(vae)) == get_vae_key(vae) == cache_key is not None


@requires_current("Seamless Tiling (VAE) node")
def test_each_seamless_setting_has_its_own_cache_key(pipelines):
    vae = pipelines.load_components("qwen-image-2.1").vae
    keys = [get_vae_key(apply_seamless_node(vae, x, y)) for x in (False, True) for y in (False, True)]
    assert len(set(keys)) == 4
    assert keys[0] == get_vae_key(vae)
    assert keys[3] == get_vae_key(apply_seamless_node(vae, True, True))


@requires_current("Seamless Tiling (VAE) node")
@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-2.1", "z-image"])
def test_encode_and_decode_keep_the_seamless_effect(pipelines, name):
    model, clip, vae = pipelines.load_components(name)
    seamless = apply_seamless_node(vae, True, False)

    def encode_image(vae):
        return encode_conditioning(
            get_sampling_config(model).variant, clip, vae, "a wall", "", output_size=Size(64, 64), init_image=IMAGE
        )[2]

    parent_latent, latent = encode_image(vae), encode_image(seamless)
    assert compute_max_error(latent["samples"], seamless.encode(IMAGE)) <= 1e-5
    assert compute_max_error(latent["samples"], parent_latent["samples"]) > 1e-3
    image = decode_latent(latent, seamless, "drop")[0]
    assert torch.equal(image, seamless.decode(latent["samples"]).flatten(end_dim=-4)[..., :3])
    assert compute_max_error(image, decode_latent(latent, vae, "drop")[0]) > 1e-3


@requires_current("Seamless Tiling (VAE) node")
def test_seamless_vae_wraps_the_image_and_not_each_tile(pipelines):
    model, clip, vae = pipelines.load_components("qwen-image-2.1")
    seamless, image = apply_seamless_node(vae, True, False), torch.cat([IMAGE, 1 - IMAGE, IMAGE.flip(1)], dim=2)
    inputs = {"output_size": Size(192, 64), "init_image": image, "tiling": TilingConfig(64, 32)}
    latent = encode_conditioning(get_sampling_config(model).variant, clip, seamless, "a wall", "", **inputs)[2]
    assert compute_max_error(latent["samples"], seamless.encode(image)) <= 1e-5
    decoded = decode_latent(attach_tiling(latent, inputs["tiling"]), seamless, "drop")[0]
    assert torch.equal(decoded, seamless.decode(latent["samples"])[..., :3])


@requires_current("Seamless Tiling (VAE) node")
@pytest.mark.parametrize(("size", "warns"), [(Size(60, 64), True), (Size(64, 60), False)])
def test_decode_warns_when_it_crops_a_wrapped_axis(pipelines, size, warns):
    model, clip, vae = pipelines.load_components("qwen-image-2.1")
    latent = encode_conditioning(get_sampling_config(model).variant, clip, vae, "a wall", "", output_size=size)[2]
    with capture_messages() as messages:
        decode_latent(latent, apply_seamless_node(vae, True, False))
    assert any("does not tile" in message for message in messages) == warns
