"""At the released sizes, on the meta device, the models have the keys and shapes of diffusers and transformers."""

import diffusers
import pytest
import torch
import transformers
from comfy.ops import manual_cast

from comfyui_plumbline.loading import text_encoder
from comfyui_plumbline.loading.detection.components import ENCODER, MODEL, identify_component
from comfyui_plumbline.models import ARCHITECTURES, VARIANTS
from comfyui_plumbline.models.common.text_encoders import build_encoder_network
from comfyui_plumbline.models.common.wan_state_dict import to_wan_key
from comfyui_plumbline.utils.checkpoint import Checkpoint, iter_parameter_shapes


def get_checkpoint_shapes(checkpoint):
    return {key: tuple(tensor.shape) for key, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize(
    ("name", "official", "billions"),
    [
        ("qwen-image", "QwenImageTransformer2DModel", 20.4),
        ("qwen-image-2.1", "QwenImage21Transformer2DModel", 7.1),
        ("z-image", "ZImageTransformer2DModel", 6.2),
    ],
)
def test_transformer_keys_and_shapes_match_diffusers(name, official, billions):
    variant = VARIANTS[name]
    architecture = ARCHITECTURES[variant.family]
    with torch.device("meta"):
        checkpoint = Checkpoint(name, getattr(diffusers, official)().state_dict())
        assert identify_component(checkpoint)[:2] == (MODEL, (variant.family,))
        norm_weights = {key: torch.ones(t.shape, device="cpu") for key, t in checkpoint.tensors.items() if t.ndim == 1}
        # The fp16 detection reads the values of the norm weights.
        checkpoint = architecture.convert_state_dict(Checkpoint(name, checkpoint.tensors | norm_weights))
        model = architecture.build_config(checkpoint, variant).get_model({})
        architecture.prepare_modules(model.diffusion_model, checkpoint)
    assert dict(iter_parameter_shapes(model.diffusion_model)) == get_checkpoint_shapes(checkpoint)
    assert sum(tensor.numel() for tensor in checkpoint.tensors.values()) / 1e9 == pytest.approx(billions, abs=0.06)


def build_language_config(width, hidden, depth, heads, kv_heads, vocab_size=151936):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    return dict(zip(names, (width, hidden, depth, heads, kv_heads, vocab_size), strict=True))


ENCODERS = {
    "qwen-image": lambda: transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(
            text_config=build_language_config(3584, 18944, 28, 28, 4, 152064),
            vision_config={"hidden_size": 1280, "intermediate_size": 3420},
        )
    ),
    "qwen-image-2.1": lambda: transformers.Qwen3VLForConditionalGeneration(
        transformers.Qwen3VLConfig(
            text_config=build_language_config(4096, 12288, 36, 32, 8), vision_config={"out_hidden_size": 4096}
        )
    ),
    "z-image": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**build_language_config(2560, 9728, 36, 32, 8))
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_text_encoder_keys_and_shapes_match_transformers(name):
    family = VARIANTS[name].family
    with torch.device("meta"):
        official = ENCODERS[name]()
        checkpoint = Checkpoint(name, official.state_dict())
        kind = identify_component(checkpoint)
        checkpoint = checkpoint.rename_keys(lambda key: text_encoder._to_comfyui_key(family.encoder, key))
        network = build_encoder_network(family.encoder, checkpoint, {"ops": manual_cast})
    assert kind.role == ENCODER and family in kind.families
    assert dict(iter_parameter_shapes(network)) == get_checkpoint_shapes(checkpoint)
    if vision := getattr(official.config, "vision_config", None):
        assert network.visual.blocks[0].attn.num_heads == vision.num_heads
        for layer_list in vars(network.visual).keys() & {"fullatt_block_indexes", "deepstack_visual_indexes"}:
            assert list(getattr(network.visual, layer_list)) == list(getattr(vision, layer_list))


def test_converted_qwen_vae_keys_match_comfyui_wan_vae():
    from comfy.ldm.wan import vae, vae2_2

    with torch.device("meta"):
        flat = vae.WanVAE(96, 16, [1, 2, 4, 4], 2, [], [False, True, True]).state_dict()
        nested = vae2_2.WanVAE(
            dim=96, dec_dim=144, z_dim=64, dim_mult=[1, 2, 4, 8, 8], temperal_downsample=[False, True, True, True]
        )
        official, official_21 = diffusers.AutoencoderKLQwenImage(), diffusers.AutoencoderKLQwenImage21()
    assert {to_wan_key(key, nested=False): t.shape for key, t in official.state_dict().items()} == {
        key: t.shape for key, t in flat.items()
    }
    assert {to_wan_key(key, nested=True) for key in official_21.state_dict()} == nested.state_dict().keys()
