"""A real ComfyUI on loopback, with the pack installed, and a client for its HTTP API."""

import json
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfyui_plumbline.verify.server import ServerProcess, get_free_address, install_pack
from environment import COMFYUI

__all__ = ["Json", "PromptError", "Server", "get_free_endpoint", "install_pack"]

Json = dict[str, Any]

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PromptError(Exception):
    """ComfyUI refused a prompt, or a node failed."""


def get_free_endpoint() -> str:
    return "{}:{}".format(*get_free_address())


def _get_offline_flag() -> str:
    """Return the flag that blocks network access. ComfyUI 0.30 has only the name that later releases deprecate."""
    has_offline_flag = '"--offline"' in (COMFYUI / "comfy" / "cli_args.py").read_text(encoding="utf-8")
    return "--offline" if has_offline_flag else "--disable-api-nodes"


class Server(ServerProcess):
    _LOG_TAIL_LENGTH = 3000

    def __init__(
        self,
        base_directory: Path,
        flags: Sequence[str] = (),
        python: Path | str = sys.executable,
        env: dict[str, str] | None = None,
    ) -> None:
        super().__init__(COMFYUI, base_directory, [_get_offline_flag(), *flags], python, cwd=base_directory, env=env)

    def request(self, path: str, body: Json | None = None) -> Any:
        """Call the route `path` under /api, with POST if there is a `body`, and return its JSON reply."""
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(f"{self.url}/api{path}", data) as response:
            return json.loads(response.read() or "null")

    def queue_prompt(self, prompt: Json) -> str:
        try:
            return self.request("/prompt", {"prompt": prompt, "client_id": "plumbline"})["prompt_id"]
        except urllib.error.HTTPError as error:
            raise PromptError(error.read().decode()) from None

    def wait_for_prompt(self, prompt_id: str) -> Json:
        """Wait for `prompt_id` to finish, and return each node's UI output by node id."""
        while not (history := self.request(f"/history/{prompt_id}")):
            self._sleep_or_raise("exited")
        for event, details in history[prompt_id]["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                raise PromptError(f"{details['node_type']}: {details.get('exception_message', 'interrupted')}")
        return history[prompt_id]["outputs"]

    def run(self, prompt: Json) -> Json:
        return self.wait_for_prompt(self.queue_prompt(prompt))
