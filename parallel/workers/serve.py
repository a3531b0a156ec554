"""A worker's main loop. It serves requests on its pipes, and exits as soon as the request pipe closes."""

import os
import time
import traceback
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import IO, TYPE_CHECKING

import torch

from ...comfy_compat.startup import initialize_comfyui
from .codec import Frame, read_frame, write_frame
from .signals import HEARTBEAT_INTERVAL_SECONDS, SIGNAL_CODEC, CancelStep, FailureReply, StartWorker, WorkerHeartbeat

if TYPE_CHECKING:
    from .rank import RankHandler


class WorkerServer:
    def __init__(self, request_pipe: IO[bytes], reply_pipe: IO[bytes]) -> None:
        self.request_pipe, self.reply_pipe, self.send_lock = request_pipe, reply_pipe, Lock()
        self.requests: SimpleQueue[Frame] = SimpleQueue()
        self.codec = SIGNAL_CODEC  # until ComfyUI has started
        self.busy, self.cancelled = Event(), Event()

    def serve_forever(self) -> None:
        Thread(target=self._read_requests, daemon=True).start()
        try:
            handler = self._initialize_rank(self.codec.unpack(self.requests.get()))
            Thread(target=self._send_heartbeats, args=(handler,), daemon=True).start()
            with torch.inference_mode():
                while True:
                    request = self.codec.unpack(self.requests.get())
                    self.busy.set()
                    reply = handler.handle_request(request)
                    self.busy.clear()
                    self._send_reply(reply)
                    del request, reply  # free their tensors before blocking on the next request
        except Exception as error:  # the pool reports it, and kills every worker
            traceback.print_exc()
            self._send_reply(FailureReply(f"{type(error).__name__}: {error}"))
            while True:
                self.requests.get()

    def _initialize_rank(self, start: StartWorker) -> "RankHandler":
        initialize_comfyui(**start.flags | {"cpu": start.device == "cpu", "cuda_malloc": False})
        torch.set_num_threads(start.thread_count)
        if start.device != "cpu":
            torch.cuda.set_device(start.device)
        from .messages import MESSAGE_CODEC  # deferred: ComfyUI parses its flags and selects its device on import
        from .rank import RankHandler

        self.codec = MESSAGE_CODEC
        return RankHandler(start.rank, start.world_size, self.cancelled)

    def _send_reply(self, message: object) -> None:
        with self.send_lock:
            write_frame(self.reply_pipe, self.codec.pack(message))

    def _read_requests(self) -> None:
        """Read the request pipe in a thread, so that a worker blocked in an exchange still exits with ComfyUI."""
        cancel = SIGNAL_CODEC.pack(CancelStep())
        try:
            while True:
                if (frame := read_frame(self.request_pipe)) == cancel:
                    self.cancelled.set()
                else:
                    self.cancelled.clear()
                    self.requests.put(frame)
                del frame
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _send_heartbeats(self, handler: "RankHandler") -> None:
        while self.busy.wait():
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)
            self._send_reply(WorkerHeartbeat(handler.progress.completed_blocks, handler.waiting))
