"""A ComfyUI server process on loopback, and a client that times prompts. Importable without ComfyUI."""

import asyncio
import shutil
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp

Prompt = dict[str, dict[str, Any]]  # ComfyUI's API format, by node id

_PACK_DIRECTORY = Path(__file__).parents[1]
_INSTALL_IGNORE_PATTERNS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "tests", "build", "dist", "output")
_POLL_SECONDS = 0.03

_Server = TypeVar("_Server", bound="ServerProcess")


class PromptTiming(NamedTuple):
    seconds: float
    node_seconds: Counter[str]  # by node id; cached nodes are absent


@dataclass
class Client:
    url: str

    def run_prompt(self, prompt: Prompt) -> PromptTiming:
        return asyncio.run(self._run_prompt(prompt))

    def free_memory(self) -> None:
        """Unload all models and drop all cached outputs, as a restart would."""
        asyncio.run(self._post("/api/free", {"unload_models": True, "free_memory": True}))

    async def _post(self, route: str, body: object) -> None:
        async with aiohttp.request("POST", self.url + route, json=body) as response:
            if not response.ok:
                raise RuntimeError(f"ComfyUI rejected {route}: {await response.text()}")

    async def _run_prompt(self, prompt: Prompt) -> PromptTiming:
        client_id, node_seconds = uuid.uuid4().hex, Counter[str]()
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{self.url}/ws?clientId={client_id}") as socket,
        ):
            await self._post("/api/prompt", {"prompt": prompt, "client_id": client_id})
            node, node_start, prompt_start = None, 0.0, 0
            async for message in socket:
                if message.type != aiohttp.WSMsgType.TEXT:
                    continue
                now, event, data = time.perf_counter(), *map(message.json().get, ("type", "data"))
                if event == "execution_start":
                    prompt_start = data["timestamp"]
                elif event in ("execution_error", "execution_interrupted"):
                    raise RuntimeError(f"{data['node_type']}: {data.get('exception_message', 'interrupted')}")
                elif event in ("executing", "execution_success"):
                    node_seconds.update({node: now - node_start} if node else {})
                    node, node_start = data.get("node"), now
                if event == "execution_success":
                    return PromptTiming((data["timestamp"] - prompt_start) / 1000, node_seconds)
        raise RuntimeError("ComfyUI exited while it ran a prompt.")


def install_pack(base_directory: Path) -> None:
    shutil.copytree(
        _PACK_DIRECTORY, base_directory / "custom_nodes" / "comfyui-plumbline", ignore=_INSTALL_IGNORE_PATTERNS
    )


def get_free_address() -> tuple[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


class ServerProcess:
    """Starts on construction. Entering the context waits until it listens, and leaving the context kills it."""

    _LOG_TAIL_LENGTH = 300  # characters; a report truncates longer errors

    def __init__(
        self,
        comfyui_directory: Path,
        base_directory: Path,
        flags: Sequence[str] = (),
        python: Path | str = sys.executable,
        **popen_options: Any,
    ) -> None:
        """`base_directory` holds the server's models, custom nodes, input and output. `flags` go to ComfyUI."""
        host, port = self._address = get_free_address()
        self.base, self.log, self.url = base_directory, base_directory / "comfyui.log", f"http://{host}:{port}"
        for name in ("custom_nodes", "input", "output", "user"):
            (base_directory / name).mkdir(parents=True, exist_ok=True)
        command = [python, comfyui_directory / "main.py", *flags, "--listen", host, "--port", port]
        command += ["--base-directory", base_directory, "--database-url", "sqlite:///:memory:", "--disable-auto-launch"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **popen_options)

    def __enter__(self: _Server) -> _Server:
        try:
            while not self._is_listening():
                self._sleep_or_raise("did not start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0

    def _sleep_or_raise(self, failure: str) -> None:
        """Sleep for one polling interval. If the process has exited, raise with `failure` and the end of its log."""
        if self.process.poll() is not None:
            raise RuntimeError(f"ComfyUI {failure}: {self.log.read_text(errors='replace')[-self._LOG_TAIL_LENGTH :]}")
        time.sleep(_POLL_SECONDS)
