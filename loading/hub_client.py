"""The download subprocess: `python hub_client.py HUB_ID DIRECTORY`. It imports nothing from this package.

It downloads and verifies a pipeline's files, and prints its status as a line of JSON four times a second.
"""

import glob
import hashlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

# Includes the tokenizer's files, so that diffusers can load the directory too.
_ALLOWED_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja")


@dataclass
class HubDownload:
    hub_id: str
    directory: Path
    total_bytes: int = 0
    checked_bytes: int = 0

    def download_files(self) -> None:
        from huggingface_hub import HfApi, snapshot_download

        info = HfApi().model_info(self.hub_id, files_metadata=True)
        files = [file for file in info.siblings or [] if _should_download(PurePosixPath(file.rfilename))]
        self.total_bytes = sum(file.size or 0 for file in files)
        self._prepare_directory()
        patterns = [glob.escape(file.rfilename) for file in files]
        # One file at a time, because most huggingface_hub versions discard incomplete files when interrupted.
        snapshot_download(
            self.hub_id, revision=info.sha, local_dir=self.directory, allow_patterns=patterns, max_workers=1
        )
        if corrupt_files := [file.rfilename for file in files if not self._is_intact(file)]:
            for name in corrupt_files:
                (self.directory / name).unlink()
            raise OSError(f"{', '.join(corrupt_files)} failed the checksum, and will be downloaded again.")
        shutil.rmtree(self.directory / ".cache", ignore_errors=True)  # huggingface_hub's metadata

    def count_bytes_on_disk(self) -> int:
        size = 0
        for path in self.directory.glob("**/*.*"):
            with suppress(OSError):  # the file was just completed and moved
                size += path.stat().st_size if path.is_file() else 0
        return size

    def _prepare_directory(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        # These have random names, so they are never resumed.
        for incomplete_file in self.directory.glob(".cache/**/*.????????.incomplete"):
            incomplete_file.unlink()
        required_bytes = self.total_bytes - self.count_bytes_on_disk()
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise OSError(
                f"it needs {required_bytes / 1e9:.1f} GB more, and the disk has {free_bytes / 1e9:.1f} GB free."
            )

    def _is_intact(self, file: Any) -> bool:
        """Return True if `file` matches the Hub's SHA-256 or Git blob id. huggingface_hub checks only the size."""
        digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size)
        with (self.directory / file.rfilename).open("rb") as content:
            while chunk := content.read(1 << 24):
                digest.update(chunk)
                self.checked_bytes += len(chunk)
        return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)


def _should_download(path: PurePosixPath) -> bool:
    if path.is_absolute() or any(part.startswith(".") or {"\\", ":"} & set(part) for part in path.parts):
        return False
    return path.suffix in _ALLOWED_SUFFIXES if len(path.parts) == 2 else str(path) in ("model_index.json", "LICENSE")


def main(hub_id: str, directory: str) -> None:
    download = HubDownload(hub_id, Path(directory))
    future = ThreadPoolExecutor(1).submit(download.download_files)
    try:
        while not wait([future], timeout=0.25).done:
            done = download.checked_bytes or download.count_bytes_on_disk()
            print(json.dumps({"done": done, "total": download.total_bytes}), flush=True)
        future.result()
        print(json.dumps({"done": download.total_bytes, "total": download.total_bytes, "whole": True}), flush=True)
    except Exception as error:  # huggingface_hub propagates the exceptions of whichever HTTP client it uses
        print(json.dumps({"error": str(error) or repr(error)}), flush=True)
    finally:
        os._exit(0)  # do not join the thread: if ComfyUI has exited, printing fails and the download must stop


if __name__ == "__main__":
    main(*sys.argv[1:])
