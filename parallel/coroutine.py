"""Stackful coroutines, which can suspend inside nested calls. Each has a thread, but only one runs at a time."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

import torch

_CLOSE = object()
_CURRENT: ContextVar["Coroutine | None"] = ContextVar("coroutine", default=None)


def get_current_coroutine() -> "Coroutine | None":
    return _CURRENT.get()


class Coroutine:
    def __init__(self, function: Callable[[], Any], executor: Executor) -> None:
        """Submit `function` to `executor`. It starts at the first `send`."""
        self.finished = False
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._future = executor.submit(copy_context().run, self._run, function)

    def send(self, value: Any) -> Any:
        """Resume the function until it suspends or finishes, and return the value that it yielded or returned."""
        self._inbox.put(value)
        yielded = self._outbox.get()
        return self._future.result() if self.finished else yielded

    def suspend(self, value: Any) -> Any:
        """Yield `value` to the caller of `send`, and return the next value sent."""
        self._outbox.put(value)
        return self._wait_for_resume()

    def close(self) -> None:
        self._inbox.put(_CLOSE)
        self._future.exception()

    def _run(self, function: Callable[[], Any]) -> Any:
        _CURRENT.set(self)
        try:
            self._wait_for_resume()
            with torch.inference_mode():
                return function()
        finally:
            _CURRENT.set(None)  # the context must not keep a reference cycle through the result
            self.finished = True
            self._outbox.put(None)

    def _wait_for_resume(self) -> Any:
        if (value := self._inbox.get()) is _CLOSE:
            raise GeneratorExit
        return value
