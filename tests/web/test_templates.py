"""Open each template in a real browser at laptop size, compare it with its API prompt, and run it on tiny models.

A new template needs its .json and .jpg in workflows/, and its API prompt in workflows/api/, which a failing run writes
to output/api/. If it loads a new kind of file, needs a mask or is slow, add to the tables in harness/templates.py. To
assert more about its output image, add to CHECKS.
"""

import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from environment import ROOT
from harness.browser import (
    LAPTOP_VIEWPORT,
    SCREENSHOT_DIRECTORY,
    call_driver,
    find_messages,
    open_front_end,
    run_workflow,
)
from harness.photos import load_photo
from harness.templates import (
    EXAMPLE_SIZE,
    PAINTED_ROWS,
    TEMPLATES,
    assert_same_prompt,
    get_example_pixels,
    get_task_name,
    install_stub_files,
    list_model_downloads,
    open_reduced_template,
    read_workflows,
    reduce_workload,
)

API_PROMPTS = read_workflows(ROOT / "workflows" / "api")
MIN_READABLE_ZOOM = 0.65  # a zoom at which labels are 9 pixels high


def add_alpha(pixels):
    return np.array(Image.fromarray(pixels).convert("RGBA"))


def assert_only_mask_changed(image):
    same = (add_alpha(image) == add_alpha(get_example_pixels())).all(axis=-1)
    assert same[: PAINTED_ROWS.start].all() and same[PAINTED_ROWS.start + 5 :].mean() < 0.01


def assert_example_size(image):
    assert image.shape[1::-1] == EXAMPLE_SIZE


def assert_example_outpainted(image):
    (width, height), margin = EXAMPLE_SIZE, (image.shape[1] - EXAMPLE_SIZE[0]) // 2
    assert image.shape[:2] == (height, pytest.approx(height * 16 / 9, abs=1))
    assert np.array_equal(image[:, margin : margin + width, :3], get_example_pixels())
    assert image[:, :margin].std() > 5  # no longer the gray padding


def assert_example_upscaled(image):
    assert image.shape[1::-1] == tuple(2 * side for side in EXAMPLE_SIZE)
    coarse, expected = (
        np.array(Image.fromarray(pixels[..., :3]).resize((6, 4))) for pixels in (image, get_example_pixels())
    )
    assert np.abs(coarse.astype(int) - expected).mean() < 4


def assert_four_layers(*images):
    assert [image.shape[-1] for image in images] == [4] * 4


CHECKS = {  # by task: a function that receives each saved image as an array
    "Enlarge": assert_example_upscaled,
    "Inpaint": assert_only_mask_changed,
    "Outpaint": assert_example_outpainted,
    "Retouch a folder": assert_example_size,
    "Retouch by mask": assert_only_mask_changed,
    "Retouch by words": assert_example_size,
    "Split into layers": assert_four_layers,
}


@pytest.fixture(scope="module")
def page(server):
    install_stub_files(server)
    with open_front_end(server.client, "later") as browser_page:
        browser_page.set_viewport_size(LAPTOP_VIEWPORT)
        yield browser_page


def generate_pixels(server, page):
    return np.array(Image.open(*run_workflow(server.client, page)))


def test_template_browser_lists_all_templates_and_opens_one(page):
    page.get_by_role("button", name="Templates").first.click()
    page.get_by_role("dialog").get_by_text("comfyui-plumbline", exact=True).first.click()
    names = "|".join(map(re.escape, TEMPLATES))
    first = page.get_by_test_id(re.compile(f"^template-workflow-({names})$")).first  # in directory order
    expect(first).to_be_visible()
    listed = page.evaluate("async () => (await app.api.getWorkflowTemplates())['comfyui-plumbline']")
    assert sorted(listed) == sorted(TEMPLATES)
    first.click()
    page.get_by_role("dialog").wait_for(state="hidden")
    page.wait_for_function("app.graph.nodes.some(({ type }) => type.startsWith('Plumbline'))")
    call_driver(page, "waitForFrames")
    assert MIN_READABLE_ZOOM <= call_driver(page, "getViewState")["zoom"] < 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_opens_readable_matches_api_prompt_and_runs(server, page, name):
    call_driver(page, "openWorkflow", TEMPLATES[name])
    view = call_driver(page, "getViewState")
    assert view["zoom"] >= MIN_READABLE_ZOOM and view["clippedTitles"] == []
    queued = call_driver(page, "getPrompt")
    (ROOT / "output" / "api").mkdir(parents=True, exist_ok=True)
    (ROOT / "output" / "api" / f"{name}.json").write_text(json.dumps(queued, indent=1) + "\n")
    assert_same_prompt(server, queued, API_PROMPTS.get(name, {}))
    assert page.evaluate("app.graph.nodes.filter((node) => node.has_errors).length") == 0

    reduce_workload(page, name)
    saved = run_workflow(server.client, page)
    page.wait_for_function("(file) => driver.showsImage(file)", arg=saved[0].name)
    expect(find_messages(page, "from sigma").first).to_be_visible()
    page.screenshot(path=SCREENSHOT_DIRECTORY / f"{name}.png")
    assert call_driver(page, "listOverlappingNodes") == []
    images = [np.array(Image.open(path)) for path in saved]
    assert all(image.std() > 5 for image in images)
    if get_task_name(name) in CHECKS:
        CHECKS[get_task_name(name)](*images)


