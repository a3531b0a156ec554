"""A directory of photos, from which each prompt loads one."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..utils.messages import log_info, log_warning, summarize_names
from .paths import RootDirectories
from .read import SUFFIXES, Photo, read_photo
from .results import ResultDirectory

_SIDECAR_SUFFIXES = (".txt", ".xmp", ".aae", ".json", ".csv", ".db", ".ini")  # captions and metadata files


@dataclass(frozen=True)
class PhotoDirectory:
    roots: RootDirectories
    photos: list[Path]
    unsupported_names: list[str]  # possible images in unsupported formats

    @classmethod
    def from_name(cls, roots: RootDirectories, user_path: str) -> "PhotoDirectory":
        path = roots.resolve_read_path(user_path)
        if not path.is_dir():
            subdirectories = summarize_names([child.name for child in _list_entries(roots.input, os.DirEntry.is_dir)])
            hint = (
                f"ComfyUI's input directory contains: {subdirectories}"
                if subdirectories
                else "Create it in ComfyUI's input directory"
            )
            raise ValueError(f'There is no directory "{user_path}". {hint}.')
        if not (photos := list_photos(path)):
            raise ValueError(
                f'"{user_path}" has no JPEG, PNG, WebP, TIFF or HEIC file. Subdirectories are not searched.'
            )
        files = _list_entries(path, os.DirEntry.is_file)
        return cls(
            roots, photos, [file.name for file in files if file.suffix.lower() not in SUFFIXES + _SIDECAR_SUFFIXES]
        )

    def get_path(self, index: int) -> Path:
        if not 1 <= index <= len(self.photos):
            raise ValueError(f"index is {index}, but the directory has {len(self.photos)} photos, numbered from 1.")
        return self.photos[index - 1]

    def load_photo(self, index: int) -> Photo:
        path = self.get_path(index)
        log_info(f"{index} of {len(self.photos)}: {path.name}")
        if self.unsupported_names:
            log_warning(
                f"Skipped, as they are not JPEG, PNG, WebP, TIFF or HEIC: {summarize_names(self.unsupported_names, 3)}."
            )
        return read_photo(self.roots.validate_path(path))

    def list_pending_indices(self, results: ResultDirectory) -> list[int]:
        """Return the 1-based index of each photo that has no result in `results`."""
        pending = set(results.find_pending(self.photos))
        return [index for index, photo in enumerate(self.photos, 1) if photo in pending]

    def claim_and_load(
        self, index: int, results: ResultDirectory, register_cleanup: Callable[[Callable[[], None]], None]
    ) -> Photo | None:
        """Lock and load photo `index`. Return None if it has a result or another ComfyUI process holds its lock.

        `register_cleanup` receives the callback that releases the lock.
        """
        path = self.get_path(index)
        try:
            if not (lock := results.claim_photo(self.roots.validate_path(path))):
                log_info(f"{path.name} is skipped: another ComfyUI process is working on it")
                return None
            register_cleanup(lock.release)
            if not results.find_pending([path]):  # checked under the lock: its last holder may have just finished
                log_info(f"{path.name} is skipped: it has a result")
                return None
            return self.load_photo(index)
        except (ValueError, OSError) as error:
            results.append_log(path.name, "", str(error))
            raise


def list_photos(directory: Path) -> list[Path]:
    return [file for file in _list_entries(directory, os.DirEntry.is_file) if file.suffix.lower() in SUFFIXES]


def _list_entries(directory: Path, predicate: Callable[[os.DirEntry], bool]) -> list[Path]:
    """List the entries of `directory` in natural order (2 before 10), except hidden ones such as `._a.jpg`."""

    def get_sort_key(path: Path) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if position % 2 else part for position, part in enumerate(parts)], path.name

    with os.scandir(directory) as entries:  # scandir returns the entry types without a stat call for each
        return sorted((Path(entry) for entry in entries if predicate(entry) and entry.name[0] != "."), key=get_sort_key)
