"""Prompt weights, regions, NAG and variety: reference implementations on diffusers' blocks, and edge cases."""

import random
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import comfy.latent_formats
import comfy.ldm.modules.attention as backends
import comfy.model_management
import diffusers
import pytest
import torch
import torch.nn.functional as F
from comfy_extras.nodes_nag import NAGuidance
from nodes import ConditioningZeroOut, LatentFromBatch

from comfyui_plumbline.conditioning import prompt_weights
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.conditioning.prompt import PromptRecord
from comfyui_plumbline.conditioning.regions import REGIONS_KEY, Region, attach_region
from comfyui_plumbline.conditioning.tokenizer import _load_tokenizer, tokenize_prompt
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.core.variants import SamplingConfig
from comfyui_plumbline.kernels import grouped_attention
from comfyui_plumbline.loading.regional_lora import RegionalLoraFile
from comfyui_plumbline.loading.transformer import load_transformer
from comfyui_plumbline.model_patches.attach import attach_sampling_config, get_sampling_config
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.parallel.planner import ProcessGroup
from comfyui_plumbline.sampling.sample import attach_nag, run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import WARNING_PREFIX, capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob, compute_max_error
from comfyui_plumbline.verify.tiny_models import randomize_weights
from harness import files, guidance_reference
from harness.direct import create_noise, run_sampler
from harness.guidance_reference import ExtraPrompt, GuidanceCase
from harness.ranks import attach_process_group
from harness.server import PARITY_TOLERANCE, create_image

EDIT, QWEN_21, Z_IMAGE = NAMES = "qwen-image-edit-2511", "qwen-image-2.1", "z-image"
TOLERANCE, WIDTH, SIGMA, NAG = 1e-5, 48, 0.75, (4, 1.1, 0.6)  # at this tau, some tokens are capped and some are not


@pytest.fixture(scope="module")
def load_setup(tmp_path_factory):
    """A cached builder of tiny Plumbline and diffusers transformers, with an unguided case at an odd size."""

    @cache
    def build_setup(name):
        sizes, text = {"num_layers": 2, "num_attention_heads": 3}, create_noise(1, 37, WIDTH, seed=1)
        if name == EDIT:
            transformer = diffusers.QwenImageTransformer2DModel(**sizes, joint_attention_dim=WIDTH, zero_cond_t=True)
            run_reference = guidance_reference.run_qwen_image
            case = GuidanceCase(create_noise(1, 16, 1, 6, 10), SIGMA, text, create_noise(1, 16, 1, 4, 6))
        elif name == QWEN_21:
            transformer = diffusers.QwenImage21Transformer2DModel(**sizes, context_in_dim=WIDTH)
            run_reference = guidance_reference.run_qwen21
            case = GuidanceCase(create_noise(1, 64, 6, 10), SIGMA, text, create_noise(1, 64, 2, 6), slot=3)
        else:
            transformer = diffusers.ZImageTransformer2DModel(
                dim=384, n_heads=3, n_kv_heads=3, n_layers=2, cap_feat_dim=WIDTH
            )
            run_reference, case = guidance_reference.run_z_image, GuidanceCase(create_noise(1, 16, 10, 14), SIGMA, text)
        randomize_weights(transformer, seed=0)
        transformer.eval().save_pretrained(directory := tmp_path_factory.mktemp("attention_guidance"))
        model = load_transformer(directory, VARIANTS[name], "fp32", latent_format=comfy.latent_formats.LatentFormat())
        model = attach_sampling_config(model, SamplingConfig(VARIANTS[name], VARIANTS[name].schedule))
        return SimpleNamespace(
            transformer=transformer, model=model, case=case, run_reference=run_reference, directory=directory, loras={}
        )

    return build_setup


def build_extra_text(case, tokens, seed):
    return torch.cat([case.text[:, : case.slot], create_noise(1, tokens - case.slot, WIDTH, seed=seed)], dim=1)


def create_region_lora(setup, seed, layers=r"\.(attn|attention|img_mlp|txt_mlp|feed_forward)\."):
    """Save a LoRA for `layers` and return its deltas. `setup.loras` maps their `id` to the regional LoRA."""
    tensors, deltas = {}, {}
    for number, (name, layer) in enumerate(setup.transformer.named_modules()):
        if isinstance(layer, torch.nn.Linear) and re.search(layers, name):
            up = 0.1 * create_noise(layer.out_features, 2, seed=seed + number)
            down = 0.1 * create_noise(2, layer.in_features, seed=seed)
            tensors |= {f"transformer.{name}.lora_B.weight": up, f"transformer.{name}.lora_A.weight": down}
            deltas[name] = up @ down
    files.save_tensors(
        tensors, path := setup.directory.parent / f"{setup.directory.name}-{seed}-{len(deltas)}.safetensors"
    )
    setup.loras[id(deltas)] = RegionalLoraFile(path, 1)
    return deltas


