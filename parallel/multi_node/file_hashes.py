"""Content digests of model files, whose paths differ between nodes, and of this package's source."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...loading.model_files import get_search_paths
from ...utils.files import FileSignature
from ...utils.json_config import read_json
from ..workers.transfer import get_file_signatures, list_weight_files

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]
_MODEL_CATEGORIES = ("diffusion_models", "checkpoints", "diffusers", "controlnet", "model_patches")
_READ_BYTES = 1 << 22


class FileDigest(NamedTuple):
    """Identifies a file or a diffusers directory by its content."""

    name: str  # only for messages
    size: int
    sha256: str


def compute_file_digest(source: Path) -> FileDigest:
    name = f"{source.parent.name}/{source.name}" if source.is_dir() else source.name
    return FileDigest(name, _get_total_size(source), _compute_sha256(source, tuple(get_file_signatures(source))))


def find_by_digest(expected: FileDigest) -> Path | None:
    """Search the local model directories for `expected`. Only candidates of the same size are hashed."""
    candidates = _iter_candidates(root for category in _MODEL_CATEGORIES for root in get_search_paths(category))
    for source in sorted(candidates, key=lambda source: source.name != expected.name):
        with suppress(OSError, ValueError):
            if _get_total_size(source) == expected.size and compute_file_digest(source).sha256 == expected.sha256:
                return source
    return None


def list_source_files() -> list[Path]:
    """Return the entry points and the modules of every package, which include all code that a worker can import."""
    packages = (file.parent for file in _PACKAGE_DIRECTORY.glob("*/__init__.py"))
    modules = (file for package in packages for file in package.rglob("*.py"))
    return sorted([_PACKAGE_DIRECTORY / "__init__.py", _PACKAGE_DIRECTORY / "__main__.py", *modules], key=Path.as_posix)


def compute_source_digest() -> str:
    """Return a digest of the source. Carriage returns are ignored, because Git on Windows adds them."""
    files = list_source_files()
    return hashlib.sha256(b"".join(file.read_bytes().replace(b"\r", b"") for file in files)).hexdigest()


def _iter_candidates(roots: Iterable[Path]) -> Iterator[Path]:
    for root in roots:
        for directory, _, names in os.walk(root, followlinks=True):
            yield from (Path(directory, name) for name in names)
            yield Path(directory)


def _get_total_size(source: Path) -> int:
    return sum(file.stat().st_size for file in list_weight_files(source))


def _read_normalized_config(directory: Path) -> bytes:
    """Return config.json in `directory` in a form that is independent of its formatting and the diffusers version."""
    config = read_json(file) if (file := directory / "config.json").is_file() else {}
    return repr(sorted(item for item in config.items() if not item[0].startswith("_"))).encode()


@lru_cache(maxsize=256)
def _compute_sha256(source: Path, _signatures: tuple[FileSignature, ...]) -> str:
    digest = hashlib.sha256(_read_normalized_config(source) if source.is_dir() else b"")
    for file in list_weight_files(source):
        with file.open("rb") as stream:
            while block := stream.read(_READ_BYTES):
                digest.update(block)
    return digest.hexdigest()
