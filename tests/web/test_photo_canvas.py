"""Load Photo in the mask editor, and Load Folder's button."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base
from playwright.sync_api import expect

from comfy_server import Server, install_pack
from harness.browser import FRONT_END_RELEASES, call_driver, open_front_end, run_workflow
from harness.waiting import wait_until

# A node that replaces Invert Image. It counts the photos in memory, and blocks at the photo after `last`.
GATE_NODE_SOURCE = """
import gc, json, pathlib, threading, torch
held = []
class Gate:
    RETURN_TYPES, FUNCTION = ("IMAGE",), "invert_image"
    @classmethod
    def INPUT_TYPES(cls):
        return {{"required": {{"image": ("IMAGE",)}}}}
    def invert_image(self, image):
        held.append(sum(type(value) is torch.Tensor and value.shape[-1:] == (3,) for value in gc.get_objects()))
        if len(held) > {last}:
            (here := pathlib.Path(__file__)).with_suffix(".part").write_text(json.dumps(held))
            here.with_suffix(".part").rename(here.with_suffix(".json"))
            threading.Event().wait()
        return (1 - image,)
NODE_CLASS_MAPPINGS = {{"Gate": Gate}}
"""
BUILD_GRAPH = """([loaderType, values, middleType, folder]) => {
    const [load, middle] = [driver.addNode(loaderType, values), driver.addNode(middleType)];
    const save = driver.addNode("PlumblineSavePhoto", { folder });
    [load, middle, save].forEach((node, column) => (node.pos = [100 + 400 * column, 100]));
    const [inputType] = middle.inputs[0].type.split(","); // Invert Image takes "IMAGE,MASK"
    driver.connectNodes(load, middle, middle.inputs[0].name, load.findOutputSlot(inputType));
    driver.connectNodes(middle, save, "images");
    driver.connectNodes(load, save, "source", load.outputs.length - 1);
}"""


@pytest.fixture(scope="module", params=FRONT_END_RELEASES)
def page(server, request):
    with open_front_end(server.client, request.param) as browser_page:
        yield browser_page


def paint_stroke(page, node_type, width):
    """Paint one stroke in the mask editor of `node_type`, and assert that its image is `width` pixels wide."""
    call_driver(page, "selectNode", node_type)
    call_driver(page, "runCommand", "Comfy.MaskEditor.OpenMaskEditor")
    editor = page.get_by_test_id("mask-editor-root")
    expect(editor.locator("canvas").first).to_have_attribute("width", str(width))
    zone = editor.get_by_test_id("pointer-zone").bounding_box()
    x, y = zone["x"] + zone["width"] / 2, zone["y"] + zone["height"] / 3
    page.mouse.move(x - 40, y)
    page.mouse.down()
    page.mouse.move(x + 20, y + 40, steps=3)
    page.mouse.up()
    page.get_by_role("dialog").get_by_role("button", name="Save").click()
    editor.wait_for(state="hidden")


def save_rotated_cutout(path):
    """Save an RGBA photo with a rotated EXIF orientation to `path`, and return the upright image."""
    exif, cutout = Image.Exif(), Image.effect_noise((400, 260), 60).convert("RGBA")
    exif[Base.Orientation] = 6
    cutout.putalpha(Image.linear_gradient("L").resize(cutout.size))
    cutout.save(path, exif=exif, lossless=True, exact=True)
    return ImageOps.exif_transpose(Image.open(path))


def test_rotated_cutout_is_painted_upright_and_keeps_name_and_alpha(server, page):
    upright = save_rotated_cutout(path := server.client.base / "input" / "held.webp")
    call_driver(page, "clearWorkflow")
    page.evaluate(BUILD_GRAPH, ["PlumblineLoadPhoto", {"image": path.name}, "MaskToImage", "masks"])
    paint_stroke(page, "PlumblineLoadPhoto", width=260)

    (saved,) = run_workflow(server.client, page)
    painted = np.asarray(Image.open(saved))[..., 0] > 0
    assert saved.name.startswith("held") and painted.shape == (400, 260) and 0 < painted.mean() < 0.1
    assert "workflow" in Image.open(saved).info
    graph = server.create_graph()
    loader_node = next(
        node for node in call_driver(page, "getPrompt").values() if node["class_type"] == "PlumblineLoadPhoto"
    )
    loaded = graph.run_and_capture(graph.PlumblineLoadPhoto(**loader_node["inputs"]))
    assert np.array_equal((255 * loaded[0]).round(), upright)


@pytest.mark.parametrize("page", ["later"], indirect=True)
def test_load_image_is_painted_upright_for_crop_and_keeps_its_alpha_as_the_mask(server, page):
    inputs = server.client.base / "input"
    upright = np.array(save_rotated_cutout(inputs / "held.png"))
    call_driver(page, "clearWorkflow")
    page.evaluate(
        "driver.connectNodes(driver.addNode('LoadImage', { image: 'held.png' }),"
        " driver.addNode('PlumblineCrop'), 'mask', 1)"
    )
    paint_stroke(page, "LoadImage", width=260)
    copy = np.array(
        Image.open(inputs / page.evaluate("driver.findWidget(driver.findNode('LoadImage'), 'image').value").split()[0])
    )
    assert np.array_equal(copy[..., :3], upright[..., :3]) and 0 < (copy != upright).any(axis=-1).mean() < 0.1


def build_directory_workflow(page, directory):
    call_driver(page, "clearWorkflow")
    page.evaluate(BUILD_GRAPH, ["PlumblineLoadFolder", {"folder": directory}, "ImageInvert", directory])
    call_driver(page, "setSetting", "Comfy.VueNodes.Enabled", True)


def click_queue_rest(page, expected_text):
    page.get_by_role("button", name="Queue the rest").click()
    expect(page.get_by_text(expected_text).last).to_be_visible()


@pytest.fixture
def second_server(server, tmp_path):
    """A second ComfyUI server that shares the main server's input and output directories."""
    install_pack(tmp_path)
    (tmp_path / "custom_nodes" / "gate.py").write_text(GATE_NODE_SOURCE.format(last=4))
    shared = [f"--{kind}-directory={server.client.base / kind}" for kind in ("input", "output")]
    with Server(tmp_path, ["--cpu", *shared]) as client:
        yield client


