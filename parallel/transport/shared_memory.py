"""A transport without NCCL or gloo: one ring buffer of shared, pinned memory per ordered pair of workers.

The mappings are anonymous, so Docker's small /dev/shm does not limit them, and they are freed with the last process.
"""

import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import reduction
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

import torch

from ...comfy_compat.memory import pin_tensors
from .threaded import ThreadedTransport, as_bytes

SLOT_COUNT = 8
RING_BYTES = 32 << 20  # in total, for all of a worker's peers

_PAGE_BYTES = 1 << 16


class RingBuffer:
    """One end of a ring buffer. The sender signals a full slot with one byte, and the receiver a free slot."""

    def __init__(self, connection: Connection, memory: mmap.mmap) -> None:
        self.connection, self.transfer_count = connection, 0
        self.slots = torch.frombuffer(memory, dtype=torch.uint8).view(SLOT_COUNT, -1)
        pin_tensors([self.slots], ExitStack())  # never unpinned

    def send_tensor(self, tensor: torch.Tensor) -> None:
        for chunk in as_bytes(tensor).split(self.slots.shape[1]):
            if self.transfer_count >= SLOT_COUNT:
                self.connection.recv_bytes()
            self._get_next_slot(chunk).copy_(chunk)
            self.connection.send_bytes(b".")

    def receive_tensor(self, tensor: torch.Tensor) -> None:
        for chunk in as_bytes(tensor).split(self.slots.shape[1]):
            self.connection.recv_bytes()
            chunk.copy_(self._get_next_slot(chunk))
            self.connection.send_bytes(b".")

    def _get_next_slot(self, chunk: torch.Tensor) -> torch.Tensor:
        self.transfer_count += 1
        return self.slots[(self.transfer_count - 1) % SLOT_COUNT, : len(chunk)]


def create_listener(directory: Path, rank: int, world_size: int, key: bytes) -> Listener:
    """Listen on a named pipe or a Unix socket, never the network. Clients must authenticate with `key`."""
    address = rf"\\.\pipe\{directory.name}-{rank}" if sys.platform == "win32" else str(directory / str(rank))
    return Listener(address, backlog=world_size, authkey=key)


def connect_transport(
    listener: Listener, addresses: Sequence[str], rank: int, key: bytes, device: torch.device
) -> ThreadedTransport:
    """Connect to all `addresses`, which must be listening. Only bytes are sent: `Connection.send` uses pickle."""
    peers = [peer for peer in range(len(addresses)) if peer != rank]
    size = RING_BYTES // max(len(peers), 1) // _PAGE_BYTES * _PAGE_BYTES

    def accept_peer() -> tuple[int, Connection, mmap.mmap]:
        connection = listener.accept()
        return connection.recv_bytes()[0], connection, _open_mapping(connection, size)

    with listener, ThreadPoolExecutor(1) as acceptor:
        accept_futures, senders = [acceptor.submit(accept_peer) for _ in peers], {}
        for peer in peers:
            connection = Client(addresses[peer], authkey=key)
            connection.send_bytes(bytes([rank]))
            senders[peer] = RingBuffer(connection, _create_mapping(connection, size)).send_tensor
        accepted = (future.result() for future in accept_futures)
        receivers = {peer: RingBuffer(connection, memory).receive_tensor for peer, connection, memory in accepted}
    return ThreadedTransport(rank, device, senders, receivers)


if sys.platform == "win32":  # a mapping of the paging file, which by default only the same user can open

    def _create_mapping(connection: Connection, size: int) -> mmap.mmap:
        memory = mmap.mmap(-1, size, tagname=(name := f"plumbline-{secrets.token_hex(16)}"))
        connection.send_bytes(name.encode())
        return memory

    def _open_mapping(connection: Connection, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, tagname=connection.recv_bytes().decode())

else:  # anonymous memory, whose file descriptor is sent to the peer

    def _create_mapping(connection: Connection, size: int) -> mmap.mmap:
        linux = sys.platform == "linux"
        with os.fdopen(os.memfd_create("plumbline"), "r+b") if linux else tempfile.TemporaryFile() as file:
            file.truncate(size)
            reduction.send_handle(connection, file.fileno(), None)
            return mmap.mmap(file.fileno(), size)

    def _open_mapping(connection: Connection, size: int) -> mmap.mmap:
        with os.fdopen(reduction.recv_handle(connection), "r+b") as file:
            return mmap.mmap(file.fileno(), size)
