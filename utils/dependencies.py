"""Lazy imports of diffusers and transformers. Other node packs share both, so old versions must work."""

import importlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

REQUIREMENTS = Path(__file__).resolve().parents[1] / "requirements.txt"

_REFERENCE_MIN_VERSIONS = {"transformers": (5, 0), "diffusers": (0, 41)}  # for Verify's reference pipelines


def import_from_diffusers(name: str) -> Any:
    try:
        return getattr(importlib.import_module("diffusers"), name)
    except (ImportError, AttributeError, RuntimeError) as error:  # its lazy importer raises all three
        raise ImportError(
            f"This node needs {name} from diffusers, which is missing or broken ({error}). "
            + _format_pip_hint(f'-r "{REQUIREMENTS}"')
        ) from error


def require_reference_versions(feature: str) -> None:
    """Raise ImportError unless the reference pipelines' minimum versions are installed. `feature` names the caller."""
    if any(_get_installed_version(name) < minimum for name, minimum in _REFERENCE_MIN_VERSIONS.items()):
        requirements = [f"{name}>={major}.{minor}" for name, (major, minor) in _REFERENCE_MIN_VERSIONS.items()]
        raise ImportError(
            f"{feature} needs {' and '.join(requirements)}. Check that your other node packs work with those. "
            + _format_pip_hint(" ".join(f'"{requirement}"' for requirement in requirements))
        )


def _get_installed_version(package: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _format_pip_hint(arguments: str) -> str:
    return f'Run this, then restart ComfyUI: "{sys.executable}" -m pip install {arguments}'
