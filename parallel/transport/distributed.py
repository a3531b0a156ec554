"""The torch.distributed transport: NCCL between GPUs if it is available, and gloo otherwise."""

import shutil
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import permutations
from pathlib import Path

import torch
import torch.distributed as dist

from .base import PeerTensors, PendingWaits, Transport
from .threaded import ThreadedTransport, as_bytes

_NCCL_SHM_BYTES = 256 << 20  # an upper estimate per GPU; Docker's default /dev/shm is 64 MB in total


def uses_nccl(devices: Sequence[str]) -> bool:
    return devices[0] != "cpu" and dist.is_available() and dist.is_nccl_available()


def should_use_nccl(devices: Sequence[str]) -> bool:
    """Return True if NCCL beats shared memory. Without peer-to-peer it also copies via RAM, using GPU cores."""
    if len(devices) < 2 or not uses_nccl(devices):
        return False
    has_peer_access = all(torch.cuda.can_device_access_peer(*pair) for pair in permutations(devices, 2))
    return has_peer_access and shutil.disk_usage("/dev/shm").free >= len(devices) * _NCCL_SHM_BYTES


def connect_transport(store: Path, rank: int, world_size: int, device: torch.device, nccl: bool) -> Transport:
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=dist.FileStore(str(store), world_size),  # a TCPStore would listen on every interface
        rank=rank,
        world_size=world_size,
        timeout=timedelta(days=1),  # the pool enforces timeouts
    )
    peers = [peer for peer in range(world_size) if peer != rank]
    senders, receivers = (
        {peer: partial(transfer, peer) for peer in peers} for transfer in (_send_tensor, _receive_tensor)
    )
    transport = NcclTransport(rank, device) if nccl else ThreadedTransport(rank, device, senders, receivers)
    # NCCL allocates its buffers at the first exchange, which must precede loading the weights.
    transport.all_reduce_max(torch.zeros((), device=device), range(world_size))
    return transport


class NcclTransport(Transport):
    """NCCL transfers on its own stream. `wait` blocks the compute stream, not the host."""

    def _start_transfers(self, sends: PeerTensors, receives: PeerTensors) -> PendingWaits:
        operations = [dist.P2POp(dist.isend, x, peer) for peer, x in sends]
        operations += [dist.P2POp(dist.irecv, x, peer) for peer, x in receives]
        return [work.wait for work in dist.batch_isend_irecv(operations)]


def _send_tensor(peer: int, tensor: torch.Tensor) -> None:
    dist.send(as_bytes(tensor).cpu(), peer)  # gloo sends only CPU tensors


def _receive_tensor(peer: int, tensor: torch.Tensor) -> None:
    cpu_tensor = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
    dist.recv(as_bytes(cpu_tensor), peer)
    tensor.copy_(cpu_tensor)
