"""The positions of text, references and target in a transformer's token sequence, and one device's shard of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ...core.sizes import Size

SpanKind = Literal["text", "guidance", "reference", "target", "padding"]  # guidance: region or negative text


class Span(NamedTuple):
    kind: SpanKind
    start: int
    stop: int
    grid: Size | None = None  # an image's width and height in tokens

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.stop)


def build_text_span(token_count: int, kind: SpanKind = "text") -> Span:
    return Span(kind, 0, token_count)


def build_image_span(kind: SpanKind, grid: Size, frames: int = 1) -> Span:
    return Span(kind, 0, frames * grid.area, grid)


@dataclass(frozen=True)
class TokenLayout:
    spans: tuple[Span, ...]
    prefix: int = 0  # the number of leading tokens that never attend to the target, so their KV can be cached

    @classmethod
    def from_spans(cls, spans: Iterable[Span], has_prefix: bool = False) -> "TokenLayout":
        """Concatenate `spans`. If `has_prefix` is set, all tokens before the target form the prefix."""
        positioned, start = [], 0
        for span in spans:
            positioned.append(Span(span.kind, start, start := start + span.length, span.grid))
        return cls(tuple(positioned), cls(tuple(positioned)).target.start if has_prefix else 0)

    @property
    def length(self) -> int:
        return self.spans[-1].stop

    @property
    def target(self) -> Span:
        return self.get_spans("target")[0]

    def get_spans(self, kind: SpanKind) -> list[Span]:
        return [span for span in self.spans if span.kind == kind]


class Shard(NamedTuple):
    """The token range that one call processes. On a single device it is the whole sequence."""

    start: int
    stop: int

    def slice_tokens(self, x: Tensor, offset: int = 0) -> Tensor:
        """Return this shard's tokens of `x`, whose first token has sequence index `offset`."""
        return x[:, max(self.start - offset, 0) : max(self.stop - offset, 0)]

    def to_local_slice(self, tokens: slice) -> slice:
        """Clip the sequence range `tokens` to this shard, and return it in shard-local indices."""
        start, stop = (min(max(bound, self.start), self.stop) - self.start for bound in (tokens.start, tokens.stop))
        return slice(start, stop)
