"""File signatures for cache keys."""

from pathlib import Path

FileSignature = tuple[int, ...] | None


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes when `path` is replaced or overwritten, even if its mtime is preserved."""
    if not path.is_file():
        return None
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
