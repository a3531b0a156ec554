"""ComfyUI's Seamless Tiling has the effect that it has on the built-in models."""

import pytest
import torch

from comfyui_plumbline.conditioning.prompt import PromptRecord
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.builtin_models import QWEN_21, load_model_pair
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.releases import requires_current
from harness.server import FAMILIES

pytestmark = requires_current("Seamless Tiling")

TOLERANCE = 1e-5


def enable_tiling(model, tile_x=True, tile_y=True):
    from comfy_extras.nodes_seamless import SeamlessTiling

    return SeamlessTiling.execute(model, tile_x, tile_y).result[0]


def assert_matches_builtin(model, builtin, axes=(True, True), **inputs):
    actual = run_sampler(enable_tiling(model, *axes), **inputs)
    assert compute_max_error(actual, run_sampler(enable_tiling(builtin, *axes), **inputs)) <= TOLERANCE
    assert compute_max_error(actual, run_sampler(model, **inputs)) > 100 * TOLERANCE


@pytest.mark.parametrize("axes", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("name", FAMILIES)
def test_text_to_image_with_cfg_matches_builtin(name, axes):
    model, builtin = load_model_pair(name)
    assert_matches_builtin(model, builtin, axes, cfg=3, start=create_latent(model, batch=2))


@pytest.mark.parametrize("method", ["index", "index_timestep_zero", "offset"])
def test_qwen_wraps_aligned_references_only(method):
    model, builtin = load_model_pair("qwen-image")
    latents = [create_latent(model, *size, seed=seed) for seed, size in enumerate([(8, 12), (4, 8), (8, 12)], start=3)]
    assert_matches_builtin(
        model, builtin, positive=create_conditioning(reference_latents=latents, reference_latents_method=method)
    )


def test_layered_wraps_every_frame():
    model, builtin = load_model_pair("qwen-image-layered")
    assert_matches_builtin(model, builtin, start=create_noise(1, 16, 3, 8, 12))


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize("patched", [False, True])
def test_qwen21_edit_with_joint_targets_matches_builtin(patched, cache):
    model, builtin = (model.clone() for model in load_model_pair(QWEN_21, patched))
    model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": cache}
    latents = [create_latent(model, seed=3), create_latent(model, 4, 6, seed=4)]
    positive = create_conditioning(reference_latents=latents, image_slots=[2, 4])
    assert_matches_builtin(model, builtin, positive=positive, start=create_noise(1, 64, 2, 8, 12))


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_guidance_is_rejected(name):
    model = enable_tiling(load_model_pair(name)[0])
    with pytest.raises(ValueError, match=r"cannot run with Seamless Tiling\. Remove"):
        run_sampler(model, create_conditioning(**PromptRecord(weights=torch.tensor([1.0, 2.0])).to_options()))
