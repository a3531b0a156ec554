"""Encode's weights, limits and Load Image inputs, saved conditionings, and Decode's automatic alpha."""

import random
from dataclasses import replace
from unittest.mock import patch

import folder_paths
import pytest
import torch
from PIL import Image, ImageDraw

from comfy_server import PromptError
from comfyui_plumbline.conditioning import prompt_weights
from comfyui_plumbline.conditioning.images import to_image_tensor
from comfyui_plumbline.core.sizes import Size
from comfyui_plumbline.sampling import decode
from comfyui_plumbline.sampling.sample import run_sampling
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import ImageJob
from harness.releases import requires_current
from harness.server import create_image

QWEN21, EDIT_2511 = "qwen-image-2.1", "qwen-image-edit-2511"
EDIT = ImageJob(size=Size(64, 64), steps=1, references=[create_image(64, 64, seed) for seed in range(2)])


def get_encode_messages(pipelines, job, **inputs):
    with capture_messages() as messages:
        pipelines.encode_job(pipelines.load_components(QWEN21).model, job, **inputs)
    return messages


@pytest.mark.parametrize("image_weights", ["0,5", "1,0.5", "1; 0,5"])
def test_image_weights_rejects_a_comma_between_digits(pipelines, image_weights):
    with pytest.raises(ValueError, match="image_weights has a comma between two digits"):
        get_encode_messages(pipelines, EDIT, image_weights=image_weights)


@pytest.mark.parametrize(("image_weights", "expected"), [("0, 5", ["0", "5"]), ("0.5", ["0.5", "1"]), ("", [])])
def test_encode_shows_each_image_weight(pipelines, image_weights, expected):
    messages = get_encode_messages(pipelines, EDIT, image_weights=image_weights)
    assert [message.split(", weight ")[1] for message in messages if ", weight " in message] == expected


@pytest.mark.parametrize(
    "text",
    ["(a clock showing 10:30)", "(at 10:30pm)", "(2.39:1)", "（比例16：9）", "at 10:30)", "(note: 3 cats)", "1) hi :)"],
)
def test_parse_weighted_treats_times_ratios_and_notes_as_text(text):
    assert prompt_weights.parse_weighted(text) == prompt_weights.parse_literal(text)


def test_digit_colon_digit_is_never_a_weight():
    rng = random.Random(0)
    for _ in range(200):
        text = f"(clock {rng.randrange(100)}:{rng.randrange(1000)}{rng.choice(['', '.5', ' pm', ':07'])})"
        assert prompt_weights.parse_weighted(text) == prompt_weights.parse_literal(text)
        assert prompt_weights.parse_weighted(f"({text}:2)") == (text, [2] * len(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [(r"\(16:9\)", "(16:9)"), (r"\(red:1.5\)", "(red:1.5)"), (r"(a\):1)", "a)"), ("(room 2 :1)", "room 2 ")],
)
def test_escapes_and_spaces_override_the_default_reading(text, expected):
    assert prompt_weights.parse_weighted(text) == prompt_weights.parse_literal(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(red: 1.5x)", "must be a number"),
        ("(red:1.5 x)", "must be a number"),
        ("(red： .5倍 )", "must be a number"),
        ("red:1.5)", "no opening bracket"),
        ("(a:2) red: 1.5x)", "no opening bracket"),
    ],
)
def test_malformed_weight_raises(text, message):
    with pytest.raises(ValueError, match=message):
        prompt_weights.parse_weighted(text)


def test_encode_lists_the_prompt_weights(pipelines):
    messages = get_encode_messages(pipelines, ImageJob("a (red (fox:2):1.5) at (10:30)", "blur"), weighted=True)
    assert 'Weights in prompt: "red" 1.5, "fox" 3' in messages
    assert "Weights in negative_prompt: none" in messages


@pytest.mark.parametrize("input_name", ["prompt", "negative_prompt"])
@pytest.mark.parametrize(
    ("text", "message"), [("a " * 4097, "limit of 4096 tokens"), ("(a", "never closed")], ids=[0, 1]
)
def test_prompt_errors_name_their_input(pipelines, input_name, text, message):
    with pytest.raises(ValueError, match=f"^{input_name}: .*{message}"):
        get_encode_messages(pipelines, ImageJob(**{input_name: text}), weighted=True)


def test_encode_takes_16_references_and_rejects_the_17th(server):
    def encode_references(count):
        graph, job = server.create_graph(), ImageJob(size=Size(32, 32), references=[create_image(32, 32)] * count)
        graph.run_and_capture(server.add_encode(graph, server.add_loader(graph, QWEN21), job)[2])
        return graph.get_messages("PlumblineEncode")

    with pytest.raises(PromptError, match=r"at most 16 references.*image17"):
        encode_references(17)
    assert "Picture 16: " in encode_references(16)


def encode_loaded_image(server, filename, input_name, *, join_alpha=False, link_mask=False):
    """Return the latent of the image as a reference or as init_image, and Encode's messages."""
    graph = server.create_graph()
    loader = graph.LoadImage(image=filename)
    inputs = {input_name: graph.JoinImageWithAlpha(image=loader, alpha=loader[1]) if join_alpha else loader}
    inputs |= {"mask": graph.GrowMask(mask=loader[1]) if link_mask else graph.SolidMask(width=64, height=64)}
    latent = graph.run_and_capture(
        server.add_encode(graph, server.add_loader(graph, QWEN21), ImageJob(size=Size(64, 64)), **inputs)[2]
    )
    return latent["samples"], graph.get_messages("PlumblineEncode")


