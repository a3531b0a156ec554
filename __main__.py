"""The command line: `python custom_nodes/comfyui-plumbline verify`, run in ComfyUI's directory with its Python."""

import argparse
import importlib.util
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
PACKAGE_NAME = "comfyui_plumbline"


def register_package(comfyui_directory: Path) -> None:
    """Import the package as `PACKAGE_NAME`. Its directory stays off sys.path, where `nodes` would shadow ComfyUI's."""
    sys.path[:] = [str(comfyui_directory), *(entry for entry in sys.path if Path(entry).resolve() != PACKAGE_DIRECTORY)]
    spec = importlib.util.spec_from_file_location(PACKAGE_NAME, PACKAGE_DIRECTORY / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[PACKAGE_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACKAGE_NAME])


def run_worker(comfyui_directory: Path) -> None:
    # Move the pipes off the standard streams: libraries print to stdout, and on Windows hang while stdin is being read.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    register_package(comfyui_directory)
    from comfyui_plumbline.parallel.workers.serve import WorkerServer

    WorkerServer(requests, replies).serve_forever()


def run_multi_node_command(options: argparse.Namespace, flags: list[str]) -> None:
    from comfyui_plumbline.parallel.multi_node import commands

    print_line = partial(print, flush=True)
    try:
        with suppress(KeyboardInterrupt):
            if options.command == "invite":
                commands.run_invite(options.address, options.file, flags, print_line)
            elif options.command == "join":
                commands.run_join(options.file, options.devices, flags, print_line)
            else:
                commands.run_withdraw(flags, print_line)
    except ValueError as error:
        sys.exit(str(error))
    os._exit(0)  # do not wait for a thread that is hashing a model


def main() -> None:
    parser = argparse.ArgumentParser(prog="plumbline", epilog="Add the flags that you start ComfyUI with.")
    parser.add_argument(
        "--comfyui", type=Path, default=Path.cwd(), help="ComfyUI's directory (default: the current directory)"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="{verify,gpu,invite,withdraw,join}")
    commands.add_parser("worker")
    verify = commands.add_parser("verify", help="compare tiny models with the official pipelines on this machine")
    verify.add_argument("--devices", default="auto", help="as in Plumbline Parallel: auto, 0,1 or cpu,cpu")
    gpu = commands.add_parser("gpu", help="verify on one GPU, and benchmark against the built-in nodes")
    gpu.add_argument("--quick", action="store_true", help="benchmark only the two most used templates")
    invite = commands.add_parser("invite", help="on the ComfyUI machine: accept remote machines while this runs")
    invite.add_argument("address", help="this machine's LAN address, such as 192.168.1.20 or 192.168.1.20:8189")
    invite.add_argument("file", type=Path, help="where to write the invitation")
    commands.add_parser("withdraw", help="on the ComfyUI machine: revoke every copy of the invitation")
    join = commands.add_parser("join", help="on a remote machine: serve its GPUs to ComfyUI while this runs")
    join.add_argument("file", type=Path, help="the invitation file")
    join.add_argument("--devices", default="auto", help="the GPUs to serve: auto, or indices such as 0,1")
    options, flags = parser.parse_known_args()
    if not (options.comfyui / "comfy" / "sd.py").is_file():
        parser.error(f"{options.comfyui} is not ComfyUI's directory. Run this from there, or pass --comfyui.")

    if options.command == "worker":
        return run_worker(options.comfyui.resolve())
    register_package(options.comfyui.resolve())
    if options.command in ("invite", "withdraw", "join"):
        return run_multi_node_command(options, flags)
    os.environ.update(TQDM_DISABLE="1", DIFFUSERS_VERBOSITY="error")  # they would interleave with the report
    from comfyui_plumbline.comfy_compat.startup import initialize_like_server

    initialize_like_server(flags)
    from comfyui_plumbline.verify.report import Report  # ComfyUI parses its flags on import

    print_line = partial(print, flush=True)
    report = Report(print_line)
    try:
        if options.command == "gpu":
            from comfyui_plumbline.verify.gpu import check_gpu

            check_gpu(report, flags, options.quick)
        else:
            from comfyui_plumbline.verify import checks

            checks.run_verify(options.devices, report)
    except (ValueError, ImportError) as error:
        sys.exit(str(error))
    print_line(report.verdict)
    os._exit(0 if report.passed else 1)  # ComfyUI's patchers print tracebacks during interpreter shutdown


if __name__ == "__main__":
    main()
