"""An output directory that several ComfyUI processes can share.

Its hidden `.plumbline` subdirectory holds the lock files, and a ledger that maps each result to its source photo. The
locks are operating system locks, so they are released if a process crashes.
"""

import csv
import hashlib
import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from ..utils.messages import log_warning
from .paths import iter_numbered_paths, sanitize_filename
from .read import SUFFIXES
from .source import SourceMetadata, compute_content_hash
from .write import encode_image

CLAIM_TIMEOUT_SECONDS = 0.5  # long enough for a prompt that has just ended to release its lock

_LOG_COLUMNS = ("time", "photo", "result", "verdict")
_MAX_LOG_FILES = 10
_MAX_STEM_BYTES = 240  # leaves space for a number and a suffix


@dataclass(frozen=True)
class ResultDirectory:
    path: Path

    def save_image(
        self,
        image: Tensor,
        transparent: bool,
        source: SourceMetadata | None,
        format: str,
        text_chunks: Mapping[str, str],
        verdict: str,
    ) -> Path:
        """Encode, write and log `image`. Unless it is `transparent`, it keeps its alpha only if `source` had one."""
        origin = source or SourceMetadata()
        if not transparent and (format == "jpeg" or not origin.transparent):
            image = image[..., :3]
        path = self.write_file(*encode_image(image, origin, format, text_chunks), origin)
        if source or verdict:
            self.append_log(origin.name, path.name, verdict)
        return path

    def write_file(self, data: bytes, suffix: str, source: SourceMetadata) -> Path:
        """Write `data` atomically under the name of `source`, with a number if that name exists. Return the path."""
        stem = (
            sanitize_filename(Path(source.name).stem).encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        )
        temp_path = self._prepare_state_path(f"{uuid4().hex}.part")
        try:
            temp_path.write_bytes(data)
            with self._create_write_lock():
                path = next(path for path in iter_numbered_paths(self.path, stem, suffix) if not os.path.lexists(path))
                with self._prepare_state_path("ledger.jsonl").open("a", encoding="ascii") as ledger:
                    ledger.write("\n" + json.dumps([path.name, source.name, source.content_hash]))
                return temp_path.rename(path)
        finally:
            temp_path.unlink(missing_ok=True)

    def append_log(self, photo: str, result: str, verdict: str) -> None:
        """Append a row to log.csv, or to a numbered log while a spreadsheet application on Windows locks that file."""
        row = [datetime.now().isoformat(" ", "seconds"), *map(_escape_formula, (photo, result, verdict))]
        with self._create_write_lock():
            for path in islice(iter_numbered_paths(self.path, "log", ".csv"), _MAX_LOG_FILES):
                with (
                    suppress(PermissionError),
                    path.open("a", encoding="utf-8-sig", errors="replace", newline="") as log,
                ):
                    csv.writer(log).writerows([row] if log.tell() else [_LOG_COLUMNS, row])
                    return
        log_warning("log.csv cannot be written. Close it in any other program.")

    def find_pending(self, photos: Sequence[Path]) -> list[Path]:
        """Return the `photos` that have no result. A file that is not in the ledger is matched by its stem."""
        if photos and photos[0].parent == self.path:
            raise ValueError("The output directory is also the photos' directory. Set another folder in Save Photo.")
        ledger, content_hashes, stems = self._read_ledger(), defaultdict(set), set()
        for file in self.path.glob("*"):
            if file.suffix.lower() in SUFFIXES:
                if file.name in ledger:
                    name, content_hash = ledger[file.name]
                    content_hashes[_normalize_name(name)].add(content_hash)
                else:
                    stems.add(_normalize_name(file.stem))

        def has_result(photo: Path) -> bool:
            recorded_hashes = content_hashes.get(_normalize_name(photo.name))
            return _normalize_name(photo.stem) in stems or bool(
                recorded_hashes and compute_content_hash(photo) in recorded_hashes
            )

        return [photo for photo in photos if not has_result(photo)]

    def claim_photo(self, photo: Path) -> BaseFileLock | None:
        """Acquire and return the lock for `photo`, or return None if another process holds it."""
        key = hashlib.sha256(
            f"{_normalize_name(photo.name)} {compute_content_hash(photo)}".encode(errors="replace")
        ).hexdigest()[:16]
        lock = FileLock(self._prepare_state_path(f"{key}.lock"), thread_local=False)
        try:
            lock.acquire(timeout=CLAIM_TIMEOUT_SECONDS)
        except Timeout:
            return None
        return lock

    def _prepare_state_path(self, name: str) -> Path:
        (directory := self.path / ".plumbline").mkdir(parents=True, exist_ok=True)
        return directory / name

    def _create_write_lock(self) -> BaseFileLock:
        return FileLock(self._prepare_state_path("writing.lock"), timeout=60)

    def _read_ledger(self) -> dict[str, tuple[str, str]]:
        """Map each result's file name to the name and content hash of its source photo."""
        entries = {}
        with suppress(FileNotFoundError):
            for line in (self.path / ".plumbline" / "ledger.jsonl").read_bytes().splitlines():
                with suppress(ValueError):  # a line truncated by a crash
                    result, name, content_hash = json.loads(line)
                    entries[result] = name, content_hash
        return entries


def _normalize_name(name: str) -> str:
    """Normalize the case and Unicode form of `name`: Windows ignores case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
