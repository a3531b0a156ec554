"""Edits compared with the official pipelines, and re-encoding of references at the sampled size."""

import random
from dataclasses import replace

import pytest
import torch
from PIL import Image

from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.verify.reference_pipeline import ImageJob, generate_reference_image
from harness.loras import build_lora_patch, create_lora_factors, save_lora
from harness.server import PARITY_TOLERANCE, THIN, compute_image_error, create_image

EDIT, EDIT_2509, EDIT_2511, QWEN21 = "qwen-image-edit", "qwen-image-edit-2509", "qwen-image-edit-2511", "qwen-image-2.1"
SIZE = Size(352, 256)  # above 65,536 pixels, below which 2.1's official processor resizes again and fails
MIXED_ASPECT_IMAGES = [create_image(440, 320, 1), create_image(150, 400, 2), create_image(300, 300, 3)]
SAME_ASPECT_IMAGES = [create_image(330, 240, seed) for seed in range(3)]


def build_edit_job(name, references, **settings):
    steps = 8 if "turbo" in name else 2
    return ImageJob(**{"prompt": "make it snow", "size": SIZE, "steps": steps, "references": references} | settings)


CASES = [(EDIT, 1), *((name, count) for name in (EDIT_2509, EDIT_2511, QWEN21, QWEN21 + "-turbo") for count in (1, 3))]


