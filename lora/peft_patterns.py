"""Match PEFT's alpha_pattern and rank_pattern. Their keys are untrusted regexes, so they are never compiled."""

import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import product

MAX_GLOBS, MAX_LENGTH = 128, 256  # with these, a 60-block model's layers are matched in well under a second

# Prefixes that trainers add when they save a LoRA.
_COMPONENT_PREFIX = re.compile(r"^(?:base_model\.model|transformer|text_encoder|diffusion_model)\.")
_NAME = re.compile(r"[\w-]+(?:\\?\.[\w-]+)*")
_TOKEN = re.compile(r"(?:\\d|\[0-9\])\+|\\d|\.[*+]?|\\[._-]|\[[\w-]+\]|\((?:\?:)?[\w.|\\-]+\)|[\w-]")
_DIGITS = ["[0-9]", "[0-9][0-9]", "[0-9][0-9][0-9]"]  # no model has 1000 blocks
_WILDCARDS = {".": ["?"], ".*": ["*"], ".+": ["?*"], r"\d": ["[0-9]"], r"\d+": _DIGITS, "[0-9]+": _DIGITS}


class UnsupportedPatternError(Exception):
    """A pattern that cannot be matched safely. The exception's argument is that pattern."""


class LayerPatterns:
    """Maps layer names to values. As in PEFT, a key matches a suffix that follows a dot, and the first match wins.

    Literal names are looked up. Keys with wildcards, digits, sets or alternatives become globs, which cannot backtrack.
    """

    def __init__(self, patterns: Mapping[str, object]) -> None:
        self.values = list(patterns.values())
        self.names: dict[str, int] = {}  # ".name" matches a suffix, and "^name" the full layer name
        self.globs: list[tuple[str, int]] = []
        for index, key in enumerate(patterns):
            start, body = "^" if key.startswith("^") else ".", key.removeprefix("^").removesuffix("$")
            if _NAME.fullmatch(body):
                self.names.setdefault(start + body.replace("\\", ""), index)
                continue
            if len(key) > MAX_LENGTH:
                raise UnsupportedPatternError(key)
            for branch in [key] if "(" in key else key.split("|"):
                start = "^." if branch.startswith("^") else "*."
                globs = _to_globs(branch.removeprefix("^").removesuffix("$"), MAX_GLOBS - len(self.globs))
                if not globs:
                    raise UnsupportedPatternError(key)
                self.globs += [(start + glob, index) for glob in globs]

    def get_value(self, layer: str, default: object) -> object:
        name, dotted = _COMPONENT_PREFIX.sub("", layer), f".{layer}"
        suffixes = [f"^{name}", *(dotted[dot.start() :] for dot in re.finditer(r"\.", dotted))]
        indices = [self.names[suffix] for suffix in suffixes if suffix in self.names]
        indices += [index for glob, index in self.globs if fnmatchcase(f"^.{name}", glob)]
        return self.values[min(indices)] if indices else default


def _to_globs(pattern: str, max_count: int) -> list[str]:
    """Return globs equivalent to `pattern`, or [] if its syntax is unsupported or it needs more than `max_count`."""
    tokens = _TOKEN.findall(pattern)
    choices = [_expand_token(token) for token in tokens]
    if "".join(tokens) != pattern or math.prod(map(len, choices)) > max_count:
        return []
    return ["".join(combination) for combination in product(*choices)]


def _expand_token(token: str) -> list[str]:
    if not token.startswith("("):
        return _WILDCARDS.get(token, [token.removeprefix("\\")])
    branches = [_to_globs(branch, MAX_GLOBS) for branch in token[1:-1].removeprefix("?:").split("|")]
    return [glob for globs in branches for glob in globs] if all(branches) else []
