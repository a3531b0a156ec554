"""Literal, untruncated prompt encoding and CFG, compared with the official pipelines."""

import pytest

from comfyui_plumbline.conditioning.tokenizer import tokenize_prompt
from comfyui_plumbline.models import VARIANTS
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.server import FAMILIES, PARITY_TOLERANCE, compute_image_error

EDGE_CASE_PROMPTS = [
    r"\(x\)",
    "(x:1.4)",
    "embedding:cat on a mat",
    '{"a": 1}',
    "\na fox",
    "一只红色的狐狸",
    "🦊 e\u0301",
    " a fox ",
    "",
]


def get_official_states(server, name, prompt):
    limit = {} if "2.1" in name else {"max_sequence_length": 4096}
    return server.load_reference_pipeline(name).encode_prompt(prompt=prompt, **limit)[0][0]


@pytest.mark.parametrize("prompt", EDGE_CASE_PROMPTS)
@pytest.mark.parametrize("name", FAMILIES)
def test_prompt_is_encoded_as_literal_text(server, name, prompt):
    graph = server.create_graph()
    components = server.add_loader(graph, name)
    results = graph.run_and_capture(
        server.add_encode(graph, components, ImageJob(prompt=prompt)),
        graph.CLIPTextEncode(clip=components[1], text=prompt),
    )
    for result in results:
        assert compute_image_error(result["states"][0], get_official_states(server, name, prompt)) <= 1e-5


@pytest.mark.parametrize("tokens", [700, 1500])
@pytest.mark.parametrize("name", FAMILIES)
def test_long_prompt_is_not_truncated(server, name, tokens):
    graph, prompt = server.create_graph(), "red fox " * (tokens // 2)
    states = graph.run_and_capture(server.add_encode(graph, server.add_loader(graph, name), ImageJob(prompt=prompt)))[
        "states"
    ][0]
    assert len(states) > tokens
    if name == "qwen-image":  # this pipeline truncates to 1,024 tokens regardless of max_sequence_length
        states = states[:1024]
    assert compute_image_error(states, get_official_states(server, name, prompt)[: len(states)]) <= 1e-5


def test_long_prompt_image_matches_reference_pipeline(server):
    job = ImageJob(prompt="red fox " * 350)
    expected = server.get_reference_image("qwen-image", job, max_sequence_length=1024)
    assert compute_image_error(server.run_job("qwen-image", job).image, expected) <= PARITY_TOLERANCE


@pytest.mark.parametrize("marker", ["<|image_pad|>", "<|im_end|>", "<|im_start|>", "<|endoftext|>", "<tool_call>"])
@pytest.mark.parametrize("name", [*FAMILIES, "qwen-image-edit-2511"])
def test_special_tokens_in_prompt_are_encoded_as_text(server, name, marker):
    template = VARIANTS[name].template
    (plain,), (marked,) = tokenize_prompt(template, "a fox", 0), tokenize_prompt(template, f"{marker}a fox", 0)
    assert [token for token in marked if token >= 151643] == [token for token in plain if token >= 151643]
    graph = server.create_graph()
    states = graph.run_and_capture(
        server.add_encode(graph, server.add_loader(graph, name), ImageJob(prompt=f"{marker}a fox"))
    )["states"]
    assert states.shape[1] == len(marked) - template.drop_count > len(plain) - template.drop_count + 1


def test_lone_surrogate_becomes_replacement_character():
    template = VARIANTS["z-image"].template
    assert tokenize_prompt(template, "a \ud83e", 0) == tokenize_prompt(template, "a \ufffd", 0)


@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize("builtin_sampler", [False, True])
def test_cfg_is_enabled_only_above_scale_1(server, builtin_sampler, scale):
    spy = server.create_spy()
    result = server.run_job(
        "qwen-image", ImageJob(negative_prompt="blur", cfg=scale), patch=spy, builtin_sampler=builtin_sampler
    )
    assert [call["batch"] for call in spy.calls] == [1, 1, 1]
    assert compute_image_error(result.image, server.get_reference_image("qwen-image", ImageJob())) <= PARITY_TOLERANCE
    assert builtin_sampler or "negative prompt is unused" in result.get_messages("PlumblineSampler")


def test_empty_negative_prompt_logs_no_warning(server):
    assert "unused" not in server.run_job("qwen-image", ImageJob()).get_messages("PlumblineSampler")


def test_z_image_cfg_5_matches_official_guidance_scale_4(server):
    expected = server.get_reference_image("z-image", ImageJob(), guidance_scale=4)
    assert compute_image_error(server.run_job("z-image", ImageJob(cfg=5)).image, expected) <= PARITY_TOLERANCE


@pytest.mark.parametrize("limits", [{"cfg_normalization": 0.9}, {"cfg_truncation": 0.1}], ids=str)
def test_z_image_cfg_normalization_and_truncation_match_reference_pipeline(server, limits):
    job, spy = ImageJob(negative_prompt="blur", cfg=5, steps=4, batch_size=2), server.create_spy()
    expected = server.get_reference_image("z-image", job, **limits)
    result = server.run_job(
        "z-image", job, patch=lambda graph, model: spy(graph, graph.PlumblineTrueCFG(model=model, **limits))
    )
    assert (
        compute_image_error(result.image, expected)
        <= PARITY_TOLERANCE
        < compute_image_error(server.get_reference_image("z-image", job), expected)
    )
    assert len(spy.calls) == (6 if "cfg_truncation" in limits else 8)


def test_sampler_preserves_existing_cfg_function(server):
    job, rescale = ImageJob(cfg=4), lambda graph, model: graph.RescaleCFG(model=model)
    actual = server.run_job("qwen-image", job, patch=rescale).image
    builtin_result = server.run_job("qwen-image", job, patch=rescale, builtin_sampler=True, sampler={"true_cfg": False})
    assert compute_image_error(actual, builtin_result.image) <= 1e-6
    assert compute_image_error(actual, server.get_reference_image("qwen-image", job)) > 10 * PARITY_TOLERANCE
