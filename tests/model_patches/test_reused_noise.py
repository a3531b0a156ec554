"""A 2.1 edit never starts from the noise that generated its reference.

The tiny VAE does not preserve a latent, so references are given as latents.
"""

from unittest.mock import patch

import comfy.sample
import comfy.samplers
import pytest
import torch
import torch.nn.functional as F
from comfy_extras.nodes_custom_sampler import Guider_Basic, Noise_RandomNoise, SamplerCustomAdvanced
from nodes import KSampler
from torch.utils.flop_counter import FlopCounterMode

from comfyui_plumbline.conditioning import prompt as prompt_module
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.model_patches import reused_noise
from comfyui_plumbline.model_patches.reused_noise import (
    MAX_DRAW_ATTEMPTS,
    Z_THRESHOLD,
    compute_residuals,
    compute_z_scores,
    replace_reused_noise,
)
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from harness.direct import create_conditioning, create_noise
from harness.server import create_image

QWEN21, SEED, MESSAGE = "qwen-image-2.1", 5, "Drew other noise"
SHAPE = 1, 64, 8, 8


def generate_reference(*initial_noises, correlation=0.3, seed=100):
    """Return a latent that has `correlation` with each of `initial_noises`."""
    content = create_noise(*initial_noises[0].shape, seed=seed)
    return correlation * sum(initial_noises) + (1 - len(initial_noises) * correlation**2) ** 0.5 * content


def get_start_noise(model, initial_noise, references, seed=SEED):
    """Return the noise that each run's sampler function receives, and the messages."""
    received = []

    def record_start(model, x, sigmas, **_):
        received.append(x.clone())
        return x

    cond, sampler = create_conditioning(reference_latents=references), comfy.samplers.KSAMPLER(record_start)
    sigmas, latent = torch.tensor([1.0, 0.0]), torch.zeros_like(initial_noise)
    with capture_messages() as messages:
        comfy.sample.sample_custom(model, initial_noise, 1, sampler, sigmas, cond, cond, latent, seed=seed)
    return torch.cat(received), "\n".join(messages)


def get_correlation(first, second):
    return float(F.cosine_similarity(first.flatten(), second.flatten(), dim=0))


@pytest.fixture
def model(pipelines):
    return pipelines.load_components(QWEN21).model


def generate_content(side, seed):
    """Return a (1, 64, side, side) latent of unit variance, with channel offsets, smooth areas and texture."""
    smooth = F.interpolate(create_noise(1, 64, 4, 4, seed=seed), size=side, mode="bilinear")
    latent = (
        create_noise(1, 64, 1, 1, seed=seed + 1)
        + smooth
        + (0.05 + seed % 7 / 2) * create_noise(1, 64, side, side, seed=seed + 2)
    )
    return latent / latent.std()


def test_1000_unrelated_pairs_at_1024_pixels_are_not_detected():
    residuals = torch.cat([compute_residuals(generate_content(64, 10_000 + 3 * index)) for index in range(25)])
    noises = torch.cat([create_noise(1, 64, 64, 64, seed=seed) for seed in range(40)])
    z_scores = torch.cat([compute_z_scores(noises, residual[None]) for residual in residuals])
    assert len(z_scores) == 1000 and z_scores.max() < Z_THRESHOLD
    assert abs(z_scores.mean()) < 0.1 and abs(z_scores.std() - 1) < 0.1


@pytest.mark.parametrize("noise_scale", [1, 0.1])
def test_a_correlation_of_5_percent_at_1024_pixels_is_always_detected(noise_scale):
    for seed in range(25):
        initial = create_noise(1, 64, 64, 64, seed=seed)
        reference = 0.05 * initial + (1 - 0.05**2) ** 0.5 * generate_content(64, 10_000 + 3 * seed)
        actual = replace_reused_noise(noise_scale * initial, [4 * reference + 1], seed, [0])
        assert abs(get_correlation(actual, initial)) < 0.01 and abs(actual.std() / noise_scale - 1) < 0.01


def test_a_constant_reference_is_not_detected():
    initial = create_noise(*SHAPE)
    assert replace_reused_noise(initial, [torch.zeros(SHAPE), torch.full(SHAPE, 0.3)], 0, [0]) is initial


def test_detection_costs_under_1_percent_of_a_step_of_the_tiny_model(model):
    initial, references = create_noise(*SHAPE), [create_noise(*SHAPE, seed=seed) for seed in range(1, 17)]
    with FlopCounterMode(display=False) as step:
        run_sampling(model, create_conditioning(), create_conditioning(), {"samples": torch.zeros(SHAPE)}, SEED, 1)
    with FlopCounterMode(display=False) as detection:
        replace_reused_noise(initial, references, 0, [0])
    elementwise_flops = 13 * 17 * initial.numel()  # pooling, subtraction and norms, which the counter omits
    assert 0 < detection.get_total_flops() < 0.01 * step.get_total_flops() - elementwise_flops


def test_reused_noise_is_replaced_deterministically(model):
    initial = create_noise(*SHAPE, seed=SEED)
    references = [create_noise(1, 64, 4, 6), create_noise(*SHAPE, seed=9), generate_reference(initial)]
    rng_state = torch.get_rng_state()
    actual, messages = get_start_noise(model, initial, references)
    assert MESSAGE in messages and torch.equal(torch.get_rng_state(), rng_state)
    assert abs(get_correlation(actual, initial)) < 0.06 and abs(actual.std() - 1) < 0.05
    assert torch.equal(actual, get_start_noise(model, initial, references)[0])
    assert not torch.equal(actual, get_start_noise(model, initial, references, seed=2**64 - 1)[0])