@pytest.mark.parametrize("cfg", [1, 4])
@pytest.mark.parametrize(("name", "count"), CASES)
def test_edit_matches_reference_pipeline(server, name, count, cfg):
    assert (
        server.measure_error(
            name, build_edit_job(name, MIXED_ASPECT_IMAGES[:count], cfg=cfg, negative_prompt="blur and grain")
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize(
    ("name", "count", "cfg"),
    [(EDIT, 1, 4), (EDIT_2509, 1, 1), (EDIT_2511, 3, 1), (QWEN21, 3, 4), (QWEN21 + "-turbo", 1, 1)],
)
def test_edit_with_one_megapixel_references_matches_reference_pipeline(server, name, count, cfg):
    job = build_edit_job(
        name, MIXED_ASPECT_IMAGES[:count], cfg=cfg, negative_prompt="blur and grain", reference_area=1024**2
    )
    assert server.measure_error(name + THIN, job) <= PARITY_TOLERANCE


@pytest.mark.parametrize("name", [EDIT_2511, QWEN21])
def test_edit_with_builtin_sampler_matches_reference_pipeline(server, name):
    assert (
        server.measure_error(
            name,
            build_edit_job(name, MIXED_ASPECT_IMAGES, cfg=4, negative_prompt="blur and grain"),
            builtin_sampler=True,
        )
        <= PARITY_TOLERANCE
    )


@pytest.mark.parametrize(("name", "count"), [(EDIT_2511, 4), (QWEN21, 10)])
def test_all_references_are_used_in_order(server, name, count):
    job = build_edit_job(name, [create_image(330, 240, seed) for seed in range(count)])
    result = server.run_job(name, job)
    assert compute_image_error(result.image, server.get_reference_image(name, job)) <= PARITY_TOLERANCE
    assert ("trained for up to 3" in result.get_messages("PlumblineEncode")) == (name == EDIT_2511)


def test_batched_edit_matches_reference_pipeline(server):
    assert (
        server.measure_error(QWEN21, build_edit_job(QWEN21, MIXED_ASPECT_IMAGES[:2], batch_size=2, cfg=2))
        <= PARITY_TOLERANCE
    )
    assert (
        server.measure_error(
            EDIT_2511,
            build_edit_job(EDIT_2511, MIXED_ASPECT_IMAGES[:1], batch_size=2, cfg=2, negative_prompt="make it rain"),
        )
        <= PARITY_TOLERANCE
    )


def test_negative_branch_uses_negative_prompt_and_references(server):
    spy = server.create_spy()
    jobs = [
        build_edit_job(EDIT_2511, MIXED_ASPECT_IMAGES[:1], cfg=4, negative_prompt=text) for text in ("blur", "a cat")
    ]
    one, other = (server.run_job(EDIT_2511, job, patch=spy).image for job in jobs)
    assert (
        compute_image_error(one, server.get_reference_image(EDIT_2511, jobs[0]))
        <= PARITY_TOLERANCE
        < compute_image_error(one, other)
    )
    assert compute_image_error(other, server.get_reference_image(EDIT_2511, jobs[1])) <= PARITY_TOLERANCE
    assert [call["references"] for call in spy.calls] == [[[32, 44]]] * 8


def test_text_positions_start_after_reference_larger_than_target(server):
    job = build_edit_job(EDIT, [create_image(256, 192)], size=Size(128, 128), reference_area=256 * 192)
    assert server.measure_error(EDIT, job, encode={"reference_size": "original"}) <= PARITY_TOLERANCE


def test_qwen21_rgba_reference_matches_reference_pipeline(server):
    rgba_image = create_image(440, 320, 4, "RGBA")
    assert server.measure_error(QWEN21, build_edit_job(QWEN21, [rgba_image])) <= PARITY_TOLERANCE


def test_edit_composites_transparent_reference_over_white(server):
    rgba_image = create_image(*SIZE, 4, "RGBA")
    flat = Image.new("RGB", SIZE, "white")
    flat.paste(rgba_image, mask=rgba_image)
    assert (
        compute_image_error(
            server.run_job(EDIT, build_edit_job(EDIT, [rgba_image])).image,
            server.get_reference_image(EDIT, build_edit_job(EDIT, [flat])),
        )
        <= PARITY_TOLERANCE
    )


def run_encode(server, name, job, **inputs):
    graph = server.create_graph()
    node = server.add_encode(graph, server.add_loader(graph, name), job, **inputs)
    return *graph.run_and_capture(node, node[2]), graph.get_messages("PlumblineEncode")


@pytest.mark.parametrize(
    ("side", "rule", "grid"), [(1328, "match_sampler", 83), (512, "match_sampler", 32), (512, "official", 64)]
)
def test_reference_size_sets_token_grid(server, side, rule, grid):
    job = build_edit_job(EDIT_2511, [create_image(side, side)])
    cond, latent, _ = run_encode(server, EDIT_2511, job, output_size="same_as_image", reference_size=rule)
    assert cond["reference0"].shape[-2:] == (2 * grid, 2 * grid)
    assert latent["samples"].shape[-2:] == (side // 8, side // 8)


@pytest.mark.parametrize("size", [(250, 187), (135, 240)])
@pytest.mark.parametrize("name", [EDIT_2511, QWEN21])
def test_same_size_edit_is_padded_without_resampling(server, name, size):
    photo, grid = create_image(*size), 32 if name == QWEN21 else 16
    rows, columns = (torch.arange(-(-side // grid) * grid).clamp(max=side - 1) for side in size[::-1])
    padded = Image.fromarray(
        torch.tensor(list(photo.tobytes()), dtype=torch.uint8).view(*size[::-1], 3)[rows][:, columns].numpy()
    )
    graph = server.create_graph()
    components = server.add_loader(graph, name)
    node = server.add_encode(graph, components, build_edit_job(name, [photo]), output_size="same_as_image")
    image = graph.PlumblineDecode(
        samples=server.add_sampler(graph, components, node, ImageJob(steps=1)), vae=components[2]
    )
    cond, expected, image = graph.run_and_capture(
        node, graph.VAEEncode(pixels=server.add_image(graph, padded), vae=components[2]), image
    )
    assert torch.equal(cond["reference0"], expected["samples"])
    assert image.shape[1:3] == size[::-1]


@pytest.mark.parametrize(("name", "count"), [(EDIT, 1), (EDIT_2511, 3), (QWEN21, 3)])
def test_embedding_matches_reference_pipeline(server, name, count):
    """A tiny model's image barely depends on the embedding, so compare it at the transformer's input."""
    job, calls, pipeline = build_edit_job(name, MIXED_ASPECT_IMAGES[:count]), [], server.load_reference_pipeline(name)
    with pipeline.transformer.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
        generate_reference_image(pipeline, job)
    expected = calls[0]["encoder_hidden_states"]
    if name == QWEN21:  # its vision tokens are only placeholders for the latents
        expected = expected[:, ~calls[0]["img_mask"][0, : expected.shape[1]]]
    assert compute_image_error(run_encode(server, name, job)[0]["states"], expected) <= 1e-5


def test_auto_size_uses_aspect_ratio_of_first_reference(server):
    *_, messages = run_encode(
        server,
        EDIT_2511,
        build_edit_job(EDIT_2511, [create_image(200, 100), create_image(100, 300)]),
        output_size="auto",
        reference_size="original",
    )
    assert messages.startswith(f"{EDIT_2511}, 1440x736")


def test_references_are_renumbered_after_empty_input(server):
    job = build_edit_job(EDIT_2511, MIXED_ASPECT_IMAGES[:1])
    moved = lambda graph: {"images.image1": None, "images.image3": server.add_image(graph, MIXED_ASPECT_IMAGES[0])}  # noqa: E731
    result = server.run_job(EDIT_2511, job, encode=moved)
    assert compute_image_error(result.image, server.get_reference_image(EDIT_2511, job)) <= PARITY_TOLERANCE
    assert "image3 is Picture 1" in result.get_messages("PlumblineEncode")


@pytest.mark.parametrize(("side", "rule"), [(200, "original"), (128, "match_sampler")])
def test_qwen21_accepts_small_references(server, side, rule):
    job = build_edit_job(QWEN21, [create_image(200, 200)], size=Size(side, side))
    assert server.run_job(QWEN21, job, encode={"reference_size": rule}).image.shape == (1, side, side, 4)


def override_latent_size(size):
    return lambda graph: {"latent": graph.EmptySD3LatentImage(width=size[0], height=size[1])}


def test_references_encoded_at_512_have_4653_slots_at_1056x1504(server):
    spy = server.create_spy()
    job = build_edit_job(QWEN21, [create_image(264, 376, seed) for seed in range(3)], size=Size(512, 512), steps=1)
    first, *_ = run_encode(server, QWEN21, job)
    assert sum(first[f"reference{i}"][0, 0].numel() for i in range(3)) // 4 == 741
    server.run_job(QWEN21, job, patch=spy, sampler=override_latent_size((1056, 1504)))
    assert [sum(rows * columns // 4 for rows, columns in call["references"]) for call in spy.calls] == [4653]


@pytest.mark.parametrize("builtin_sampler", [False, True], ids=["PlumblineSampler", "SamplerCustom"])
@pytest.mark.parametrize(("name", "count"), [(EDIT, 1), (EDIT_2511, 3), (QWEN21, 3)])
def test_sampling_at_another_size_reencodes_references(server, name, count, builtin_sampler):
    job = build_edit_job(name, SAME_ASPECT_IMAGES[:count], cfg=3)
    result = server.run_job(
        name, replace(job, size=Size(128, 128)), sampler=override_latent_size(SIZE), builtin_sampler=builtin_sampler
    )
    assert compute_image_error(result.image, server.get_reference_image(name, job)) <= PARITY_TOLERANCE
    assert builtin_sampler or "encoded again for 352x256" in result.get_messages("PlumblineSampler")


@pytest.mark.parametrize("builtin_sampler", [False, True], ids=["our sampler", "SamplerCustom"])
@pytest.mark.parametrize(("size", "factor", "result"), [((250, 187), 1.5, (375, 280)), ((200, 100), 2, (400, 200))])
def test_references_stay_aligned_with_upscaled_latent(server, size, factor, result, builtin_sampler):
    """The references must equal those of a prompt that was encoded for the upscaled size."""
    job, graph = build_edit_job(EDIT_2511, [create_image(*size)], size=Size(*size)), server.create_graph()
    components = server.add_loader(graph, EDIT_2511)
    sample = server.add_builtin_sampler if builtin_sampler else server.add_sampler
    first = server.add_encode(graph, components, job)
    direct = server.add_encode(graph, components, replace(job, size=Size(*result)))
    larger = graph.LatentUpscaleBy(samples=server.add_sampler(graph, components, first, job), scale_by=factor)
    actual = sample(graph, components, (first[0], first[1], larger), job)
    expected = server.add_sampler(graph, components, (direct[0], direct[1], larger), job)
    image, actual, expected = graph.run_and_capture(
        graph.PlumblineDecode(samples=actual, vae=components[2]), actual, expected
    )
    assert image.shape[1:3] == result[::-1]
    assert torch.equal(actual["samples"], expected["samples"])


@pytest.mark.parametrize(
    ("change", "negatives"),
    [
        (
            lambda graph, one, other: graph.ConditioningAverage(
                conditioning_to=other, conditioning_from=one, conditioning_to_strength=0.5
            ),
            [6, 8],
        ),
        (lambda graph, _, other: graph.ConditioningZeroOut(conditioning=other), [16, 22]),
    ],
    ids=["averaged", "zeroed"],
)
def test_modified_conditioning_is_reencoded_only_if_zeroed(server, change, negatives):
    spy = server.create_spy()
    job = build_edit_job(QWEN21, SAME_ASPECT_IMAGES[:1], size=Size(128, 96), cfg=3, steps=1)
    graph = server.create_graph()
    components = server.add_loader(graph, QWEN21)
    positive, negative, *_ = server.add_encode(graph, components, job)
    changed = change(graph, positive, negative)
    graph.run_and_capture(
        server.add_sampler(
            graph, spy(graph, components), (positive, changed, override_latent_size(SIZE)(graph)["latent"]), job
        )
    )
    assert sorted(call["references"] for call in spy.calls) == [[negatives], [[16, 22]]]
    assert ("stay as encoded for 128x96" in graph.get_messages("PlumblineSampler")) == (negatives == [6, 8])


@pytest.mark.parametrize(("name", "vae_scale"), [(EDIT_2511, 8), (QWEN21, 16)])
def test_reference_appended_by_builtin_node_is_preserved(server, name, vae_scale):
    spy = server.create_spy()
    job = build_edit_job(name, SAME_ASPECT_IMAGES[:1], size=Size(128, 96), steps=1)
    graph = server.create_graph()
    components = server.add_loader(graph, name)
    positive, negative, *_ = server.add_encode(graph, components, job)
    extra = graph.VAEEncode(pixels=server.add_image(graph, create_image(64, 64)), vae=components[2])
    inputs = (
        graph.ReferenceLatent(conditioning=positive, latent=extra),
        negative,
        override_latent_size(SIZE)(graph)["latent"],
    )
    graph.run_and_capture(server.add_sampler(graph, spy(graph, components), inputs, job))
    assert spy.calls[0]["references"] == [[256 // vae_scale, 352 // vae_scale], [64 // vae_scale] * 2]


def test_text_encoder_runs_once_per_size(server):
    spy = server.create_spy()

    def load_with_spy(graph):
        model, clip, vae = server.add_loader(graph, QWEN21)
        return model, graph.SpyOnClip(clip=clip, name=spy.name), vae

    job = build_edit_job(QWEN21, [create_image(90, 60, 9)], size=Size(96, 64), steps=1)
    server.run_job(load_with_spy, job, sampler=override_latent_size((192, 128)))
    assert len(spy.calls) == 6  # the image and two prompts, at two sizes
    server.run_job(load_with_spy, replace(job, seed=1), sampler=override_latent_size((192, 128)))
    lora = build_lora_patch(save_lora(server, f"{QWEN21}-kohya", create_lora_factors(server, QWEN21)))
    server.run_job(load_with_spy, job, patch=lora, sampler=override_latent_size((192, 128)))
    assert len(spy.calls) == 6


def test_builtin_edit_node_accepts_plumbline_clip(server):
    graph, photo = server.create_graph(), create_image(384, 384)
    components = server.add_loader(graph, EDIT_2511)
    builtin = graph.TextEncodeQwenImageEditPlus(
        clip=components[1], prompt="make it snow", image1=server.add_image(graph, photo)
    )
    plumbline, builtin = graph.run_and_capture(
        server.add_encode(graph, components, build_edit_job(EDIT_2511, [photo])), builtin
    )
    assert compute_image_error(builtin["states"], plumbline["states"]) <= 1e-6


@pytest.mark.parametrize("name", [EDIT_2511, QWEN21])
def test_masked_edit_preserves_reference_latent_outside_mask(server, name):
    mask = Image.new("L", (128, 96))
    mask.paste(255, (64, 0, 128, 96))
    job = build_edit_job(name, [create_image(128, 96)], size=Size(128, 96))
    latent = server.run_job(name, job, encode=lambda graph: {"mask": server.add_mask(graph, mask)}).latent
    left, right = (latent - run_encode(server, name, job)[0]["reference0"]).abs().chunk(2, dim=-1)
    assert left.max() < 1e-4 < 0.1 < right.mean()


@pytest.mark.parametrize("alpha", ["auto", "keep", "over_white", "drop"])
def test_decode_alpha_modes(server, alpha):
    rgba = server.get_reference_image(QWEN21, ImageJob())
    graph, decoded, _ = server.build_graph(QWEN21, ImageJob())
    graph.prompt[decoded.id]["inputs"]["alpha"] = alpha
    image, mask = graph.run_and_capture(decoded, decoded[1])
    color, opacity = rgba[..., :3], rgba[..., 3:]
    expected = {"auto": rgba, "keep": rgba, "over_white": color * opacity + 1 - opacity, "drop": color}[alpha]
    assert image.shape == expected.shape
    assert compute_image_error(image, expected) <= PARITY_TOLERANCE
    assert compute_image_error(mask, 1 - opacity[..., 0]) <= PARITY_TOLERANCE


@pytest.mark.parametrize("name", [EDIT_2511, QWEN21])
def test_slots_latents_and_outputs_are_consistent_at_random_sizes(server, name):
    randint, vae_scale = random.Random(0).randint, 16 if name == QWEN21 else 8
    for _ in range(12):
        output = Size(randint(16, 200), randint(16, 200))
        photos = [create_image(randint(8, 300), randint(8, 300)) for _ in range(2)]
        photos.insert(0, create_image(*output.scale_by(randint(1, 3))))
        rule, spy = ["match_sampler", "original"][randint(0, 1)], server.create_spy()
        result = server.run_job(
            name, build_edit_job(name, photos, size=output, steps=1), patch=spy, encode={"reference_size": rule}
        )
        assert result.image.shape[1:3] == output[::-1]
        assert len(spy.calls[0]["references"]) == 3
        if rule == "match_sampler":
            assert spy.calls[0]["references"][0] == [side // vae_scale for side in output.round_up(2 * vae_scale)[::-1]]


def test_edit_accepts_50_megapixel_reference(server):
    photo = lambda graph: {"images.image1": graph.EmptyImage(width=8192, height=6144, color=0x336699)}  # noqa: E731
    result = server.run_job(EDIT_2511, ImageJob(size=Size(128, 96)), encode=photo)
    small = ImageJob(size=Size(128, 96), references=[Image.new("RGB", (1024, 768), "#336699")])
    assert compute_image_error(result.image, server.get_reference_image(EDIT_2511, small)) <= PARITY_TOLERANCE
    server.client.request("/free", {"free_memory": True})