def test_workflow_reloaded_from_png_reproduces_image(server, page):
    open_reduced_template(page, "Combine pictures (Edit-2511)")
    run_workflow(server.client, page)
    (first,) = run_workflow(server.client, page)  # with a random seed now, and messages on the nodes
    call_driver(page, "clearWorkflow")
    page.locator("#comfy-file-input").set_input_files(first)
    page.wait_for_function("app.graph.nodes.some((node) => node.title === 'Picture 3')")
    server.client.request("/free", {"free_memory": True})
    (second,) = run_workflow(server.client, page)
    assert second != first
    assert np.array_equal(Image.open(second), Image.open(first))


def test_enlarge_template_runs_with_upscale_model_enabled(server, page):
    open_reduced_template(page, "Enlarge (Qwen-Image 2.1)")
    for kind in ("UpscaleModelLoader", "ImageUpscaleWithModel"):
        call_driver(page, "selectNode", kind)
        page.keyboard.press("Control+b")
    call_driver(page, "setWidgetValues", "ImageScaleBy", {"scale_by": 0.5})
    assert "ImageScaleBy(image=ImageUpscaleWithModel(" in "".join(call_driver(page, "describePrompt"))
    assert_example_upscaled(generate_pixels(server, page))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("Negative prompt (Z-Image-Turbo)", "PlumblineNegative"), ("Two characters (Z-Image-Turbo)", "PlumblineRegion")],
)
def test_attention_guidance_template_changes_image_without_warning(server, page, name, kind):
    open_reduced_template(page, name)
    call_driver(page, "setWidgetValues", "PlumblineSampler", {"control_after_generate": "fixed"})
    guided = generate_pixels(server, page)
    expect(find_messages(page, "64x64, RGB")).to_be_visible()
    expect(find_messages(page, "Warning")).to_have_count(0)
    call_driver(page, "selectNode", kind)
    page.keyboard.press("Control+b")
    assert not np.array_equal(generate_pixels(server, page), guided)


def create_cutout():
    """Return the example image with a transparent left third."""
    pixels = add_alpha(get_example_pixels())
    pixels[:, : EXAMPLE_SIZE[0] // 3, 3] = 0
    return pixels


@pytest.mark.parametrize("name", ["Edit (Qwen-Image 2.1)", "Edit (Edit-2511)"])
def test_edit_depends_on_alpha_and_not_on_transparent_pixels(server, page, name):
    blackened = create_cutout() * (create_cutout()[..., 3:] > 0)
    open_reduced_template(page, name)
    call_driver(page, "setWidgetValues", "PlumblineSampler", {"control_after_generate": "fixed"})

    def run_edit(pixels):
        call_driver(
            page, "setWidgetValues", "PlumblineLoadPhoto", {"image": server.upload_image(Image.fromarray(pixels))}
        )
        return generate_pixels(server, page)[..., :3]

    expected = run_edit(create_cutout())
    assert np.array_equal(run_edit(blackened), expected)
    assert not np.array_equal(run_edit(blackened[..., :3]), expected)


def paint_mask(server, page, file, width):
    """Paint one stroke on `file` with the default brush. Return Load Photo's widget values and the painted mask."""
    call_driver(page, "setWidgetValues", "PlumblineLoadPhoto", {"image": file})
    page.wait_for_function("(file) => driver.showsImage(file)", arg=file)
    call_driver(page, "selectNode", "PlumblineLoadPhoto")
    call_driver(page, "runCommand", "Comfy.MaskEditor.OpenMaskEditor")
    editor = page.get_by_test_id("mask-editor-root")
    expect(editor.locator("canvas").first).to_have_attribute("width", str(width))
    zone = editor.get_by_test_id("pointer-zone").bounding_box()
    x, y = zone["x"] + zone["width"] / 2, zone["y"] + zone["height"] / 3
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 60, y + 40, steps=3)
    page.mouse.up()
    page.get_by_role("dialog").get_by_role("button", name="Save").click()
    editor.wait_for(state="hidden")
    values = next(node for node in call_driver(page, "getPrompt").values() if "painted_on" in node["inputs"])["inputs"]
    copy = Image.open(server.client.base / "input" / values["image"].removesuffix(" [input]"))
    painted = np.array(copy)[..., 3] < 255
    assert 0 < painted.mean() < 0.3
    return {name: values[name] for name in ("image", "painted_on")}, painted