def build_guidance_case(setup, kinds):
    """Return a case with the features in `kinds`. Its text lengths span several multiples of 32."""
    case, patch = setup.case, get_sampling_config(setup.model).variant.family.patch_size
    tokens, extra_prompts = case.x[0, 0].numel() // patch**2, []
    if "regions" in kinds:
        soft, hard = create_noise(tokens, seed=4).sigmoid(), (torch.arange(tokens) < tokens // 2).float()
        loras = [create_region_lora(setup, seed) if "loras" in kinds else {} for seed in (100, 200)]
        extra_prompts += [
            ExtraPrompt(build_extra_text(case, 9, 2), soft, 2, loras[0]),
            ExtraPrompt(build_extra_text(case, 70, 3), hard, 1, loras[1]),
        ]
    if "negative" in kinds:
        extra_prompts.append(ExtraPrompt(build_extra_text(case, 20, 5)))
    weights = {"weights": {5: 3, 6: 3, 9: 0.2, 30: 0}, "reference_weight": 0.4} if "weights" in kinds else {}
    return replace(case, extra_prompts=tuple(extra_prompts), nag=NAG, **weights)


def compute_velocity(setup, case, transform=lambda model: model):
    def build_conditioning(text, **extras):
        references = {} if case.reference is None else {"reference_latents": [case.reference]}
        return [[text, references | ({"image_slots": [case.slot]} if case.slot else {}) | extras]]

    def build_region(other):
        ((states, extras),) = build_conditioning(other.text)
        encoding = SimpleNamespace(build_extras=lambda: extras, embedding=SimpleNamespace(states=states))
        patch = get_sampling_config(setup.model).variant.family.patch_size
        latent_mask = F.interpolate(other.mask.view(1, 1, case.x.shape[-2] // patch, -1), scale_factor=patch)[0, 0]
        prompt = SimpleNamespace(encode_texts=lambda _: [encoding])
        return Region(prompt, latent_mask, other.strength, setup.loras.get(id(other.lora)))

    weights = torch.tensor([case.weights.get(token, 1.0) for token in range(case.text.shape[1])])
    regions = tuple(build_region(other) for other in case.extra_prompts if other.mask is not None)
    extras = PromptRecord(weights=weights, reference_weights=torch.tensor([case.reference_weight])).to_options()
    extras[REGIONS_KEY] = regions
    negative = next((other.text for other in case.extra_prompts if other.mask is None), None)
    model = setup.model if negative is None else attach_nag(setup.model, *case.nag, 1)
    conditionings = (
        build_conditioning(case.text, **extras),
        build_conditioning(case.text if negative is None else negative),
    )
    return (case.x - run_sampler(transform(model), *conditionings, sigmas=(SIGMA, 0), start=case.x / SIGMA)) / SIGMA


ALL_FEATURES = "weights regions loras negative"


@pytest.mark.parametrize("kinds", ["weights", "negative", "regions", "regions loras", ALL_FEATURES])
@pytest.mark.parametrize("name", NAMES)
def test_velocity_matches_reference(load_setup, name, kinds):
    setup = load_setup(name)
    expected = setup.run_reference(setup.transformer, case := build_guidance_case(setup, kinds))
    assert compute_max_error(compute_velocity(setup, case), expected) <= PARITY_TOLERANCE
    ablated_case = build_guidance_case(setup, kinds.replace("loras", "") if "loras" in kinds else "")
    assert compute_max_error(compute_velocity(setup, ablated_case), expected) > 10 * PARITY_TOLERANCE


def test_regional_lora_matches_reference_with_short_text(load_setup):
    """Qwen-Image's blocks take a different code path if the text is short relative to the image, as at full size."""
    setup = load_setup(EDIT)
    region = ExtraPrompt(
        create_noise(1, 3, WIDTH), (torch.arange(17 * 13) % 13 < 5).float(), 1, create_region_lora(setup, 100)
    )
    case = replace(setup.case, x=create_noise(1, 16, 1, 34, 26), text=setup.case.text[:, :5], extra_prompts=(region,))
    assert (
        compute_max_error(compute_velocity(setup, case), setup.run_reference(setup.transformer, case))
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize("name", NAMES)
def test_attention_override_computes_all_attention(load_setup, name):
    """The override halves every score, which equals halving the query norm weights, and returns no log-sum-exp."""
    setup, case = load_setup(name), build_guidance_case(load_setup(name), ALL_FEATURES)

    def override_attention(model):
        override = lambda attend, q, *args, **kwargs: attend(q / 2, *args, **kwargs)  # noqa: E731
        (model := model.clone()).model_options["transformer_options"]["optimized_attention_override"] = override
        return model

    norm_weights = [
        weight for key, weight in setup.transformer.named_parameters() if re.search(r"norm_(added_)?q", key)
    ]
    torch._foreach_mul_(norm_weights, 0.5)
    expected = setup.run_reference(setup.transformer, case)
    torch._foreach_mul_(norm_weights, 2)
    assert compute_max_error(compute_velocity(setup, case, override_attention), expected) <= PARITY_TOLERANCE


def build_sage_stub(release, key_counts):
    """Return exact attention with the signature of SageAttention `release`. It appends to `key_counts` on each call."""

    def attend_v1(q, k, v, **_):
        key_counts.append(k.shape[2])
        return F.scaled_dot_product_attention(q, k, v)

    def attend_v2(q, k, v, return_lse=False, **_):
        log_sum = (q @ k.mT / q.shape[-1] ** 0.5).logsumexp(-1) * (1.4427 if release == "2, in base 2" else 1)
        return (attend_v1(q, k, v), log_sum) if return_lse else attend_v1(q, k, v)

    return attend_v1 if release == "1" else attend_v2


@pytest.mark.parametrize(("release", "attends_twice"), [("2", False), ("1", True), ("2, in base 2", True)])
def test_sage_attention_log_sum_exp_is_used_only_if_correct(load_setup, monkeypatch, release, attends_twice):
    setup, case, key_counts = load_setup(EDIT), build_guidance_case(load_setup(EDIT), ALL_FEATURES), []
    monkeypatch.setattr(backends, "sageattn", build_sage_stub(release, key_counts), raising=False)
    monkeypatch.setattr(backends, "optimized_attention", backends.attention_sage)
    grouped_attention._validate_kernel.cache_clear()
    assert (
        compute_max_error(compute_velocity(setup, case), setup.run_reference(setup.transformer, case))
        <= PARITY_TOLERANCE
    )
    target, total = 15, 37 + 9 + 70 + 20 + 15 + 6
    assert target in key_counts and (total in key_counts) == attends_twice


@pytest.mark.parametrize("backend", ["attention_sub_quad", "attention_split", "attention_basic"])
def test_other_attention_backends_match_reference(load_setup, monkeypatch, backend):
    setup = load_setup(EDIT)
    monkeypatch.setattr(backends, "optimized_attention", getattr(backends, backend))
    for case in (build_guidance_case(setup, ALL_FEATURES), build_guidance_case(setup, "weights")):
        assert (
            compute_max_error(compute_velocity(setup, case), setup.run_reference(setup.transformer, case))
            <= PARITY_TOLERANCE
        )


@pytest.mark.parametrize("name", NAMES)
def test_more_weights_and_regions_add_no_attention_calls(load_setup, monkeypatch, name):
    setup, call = load_setup(name), Mock(wraps=grouped_attention._call_kernel)
    compute_velocity(setup, build_guidance_case(setup, ALL_FEATURES))  # warm up: each kernel is validated on first use
    monkeypatch.setattr(grouped_attention, "_call_kernel", call)
    compute_velocity(setup, replace(setup.case, weights={5: 2}))
    single_weight_calls = call.call_count
    many = replace(build_guidance_case(setup, "regions"), weights={token: token / 10 for token in range(5, 35)})
    assert (
        compute_max_error(compute_velocity(setup, many), setup.run_reference(setup.transformer, many))
        <= PARITY_TOLERANCE
    )
    assert call.call_count == 2 * single_weight_calls > 0


@pytest.mark.parametrize(
    "group",
    [ProcessGroup((0, 1), (0.6, 0.4), (0.5, 0.5)), ProcessGroup((0, 1, 2), (0.2, 0.5, 0.3), scheme="ulysses")],
    ids=["2", "3"],
)
@pytest.mark.parametrize("name", NAMES)
def test_sequence_parallel_matches_single_rank(load_setup, name, group):
    setup, case = load_setup(name), build_guidance_case(load_setup(name), ALL_FEATURES)
    assert (
        compute_max_error(
            compute_velocity(setup, case, lambda model: attach_process_group(model, group)),
            compute_velocity(setup, case),
        )
        <= TOLERANCE
    )


@pytest.mark.parametrize("name", NAMES)
def test_nag_with_prompt_as_negative_is_noop(load_setup, name):
    setup, case = load_setup(name), build_guidance_case(load_setup(name), "regions")
    self_negative_case = replace(case, extra_prompts=(*case.extra_prompts, ExtraPrompt(case.text)))
    assert compute_max_error(compute_velocity(setup, self_negative_case), compute_velocity(setup, case)) <= TOLERANCE


def test_weight_of_2_equals_duplicated_keys(load_setup):
    setup, key_indices = load_setup(EDIT), [*range(37 + 15 + 6), 5, 6]

    def duplicate_keys(model):
        def override_attention(attend, q, k, v, *args, **kwargs):
            return attend(q, k[:, :, key_indices], v[:, :, key_indices], *args, **kwargs)

        (model := model.clone()).model_options["transformer_options"]["optimized_attention_override"] = (
            override_attention
        )
        return model

    weighted = compute_velocity(setup, replace(setup.case, weights={5: 2, 6: 2}))
    assert compute_max_error(weighted, compute_velocity(setup, setup.case, duplicate_keys)) <= TOLERANCE


def test_model_remains_unloadable_after_regional_lora_is_freed(load_setup):
    setup = load_setup(Z_IMAGE)
    compute_velocity(setup, build_guidance_case(setup, "regions loras"))
    setup.loras.clear()
    assert comfy.model_management.current_loaded_models[0].model.model is setup.model.model


def test_regional_lora_warns_about_unmaskable_weights(load_setup):
    setup = load_setup(EDIT)
    region = build_guidance_case(setup, "regions").extra_prompts[0]
    partial_case = replace(
        setup.case, extra_prompts=(replace(region, lora=create_region_lora(setup, 1, r"to_q|img_mod")),)
    )
    for _ in range(2):  # in the second run the LoRA is already applied
        with capture_messages() as messages:
            compute_velocity(setup, partial_case)
        assert re.match(
            f"{WARNING_PREFIX}2 weights of .* cannot be restricted to a region, and are unused: .*img_mod",
            "".join(messages),
        )
    with pytest.raises(ValueError, match="cannot be restricted to a region"):
        compute_velocity(
            setup, replace(setup.case, extra_prompts=(replace(region, lora=create_region_lora(setup, 1, "img_mod")),))
        )


# Through Encode.

JOB = ImageJob("a red fox", "blurry snow", Size(72, 40), steps=2)
LEFT_MASK = F.pad(torch.ones(1, 40, 30), (0, 42))


def build_image_job(name):
    return replace(JOB, references=[create_image(72, 40)] if VARIANTS[name].max_references else ())


@pytest.mark.parametrize("name", NAMES)
def test_only_non_neutral_settings_change_output(pipelines, name):
    model, job = pipelines.load_components(name).model, build_image_job(name)
    positive, negative, latent = pipelines.encode_job(model, job)

    def sample_latent(model=model, positive=positive, **settings):
        return run_sampling(model, positive, negative, latent, 0, 2, 1, **settings)["samples"]

    def sample_weighted(weight, reference_weight=""):
        inputs = {"weighted": True, "image_weights": reference_weight * len(job.references)}
        return sample_latent(
            positive=pipelines.encode_job(model, replace(job, prompt=f"a (red:{weight}) fox"), **inputs)[0]
        )

    baseline = sample_latent()
    region = [sample_latent(positive=attach_region(positive, "a hat", LEFT_MASK, strength)) for strength in (0, 1)]
    for neutral in (sample_weighted(1, "1"), region[0], sample_latent(variety=0), sample_latent(attach_nag(model, 1))):
        assert torch.equal(neutral, baseline)
    weighted_references = [sample_weighted(1, "3")] * len(job.references)
    for changed in (
        sample_weighted(9),
        region[1],
        sample_latent(variety=1),
        sample_latent(attach_nag(model)),
        *weighted_references,
    ):
        assert compute_max_error(changed, baseline) > 10 * TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_weights_map_to_tokens_and_variety_skips_quoted_text(pipelines, name):
    model = pipelines.load_components(name).model
    raw_prompt = '(一只 (red:2) 🦊:1.5) \\(sic\\) by a "Stop 停" sign (old)'
    inputs = {"weighted": True, "image_weights": "0.5" * len(build_image_job(name).references)}
    ((_, extras),) = pipelines.encode_job(model, replace(build_image_job(name), prompt=raw_prompt), **inputs)[0]
    text = '一只 red 🦊 (sic) by a "Stop 停" sign (old)'
    tokens = torch.tensor(tokenize_prompt(VARIANTS[name].template, text, len(build_image_job(name).references))[-1])

    def decode_tokens(token_mask):
        count = min(len(tokens), len(token_mask))
        return _load_tokenizer().decode(tokens[-count:][token_mask[-count:]]).strip()

    assert (decode_tokens(extras["plumbline_weights"] == 3), decode_tokens(extras["plumbline_weights"] == 1.5)) == (
        "red",
        "一只 🦊",
    )
    assert (
        decode_tokens(extras["plumbline_variable"]).removeprefix("user\n")
        == "一只 red 🦊 (sic) by a sign (old)\nassistant"
    )
    # Edit-2511 weights its vision tokens, of which there are 18x10 at 504x280.
    assert (extras["plumbline_weights"] == 0.5).sum() == (18 * 10 if name == EDIT else 0)


def test_random_weighted_prompts_round_trip():
    rng = random.Random(0)

    def generate_phrase(depth):
        """Return the raw prompt, the parsed text, and each character's weight."""
        if depth == 0 or rng.random() < 0.3:
            text = rng.choice(["fox ", "a: b ", "(red) ", "16:9 ", "雪"])
            return text, text, [1] * len(text)
        parts, factor = [generate_phrase(depth - 1) for _ in range(2)], rng.choice([0.5, 2])
        raw_prompt, text = ("".join(part[side] for part in parts) for side in (0, 1))
        return f"({raw_prompt}:{factor})", text, [factor * weight for part in parts for weight in part[2]]

    for raw_prompt, text, weights in (generate_phrase(3) for _ in range(300)):
        assert prompt_weights.parse_weighted(raw_prompt) == (text, weights)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"prompt": "a (red fox"}, 'The bracket at ".red fox" is never closed'),
        ({"prompt": "a (red:1,4) fox"}, 'The weight in ".red:1,4." must be a number from 0 to 100'),
        ({"prompt": "a (red:-1) fox"}, "must be a number"),
        ({"prompt": "a (red:nan) fox"}, "must be a number"),
        ({"prompt": 20 * "(" + "fox" + 20 * ":99)"}, "product exceeds 100"),
        ({"negative_prompt": "(blur:)"}, "must be a number"),
        ({"image_weights": "0, 5"}, "2 weights for 1 references"),
        ({"image_weights": "half"}, "image_weights: half"),
    ],
)
def test_invalid_weight_raises(pipelines, inputs, message):
    job = replace(build_image_job(QWEN_21), **{name: text for name, text in inputs.items() if "prompt" in name})
    with pytest.raises(ValueError, match=message):
        pipelines.encode_job(
            pipelines.load_components(QWEN_21).model, job, weighted=True, image_weights=inputs.get("image_weights", "")
        )


