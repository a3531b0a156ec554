"""Two machines against one. Each is a network namespace with one core, and tc slows the link between them. Linux only.

The model is a narrow Z-Image, whose step on a core takes about as long as the real one's on an RTX 4090. Its latents
have the real size. Whole runs are timed, in fp32.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

if "PLUMBLINE_NAMESPACE" not in os.environ:  # before torch starts any thread
    os.environ |= {"PLUMBLINE_NAMESPACE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
LOCAL_CORE, REMOTE_CORE = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {LOCAL_CORE})

from common import (
    NARROW_TEXT_WIDTH,
    environment,
    load_model,
    print_header,
    print_row,
    sample_euler,
    save_random_transformer,
)

# isort: split
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher

from comfyui_plumbline.parallel import residency
from comfyui_plumbline.parallel.multi_node.remote_node import RemoteNode, RequiredFiles
from comfyui_plumbline.parallel.proxy import parallelize_model
from comfyui_plumbline.parallel.workers.transfer import serialize_model
from comfyui_plumbline.sampling.tiling.attach import enable_tiling
from comfyui_plumbline.utils.messages import capture_messages
from comfyui_plumbline.verify.reference_pipeline import compute_max_error

LOCAL_ADDRESS, REMOTE_ADDRESS = "10.0.0.1", "10.0.0.2"


class Case(NamedTuple):
    batch: int = 1
    cfg: float = 1
    tiles: tuple[int, int] = (1, 1)  # down and across
    rate: str = "1gbit"
    half_speed: bool = False
    disconnect: bool = False  # the link goes down as the first step is sent


CASES = {
    "batch": Case(batch=2),
    "cfg": Case(cfg=3),
    "one": Case(),
    "tiles": Case(tiles=(5, 7)),
    "tiles-half-speed": Case(tiles=(5, 7), half_speed=True),
    "10mbit": Case(batch=2, rate="10mbit"),
    "disconnect": Case(batch=2, disconnect=True),
}


def time_run(model: ModelPatcher, case: Case, side: int, steps: int) -> tuple[float, torch.Tensor]:
    """Return a run's seconds and its latent. `side` is the tile size in pixels."""
    generator, overlap = torch.Generator().manual_seed(0), side // 8
    latent_size = [(count * (side - overlap) + overlap) // 8 for count in case.tiles]
    noise = torch.randn(case.batch, 16, *latent_size, generator=generator)
    prompts = tuple([[torch.randn(1, 32 + n, NARROW_TEXT_WIDTH, generator=generator), {}]] for n in (0, 1))
    model = enable_tiling(model, side, overlap) if case.tiles != (1, 1) else model
    start = time.perf_counter()
    result = sample_euler(model, *prompts, noise, torch.linspace(0.5, 0, steps + 1), case.cfg)
    return time.perf_counter() - start, result


@contextmanager
def start_process(*command: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def run_shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def create_remote_namespace(stack: ExitStack) -> list[str]:
    """Create the remote node's network namespace, and return the command prefix that enters it."""
    remote_pid = stack.enter_context(start_process("unshare", "--net", "sleep", "infinity")).pid
    while Path(f"/proc/{remote_pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
        time.sleep(0.05)
    remote_prefix = ["nsenter", f"--net=/proc/{remote_pid}/ns/net", "taskset", "-c", str(REMOTE_CORE)]
    run_shell(f"ip link add name wire type veth peer name wire netns {remote_pid}")
    for address, prefix in ((LOCAL_ADDRESS, []), (REMOTE_ADDRESS, remote_prefix)):
        run_shell(f"ip link set lo up; ip address add {address}/24 dev wire; ip link set wire up", *prefix)
    return remote_prefix


def join_cluster(stack: ExitStack, directory: Path, remote_prefix: list[str]) -> None:
    main = [sys.executable, environment.ROOT / "__main__.py", "--comfyui", environment.COMFYUI]
    invitation = directory / "key"
    folder_paths.set_user_directory(str(directory / "user"))
    (directory / "custom_nodes").mkdir()
    stack.enter_context(start_process(*main, "invite", LOCAL_ADDRESS, invitation, "--base-directory", directory))
    while not invitation.exists():
        time.sleep(0.1)
    flags = "--base-directory", directory, "--use-pytorch-cross-attention"
    stack.enter_context(start_process(*remote_prefix, *main, "join", invitation, *flags))


def remeasure_remote_node(model: ModelPatcher, remote_copy: Path) -> None:
    """Touch `remote_copy`, so that the remote node reloads the model and measures its speed again."""
    next(remote_copy.glob("*.safetensors")).touch()
    while not (machines := residency.pool_manager.node_registry.list_nodes()):
        time.sleep(0.1)
    machines[0].invalidate_state()
    with capture_messages():
        while not machines[0].request_profile(RequiredFiles(serialize_model(model), {})):
            time.sleep(0.1)


def disconnect_before(step: Callable[..., object]) -> Callable[..., object]:
    def disconnect_and_step(*arguments: object) -> object:
        run_shell("ip link set wire down")
        return step(*arguments)

    return disconnect_and_step


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES][:-1], help="disconnect must be the last")
    parser.add_argument("--side", type=int, default=1024, help="of an image or a tile, in pixels")
    parser.add_argument("--steps", type=int, default=4, help="a tile has half as many")
    parser.add_argument("--split", default="auto")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        remote_prefix = create_remote_namespace(stack)
        stack.callback(residency.release_pool)
        join_cluster(stack, directory, remote_prefix)
        model_directory = save_random_transformer("z-image-turbo", head_count=2, depth=2)
        single = load_model(model_directory, "z-image-turbo", "fp32")
        remote_copy = shutil.copytree(model_directory, directory / "models" / "diffusers" / "copy")
        parallel, baselines, measured_conditions = parallelize_model(single, "auto", options.split), {}, None
        time_run(single, Case(batch=2), options.side, 2)  # or the first case would pay for growing the heap
        print_header("Case", "One machine, s", "Two, s", "Speed-up", "Largest difference", "Shared")
        for name in options.cases:
            case = CASES[name]
            work, steps = case[:3], options.steps if case.tiles == (1, 1) else options.steps // 2
            baselines[work] = single_seconds, expected = baselines.get(work) or time_run(
                single, case, options.side, steps
            )
            with ExitStack() as case_stack:
                if case.half_speed:  # a busy loop takes half of its core
                    case_stack.enter_context(start_process(*remote_prefix, sys.executable, "-c", "while True: pass"))
                if measured_conditions != (measured_conditions := (case.rate, case.half_speed)):
                    for prefix in ([], remote_prefix):
                        run_shell(
                            f"tc qdisc replace dev wire root tbf rate {case.rate} burst 64kb latency 50ms", *prefix
                        )
                    remeasure_remote_node(single, remote_copy)
                    time_run(parallel, Case(batch=2), options.side, 1)  # starts this machine's worker
                if case.disconnect:
                    case_stack.enter_context(
                        patch.object(RemoteNode, "submit_steps", disconnect_before(RemoteNode.submit_steps))
                    )
                with capture_messages() as messages:
                    parallel_seconds, actual = time_run(parallel, case, options.side, steps)
            shared = "yes" if "side by side" in "".join(messages) else "no"
            print_row(
                name,
                f"{single_seconds:.1f}",
                f"{parallel_seconds:.1f}",
                f"{single_seconds / parallel_seconds:.2f}",
                f"{compute_max_error(actual, expected):.0e}",
                shared,
            )


if __name__ == "__main__":
    main()