@pytest.mark.parametrize("scale", [1, 0])
def test_unrelated_noise_and_zero_noise_are_unchanged(model, scale):
    initial = scale * create_noise(*SHAPE, seed=SEED + 1)
    actual, messages = get_start_noise(model, initial, [generate_reference(create_noise(*SHAPE, seed=SEED))])
    assert torch.equal(actual, initial) and MESSAGE not in messages


def test_other_families_keep_their_noise(pipelines):
    initial = create_noise(1, 16, 1, 16, 16)
    actual, _ = get_start_noise(
        pipelines.load_components("qwen-image-edit-2511").model, initial, [generate_reference(initial)]
    )
    assert torch.equal(actual, initial)


def test_each_edit_of_a_chain_starts_from_new_noise(model):
    history = [create_noise(*SHAPE, seed=SEED)]
    for _ in range(4):
        actual, _ = get_start_noise(model, history[0], [generate_reference(*history)])
        assert all(abs(get_correlation(actual, earlier)) < 0.06 for earlier in history)
        history.append(actual)


def test_only_the_matching_batch_elements_are_replaced(model):
    initial = create_noise(4, *SHAPE[1:], seed=SEED)
    actual, messages = get_start_noise(model, initial, [generate_reference(initial[[3, 1]])])
    assert [torch.equal(*pair) for pair in zip(actual, initial, strict=True)] == [True, False, True, False]
    assert abs(get_correlation(actual[1], actual[3])) < 0.06 and "batch index 1, 3" in messages


def test_only_the_matching_joint_target_is_replaced(model):
    initial = create_noise(2, 64, 3, 8, 8, seed=SEED)
    actual, _ = get_start_noise(model, initial, [generate_reference(initial[1:, :, 2])])
    assert (actual != initial).any(1).flatten(2).any(2).tolist() == [[False, False, False], [False, False, True]]


def test_replacement_raises_after_max_draw_attempts():
    expected = f"All {MAX_DRAW_ATTEMPTS} noise draws"
    with patch.object(reused_noise, "Z_THRESHOLD", -torch.inf), pytest.raises(RuntimeError, match=expected):
        replace_reused_noise(create_noise(*SHAPE), [create_noise(*SHAPE, seed=1)], SEED, [0])


def test_batch_index_selects_the_same_replacement(model):
    cond = create_conditioning(reference_latents=[generate_reference(create_noise(3, *SHAPE[1:], seed=SEED)[2:])])
    batch = run_sampling(model, cond, cond, {"samples": torch.zeros(3, *SHAPE[1:])}, SEED, 1)["samples"]
    single = run_sampling(model, cond, cond, {"samples": torch.zeros(SHAPE), "batch_index": [2]}, SEED, 1)["samples"]
    assert compute_max_error(single, batch[2:]) < 1e-5


def run_ksampler(model, cond, latent):
    KSampler().sample(model, SEED, 1, 1, "euler_ancestral", "simple", cond, cond, latent)


def run_custom_sampler(model, cond, latent):
    guider, sampler = Guider_Basic(model), comfy.samplers.sampler_object("euler")
    guider.set_conds(cond)
    SamplerCustomAdvanced.execute(Noise_RandomNoise(SEED), guider, sampler, torch.tensor([1.0, 0.0]), latent)


@pytest.mark.parametrize("run_sampler", [run_ksampler, run_custom_sampler])
def test_builtin_samplers_replace_reused_noise(model, run_sampler):
    initial, inputs, model = create_noise(*SHAPE, seed=SEED), [], model.clone()
    model.set_model_sampler_post_cfg_function(lambda step: inputs.append(step["input"]) or step["denoised"])
    with capture_messages() as messages:
        run_sampler(
            model, create_conditioning(reference_latents=[generate_reference(initial)]), {"samples": torch.zeros(SHAPE)}
        )
    assert abs(get_correlation(inputs[0], initial)) < 0.06 and any(MESSAGE in message for message in messages)


def test_references_are_tested_after_encoding_for_the_sampled_size(pipelines, model):
    positive, negative, _ = pipelines.encode_job(
        model, ImageJob(size=Size(64, 64), references=[create_image(128, 128)])
    )
    reference = generate_reference(create_noise(*SHAPE, seed=SEED))
    with patch.object(prompt_module, "encode_image_latent", return_value=reference), capture_messages() as messages:
        run_sampling(model, positive, negative, {"samples": torch.zeros(SHAPE)}, SEED, 1)
    assert any(MESSAGE in message for message in messages)


def test_every_tile_starts_from_new_noise(model):
    initial = create_noise(1, 64, 8, 20, seed=SEED)
    model = enable_tiling(model, 128, 32)
    original_tiles, _ = get_start_noise(model, initial, [create_noise(*initial.shape, seed=9)])
    actual_tiles, _ = get_start_noise(model, initial, [generate_reference(initial)])
    assert len(actual_tiles) == 3
    assert all(abs(get_correlation(*pair)) < 0.06 for pair in zip(actual_tiles, original_tiles, strict=True))


@pytest.mark.usefixtures("isolated_workers")
@pytest.mark.parametrize("tiled", [False, True])
def test_parallel_draws_the_same_replacement(model, tiled):
    latent = {"samples": torch.zeros(1 if tiled else 2, 64, 8, 20)}
    cond = create_conditioning(reference_latents=[generate_reference(create_noise(1, 64, 8, 20, seed=SEED))])
    model = enable_tiling(model, 128, 32) if tiled else model
    with capture_messages() as messages:
        actual = run_sampling(parallelize_model(model, "cpu,cpu", "batch"), cond, cond, latent, SEED, 1)["samples"]
    assert any(MESSAGE in message for message in messages)
    assert any("Tiles are sampled side by side" in message for message in messages) == tiled
    assert compute_max_error(actual, run_sampling(model, cond, cond, latent, SEED, 1)["samples"]) < 1e-5