@pytest.mark.parametrize(("prompt", "warned"), [("a (red:1.4) fox", True), ("a fox (16:9) (note: red)", False)])
def test_weight_syntax_warns_if_weighted_is_off(pipelines, prompt, warned):
    with capture_messages() as messages:
        pipelines.encode_job(pipelines.load_components(Z_IMAGE).model, replace(JOB, prompt=prompt))
    assert any("Turn on weighted" in line for line in messages) == warned


def test_negative_prompt_warnings_and_errors(pipelines):
    model = pipelines.load_components(Z_IMAGE).model
    positive, negative, latent = pipelines.encode_job(model, JOB)

    def sample_with_warnings(model, negative):
        with capture_messages() as messages:
            samples = run_sampling(model, positive, negative, latent, 0, 1, 1)["samples"]
        return samples, "".join(line for line in messages if line.startswith(WARNING_PREFIX))

    baseline, warning = sample_with_warnings(model, negative)
    assert "add Plumbline Negative" in warning
    assert not sample_with_warnings(attach_nag(model), negative)[1]
    for neutral in (
        ConditioningZeroOut().zero_out(negative)[0],
        pipelines.encode_job(model, replace(JOB, negative_prompt=""))[1],
    ):
        samples, warning = sample_with_warnings(attach_nag(model), neutral)
        assert torch.equal(samples, baseline) and "Plumbline Negative does nothing" in warning
    with pytest.raises(ValueError, match="use Plumbline Negative"):
        sample_with_warnings(NAGuidance.execute(model, 5, 0.5, 1.5)[0], negative)


