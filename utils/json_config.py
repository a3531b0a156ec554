"""Parsing and type coercion of JSON configs, which may be edited by hand."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAX_LAYERS = 256  # layers are built before the weights are validated against them
_MAX_COUNT = 2**24


class JsonConfig(Mapping[str, Any]):
    """A config whose `get` coerces to the default's type (8192.0 and "8192" become 8192) or raises ValueError."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values, self._source = values, source

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        """Return `key` coerced to the type of `default`. A tuple default also fixes the length, and a list does not."""
        value = self._values.get(key)
        return default if value is None else value if default is None else self._coerce_value(default, key, value)

    def build_error(self, key: str, expected: str) -> ValueError:
        value = self._values.get(key)
        actual = f"the string {value[:40]!r}" if isinstance(value, str) else repr(value)[:40]
        return ValueError(
            f"{key} in {self._source} is {actual}, and must be {expected}. Correct it, or download it again."
        )

    def _coerce_value(self, default: Any, key: str, value: Any) -> Any:
        if isinstance(default, Mapping):
            if isinstance(value, dict):
                return JsonConfig(value, self._source)
            raise self.build_error(key, "a JSON object")
        if isinstance(default, tuple | list):
            length = len(default) if isinstance(default, tuple) else None
            if isinstance(value, list) and length in (None, len(value)):
                return type(default)(self._coerce_value(default[0], key, item) for item in value)
            raise self.build_error(key, f"a list of {length} numbers" if length else "a list of numbers")
        if isinstance(default, bool):
            if value in (True, False):
                return bool(value)
            raise self.build_error(key, "true or false, without quotes")
        return self._coerce_number(key, value, is_integer=isinstance(default, int))

    def _coerce_number(self, key: str, value: Any, is_integer: bool) -> float:
        number, limit = math.nan, _MAX_LAYERS if key.endswith("layers") else _MAX_COUNT
        with suppress(TypeError, ValueError, OverflowError):
            number = math.nan if isinstance(value, bool) else float(value)
        if is_integer and not (number.is_integer() and 0 <= number <= limit):
            raise self.build_error(key, f"an integer from 0 to {limit:,}")
        if not math.isfinite(number):
            raise self.build_error(key, "a finite number")
        return int(number) if is_integer else number


def read_json_value(path: Path) -> Any:
    """Parse a UTF-8, UTF-16 or UTF-32 JSON file. A ValueError names the file and the line."""
    name = f"{path.parent.name}/{path.name}"
    if not path.is_file():
        raise FileNotFoundError(f"{name} is missing. Download the whole directory.")
    try:
        return json.loads(path.read_bytes())  # given bytes, json detects the byte order marks that editors add
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name} is not valid JSON (not Unicode text: line {line}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is not valid JSON ({error}). Correct it, or download it again. JSON allows no trailing commas or "
            "comments."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise ValueError(f"{path.parent.name}/{path.name} is not a JSON object. Download it again.")
    return content


def read_json_config(path: Path) -> JsonConfig:
    return JsonConfig(read_json(path), f"{path.parent.name}/{path.name}")


def parse_json_metadata(metadata: dict[str, str], key: str, max_length: int | None = None) -> dict[str, Any]:
    """Return the JSON object in `metadata[key]`, or {} if it is invalid: other tools use these keys differently."""
    text = metadata.get(key, "{}")
    try:
        content = json.loads(text) if max_length is None or len(text) <= max_length else {}
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
