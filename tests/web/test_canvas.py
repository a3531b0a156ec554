"""Canvas interactions in a recent front end, with its classic and Vue renderers, and in the pinned front end."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from comfy_server import PromptError
from comfyui_plumbline.sampling.schedule import MAX_STEPS
from environment import ROOT
from harness.browser import (
    HAS_OLDER_FRONT_END,
    SCREENSHOT_DIRECTORY,
    call_driver,
    click_canvas,
    click_tab,
    find_messages,
    open_front_end,
    queue_prompt,
    run_workflow,
    wait_until_ready,
)
from harness.templates import (
    FAST_WIDGET_VALUES,
    TEMPLATES,
    assert_same_prompt,
    get_task_name,
    install_stub_files,
    open_reduced_template,
    read_workflows,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
TURBO, EDIT = "Text to image (Z-Image-Turbo)", "Edit (Edit-2511)"
SETUPS = ["later-classic", "later-vue", *(["pinned-classic"] if HAS_OLDER_FRONT_END else [])]
EDITS = ["paste", "duplicate", "groupAll", "unpack"]
ENCODE_EDITS = ["paste", "duplicate", "groupEncode", "unpack", "groupAllButEncode", "unpack", "reopen"]
LINK_CASES = [
    {"linked": ["mask", "prompt", "negative_prompt"]},
    {"linked": ["init_image", "mask", "prompt", "output_size.height", "batch_size"], "size": "custom"},
    {"linked": ["mask", "negative_prompt"], "size": "custom"},
]
UNUSED_NEGATIVE_WARNING = "The negative prompt is unused"
NO_IMAGE_ERROR = "no image is connected"


def parametrize_setups(setups):
    return pytest.mark.parametrize("setup", setups, indirect=True)


# pytest groups the cases by setup, since these lists share a prefix.
on_all_setups = parametrize_setups(SETUPS)
on_both_canvases = parametrize_setups(SETUPS[:2])
on_first_setup = parametrize_setups(SETUPS[:1])


@pytest.fixture(scope="module")
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def browser_page(server, setup):
    release, canvas = setup.split("-")
    install_stub_files(server)
    with open_front_end(server.client, release) as page:
        call_driver(page, "setSetting", "Comfy.VueNodes.Enabled", canvas == "vue")
        yield page


@pytest.fixture
def page(browser_page):
    call_driver(browser_page, "clearWorkflow")
    return browser_page


@pytest.fixture
def select_cases(setup):
    """A function that selects half of the cases. The two renderers split them, and the pinned front end repeats one."""
    return lambda cases: list(cases)[SETUPS.index(setup) % 2 :: 2]


@pytest.fixture
def warning_page(server, page):
    """A page whose template has run, with a warning on its sampler."""
    open_reduced_template(page, TURBO)
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"negative_prompt": "blur"})
    run_workflow(server.client, page)
    expect(find_messages(page, UNUSED_NEGATIVE_WARNING)).to_be_visible()
    expect(find_messages(page, "64x64, RGB")).to_be_visible()
    return page


@pytest.fixture
def small_page(page):
    """A small viewport for tests that read only the prompt, since rendering dominates the time of an edit."""
    size = page.viewport_size
    page.set_viewport_size({"width": 800, "height": 200})
    yield page
    page.set_viewport_size(size)


def assert_edits_change_nothing(page, edits, case):
    before = call_driver(page, "describePrompt")
    for edit in edits:
        assert call_driver(page, "describePromptAfter", edit) == before, f"{edit} changed {case}"


@on_all_setups
def test_template_prompt_is_unchanged_by_copying_and_grouping(small_page, select_cases):
    for name in select_cases({get_task_name(name): name for name in TEMPLATES}.values()):
        call_driver(small_page, "openWorkflow", TEMPLATES[name])
        assert_edits_change_nothing(small_page, EDITS, name)


@on_all_setups
def test_encode_links_are_unchanged_by_copying_and_grouping(small_page, select_cases):
    for references in select_cases(range(11)):
        case = {"references": references} | LINK_CASES[references % len(LINK_CASES)]
        call_driver(small_page, "buildEncodeGraph", case)
        assert "".join(call_driver(small_page, "describePrompt")).count("images.image") == references
        assert_edits_change_nothing(small_page, ENCODE_EDITS, case)


@on_all_setups
@pytest.mark.parametrize(("version", "count"), [("0.1.1", 14), ("0.2.0", 22), ("0.3.0", 26)])
def test_released_templates_queue_the_same_links_and_values(server, small_page, select_cases, version, count):
    workflows = read_workflows(FIXTURE_DIRECTORY / version)
    prompts = read_workflows(FIXTURE_DIRECTORY / version / "api")
    assert len(workflows) == count
    for name in select_cases(workflows):
        call_driver(small_page, "openWorkflow", workflows[name])
        assert_same_prompt(server, call_driver(small_page, "getPrompt"), prompts[name])


@on_all_setups
def test_ctrl_c_and_ctrl_v_copy_a_node_of_an_old_template(page):
    call_driver(page, "openWorkflow", read_workflows(FIXTURE_DIRECTORY / "0.1.1")["Z-Image"])
    call_driver(page, "selectNode", "PlumblineEncode")
    page.keyboard.press("Control+c")
    page.keyboard.press("Control+v")
    page.wait_for_function("app.graph.findNodesByType('PlumblineEncode').length === 2", timeout=30_000)


@on_all_setups
def test_messages_have_contrast_in_both_themes_and_warnings_are_distinct(server, warning_page, setup):
    for theme in ("light", "dark"):
        call_driver(warning_page, "setSetting", "Comfy.ColorPalette", theme)
        plain, warning = (
            find_messages(warning_page, text).evaluate("(line) => driver.measureStyle(line)")
            for text in ("CFG off", UNUSED_NEGATIVE_WARNING)
        )
        warning_page.screenshot(path=SCREENSHOT_DIRECTORY / f"messages-{setup}-{theme}.png")
        assert all(style["contrast"] >= 7 and style["size"] >= 1 for style in (plain, warning))  # 7 is WCAG's AAA
        assert plain["background"] != warning["background"]

    assert re.search(
        rf"\[WARNING\].* Plumbline: Warning: {UNUSED_NEGATIVE_WARNING}", server.client.log.read_text(errors="replace")
    )
    assert call_driver(warning_page, "listOverlappingNodes") == []
    assert "plumbline-messages" not in warning_page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")
    call_driver(warning_page, "selectNode", "PlumblineSampler")
    call_driver(warning_page, "setSetting", "Comfy.RightSidePanel.IsOpen", True)
    expect(warning_page.get_by_test_id("properties-panel")).to_contain_text("true_cfg_scale")
    expect(warning_page.get_by_test_id("properties-panel")).not_to_contain_text("plumbline-messages")
    call_driver(warning_page, "setSetting", "Comfy.RightSidePanel.IsOpen", False)


def run_in_background_tab(page, leave_tab):
    """Click Run, call `leave_tab` before the server receives the prompt, and wait for it to finish."""
    pending_routes = []
    page.route("**/api/prompt", lambda route: pending_routes.append(route), times=1)
    with page.expect_request("**/api/prompt"):
        page.get_by_test_id("queue-button").click()
    leave_tab()
    page.evaluate("() => { window.finished = driver.waitForEvent('execution_success') }")
    pending_routes[0].continue_()
    page.evaluate("finished.then(driver.waitForFrames)")


@on_all_setups
def test_tab_shows_messages_of_run_that_finished_in_background(warning_page):
    original_tab = warning_page.evaluate("driver.getActiveTab().filename")
    other_tab = call_driver(warning_page, "openInNewTab", TEMPLATES[TURBO])  # whose nodes have the same ids
    click_tab(warning_page, original_tab)
    expect(find_messages(warning_page, UNUSED_NEGATIVE_WARNING)).to_be_visible()
    call_driver(warning_page, "setWidgetValues", "PlumblineEncode", {"negative_prompt": "", "output_size.width": 80})
    # A new seed would redraw the tab.
    call_driver(warning_page, "setWidgetValues", "PlumblineSampler", {"control_after_generate": "fixed"})
    click_canvas(warning_page)
    run_in_background_tab(warning_page, lambda: click_tab(warning_page, other_tab))
    expect(find_messages(warning_page, "")).to_have_count(0)

    click_tab(warning_page, original_tab)
    expect(find_messages(warning_page, "80x64, RGB")).to_be_visible()
    expect(find_messages(warning_page, UNUSED_NEGATIVE_WARNING)).to_have_count(0)


def reload_page(page, while_disconnected=lambda: None):
    """Reload `page` once its tabs are stored, and call `while_disconnected` while it receives no events."""
    url, tab = page.url, page.evaluate("driver.getActiveTab().filename")
    click_canvas(page)
    page.wait_for_timeout(700)  # the front end stores its tabs half a second after the last change
    page.goto(url.split("#")[0] + "api/system_stats")
    while_disconnected()
    page.goto(url.split("#")[0])
    wait_until_ready(page)
    page.wait_for_function("(name) => driver.getActiveTab().filename === name", arg=tab)


@pytest.fixture
def restoring_page(page):
    """A page that restores its tabs after a reload."""
    call_driver(page, "setSetting", "Comfy.Workflow.Persist", True)
    call_driver(page, "clearWorkflow")
    yield page
    call_driver(page, "setSetting", "Comfy.Workflow.Persist", False)


@on_both_canvases
def test_messages_reach_their_tab_after_reload_including_runs_finished_while_disconnected(server, restoring_page):
    page, client = restoring_page, server.client
    first_tab = open_reduced_template(page, TURBO)
    call_driver(page, "setWidgetValues", "PlumblineSampler", {"steps": MAX_STEPS})
    first = queue_prompt(page)
    call_driver(page, "setWidgetValues", "PlumblineSampler", {"steps": 2})
    second = queue_prompt(page)
    second_tab = call_driver(page, "openInNewTab", TEMPLATES[TURBO])
    call_driver(page, "reduceWorkload", FAST_WIDGET_VALUES | {"steps": MAX_STEPS})
    third = queue_prompt(page)
    call_driver(page, "setWidgetValues", "PlumblineSampler", {"steps": 3})
    fourth = queue_prompt(page)
    call_driver(page, "openInNewTab", TEMPLATES[TURBO])
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"prompt": "never run"})

    def interrupt_and_wait(long_prompt_id, next_prompt_id):
        client.request("/interrupt", {"prompt_id": long_prompt_id})
        client.wait_for_prompt(next_prompt_id)

    try:
        reload_page(page, while_disconnected=lambda: interrupt_and_wait(first, second))
        page.evaluate("() => { window.finished = driver.waitForEvent('execution_success') }")
        interrupt_and_wait(third, fourth)
    finally:
        client.request("/queue", {"clear": True})
        client.request("/interrupt", {})
    page.evaluate("finished.then(driver.waitForFrames)")
    expect(find_messages(page, "")).to_have_count(0)
    for tab, steps in (first_tab, 2), (second_tab, 3):
        click_tab(page, tab)
        expect(find_messages(page, "from sigma")).to_contain_text(f" {steps} steps")


@on_all_setups
def test_messages_do_not_clear_redo_history(server, page):
    def get_prompt_text():
        return page.evaluate("driver.findWidget(driver.findNode('PlumblineEncode'), 'prompt').value")

    def press_keys(keys):
        before = page.evaluate("driver.getActiveTab().changeTracker.undoQueue.length")
        page.keyboard.press(keys)
        settled = """(length) => {
            const { changeTracker } = driver.getActiveTab();
            return changeTracker.undoQueue.length !== length && !changeTracker._restoringState;
        }"""
        page.wait_for_function(settled, arg=before, timeout=10_000)
        call_driver(page, "waitForFrames")

    open_reduced_template(page, TURBO)
    click_canvas(page)
    page.locator("textarea:visible").nth(-2).fill("An hour's work")
    click_canvas(page)
    run_workflow(server.client, page)
    expect(find_messages(page, "64x64, RGB")).to_be_visible()
    click_canvas(page)
    undo_count = 0
    while get_prompt_text() == "An hour's work":
        press_keys("Control+z")
        undo_count += 1
    expect(find_messages(page, "64x64, RGB")).to_be_visible()
    call_driver(page, "waitForFrames")
    click_canvas(page)
    for _ in range(undo_count):
        press_keys("Control+Shift+z")
    assert get_prompt_text() == "An hour's work"


@on_all_setups
def test_messages_do_not_change_serialized_node_size(warning_page):
    def get_heights():
        return call_driver(warning_page, "getHeights", "PlumblineDecode")

    (saved_height,) = (node["size"][1] for node in TEMPLATES[TURBO]["nodes"] if node["type"] == "PlumblineDecode")
    assert get_heights()["serialized"] == saved_height < get_heights()["displayed"]
    call_driver(warning_page, "selectNode", "PlumblineDecode")
    warning_page.keyboard.press("Control+b")
    expect(find_messages(warning_page, "64x64, RGB")).to_have_count(0)
    assert get_heights() == {"serialized": saved_height, "displayed": saved_height}
    warning_page.keyboard.press("Control+b")
    expect(find_messages(warning_page, "64x64, RGB")).to_be_visible()
    warning_page.evaluate("driver.findNode('PlumblineDecode').setSize([300, 400])")
    assert get_heights() == {"serialized": 400, "displayed": 400}


@on_all_setups
def test_message_shows_during_execution_and_clears_on_interrupt_error_or_bypass(server, warning_page):
    call_driver(warning_page, "setWidgetValues", "PlumblineSampler", {"steps": MAX_STEPS})
    long_prompt_id = queue_prompt(warning_page)
    try:
        expect(find_messages(warning_page, f"{MAX_STEPS} steps from")).to_be_visible()
    finally:
        server.client.request("/interrupt", {})
    with pytest.raises(PromptError, match="interrupted"):
        server.client.wait_for_prompt(long_prompt_id)
    expect(find_messages(warning_page, UNUSED_NEGATIVE_WARNING)).to_have_count(0)

    expect(find_messages(warning_page, "z-image-turbo, 64x64")).to_be_visible()
    call_driver(warning_page, "setWidgetValues", "PlumblineEncode", {"output_size": "same_as_image"})
    with pytest.raises(PromptError, match=NO_IMAGE_ERROR):
        run_workflow(server.client, warning_page)
    expect(find_messages(warning_page, "z-image-turbo, 64x64")).to_have_count(0)

    expect(find_messages(warning_page, "text in")).to_be_visible()
    warning_page.keyboard.press("Escape")
    call_driver(warning_page, "selectNode", "PlumblineLoadFiles")
    warning_page.keyboard.press("Control+b")
    expect(find_messages(warning_page, "text in")).to_have_count(0)


@on_all_setups
def test_error_stays_on_node_until_next_execution(server, page):
    open_reduced_template(page, TURBO)
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"output_size": "same_as_image"})
    with pytest.raises(PromptError, match=NO_IMAGE_ERROR):
        run_workflow(server.client, page)
    expect(find_messages(page, NO_IMAGE_ERROR)).to_be_visible()
    assert NO_IMAGE_ERROR in call_driver(page, "getPanelText", "PlumblineEncode")
    assert find_messages(page, NO_IMAGE_ERROR).evaluate("(line) => driver.measureStyle(line)")["contrast"] >= 7

    page.keyboard.press("Escape")
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"output_size": "custom"})
    call_driver(page, "reduceWorkload", FAST_WIDGET_VALUES)
    page.evaluate("driver.findNode('PlumblineDecode').disconnectInput(1)")
    page.get_by_test_id("queue-button").click()
    expect(find_messages(page, "Required input is missing: vae")).to_be_visible()  # rejected by validation

    page.keyboard.press("Escape")
    page.evaluate(
        "driver.connectNodes(driver.findNode('PlumblineLoadFiles'), driver.findNode('PlumblineDecode'), 'vae', 2)"
    )
    run_workflow(server.client, page)
    expect(find_messages(page, "Error")).to_have_count(0)


@on_both_canvases
def test_subgraph_node_shows_only_inner_warnings_and_errors(server, page):
    open_reduced_template(page, TURBO)
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"negative_prompt": "blur"})
    call_driver(page, "describePromptAfter", "groupSampler")
    run_workflow(server.client, page)
    expect(find_messages(page, "Warning in Sampler")).to_contain_text(UNUSED_NEGATIVE_WARNING)
    expect(find_messages(page, "from sigma")).to_have_count(0)
    assert "plumbline-messages" not in page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")

    call_driver(page, "setWidgetValues", "PlumblineEncode", {"output_size": "same_as_image"})
    call_driver(page, "describePromptAfter", "groupAll")
    with pytest.raises(PromptError, match=NO_IMAGE_ERROR):
        run_workflow(server.client, page)
    expect(find_messages(page, "Error in Encode")).to_contain_text(NO_IMAGE_ERROR)
    page.keyboard.press("Escape")


@on_all_setups
def test_messages_show_on_builtin_sampler_and_inside_subgraph(server, page):
    open_reduced_template(page, EDIT)
    call_driver(page, "useBuiltinSampler")
    call_driver(page, "describePromptAfter", "groupEncode")
    run_workflow(server.client, page)
    expect(find_messages(page, "encoded again for 96x96")).to_be_visible()
    expect(find_messages(page, "Picture 1")).to_have_count(0)
    call_driver(page, "enterSubgraph")
    expect(find_messages(page, "Picture 1")).to_be_visible()


@on_first_setup
def test_pack_error_shows_on_builtin_sampler_that_raised_it(server, page):
    open_reduced_template(page, TURBO)
    call_driver(page, "useBuiltinSampler")
    call_driver(page, "addUnsupportedPatch")
    with pytest.raises(PromptError, match="KSampler"):
        run_workflow(server.client, page)
    expect(find_messages(page, "Error")).to_contain_text("use Plumbline Negative")
    assert "Error" in call_driver(page, "getPanelText", "KSampler")
    page.keyboard.press("Escape")


@on_first_setup
def test_verify_report_is_escaped_copyable_and_restored_after_reload(restoring_page):
    page, report = restoring_page, "All passed.\n<b>bold</b>" + "\nok" * 15
    call_driver(page, "addNodeAndWait", "PlumblineVerify")
    page.route("**/api/prompt", lambda route: route.fulfill(json={"prompt_id": "report", "number": 0}), times=1)
    # A real Verify run takes minutes.
    call_driver(page, "dispatchExecuted", queue_prompt(page), "PlumblineVerify", {"text": [report]})
    expect(find_messages(page, "bold")).to_have_text("<b>bold</b>")
    page.wait_for_function("driver.getHeights('PlumblineVerify').displayed > 17 * 18", timeout=30_000)

    reload_page(page)
    page.context.grant_permissions(["clipboard-read", "clipboard-write", "local-network-access"], origin=page.url)
    page.locator(".plumbline-copy").click()
    expect(page.locator(".plumbline-copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == report


@on_all_setups
def test_bypassed_blend_passes_edit_through_and_keeps_input_types(page):
    call_driver(page, "openWorkflow", TEMPLATES["Retouch by words (Edit-2511)"])
    call_driver(page, "selectNode", "PlumblineBlend")
    page.keyboard.press("Control+b")
    page.wait_for_function("driver.findNode('PlumblineBlend').mode !== LiteGraph.ALWAYS")
    queued = page.evaluate("app.graphToPrompt()")
    (saver,) = (node for node in queued["output"].values() if node["class_type"] == "PlumblineSavePhoto")
    assert queued["output"][saver["inputs"]["images"][0]]["class_type"] == "PlumblineDecode"
    (blend,) = (node for node in queued["workflow"]["nodes"] if node["type"] == "PlumblineBlend")
    assert blend["inputs"][0]["type"] == page.evaluate("driver.findNode('PlumblineBlend').inputs[0].type") == "IMAGE"

    # With Decode bypassed too, Blend passes the photo through.
    page.evaluate("driver.findNode('PlumblineDecode').mode = driver.findNode('PlumblineBlend').mode")
    nodes = page.evaluate("app.graphToPrompt()")["output"]
    (saver,) = (node for node in nodes.values() if node["class_type"] == "PlumblineSavePhoto")
    assert nodes[saver["inputs"]["images"][0]]["class_type"] == "PlumblineLoadPhoto"


@on_all_setups
def test_new_encode_node_fits_multiline_prompt_and_preserves_braces(page):
    call_driver(page, "addNodeAndWait", "PlumblineEncode")
    call_driver(page, "setWidgetValues", "PlumblineEncode", {"output_size": "custom"})
    box = page.locator("textarea:visible").first
    box.fill("{a|b} /* c */" + "\nline" * 4)
    assert box.evaluate("(box) => box.scrollHeight <= box.clientHeight")
    assert "{a|b} /* c */" in str(call_driver(page, "getPrompt"))


@on_all_setups
def test_new_load_files_node_does_not_truncate_labels_or_long_file_names(page):
    name = "qwen_image_edit_2511_fp8mixed.safetensors"
    call_driver(page, "addNodeAndWait", "PlumblineLoadFiles", {"model_name": name})
    assert {"model_name", "clip_name", name} <= set(call_driver(page, "listUntruncatedTexts"))


@on_all_setups
def test_search_queries_in_the_manual_list_their_node_first(page):
    manual = (ROOT / "docs" / "first-image.md").read_text("utf-8")
    expected_names = dict(re.findall(r"\| `(plumbline [a-z ]+)` \| (.+?) \|", manual))
    assert {"Sampler (Plumbline)", "Load LoRA (Plumbline)"} <= set(expected_names.values())
    call_driver(page, "runCommand", "Workspace.SearchBox.Toggle")
    try:
        for query, name in expected_names.items():
            page.get_by_role("dialog").locator("input[role=combobox]").fill(query)
            expect(page.get_by_test_id("result-item").first).to_contain_text(name)
    finally:
        page.keyboard.press("Escape")


@parametrize_setups(SETUPS[-1:])
@pytest.mark.skipif(not HAS_OLDER_FRONT_END, reason="this front end has no hook for ranking search results")
def test_older_front_end_ranks_our_nodes_among_the_first_five(page):
    expected_names = {"Encode": "Encode", "Sampler": "Sampler", "lora": "Load LoRA", "controlnet": "ControlNet"}
    call_driver(page, "runCommand", "Workspace.SearchBox.Toggle")
    try:
        for query, name in expected_names.items():
            page.get_by_role("dialog").locator("input[role=combobox]").fill(query)
            first_five = page.locator("[data-testid=result-item]:nth-child(-n+5)")
            expect(first_five.filter(has_text=f"{name} (Plumbline)")).to_have_count(1)
    finally:
        page.keyboard.press("Escape")


@on_first_setup
def test_every_help_page_fits_the_info_panel(page):
    call_driver(page, "setSetting", "Comfy.RightSidePanel.IsOpen", True)
    panel, overflowing = page.get_by_test_id("properties-panel"), {}
    for path in sorted((ROOT / "web" / "docs").glob("*.md")):
        call_driver(page, "addNodeAndWait", path.stem)
        call_driver(page, "selectNode", path.stem)
        panel.get_by_text("Info", exact=True).click()
        content = panel.locator(".node-help-content")
        expect(content).to_contain_text(re.search(r"\w[\w ]+", path.read_text("utf-8"))[0])  # the page's first words
        content.evaluate("(shown) => (shown.style.width = '253px')")  # as in the narrowest panel
        if parts := content.evaluate("(shown) => driver.listOverflowingTexts(shown)"):
            overflowing[path.name] = parts[0][:80]
    call_driver(page, "setSetting", "Comfy.RightSidePanel.IsOpen", False)
    assert overflowing == {}