def test_rotated_photo_is_retouched_at_original_size_only_inside_mask(server, page):
    path, exif = server.client.base / "input" / "held.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray((255 * load_photo("coffee.png")).byte().numpy()).resize((1201, 803)).save(path, exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(path)))
    open_reduced_template(page, "Retouch by mask (Edit-2511)")
    values, painted = paint_mask(server, page, path.name, upright.shape[1])
    for model in ("Edit-2511", "Qwen-Image 2.1"):
        open_reduced_template(page, f"Retouch by mask ({model})")
        call_driver(page, "setWidgetValues", "PlumblineLoadPhoto", values)
        call_driver(page, "setWidgetValues", "PlumblineSavePhoto", {"format": "png"})
        differs = (generate_pixels(server, page)[..., :3] != upright).any(axis=-1)
        assert not differs[~painted].any() and differs[painted].mean() > 0.5


def test_cutout_keeps_alpha_and_changes_only_inside_mask(server, page):
    open_reduced_template(page, "Inpaint (Z-Image-Turbo)")
    values, painted = paint_mask(server, page, server.upload_image(Image.fromarray(create_cutout())), EXAMPLE_SIZE[0])
    for name in ("Inpaint (Z-Image-Turbo)", "Retouch by mask (Edit-2511)", "Retouch by words (Edit-2511)"):
        open_reduced_template(page, name)
        call_driver(page, "setWidgetValues", "PlumblineLoadPhoto", values)
        if get_task_name(name) == "Retouch by words":
            page.evaluate(
                "driver.connectNodes(driver.findNode('PlumblineLoadPhoto'),"
                " driver.findNode('PlumblineBlend'), 'mask', 1)"
            )
        retouched = generate_pixels(server, page)
        differs = (retouched != create_cutout()).any(axis=-1)
        assert np.array_equal(retouched[..., 3], create_cutout()[..., 3]), name
        assert not differs[~painted].any() and differs[painted].mean() > 0.5, name


def test_script_in_manual_generates_images(server, page, monkeypatch, capsys):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "scripts.md").read_text("utf-8"), re.DOTALL)
    small = '{"output_size": "custom", "output_size.width": 64, "output_size.height": 48}'
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("NO_PROXY", "*")
    script = script.replace("for seed", f'inputs["PlumblineEncode"] |= {small}\nfor seed')
    exec(script.replace("http://127.0.0.1:8188", server.client.url), {})
    names = re.findall(r"\S+\.png", capsys.readouterr().out)
    assert [Image.open(server.client.base / "output" / name).size for name in names] == [(64, 48)] * 4


def test_template_seeds_are_unique():
    inputs = [node["inputs"] for prompt in API_PROMPTS.values() for node in prompt.values()]
    seeds = [value for values in inputs for key, value in values.items() if key.endswith("seed")]
    assert len(set(seeds)) == len(seeds) >= len(API_PROMPTS)


@pytest.mark.parametrize("name", API_PROMPTS)
def test_template_model_links_form_one_chain_to_sampler(name):
    """A model patch then takes effect wherever it is inserted in the chain."""
    prompt = API_PROMPTS[name]
    consumers = {id_: node for id_, node in prompt.items() if "model" in node["inputs"]}
    consumers = {id_: node for id_, node in consumers.items() if node["class_type"] != "PlumblineScheduler"}
    (id_,) = (id_ for id_, node in consumers.items() if "Sampler" in node["class_type"])
    chain = set()
    while id_ in consumers:
        chain.add(id_)
        id_, _ = consumers[id_]["inputs"]["model"]
    assert chain == consumers.keys()


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_lists_model_downloads_and_randomizes_seeds(name):
    nodes, models = TEMPLATES[name]["nodes"], list_model_downloads(TEMPLATES[name])
    values = [value for node in nodes for value in node.get("widgets_values", [])]
    assert {value for value in values if str(value).endswith(".safetensors")} == {model["name"] for model in models}
    assert all(m["url"].startswith("https://huggingface.co/") and m["url"].endswith(m["name"]) for m in models)
    samplers = [node for node in nodes if node["type"] in ("PlumblineSampler", "SamplerCustom")]
    # The batch template has a fixed seed, so that a preview run predicts its result.
    seed = "fixed" if get_task_name(name) == "Retouch a folder" else "randomize"
    assert all(seed in node["widgets_values"] for node in samplers)
    assert ("Qwen Research License" in str(values)) == ("2.1" in name)
    assert (ROOT / "workflows" / f"{name}.jpg").exists()
