"""Drive ComfyUI's front end in headless Chromium."""

import shutil
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from environment import LATER_FRONT_END, ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SCREENSHOT_DIRECTORY = ROOT / "output" / "screenshots"
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
# The current ComfyUI pins the later front end, so there both releases are the same.
HAS_OLDER_FRONT_END = not LATER_FRONT_END.name.endswith(f"=={version('comfyui-frontend-package')}")
FRONT_END_RELEASES = ["pinned", "later"] if HAS_OLDER_FRONT_END else ["later"]

expect.set_options(timeout=30_000)


@contextmanager
def open_front_end(client, release):
    """Yield a page on the classic canvas, with canvas.js as `window.driver`.

    `release` is "later", the front end of a recent ComfyUI, or "pinned", that of the ComfyUI under test.
    On exit, assert that the pack's scripts threw no error and that no deprecated route was called.
    """
    settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.ColorPalette": "dark"}
    settings |= {"Comfy.VueNodes.Enabled": False, "Comfy.RightSidePanel.IsOpen": False, "Comfy.Workflow.Persist": False}
    settings |= {"Comfy.OnboardingCoachmarks.Seen": ["appMode", "firstRun"]}  # a tour is a modal dialog
    client.request("/settings", settings | {"Comfy.Window.UnloadConfirmation": False})
    with sync_playwright() as playwright:
        # DNS resolution is disabled, so the page can reach only this server.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(viewport={"width": 1800, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        error_stacks = []
        page.on("pageerror", lambda error: error_stacks.append(error.stack or ""))
        if release == "later" and HAS_OLDER_FRONT_END:
            # Chromium treats a page served by Playwright as remote, so its WebSocket needs this permission.
            page.context.grant_permissions(["local-network-access"], origin=client.url)
            page.route(lambda url: _get_later_file(url).is_file(), _serve_later_file)
        page.add_init_script(path=Path(__file__).with_name("canvas.js"))
        page.goto(client.url)
        wait_until_ready(page)
        yield page
        browser.close()
    assert not [stack for stack in error_stacks if "comfyui-plumbline" in "".join(stack.splitlines()[:2])]
    assert "DEPRECATION WARNING" not in client.log.read_text(errors="replace")


def wait_until_ready(page):
    page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow && app.api.clientId", polling=200)
    page.get_by_role("button", name="Templates").first.wait_for()


def _get_later_file(url):
    return LATER_FRONT_END / "comfyui_frontend_package" / "static" / (urlsplit(url).path[1:] or "index.html")


def _serve_later_file(route):
    route.fulfill(path=_get_later_file(route.request.url))


def call_driver(page, function, *arguments):
    """Call the function of canvas.js named `function` with `arguments`, and return its result."""
    return page.evaluate("([name, args]) => driver[name](...args)", [function, arguments])


def click_tab(page, name):
    page.locator(".workflow-label:visible").get_by_text(name, exact=True).click()
    page.wait_for_function("(name) => driver.getActiveTab().filename === name", arg=name)
    call_driver(page, "waitForFrames")


def click_canvas(page):
    """Click an empty point at the bottom of the canvas."""
    page.mouse.click(page.viewport_size["width"] / 2, page.viewport_size["height"] - 8)
    page.wait_for_timeout(300)  # otherwise the next click would count as a double click


def queue_prompt(page):
    """Click Run and return the prompt id."""
    with page.expect_response(
        lambda response: response.url.endswith("/prompt") and response.request.method == "POST"
    ) as response:
        page.get_by_test_id("queue-button").click()
    assert response.value.ok, response.value.text()
    return response.value.json()["prompt_id"]


def run_workflow(client, page):
    """Click Run, wait for the prompt to finish, and return the paths of the saved images."""
    outputs = client.wait_for_prompt(queue_prompt(page)).values()
    images = [image for output in outputs for image in output.get("images", []) if image["type"] == "output"]
    return [client.base / "output" / image["subfolder"] / image["filename"] for image in images]


def find_messages(page, text):
    """Return a locator for the visible node messages that contain `text`."""
    return page.locator(".plumbline-messages > div:visible", has_text=text)
