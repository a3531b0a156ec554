"""Measured device speeds. They are saved to disk, because a different plan would change floating-point rounding."""

import json
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import folder_paths
from filelock import FileLock

from .planner import MAX_CHUNKS, DeviceSpeed

_NOISE_RATIO = 1.4  # GPUs of the same model count as equal unless one is this many times faster
_LOCK_TIMEOUT_SECONDS = 5
_JSON_KEYS = ("linear", "attention", "chunk", "link", "upload", "room", "max_chunks")  # in DeviceSpeed's order


def get_speeds_path() -> Path:
    return Path(folder_paths.get_user_directory(), "plumbline", "device-speeds.json")


def build_key(devices: Sequence[str], device_names: Sequence[str], transport: str, model_label: str) -> str:
    """Return the key of an entry in the file. If its format changes, every user's devices are measured again."""
    hardware = ", ".join(f"{device} {name}" for device, name in zip(devices, device_names, strict=True))
    return f"{hardware}; {transport}; {model_label}"


def load_speeds(key: str, device_count: int) -> tuple[DeviceSpeed, ...] | None:
    """Return the speeds saved under `key`, or None if they are missing or invalid."""
    with suppress(KeyError, TypeError):
        speeds = tuple(map(_deserialize_speed, _read_entries()[key]))
        if len(speeds) == device_count and all(0 < value < math.inf for speed in speeds for value in speed):
            return speeds
    return None


def save_speeds(key: str, speeds: Sequence[DeviceSpeed]) -> None:
    """Save `speeds` under `key`, with a lock because servers may share the file. Raise OSError on failure."""
    get_speeds_path().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(get_speeds_path().with_suffix(".lock"), _LOCK_TIMEOUT_SECONDS):
        entries = _read_entries() | {key: list(map(_serialize_speed, speeds))}
        (temporary_path := get_speeds_path().with_suffix(".tmp")).write_text(json.dumps(entries, indent=1))
        temporary_path.replace(get_speeds_path())


def is_underestimated(saved: Sequence[DeviceSpeed], measured: Sequence[DeviceSpeed]) -> bool:
    """Return True if `saved` was measured on a busy device. A measurement can be too low, but not too high."""
    return any(
        new.linear_flops > _NOISE_RATIO * old.linear_flops or new.peer_bandwidth > _NOISE_RATIO * old.peer_bandwidth
        for old, new in zip(saved, measured, strict=True)
    )


def equalize_speeds(speeds: Sequence[DeviceSpeed], names: Sequence[str]) -> tuple[DeviceSpeed, ...]:
    """Give GPUs with equal `names` their median speeds, where they differ by less than `_NOISE_RATIO`."""

    def smooth_value(value: float, others: Sequence[float]) -> float:
        return statistics.median(others) if max(others) < _NOISE_RATIO * min(others) else value

    def equalize_speed(speed: DeviceSpeed, name: str) -> DeviceSpeed:
        same_model = [other for other, other_name in zip(speeds, names, strict=True) if other_name == name]
        return DeviceSpeed(*map(smooth_value, speed, zip(*same_model, strict=True)))

    return tuple(map(equalize_speed, speeds, names))


def _serialize_speed(speed: DeviceSpeed) -> dict[str, float]:
    return dict(zip(_JSON_KEYS, speed, strict=True))


def _deserialize_speed(entry: dict[str, float]) -> DeviceSpeed:
    entry = {"max_chunks": MAX_CHUNKS} | entry
    return DeviceSpeed(*(entry[key] for key in _JSON_KEYS))


def _read_entries() -> dict[str, list[dict[str, float]]]:
    with suppress(OSError, ValueError):
        if isinstance(entries := json.loads(get_speeds_path().read_bytes()), dict):
            return entries
    return {}
