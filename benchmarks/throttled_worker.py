"""A worker for multi_gpu.py, throttled to the bytes per second in the file that PLUMBLINE_LINK_RATE names."""

import os
import runpy
import time
from collections import deque
from pathlib import Path

from comfyui_plumbline.parallel.transport.threaded import ThreadedTransport

original_init, original_start = ThreadedTransport.__init__, ThreadedTransport._start_transfers
arrival_times = deque[float]()  # of the queued tensors; there is only one peer
link_free_time = 0.0


def schedule_arrivals(self, sends, receives):
    """Schedule transfers back to back, as on a bus, so that thread wake-up latency does not accumulate."""
    global link_free_time
    rate = float(Path(os.environ["PLUMBLINE_LINK_RATE"]).read_text())
    for _, tensor in sends:
        arrival_times.append(link_free_time := max(link_free_time, time.monotonic()) + tensor.nbytes / rate)
    return original_start(self, sends, receives)


def delay_sender(send):
    def send_on_schedule(tensor):
        time.sleep(max(0, arrival_times.popleft() - time.monotonic()))
        send(tensor)

    return send_on_schedule


def init_throttled(self, rank, device, senders, receivers):
    original_init(self, rank, device, {peer: delay_sender(send) for peer, send in senders.items()}, receivers)


ThreadedTransport.__init__, ThreadedTransport._start_transfers = init_throttled, schedule_arrivals
runpy.run_path(str(Path(__file__).resolve().parents[1] / "__main__.py"), run_name="__main__")
