"""Qwen-Image 2.1 denoises several targets in one sequence, as the built-in model does."""

import pytest
import torch

from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config, get_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.sampling.sample import attach_nag
from comfyui_plumbline.verify.reference_pipeline import compute_max_error
from harness import files
from harness.builtin_models import QWEN_21, get_transformer_directory, load_model_pair
from harness.direct import create_conditioning, create_latent, create_noise, run_sampler
from harness.releases import requires_current

pytestmark = requires_current("joint targets")

TOLERANCE = 1e-5
TARGET_EMBEDDINGS = create_noise(2, 64, seed=5)


def attach_embeddings(model):
    model, path = model.clone(), "diffusion_model.target_embeddings"
    model.add_object_patch(path, model.get_model_object(path).with_config(TARGET_EMBEDDINGS))
    return model


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 2, 8, 12), (2, 64, 3, 6, 4), (1, 64, 8, 12)])
def test_targets_and_their_embeddings_match_builtin(shape, patched):
    model, builtin = load_model_pair(QWEN_21, patched)
    positive = create_conditioning(reference_latents=[create_latent(model, seed=3)], image_slots=[2])
    inputs = {"positive": positive, "cfg": 2, "start": create_noise(*shape)}
    plain, embedded = run_sampler(model, **inputs), run_sampler(attach_embeddings(model), **inputs)
    assert compute_max_error(plain, run_sampler(builtin, **inputs)) <= TOLERANCE
    assert compute_max_error(embedded, run_sampler(attach_embeddings(builtin), **inputs)) <= TOLERANCE
    assert compute_max_error(embedded, plain) > 100 * TOLERANCE


def test_embeddings_in_the_model_file_are_applied(tmp_path):
    model, builtin = load_model_pair(QWEN_21)
    tensors = files.convert_transformer(files.load_weights(get_transformer_directory(QWEN_21)))
    path = tmp_path / files.save_tensors(
        tensors | {"target_embeddings.config": TARGET_EMBEDDINGS}, tmp_path / "model.safetensors"
    )
    loaded = attach_sampling_config(load_transformer(path, VARIANTS[QWEN_21], "fp32"), get_sampling_config(model))
    start = create_noise(1, 64, 2, 4, 4)
    assert (
        compute_max_error(run_sampler(loaded, start=start), run_sampler(attach_embeddings(builtin), start=start))
        <= TOLERANCE
    )


def test_attention_negative_guides_every_target():
    """A negative that equals the prompt cancels out, and any other changes each target."""
    model, start = load_model_pair(QWEN_21)[0], create_noise(1, 64, 2, 4, 6)
    guided, expected = model.clone(), run_sampler(model, start=start)
    guided = attach_nag(guided, 5, 2.5, 0.25, 1)
    assert compute_max_error(run_sampler(guided, negative=create_conditioning(), start=start), expected) <= TOLERANCE
    targets = zip(run_sampler(guided, start=start).unbind(2), expected.unbind(2), strict=True)
    assert not any(torch.allclose(actual, plain, atol=1e-3) for actual, plain in targets)
