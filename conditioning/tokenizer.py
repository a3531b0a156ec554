"""Tokenization that matches the official pipelines. Special tokens in the user's prompt are encoded as plain text."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

from ..core.prompts import MAX_PROMPT_TOKENS, PromptTemplate
from ..models.common.text_encoders import TOKENIZER_DIRECTORY

T = TypeVar("T")
TokenRuns = tuple[tuple[int, ...], ...]  # the tokens before, between and after the images

_IMAGE_PAD = "<|image_pad|>"
_SPECIAL_TOKEN_IDS = {
    "<|im_start|>": 151644,
    "<|im_end|>": 151645,
    "<|vision_start|>": 151652,
    "<|vision_end|>": 151653,
}
_SPECIAL_TOKEN = re.compile(r"(<\|\w+\|>)")
_MAX_TOKEN_LENGTH = 128  # characters


def tokenize_prompt(template: PromptTemplate, prompt: str, image_count: int) -> TokenRuns:
    check_length(prompt)
    prefix, suffix = (_SPECIAL_TOKEN.split(text) for text in template.get_prefix_and_suffix(image_count))
    # As in the official pipelines, the prompt is tokenized with the adjacent template text, so newlines can merge.
    parts = [*prefix[:-1], prefix[-1] + (prompt or template.empty_prompt) + suffix[0], *suffix[1:]]
    runs: list[list[int]] = [[]]
    for index, part in enumerate(parts):
        if index % 2 == 0:
            runs[-1] += _encode_plain_text(part)
        elif part == _IMAGE_PAD:
            runs.append([])
        else:
            runs[-1].append(_SPECIAL_TOKEN_IDS[part])
    return tuple(map(tuple, runs))


def map_to_tokens(template: PromptTemplate, prompt: str, image_count: int, values: Sequence[T], default: T) -> list[T]:
    """Map `values`, one per character of `prompt`, to one per token from the prompt's start to the template's end.

    A token takes the value of its last character, because its first is often the space before a word. Template tokens
    take `default`.
    """
    prefix, suffix = (_SPECIAL_TOKEN.split(text) for text in template.get_prefix_and_suffix(image_count))
    byte_values = [default] * len(prefix[-1].encode())
    byte_values += [value for char, value in zip(prompt, values, strict=True) for _ in char.encode(errors="replace")]
    # Byte-level BPE: each character of a token string represents one byte.
    tokens = _load_tokenizer().convert_ids_to_tokens(_encode_plain_text(prefix[-1] + prompt + suffix[0]))
    token_values = [
        byte_values[end - 1] if end <= len(byte_values) else default for end in accumulate(map(len, tokens))
    ]
    return token_values + [default] * sum(
        len(_encode_plain_text(part)) if index % 2 else 1 for index, part in enumerate(suffix[1:])
    )


def check_length(prompt: str) -> None:
    if len(prompt) > _MAX_TOKEN_LENGTH * MAX_PROMPT_TOKENS or len(_encode_plain_text(prompt)) > MAX_PROMPT_TOKENS:
        raise ValueError(
            f"A text of {len(prompt)} characters is over the limit of {MAX_PROMPT_TOKENS} tokens. Shorten it."
        )


def _encode_plain_text(text: str) -> list[int]:
    sanitized = text.encode("utf-16", "surrogatepass").decode(
        "utf-16", "replace"
    )  # a browser can send a lone surrogate
    return _load_tokenizer().encode(sanitized, add_special_tokens=False, split_special_tokens=True)


@cache
def _load_tokenizer() -> Any:
    from transformers import Qwen2Tokenizer

    return Qwen2Tokenizer(str(TOKENIZER_DIRECTORY / "vocab.json"), str(TOKENIZER_DIRECTORY / "merges.txt"))