@pytest.mark.parametrize("input_name", ["images.image2", "init_image"])
def test_encode_reads_alpha_from_a_directly_linked_load_image(server, input_name):
    filename = server.upload_image(create_image(64, 64, 3, "RGBA"))
    actual, messages = encode_loaded_image(server, filename, input_name)
    assert torch.equal(actual, encode_loaded_image(server, filename, input_name, join_alpha=True)[0])
    assert f"transparency was read from {filename}" in messages


@pytest.mark.parametrize(("filename", "link_mask"), [("clipspace-painted-masked-7.png", False), ("hole.png", True)])
def test_alpha_that_is_a_mask_is_not_read_as_transparency(server, filename, link_mask):
    image = create_image(64, 64, 3, "RGBA")
    image.save(server.client.base / "input" / filename)
    actual, messages = encode_loaded_image(server, filename, "images.image1", link_mask=link_mask)
    expected, opaque_messages = encode_loaded_image(server, server.upload_image(image.convert("RGB")), "images.image1")
    assert torch.equal(actual, expected)
    assert "is a mask" in messages and filename in messages
    assert "transparency" not in opaque_messages


def save_and_load(conditioning, directory):
    from comfy_extras.nodes_cond import ConditioningLoader, SaveConditioning

    with patch.object(folder_paths, "output_directory", str(directory)):
        SaveConditioning.execute(conditioning, "saved")
    with patch.object(folder_paths, "get_full_path_or_raise", lambda _, name: str(directory / name)):
        return ConditioningLoader.execute("saved_00001_.safetensors")[0]


@requires_current("Save Conditioning")
def test_saving_a_qwen21_edit_names_the_cause_and_the_fix(pipelines, tmp_path):
    with pytest.raises(ValueError, match=r"reference positions of a 2\.1 edit .remove Save Conditioning"):
        save_and_load(pipelines.encode_job(pipelines.load_components(QWEN21).model, EDIT)[0], tmp_path)


@requires_current("Save Conditioning")
def test_saved_conditioning_warns_at_another_size(pipelines, tmp_path):
    model = pipelines.load_components(EDIT_2511).model
    positive, negative, _ = pipelines.encode_job(model, EDIT)
    with capture_messages() as messages:
        run_sampling(
            model, save_and_load(positive, tmp_path), negative, {"samples": torch.zeros(1, 16, 1, 4, 4)}, 0, 1, 1
        )
    assert any("references stay as encoded for 64x64" in message for message in messages)


@requires_current("Save Conditioning")
@pytest.mark.parametrize(("name", "references"), [(QWEN21, []), (EDIT_2511, EDIT.references)])
def test_saved_conditioning_gives_the_same_result(pipelines, tmp_path, name, references):
    model, job = pipelines.load_components(name).model, replace(EDIT, prompt="(a:2) fox", references=references)
    positive, negative, latent = pipelines.encode_job(model, job, weighted=True)
    loaded = save_and_load(positive, tmp_path)
    actual, expected = (run_sampling(model, cond, negative, latent, 0, 1, 1)["samples"] for cond in (loaded, positive))
    assert torch.equal(actual, expected)


@requires_current("Save Conditioning")
def test_saved_conditioning_of_one_tile_raises(pipelines, tmp_path):
    model = enable_tiling(pipelines.load_components(EDIT_2511).model, 64, 32)
    positive, negative, latent = pipelines.encode_job(
        model, ImageJob(size=Size(96, 64), references=[create_image(96, 64)])
    )
    with pytest.raises(ValueError, match="holds only the first tile"):
        run_sampling(model, save_and_load(positive, tmp_path), negative, latent, 0, 1, 1)


@pytest.mark.parametrize(
    ("draw_alpha", "channel_count"),
    [
        (lambda draw: (draw.rectangle((0, 0, 1023, 1023), 0), draw.rounded_rectangle((0, 0, 1023, 1023), 99, 255)), 4),
        (lambda draw: (draw.rectangle((0, 0, 1023, 1023), 0), draw.rounded_rectangle((0, 0, 1023, 1023), 12, 255)), 4),
        (lambda draw: draw.line((0, 0, 1023, 1023), 0), 4),
        (lambda draw: draw.ellipse((500, 500, 540, 540), 170), 4),
        (lambda draw: draw.point([(x, y) for x in range(0, 1024, 16) for y in range(0, 1024, 16)], 0), 3),
        (lambda draw: draw.rectangle((0, 0, 1023, 1023), 245), 3),
    ],
    ids=["icon", "small corners", "diagonal", "glass", "isolated pixels", "nearly opaque"],
)
def test_auto_alpha_keeps_connected_transparent_areas(pipelines, draw_alpha, channel_count):
    alpha, images = Image.new("L", (1024, 1024), 255), torch.ones(2, 1024, 1024, 4)
    draw_alpha(ImageDraw.Draw(alpha))
    images[1, ..., 3] = to_image_tensor(alpha)[0]
    with patch.object(decode, "decode_images", return_value=images):
        actual, _ = decode.decode_latent({"samples": torch.zeros(2, 64, 64, 64)}, pipelines.load_components(QWEN21).vae)
    assert torch.equal(actual, images[..., :channel_count])
