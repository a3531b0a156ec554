"""The message codec of the worker pipes."""

import io
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from comfyui_plumbline.parallel.workers import codec, messages


class ExampleEnum(Enum):
    LEFT = "left"


class Span(NamedTuple):
    tokens: slice
    side: ExampleEnum


@dataclass(frozen=True)
class ExampleMessage:
    content: Any
    label: str = field(default="", kw_only=True)


CODEC = codec.Codec(ExampleEnum, Span, ExampleMessage)


def encode_message(message):
    codec.write_frame(pipe := io.BytesIO(), CODEC.pack(message))
    return pipe.getvalue()


def run_round_trip(message):
    return CODEC.unpack(codec.read_frame(io.BytesIO(encode_message(message))))


@pytest.mark.parametrize(
    "value",
    [
        ExampleMessage([ExampleMessage({"é": Span(slice(2, None), ExampleEnum.LEFT)}, label="inner")]),
        {(0, 1): [(), None], 2: frozenset({True}), ExampleEnum.LEFT: float("inf")},
        {"tensor": "0"},  # a user's key is never decoded as a type tag
        (Path("a b/é.safetensors"), torch.bfloat16),
    ],
)
def test_round_trip_preserves_types(value):
    assert repr(run_round_trip(value)) == repr(value)


def test_shared_tensor_is_serialized_once():
    residual = torch.arange(2000).view(2, 1000).T.bfloat16()
    shared = ExampleMessage([residual[:500] for _ in range(60)])
    assert len(CODEC.pack(shared)[1]) < residual.nbytes
    assert all(torch.equal(actual, residual[:500]) for actual in run_round_trip(shared).content)


@pytest.mark.parametrize("value", [print, messages.Done(), messages.StepStatistics(1, 0, 0)])
def test_pack_rejects_unregistered_types(value):
    assert not codec.is_plain_data([value])
    with pytest.raises(TypeError, match="not a registered message type"):
        CODEC.pack([value])


def test_unpack_rejects_unregistered_types():
    with pytest.raises(TypeError, match="ExampleMessage is not a registered message type"):
        messages.MESSAGE_CODEC.unpack(CODEC.pack(ExampleMessage(1)))


def test_truncated_frame_raises_eof_error():
    with pytest.raises(EOFError):
        codec.read_frame(io.BytesIO(encode_message(torch.ones(3))[:-1]))


def test_duplicate_class_names_are_rejected():
    with pytest.raises(TypeError, match=r"unique class names.*Span"):
        codec.Codec(Span, messages.Span)