def test_nag_applies_to_positive_branch_until_end_percent(pipelines):
    model = pipelines.load_components(Z_IMAGE).model
    positive, negative, _ = pipelines.encode_job(model, JOB)
    guided, unguided = attach_nag(model, 3, 0, 0, 0.5), run_sampler(model, negative, sigmas=(1, 0))
    expected = 3 * run_sampler(guided, positive, negative, sigmas=(1, 0)) - 2 * unguided
    assert compute_max_error(run_sampler(guided, positive, negative, 3, sigmas=(1, 0)), expected) <= TOLERANCE
    halfway = run_sampler(guided, positive, negative, sigmas=(1, 0.6)) * 0.4 / 0.6  # rescaled to initial noise
    rest = run_sampler(model, positive, sigmas=(0.6, 0), start=(halfway - 0.1159 * 0.4 / 0.6) * 0.3611)
    assert compute_max_error(run_sampler(guided, positive, negative, sigmas=(1, 0.6, 0)), rest) <= TOLERANCE


def test_region_is_resized_for_second_pass_with_controlnet_and_batch(pipelines):
    model = pipelines.apply_controlnet("2.1 Fun")
    large = replace(build_image_job(QWEN_21), size=Size(144, 80), batch_size=2)
    latent = pipelines.encode_job(model, large)[2]

    def sample_latent(job):
        positive, negative, _ = pipelines.encode_job(model, job)
        return run_sampling(attach_nag(model), attach_region(positive, "a hat", LEFT_MASK), negative, latent, 0, 1)[
            "samples"
        ]

    assert torch.equal(sample_latent(build_image_job(QWEN_21)), sample_latent(large))


