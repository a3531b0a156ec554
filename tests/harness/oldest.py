"""The oldest supported library versions, in a directory to prepend to `sys.path`."""

import os
import subprocess
import sys

from environment import VENV

VERSIONS = {"transformers": "4.57.6", "diffusers": "0.36.0", "huggingface_hub": "0.36.2", "tokenizers": "0.22.2"}


def install_libraries():
    """Install `VERSIONS` on first use, and return their directory."""
    path = VENV / ("oldest-" + "-".join(VERSIONS.values()))
    if not path.exists():
        pins, staging = [f"{name}=={version}" for name, version in VERSIONS.items()], VENV / f"staging-{os.getpid()}"
        subprocess.run([sys.executable, "-m", "pip", "-q", "install", "--no-deps", "-t", staging, *pins], check=True)
        staging.rename(path)
    return path
