"""Download of an official pipeline from the Hugging Face Hub, into a hidden directory until all checksums pass."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..comfy_compat.progress import create_progress_callback
from ..utils.messages import log_info
from . import hub_client


def download_pipeline(hub_id: str, directory: Path) -> Path:
    if directory.exists() and any(directory.iterdir()):
        raise FileExistsError(f"{directory} exists, but is not a complete pipeline. Move it away, and queue again.")
    partial_directory = directory.with_name(f".{directory.name}.partial")
    status = _run_client(hub_id, partial_directory)
    if not status.get("whole"):
        raise OSError(
            f"Downloading {hub_id} stopped: {status.get('error', 'its process exited. See the console.')}\n"
            "The finished files are kept. Queue again to resume."
        )
    if directory.exists():
        directory.rmdir()
    log_info(f"Downloaded {hub_id}, {status['total'] / 1e9:.1f} GB.")
    return partial_directory.rename(directory)


def _run_client(hub_id: str, directory: Path) -> dict[str, Any]:
    """Download in a subprocess, because huggingface_hub cannot be canceled otherwise. Return its last status."""
    report_progress, status = create_progress_callback(), dict[str, Any]()
    command = [sys.executable, hub_client.__file__, hub_id, str(directory)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        try:
            for line in client.stdout or ():
                if line.startswith(b'{"'):  # other packages may print at interpreter startup
                    status = json.loads(line)
                    report_progress(status.get("done", 0), status.get("total", 0))
        finally:
            client.kill()
    return status
