"""Run the `invite` and `join` commands, each in a subprocess that is restricted to loopback."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

import environment

from .waiting import wait_until

_LOOPBACK_ONLY = """
import os, runpy, sys
def audit(event, arguments):
    events = {"socket.connect": arguments[1:], "socket.bind": arguments[1:], "socket.getaddrinfo": [arguments]}
    address = events.get(event)
    if address and isinstance(address[0], tuple) and address[0][0] not in ("127.0.0.1", "::1"):
        print("Left loopback:", event, address, flush=True)
        os._exit(9)
sys.addaudithook(audit)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class CommandProcess:
    def __init__(self, base_directory, *arguments):
        """Start the command `arguments`. `base_directory` is the ComfyUI base directory of its node."""
        for directory in ("custom_nodes", "models"):
            (base_directory / directory).mkdir(parents=True, exist_ok=True)
        self.log = base_directory / f"{arguments[0]}-{time.monotonic_ns()}.log"
        main = [environment.ROOT / "__main__.py", "--comfyui", environment.COMFYUI]
        command = [sys.executable, "-c", _LOOPBACK_ONLY, *main, *arguments, "--base-directory", base_directory]
        with self.log.open("wb") as log:
            self.process = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text, times=1):
        def has_output():
            running = self.process.poll() is None
            assert running or self.output.count(text) >= times, self.output
            return self.output.count(text) >= times

        wait_until(has_output)
        return self

    @property
    def process_tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


def list_open_ports(*processes):
    """Return "ip:port" of every listening TCP socket and open UDP socket of `processes`."""
    sockets = (connection for process in processes for connection in process.net_connections("inet"))
    return {
        f"{connection.laddr.ip}:{connection.laddr.port}"
        for connection in sockets
        if connection.status in ("LISTEN", "NONE")
    }
