"""The transport interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

TRANSPORTS = ("auto", "distributed", "shared_memory")

PeerTensors = Sequence[tuple[int, torch.Tensor]]  # (peer rank, contiguous tensor to send or fill)
PendingWaits = list[Callable[[], object]]


class Transport(ABC):
    """One rank's connection to its peers. Two ranks must start their exchanges with each other in the same order."""

    def __init__(self, rank: int, scalar_device: torch.device) -> None:
        self.rank = rank
        self.scalar_device = scalar_device  # the device from which a scalar is cheapest to send
        self.bytes_sent, self.seconds_waited, self.waiting = 0, 0.0, False

    def start_exchange(self, sends: PeerTensors, receives: PeerTensors) -> PendingWaits:
        """Start `sends` and `receives` without blocking. Their tensors must not be accessed until `wait` returns."""
        sends, receives = ([(peer, x) for peer, x in parts if x.numel()] for parts in (sends, receives))
        self.bytes_sent += sum(x.nbytes for _, x in sends)
        return self._start_transfers(sends, receives) if sends or receives else []

    def wait(self, pending: PendingWaits) -> None:
        start, self.waiting = time.perf_counter(), True
        for finish in pending:
            finish()
        self.seconds_waited, self.waiting = self.seconds_waited + time.perf_counter() - start, False

    def all_reduce_max(self, value: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        """Return the maximum of the scalar `value` over `ranks`."""
        values = value.repeat(len(ranks), 1)
        receives = [(peer, slot) for peer, slot in zip(ranks, values, strict=True) if peer != self.rank]
        self.wait(self.start_exchange([(peer, value.reshape(1)) for peer, _ in receives], receives))
        return values.amax()

    @abstractmethod
    def _start_transfers(self, sends: PeerTensors, receives: PeerTensors) -> PendingWaits: ...