@pytest.mark.parametrize("name", [QWEN_21, Z_IMAGE])
def test_region_affects_overlapping_tiles_and_nag_affects_all(pipelines, name):
    model, job = enable_tiling(pipelines.load_components(name).model, 128, 32), replace(JOB, size=Size(224, 96))
    positive, negative, latent = pipelines.encode_job(model, job)

    def sample_edges(model, positive):
        samples = run_sampling(model, positive, negative, latent, 0, 1, 1)["samples"]
        return samples[..., :2], samples[..., -2:]

    right = F.pad(torch.ones(1, 96, 40), (184, 0))
    baseline, region = sample_edges(model, positive), sample_edges(model, attach_region(positive, "a hat", right))
    assert torch.equal(region[0], baseline[0]) and compute_max_error(region[1], baseline[1]) > 10 * TOLERANCE
    assert min(map(compute_max_error, sample_edges(attach_nag(model), positive), baseline)) > 10 * TOLERANCE


def test_variety_depends_on_seed_and_batch_index_and_ends_at_20_percent(pipelines):
    model, texts = pipelines.load_components(QWEN_21).model, []
    positive, negative, latent = pipelines.encode_job(model, replace(build_image_job(QWEN_21), batch_size=2))

    def sample_with_texts(latent, seed):
        texts.clear()
        with model.model.diffusion_model.txt_in.in_layer.register_forward_pre_hook(lambda _, x: texts.append(x[0])):
            samples = run_sampling(model, positive, negative, latent, seed, 5, 1, variety=0.5)["samples"]
        return samples, list(texts)

    samples, (_, varied, baseline) = sample_with_texts(latent, 0)  # the tokens before the reference are computed once
    assert (len(varied), len(baseline)) == (2, 1) and not torch.equal(*varied)
    assert not torch.equal(sample_with_texts(latent, 1)[1][0], varied)
    assert (
        compute_max_error(sample_with_texts(LatentFromBatch().frombatch(latent, 1, 1)[0], 0)[0], samples[1:])
        <= TOLERANCE
    )


def test_invalid_region_inputs_raise(pipelines):
    positive = pipelines.encode_job(pipelines.load_components(Z_IMAGE).model, JOB)[0]
    for conditioning, mask, message in [
        ([[positive[0][0], {}]], LEFT_MASK, "Connect positive from Plumbline Encode"),
        (positive, 0 * LEFT_MASK, "The mask is empty"),
        (positive, LEFT_MASK.mT, "does not fit"),
        (positive, to_image_tensor(create_image(72, 40))[..., 0].repeat(2, 1, 1), "takes one mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach_region(conditioning, "a hat", mask)
