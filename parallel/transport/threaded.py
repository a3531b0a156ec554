"""An asynchronous transport over blocking channels. Each channel has a thread and, on a GPU, a side stream."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from .base import PeerTensors, PendingWaits, Transport

Channel = Callable[[torch.Tensor], object]  # blocks while it sends a tensor to one peer, or fills it from one


class ThreadedTransport(Transport):
    """A transport whose threads wait on a CUDA event, and never synchronize the whole compute stream."""

    def __init__(
        self, rank: int, device: torch.device, senders: Mapping[int, Channel], receivers: Mapping[int, Channel]
    ) -> None:
        super().__init__(rank, torch.device("cpu"))
        self.senders = {peer: _ChannelThread(channel, device) for peer, channel in senders.items()}
        self.receivers = {peer: _ChannelThread(channel, device) for peer, channel in receivers.items()}

    def _start_transfers(self, sends: PeerTensors, receives: PeerTensors) -> PendingWaits:
        transfers = [(self.senders[peer], x) for peer, x in sends] + [(self.receivers[peer], x) for peer, x in receives]
        # Receives wait for this event too, because queued kernels may still use the same memory.
        ready = torch.cuda.current_stream().record_event() if transfers[0][1].is_cuda else None
        return [thread.executor.submit(thread.transfer_tensor, x, ready).result for thread, x in transfers]


class _ChannelThread:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.channel, self.executor = channel, ThreadPoolExecutor(1)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @torch.inference_mode()
    def transfer_tensor(self, tensor: torch.Tensor, ready: torch.cuda.Event | None) -> None:
        if self.stream is None or ready is None:
            self.channel(tensor)
            return
        self.stream.wait_event(ready)
        with torch.cuda.stream(self.stream):
            self.channel(tensor)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
