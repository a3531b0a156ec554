"""Plumbline's models, conditionings and latents with the built-in guiders and samplers."""

from functools import cache

import pytest
import torch
from comfy_extras.nodes_custom_sampler import Guider_DualCFG, Guider_DualModel
from comfy_extras.nodes_perpneg import Guider_PerpNeg

from comfyui_plumbline.conditioning.encode import encode_conditioning
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.conditioning.model_config import CONFIG_ATTACHMENT
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.loading.pipeline import load_pipeline
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.sampling.decode import decode_latent
from comfyui_plumbline.sampling.sample import attach_true_cfg, run_sampling
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness.direct import attach_random_lora, create_conditioning, create_latent, remove_wrappers, run_sampler
from harness.server import FAMILIES, PARITY_TOLERANCE, create_image

ONE_STEP = (1.0, 0.0)


@pytest.fixture(scope="module")
def load_components(server):
    load = cache(lambda name, copy=0: load_pipeline(server.get_pipeline_directory(name), "fp32"))
    yield load
    load.cache_clear()


@pytest.mark.parametrize(
    ("name", "second"),
    [*((name, kind) for name in FAMILIES for kind in ("another loader", "the same loader")), ("z-image", "builtin")],
)
def test_dual_model_guider_evaluates_each_model_independently(load_components, name, second):
    """One step is linear in the two predictions. Both models get the same prompt, to expose a shared cache."""
    first = load_components(name).model
    other = attach_random_lora(load_components(name, copy=second != "the same loader").model)
    if second == "builtin":
        other = remove_wrappers(other)
        other.remove_attachments(CONFIG_ATTACHMENT)
    guider, start = Guider_DualModel(first, other), create_latent(first)
    guider.set_conds(create_conditioning(), create_conditioning())
    guider.set_cfg(3)
    positive, negative = (run_sampler(model, sigmas=ONE_STEP, start=start) for model in (first, other))
    assert compute_max_error(positive, negative) > 100 * PARITY_TOLERANCE
    assert (
        compute_max_error(run_sampler(first, guider=guider, sigmas=ONE_STEP), 3 * positive - 2 * negative)
        <= PARITY_TOLERANCE
    )


def test_dual_cfg_guider_respects_cfg_truncation(load_components):
    model = attach_true_cfg(load_components("z-image").model, truncation=0.2)

    def sample_dual_cfg(model, scale, sigmas, start=None):
        guider = Guider_DualCFG(model)
        guider.set_conds(create_conditioning(), create_conditioning(seed=2), create_conditioning(seed=3))
        guider.set_cfg(1, scale)
        return run_sampler(model, guider=guider, sigmas=sigmas, start=start)

    with capture_messages() as messages:
        late = sample_dual_cfg(model, 4, (0.6, 0.0))
    assert compute_max_error(late, sample_dual_cfg(load_components("z-image").model, 1, (0.6, 0.0))) <= PARITY_TOLERANCE
    assert (
        compute_max_error(
            sample_dual_cfg(model, 4, ONE_STEP), sample_dual_cfg(load_components("z-image").model, 4, ONE_STEP)
        )
        <= PARITY_TOLERANCE
    )
    assert len(messages) == 1 and messages[0].startswith(
        f"{WARNING_PREFIX}The DualCFG guider gives only one of its two scales"
    )


def test_guider_that_bypasses_cfg_rescale_warns(load_components):
    model = attach_true_cfg(load_components("qwen-image").model)
    guider = Guider_PerpNeg(model)
    guider.set_conds(create_conditioning(), create_conditioning(seed=2), create_conditioning(seed=3))
    guider.set_cfg(4, 1)
    with capture_messages() as messages:
        run_sampler(model, guider=guider)
    assert len(messages) == 1 and messages[0].startswith(
        f"{WARNING_PREFIX}The PerpNeg guider combines the prompts itself"
    )


def test_zeroed_negative_is_reencoded_for_sampled_size(load_components):
    name = "qwen-image-edit-2511"
    model, clip, vae = load_components(name)

    def encode_at_size(size):
        positive, _, latent = encode_conditioning(
            VARIANTS[name], clip, vae, "a fox", "", size, images={1: to_image_tensor(create_image(96, 64))}
        )
        return positive, [[torch.zeros_like(positive[0][0]), dict(positive[0][1])]], latent

    *small, _ = encode_at_size(Size(96, 64))
    *large, latent = encode_at_size(Size(192, 128))
    resized, direct = (
        run_sampling(model, *conditionings, latent, 0, 1, 3)["samples"] for conditionings in (small, large)
    )
    assert compute_max_error(resized, direct) <= 1e-6


def test_text_generation_error_suggests_load_clip(load_components):
    clip = load_components("z-image").clip
    with pytest.raises(ValueError, match="Load CLIP"):
        clip.generate(clip.tokenize("a fox"))


@pytest.mark.parametrize(("opacity", "channels"), [(0.6, 4), (0.85, 4), (0.97, 3)])
def test_decode_preserves_alpha_of_translucent_image(load_components, monkeypatch, opacity, channels):
    vae = load_components("qwen-image-2.1").vae
    monkeypatch.setattr(vae, "decode", lambda _: torch.full((1, 32, 32, 4), opacity))
    assert decode_latent({"samples": torch.zeros(1, 64, 2, 2)}, vae)[0].shape[-1] == channels
