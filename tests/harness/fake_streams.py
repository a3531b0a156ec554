"""CUDA streams and events for the fake GPU, modeled as vector clocks.

Operations run when they are enqueued, so results never show a race. The clocks record the happens-before order, which
reveals data races and the uploads that cannot overlap any compute.
"""

import threading
from collections import Counter
from contextlib import contextmanager

MATMUL_COUNT = "matmuls"  # the clock key that counts enqueued matmuls


class Event:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def record(self, stream=None):
        self.clock = Counter((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        HOST_SYNC_EVENT.clock |= self.clock


class Stream:
    """A stream whose `clock` counts, for each stream, the operations that happen before its next one."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        self.clock = Counter()
        STREAMS.append(self)

    def wait_stream(self, other):
        self.clock |= other.clock
        _resolve_uploads()

    wait_event, synchronize = wait_stream, Event.synchronize

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def is_ordered_after(self, stream, tick):
        return max(self.clock[stream], HOST_SYNC_EVENT.clock[stream]) >= tick

    def record_access(self, storage, writes):
        """Record a read or write of `storage`, and return True if it races with an earlier access."""
        self.clock[self] += 1
        written, read = (vars(storage).setdefault(name, {}) for name in ("written", "read"))
        earlier = [*written.items(), *(read.items() if writes else ())]
        (written if writes else read)[self] = self.clock[self]
        return not all(self.is_ordered_after(*use) for use in earlier)

    def record_upload(self, on_serial):
        """Record an upload. Call `on_serial` if the compute stream waits for it with no matmul to overlap it."""
        self.clock[self] += 1
        _UPLOADS.append((self, Counter(self.clock), on_serial))
        _resolve_uploads()


def _resolve_uploads():
    for upload in _UPLOADS[:]:
        sender, clock, on_serial = upload
        if COMPUTE_STREAM.is_ordered_after(sender, clock[sender]):
            _UPLOADS.remove(upload)
            if clock[MATMUL_COUNT] == COMPUTE_STREAM.clock[MATMUL_COUNT]:
                on_serial()


STREAMS, _UPLOADS = [], []
COMPUTE_STREAM, HOST_SYNC_EVENT = Stream(), Event()  # the default stream; all work the host has waited for
_THREAD_STATE = threading.local()


def current_stream(*_):
    return getattr(_THREAD_STATE, "stream", COMPUTE_STREAM)


@contextmanager
def stream(new_stream):
    previous_stream, _THREAD_STATE.stream = current_stream(), new_stream or current_stream()
    try:
        yield
    finally:
        _THREAD_STATE.stream = previous_stream


def synchronize_all():
    for cuda_stream in STREAMS:
        cuda_stream.synchronize()
