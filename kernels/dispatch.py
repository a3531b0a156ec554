"""Select the fastest implementation of an operator that supports the arguments of a call."""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import comfy.model_management
import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

P = ParamSpec("P")
R = TypeVar("R")


class Operator(Generic[P, R]):
    """Decorates a PyTorch reference. Calls run the last registered implementation that supports them, if any."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference, self.__doc__ = reference, reference.__doc__
        self.implementations: list[tuple[Callable[..., bool], Callable[P, R]]] = []

    def register(self, is_supported: Callable[..., bool]) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Return a decorator that adds an implementation. `is_supported` receives the arguments of each call."""

        def add_implementation(implementation: Callable[P, R]) -> Callable[P, R]:
            self.implementations.insert(0, (is_supported, implementation))
            return implementation

        return add_implementation

    def select_implementation(self, *args: P.args, **kwargs: P.kwargs) -> Callable[P, R]:
        for is_supported, implementation in self.implementations:
            if is_supported(*args, **kwargs):
                return implementation
        return self.reference

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.select_implementation(*args, **kwargs)(*args, **kwargs)


# After a graph break in an implementation, torch.compile would compile these frames for each operator, and reach
# its recompile limit. It still inlines them into their callers.
skip_code(Operator.__call__.__code__)
skip_code(Operator.select_implementation.__code__)


def is_on_accelerator(x: Tensor) -> bool:
    return not x.is_cpu


def can_fuse(x: Tensor, *_: object, **__: object) -> bool:
    """Return True if fused kernels apply to `x`. On a CPU they are slow emulations, and they have no gradient."""
    return is_on_accelerator(x) and x.numel() > 0 and not comfy.model_management.in_training


def can_overwrite() -> bool:
    """Return False under torch.compile and autograd, which both need functional operators."""
    return not torch.compiler.is_compiling() and not torch.is_grad_enabled()


def can_fuse_inplace(x: Tensor) -> bool:
    """Return True if kernels that overwrite their input or copy weights apply to `x`."""
    return can_fuse(x) and can_overwrite()
