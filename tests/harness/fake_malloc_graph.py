"""comfy-aimdo's allocation graph, the memory compiler, for the fake GPU.

As in the native code, a thread has at most one active graph, named scopes nest inside its root scope, and pausing is a
flag and not a counter. An allocation that is alive when its scope ends is a rogue. Replay is not modeled, so there are
no graph breaks.
"""

import threading
import weakref
from contextlib import contextmanager

from . import fake_streams
from .fake_gpu import ALLOCATION_HOOKS, GPU_STATE, get_caller_location

ERROR_MESSAGE = "aimdo memory compile error"
_THREAD_STATE = threading.local()


def get_active_graph():
    return getattr(_THREAD_STATE, "graph", None)


def _check_state(condition):
    if not condition:
        raise RuntimeError(ERROR_MESSAGE)


class MallocGraph:
    def __init__(self, stream, assert_graph_breaks=False):
        self.stream, self.is_paused, self.rogue_count = stream, False, 0
        self.scopes = []  # (name, {storage: source location}), innermost last
        self.push()

    def push(self, name=None):
        _check_state(get_active_graph() is (None if name is None else self))
        _THREAD_STATE.graph = self
        self.scopes.append((name, weakref.WeakKeyDictionary()))
        GPU_STATE.counts["malloc graph scopes"] += name is None

    def pop(self):
        """End the innermost scope, and return whether the graph broke."""
        _check_state(get_active_graph() is self)
        _, allocations = self.scopes.pop()
        self.rogue_count += len(allocations)
        GPU_STATE.rogues += allocations.values()
        if not self.scopes:
            _THREAD_STATE.graph = None
        return False

    def abort(self):
        while self.scopes:
            self.pop()

    def iterate(self, name=None):
        """End the innermost named scope if `name` is its name or None, then begin a scope `name`."""
        if len(self.scopes) > 1 and name in (None, self.scopes[-1][0]):
            self.pop()
        if name is not None:
            self.push(name)
        return False

    def pause(self, sync=False):
        _check_state(get_active_graph() is self)
        self.is_paused = True

    def resume(self, sync=False):
        _check_state(get_active_graph() is self)
        self.is_paused = False

    @contextmanager
    def use_stream(self, stream):
        _check_state(get_active_graph() is self)
        previous_stream, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous_stream


def record_allocation(storage):
    graph = get_active_graph()
    if graph and not graph.is_paused and graph.stream is fake_streams.current_stream() and storage.nbytes():
        graph.scopes[-1][1][storage] = get_caller_location(__file__)


def install_fakes():
    from comfy_aimdo import malloc_graph

    malloc_graph.record = MallocGraph
    ALLOCATION_HOOKS.append(record_allocation)
