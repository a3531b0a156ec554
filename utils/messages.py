"""Info and warning messages, which are logged and shown on the executing node."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

WARNING_PREFIX = "Warning: "  # web/messages.js highlights lines with this prefix

_collector: ContextVar[tuple[list[str], tuple[Listener, ...]]] = ContextVar("plumbline_notices")

default_listeners: list[Listener] = []  # receive messages outside `capture_messages`, as under a built-in sampler


def log_info(line: str, level: int = logging.INFO) -> None:
    """Log `line` and pass it to the listeners. Duplicates within one `capture_messages` block are dropped."""
    lines, listeners = _collector.get(([], tuple(default_listeners)))
    if line in lines:
        return
    lines.append(line)
    for listener in listeners:
        listener(line)
    logging.log(level, "Plumbline: %s", line)


def log_warning(line: str) -> None:
    """Log a warning that part of the request was ignored or guessed, although the result is usable."""
    log_info(WARNING_PREFIX + line, logging.WARNING)


@contextmanager
def capture_messages(*listeners: Listener) -> Iterator[list[str]]:
    """Collect the messages logged in this context, and pass them only to `listeners`."""
    lines: list[str] = []
    token = _collector.set((lines, listeners))
    try:
        yield lines
    finally:
        _collector.reset(token)


def summarize_names(names: list[str], limit: int = 6) -> str:
    """Return the first `limit` of `names`, comma-separated, and a count of the rest."""
    omitted_count = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
