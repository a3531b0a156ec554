"""Paths in ComfyUI's model directories."""

from pathlib import Path

import folder_paths

_MODEL_DIRECTORIES = ("diffusion_models", "checkpoints", "diffusers", "loras")


def get_model_path(directory: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(directory, name))


def find_file(directory: str, name: str) -> Path | None:
    return Path(path) if (path := folder_paths.get_full_path(directory, name)) else None


def get_relative_path(path: Path) -> str:
    """Return `path` relative to its model directory, as a loader lists it."""
    roots = (root for directory in _MODEL_DIRECTORIES for root in get_search_paths(directory))
    return next((path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root)), path.name)


def list_candidate_files(directory: str, name: str | None) -> list[Path]:
    """Return the files that a node may read: all of `directory` if `name` is a linked input and so still unknown."""
    return [
        path
        for candidate in ([name] if name else folder_paths.get_filename_list(directory))
        if (path := find_file(directory, candidate))
    ]


def get_search_paths(directory: str) -> list[Path]:
    return list(map(Path, folder_paths.get_folder_paths(directory)))


def get_temp_directory() -> Path:
    path = Path(folder_paths.get_temp_directory())
    path.mkdir(parents=True, exist_ok=True)
    return path
