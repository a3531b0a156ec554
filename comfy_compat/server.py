"""ComfyUI's server: image directories, routes, node messages and prompt completion."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths
from aiohttp import web
from comfy.cli_args import args
from comfy_execution.utils import get_executing_context
from server import PromptServer

_POLL_SECONDS = 0.1


def get_image_directories() -> list[Path]:
    """Return the input, output and temp directories."""
    return [
        Path(folder_paths.get_directory_by_type(directory_type)).absolute()
        for directory_type in ("input", "output", "temp")
    ]


def add_get_route(path: str, handler: Callable[[web.Request], web.StreamResponse]) -> None:
    """Register `handler` for GET `path`. It runs in a thread, and its ValueError or OSError becomes an HTTP 400."""

    @PromptServer.instance.routes.get(path)
    async def handle_request(request: web.Request) -> web.StreamResponse:
        try:
            return await asyncio.to_thread(handler, request)
        except (ValueError, OSError) as error:
            return web.Response(status=400, text=str(error))


def get_workflow_metadata(hidden: Any) -> dict[str, str]:
    """Return the PNG metadata that Save Image would write, from a node's `hidden` inputs."""
    metadata = {} if args.disable_metadata else {"prompt": hidden.prompt, **(hidden.extra_pnginfo or {})}
    return {key: json.dumps(value) for key, value in metadata.items()}


def call_after_prompt(callback: Callable[[], None]) -> None:
    """Call `callback` when the executing prompt finishes, fails or is canceled. ComfyUI has no hook, so this polls."""
    server, prompt_id = PromptServer.instance, get_executing_context().prompt_id

    def poll_queue() -> None:
        if any(item[1] == prompt_id for item in list(server.prompt_queue.currently_running.values())):
            server.loop.call_later(_POLL_SECONDS, poll_queue)
        else:
            callback()

    server.loop.call_soon_threadsafe(poll_queue)


def show_node_message(line: str) -> None:
    """Send `line` to the frontend now. ComfyUI's progress text has no prompt id, so it can reach the wrong tab."""
    if (context := get_executing_context()) and (client_id := PromptServer.instance.client_id):
        payload = {"prompt_id": context.prompt_id, "node": context.node_id, "line": line}
        PromptServer.instance.send_sync("plumbline.notice", payload, client_id)
