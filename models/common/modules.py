"""Static types shared by the diffusion models of all families."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from torch import nn

T = TypeVar("T")


class BlockList(nn.ModuleList, Generic[T]):
    """An `nn.ModuleList` with an element type, for annotations only."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...  # type: ignore[override]
        def __iter__(self) -> Iterator[T]: ...  # type: ignore[override]


class TimestepEmbedder(Protocol):
    linear_1: nn.Linear
    linear_2: nn.Linear


class OutputNorm(Protocol):
    linear: nn.Linear


class FunProjections(Protocol):
    """The layers that a block of a Fun ControlNet adds to a block of the model."""

    before_proj: nn.Linear  # only in the first block
    after_proj: nn.Linear