@pytest.mark.parametrize("page", ["later"], indirect=True)
def test_two_servers_partition_directory_and_queueing_resumes_after_crash(server, page, second_server):
    photos, output_directory = (server.client.base / kind / "shoot" for kind in ("input", "output"))
    photos.mkdir()
    sizes = {f"IMG_{number}.jpg": (60 + number, 90 - number) for number in range(7, 15)}
    for name, size in sizes.items():
        Image.effect_noise(size, 40).save(photos / name)

    def get_output_sizes():
        wait_until(lambda: not server.client.request("/prompt")["exec_info"]["queue_remaining"])
        return {path.name: Image.open(path).size for path in output_directory.glob("*.jpg")}

    build_directory_workflow(page, "shoot")
    prompt, counts = call_driver(page, "getPrompt"), Path(second_server.base, "custom_nodes", "gate.json")
    loader = next(node["inputs"] for node in prompt.values() if node["class_type"] == "PlumblineLoadFolder")
    next(node for node in prompt.values() if node["class_type"] == "ImageInvert")["class_type"] = "Gate"
    for index in range(1, 9):
        loader |= {"index": index, "skip_done_in": "shoot"}
        second_server.queue_prompt(prompt)
    wait_until(counts.exists)
    tensor_counts = json.loads(counts.read_text())
    assert tensor_counts[-1] <= tensor_counts[1]

    click_queue_rest(page, "Queued 4 of 8 photos")
    assert sizes.keys() - get_output_sizes().keys() == {"IMG_11.jpg"}  # the second server is processing it
    second_server.process.kill()
    second_server.process.wait()
    click_queue_rest(page, "Queued 1 of 8 photos")
    assert get_output_sizes() == sizes
    assert [node["inputs"] for node in call_driver(page, "getPrompt").values() if "index" in node["inputs"]] == [
        {"folder": "shoot", "index": 1, "skip_done_in": ""}
    ]
