"""Resolves user-supplied paths, and confines them to ComfyUI's input, output and temp directories."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

_ANNOTATED_PATH_PATTERN = re.compile(r"(.*?) ?\[(input|output|temp)\]", re.DOTALL)  # ComfyUI's annotated path syntax
_WINDOWS_INVALID_PATTERN = re.compile(
    r'[<>:"|?*\\\x00-\x1f]|[ .]$|(?<=^con|^prn|^aux|^nul)(?=\.|$)|(?<=^com\d|^lpt\d)(?=\.|$)', re.IGNORECASE
)


@dataclass(frozen=True)
class RootDirectories:
    """The directories to which all file access is confined."""

    input: Path
    output: Path
    temp: Path

    def resolve_read_path(self, user_path: str) -> Path:
        """Resolve `user_path` in the input directory, or in the annotated one, as in `shoot [output]`."""
        name, root_name = (
            match.groups() if (match := _ANNOTATED_PATH_PATTERN.fullmatch(user_path.strip())) else (user_path, "input")
        )
        return _resolve_under_root(getattr(self, root_name), name, root_name)

    def resolve_output_directory(self, user_path: str) -> Path:
        """Resolve `user_path` in the output directory. Its components must be valid on every operating system."""
        directory = _resolve_under_root(self.output, user_path, "output")
        if any(part != sanitize_filename(part) for part in directory.relative_to(self.output).parts):
            raise ValueError(
                f'"{user_path}" is not a valid directory name on Windows. Use letters, digits, spaces and dashes.'
            )
        return directory

    def validate_path(self, path: Path) -> Path:
        """Return `path`. Raise ValueError if it is a symbolic link to a target outside the root directories."""
        if not any(_is_under_root(root, path) for root in (self.input, self.output, self.temp)):
            raise ValueError(
                f"{path.name} is a link that points outside ComfyUI's directories. Copy the file there instead."
            )
        return path


def sanitize_filename(name: str) -> str:
    """Return `name` with an underscore wherever it is invalid on Windows."""
    return _WINDOWS_INVALID_PATTERN.sub("_", name)


def iter_numbered_paths(directory: Path, stem: str, suffix: str) -> Iterator[Path]:
    """Yield `a.png`, `a (2).png`, `a (3).png` and so on in `directory`."""
    yield directory / f"{stem}{suffix}"
    yield from (directory / f"{stem} ({number}){suffix}" for number in count(2))


def _resolve_under_root(root: Path, user_path: str, root_name: str) -> Path:
    name = user_path.strip().strip('"').replace("\\", "/")  # Explorer's "Copy as path" adds quotes
    path = Path(os.path.normpath(root / name))
    # Check the path lexically first: on Windows, resolving //host/share authenticates to that host.
    if "\0" in name or not path.is_relative_to(root) or not _is_under_root(root, path):
        raise ValueError(
            f'"{user_path}" is outside ComfyUI\'s {root_name} directory. Use a path inside it, such as "shoot/day 1".'
        )
    return path


def _is_under_root(root: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(root.resolve())
