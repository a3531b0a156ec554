"""Parsing of prompt weights, written `(text:1.4)`, and of quoted text."""

import math
import re
import unicodedata
from itertools import groupby
from typing import NamedTuple

MAX_WEIGHT = 100

_DELIMITER = re.compile(r"\\(?P<escaped>[()（）])|(?P<open>[(（])|(?:[:：](?P<suffix>[^\\:：()（）]*))?[)）]")
# After a colon: one word or none, anything that starts with a number, or a space and then a number with at most a unit.
_WEIGHT_SUFFIX = re.compile(r"\S*|[-+.]*\d.*|\s+[-+.]*\d(?:[-+.,\d\s]*|\S*\s*)", re.DOTALL)
_DIGIT_COLON_DIGIT = re.compile(r"(?<=\d)[:：]\d")
_LOOKS_WEIGHTED = re.compile(r"[(（][^()（）]*[^\d\s][:：]\s*\d*\.?\d+\s*[)）]")
_QUOTED = re.compile(r""""[^"]*"|“[^”]*”|「[^」]*」|«[^»]*»|(?<!\w)['‘].*?['’](?!\w)""")


class WeightedText(NamedTuple):
    text: str  # without the weight syntax
    weights: list[float]  # one per character of `text`


def parse_literal(prompt: str) -> WeightedText:
    return WeightedText(prompt, [1.0] * len(prompt))


def parse_weighted(prompt: str) -> WeightedText:
    """Parse `prompt`. Nested weights multiply. Brackets are literal if escaped or without a weight, as in (10:30)."""
    prompt = unicodedata.normalize("NFC", prompt)  # like the tokenizer, so that characters and tokens align
    characters, weights, open_indices, position = list[str](), list[float](), list[int](), 0

    def append_text(text: str) -> None:
        characters.extend(text)
        weights.extend([1.0] * len(text))

    for delimiter in _DELIMITER.finditer(prompt):
        append_text(prompt[position : delimiter.start()])
        position = delimiter.end()
        weight_text = _get_weight_text(delimiter)
        if delimiter["open"]:
            open_indices.append(len(characters))
        elif open_indices and not delimiter["escaped"]:
            start = open_indices.pop()
            if weight_text is not None:
                factor = parse_weight(weight_text, f"{''.join(characters[start:])[:40]}{delimiter[0][:20]}")
                del characters[start]
                weights[start:] = [factor * weight for weight in weights[start + 1 :]]
                continue
        elif weight_text and any(map(str.isdigit, weight_text)):
            raise ValueError(
                f'The weight in "{"".join(characters[-40:])}{delimiter[0][:20]}" has no opening bracket. Add one, or '
                "write \\) to keep it as text."
            )
        append_text(delimiter["escaped"] or delimiter[0])
    append_text(prompt[position:])
    if open_indices:
        excerpt = "".join(characters[open_indices[-1] :])[:40]
        raise ValueError(f'The bracket at "{excerpt}" is never closed. Close it, or write \\( to keep it as text.')
    if not all(weight <= MAX_WEIGHT for weight in weights):
        raise ValueError(f"Nested weights multiply, and their product exceeds {MAX_WEIGHT}. Lower them.")
    return WeightedText("".join(characters), weights)


def _get_weight_text(delimiter: re.Match[str]) -> str | None:
    """Return the text between the colon and the bracket of `delimiter`, if it is meant as a weight, valid or not."""
    suffix = delimiter["suffix"]
    if suffix is None or _DIGIT_COLON_DIGIT.match(delimiter.string, delimiter.start()):  # a time or a ratio
        return None
    return suffix if _WEIGHT_SUFFIX.fullmatch(suffix) else None


def format_weights(prompt: WeightedText) -> str:
    """Return each run of text whose weight is not 1, with that weight, or "none"."""
    runs = groupby(zip(prompt.text, prompt.weights, strict=True), key=lambda pair: pair[1])
    texts = (("".join(character for character, _ in run).strip(), weight) for weight, run in runs)
    return ", ".join(f'"{text}" {weight:g}' for text, weight in texts if text and weight != 1) or "none"


def parse_weight(text: str, context: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(f'The weight in "{context}" must be a number from 0 to {MAX_WEIGHT}, written as in 1.4.')
    return weight


def has_weight_syntax(prompt: str) -> bool:
    return bool(_LOOKS_WEIGHTED.search(prompt))


def get_quoted_mask(text: str) -> list[bool]:
    """Return whether each character of `text` is inside quotes, which mark text to render in the image."""
    is_quoted = [False] * len(text)
    for match in _QUOTED.finditer(text):
        is_quoted[match.start() : match.end()] = [True] * len(match[0])
    return is_quoted
