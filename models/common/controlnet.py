"""Base class and helpers for the ControlNets of all families.

A ControlNet runs a few blocks of the model's block type on a hint, and adds their outputs to those of the model's
blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, TypeVar

from torch import Tensor, nn

from ...comfy_compat.layers import LayerFactory
from ...core.hints import HintFormat
from ...utils.checkpoint import Checkpoint
from .inputs import ControlInput
from .linear import LinearExecutor
from .modules import BlockList, FunProjections

B = TypeVar("B", bound=FunProjections)


class ControlNet(nn.Module, ABC):
    """A ControlNet module that has the checkpoint's keys and is sized from its tensor shapes."""

    label: ClassVar[str]
    uses_positive_prompt: ClassVar[bool] = False  # receives the positive prompt in every CFG branch
    hint_format: HintFormat
    width: int
    depth: int  # the number of blocks, which are spaced evenly over the model's
    file_signature: tuple[str, int]  # the path, and a number that changes when the file changes

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, layers: LayerFactory) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def matches_checkpoint(checkpoint: Checkpoint) -> bool: ...

    @staticmethod
    def drop_unused_weights(checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint


def detect_hint_format(checkpoint: Checkpoint, embedder: str, formats: dict[int, HintFormat]) -> HintFormat:
    """Return the entry of `formats` for the number of input features of the layer named `embedder`."""
    checkpoint.get_out_features(f"{embedder}.weight")
    if (in_features := checkpoint.tensors[f"{embedder}.weight"].shape[-1]) not in formats:
        raise ValueError(
            f"{checkpoint.name} takes {in_features} hint values per token, which matches no released ControlNet. "
            "Choose another file."
        )
    return formats[in_features]


def build_fun_blocks(blocks: Iterable[nn.ModuleDict], width: int, layers: LayerFactory) -> nn.ModuleList:
    """Add the projections of Alibaba PAI's Fun ControlNets: `before_proj` to block 0, `after_proj` to every block."""
    block_list = nn.ModuleList(blocks)
    for index, block in enumerate(block_list):
        for name in ("after_proj",) if index else ("before_proj", "after_proj"):
            block.add_module(name, layers.build_linear(width, width, bias=True))
    return block_list


def compute_fun_input(blocks: BlockList[B], hint: Tensor, x: Tensor, linear: LinearExecutor) -> Tensor:
    """Return a Fun ControlNet's input: the projected `hint` plus `x`, the input of the model's first block."""
    return linear(blocks[0].before_proj, hint).add_(x)


class FunBranch(Generic[B]):
    """A Fun ControlNet interleaved with the model's blocks. Each residual is computed on demand and is not stored."""

    def __init__(
        self, blocks: BlockList[B], hint: Tensor, x: Tensor, control: ControlInput, depth: int, linear: LinearExecutor
    ) -> None:
        """Initialize the hidden states from `hint` and `x`, the input of the first of the model's `depth` blocks."""
        self.blocks = blocks
        self.strength = control.strength
        self.block_interval = depth // len(blocks)
        self.linear = linear
        self.hidden_states = compute_fun_input(blocks, hint, x, linear)

    def add_residual(self, x: Tensor, index: int, run_block: Callable[[int, B, Tensor], Tensor]) -> Tensor:
        """Return `x`, the output of the model's block `index`, plus the ControlNet's residual if that block has one.

        `run_block` takes a ControlNet block's index, the block and its input.
        """
        control_index, remainder = divmod(index, self.block_interval)
        if remainder:
            return x
        self.hidden_states = run_block(control_index, self.blocks[control_index], self.hidden_states)
        return x.add(self.linear(self.blocks[control_index].after_proj, self.hidden_states), alpha=self.strength)
