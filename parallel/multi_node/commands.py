"""The commands `invite`, `withdraw` and `join`."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ...comfy_compat.startup import initialize_like_server, resolve_user_directory
from . import invitation

PrintLine = Callable[[str], object]


def run_invite(address: str, file: Path, flags: list[str], print_line: PrintLine) -> None:
    network, store_path = _import_network(), invitation.get_store_path(resolve_user_directory(flags))
    try:
        credentials = invitation.create_invitation(address, file, store_path)
    except OSError as error:
        raise ValueError(
            f"The invitation cannot be written to {file} ({error.strerror}). Specify another file."
        ) from None
    print_line(
        f"Copy {file} to the other machine, and run `join` with it there. It grants access to both, so keep it secret."
    )
    stored = invitation.load_stored_credentials(store_path)
    network.run_server(
        network.run_scheduler(credentials, lambda: invitation.load_stored_credentials(store_path) == stored, print_line)
    )
    print_line("The invitation was withdrawn.")


def run_withdraw(flags: list[str], print_line: PrintLine) -> None:
    if not (store_path := invitation.get_store_path(resolve_user_directory(flags))).exists():
        raise ValueError(f"There is no invitation in {store_path.parent}. Add the flags that you passed to `invite`.")
    store_path.unlink()
    print_line("The invitation is withdrawn. No copy of it lets a machine join any more.")


def run_join(file: Path, devices: str, flags: list[str], print_line: PrintLine) -> None:
    credentials, network = invitation.read_invitation(file), _import_network()
    initialize_like_server(flags)
    from comfy import model_management  # deferred: ComfyUI parses its flags on import

    from ..devices import WORKER_DEVICE_TYPES, count_usable_gpus, parse_devices
    from .remote_worker import RemoteWorker

    if model_management.get_torch_device().type not in WORKER_DEVICE_TYPES:
        raise ValueError(
            f"Workers cannot run on {model_management.get_torch_device()}. "
            "Join with a machine that has an NVIDIA or AMD GPU."
        )
    worker = RemoteWorker(
        parse_devices(
            devices, model_management.get_torch_device(), count_usable_gpus(model_management.get_torch_device())
        ),
        print_line,
    )
    try:
        network.run_server(network.run_worker(credentials, worker.handlers, print_line))
    finally:
        worker.close()


def _import_network() -> ModuleType:
    try:
        import cryptography  # noqa: F401

        from . import network
    except ImportError:
        hint = f"With ComfyUI's Python, run: -m pip install {invitation.REQUIRED_PACKAGES}"
        raise ValueError(f"A second machine needs two more packages. {hint}") from None
    return network
