"""The Dask layer: node membership, liveness and RPC, over mutual TLS.

`invite` runs a scheduler and `join` a worker. ComfyUI polls the scheduler for workers, and calls them directly.
"""

import asyncio
import logging
import platform
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Thread
from typing import Any

import dask
from distributed import Scheduler, Security, Worker
from distributed.comm import connect
from distributed.comm.addressing import get_address_host
from distributed.compatibility import asyncio_run
from distributed.core import ConnectionPool

from .invitation import Credentials

PrintLine = Callable[[str], object]

_NODE_TIMEOUT_SECONDS = 5  # Dask also checks at this interval, so detection may take twice as long
_POLL_SECONDS = 0.5
_DASK_CONFIG = {
    "distributed.scheduler.worker-ttl": f"{_NODE_TIMEOUT_SECONDS}s",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.diagnostics.nvml": False,
}


class _NoHttpMixin:
    """Disables the unencrypted HTTP port that every Dask server opens."""

    def start_http_server(self, *_: object, **__: object) -> None:
        pass


class _DaskScheduler(_NoHttpMixin, Scheduler):
    pass


class _DaskWorker(_NoHttpMixin, Worker):
    pass


def _build_security(credentials: Credentials, trusted_certificates: str) -> Security:
    tls_options = {f"tls_{role}_key": credentials.key for role in ("scheduler", "worker", "client")}
    tls_options |= {f"tls_{role}_cert": credentials.certificate for role in ("scheduler", "worker", "client")}
    return Security(
        require_encryption=True, tls_ca_file=trusted_certificates, tls_min_version=ssl.TLSVersion.TLSv1_3, **tls_options
    )


def run_server(server: Coroutine[Any, Any, None]) -> None:
    """Run `server` until it returns. Tornado needs a selector event loop, which is not the default on Windows."""
    dask.config.set(_DASK_CONFIG)
    for name in ("distributed", "tornado"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    asyncio_run(server, loop_factory=asyncio.SelectorEventLoop)


async def run_scheduler(credentials: Credentials, is_valid: Callable[[], bool], print_line: PrintLine) -> None:
    """Accept remote nodes until `is_valid` returns False."""
    host, port = credentials.address.split(":")
    security = _build_security(credentials, credentials.peer_certificate + credentials.certificate)
    scheduler = _DaskScheduler(host=host, port=int(port), protocol="tls", security=security, dashboard=False)
    try:
        await scheduler
    except RuntimeError as error:
        cause = getattr(error.__cause__, "strerror", error)
        raise ValueError(
            f"Cannot listen at {credentials.address} ({cause}). Enter this machine's own address. If the port is "
            f"in use, add another, such as {host}:{int(port) + 1}."
        ) from None
    print_line(f"Machines can join at {credentials.address} while this runs. Stop it with Ctrl+C.")
    previous_nodes: dict[str, str] = {}
    async with scheduler:
        while is_valid():
            current_nodes = _get_node_names(scheduler.identity())
            for address in previous_nodes.keys() ^ current_nodes.keys():
                print_line(
                    f"{current_nodes[address]} has joined."
                    if address in current_nodes
                    else f"{previous_nodes[address]} has left."
                )
            previous_nodes = current_nodes
            await asyncio.sleep(_POLL_SECONDS)


async def run_worker(
    credentials: Credentials, handlers: Mapping[str, Callable[..., Awaitable[Any]]], print_line: PrintLine
) -> None:
    """Serve the RPC `handlers`, and reconnect whenever the connection is lost."""
    try:
        arguments = (security := _build_security(credentials, credentials.peer_certificate)).get_connection_args(
            "worker"
        )
    except (OSError, ValueError, TypeError):
        raise ValueError("The keys in this invitation are corrupt. Copy the file that `invite` wrote.") from None
    while True:
        print_line(f"Waiting for `invite` to run at {credentials.address}.")
        host = await _find_local_address(f"tls://{credentials.address}", arguments)
        worker = _DaskWorker(
            f"tls://{credentials.address}",
            host=host,
            protocol="tls",
            security=security,
            nthreads=1,
            memory_limit=0,
            dashboard=False,
            death_timeout=_NODE_TIMEOUT_SECONDS,
            startup_information={"machine": lambda _: platform.node()},
        )
        worker.handlers.update(handlers)
        with suppress(OSError, RuntimeError, asyncio.TimeoutError):
            async with worker:
                print_line("Joined. ComfyUI can use this machine's GPUs until you stop this with Ctrl+C.")
                await worker.finished()
        await asyncio.sleep(_POLL_SECONDS)


async def _find_local_address(scheduler: str, arguments: Mapping[str, Any]) -> str:
    """Wait until `scheduler` is reachable, and return the local address of the connection to it."""
    while True:
        try:
            comm = await connect(scheduler, timeout=_NODE_TIMEOUT_SECONDS, **arguments)
        except OSError as error:
            if isinstance(error.__context__, ssl.SSLCertVerificationError):
                raise ValueError("This invitation was withdrawn, or is another machine's. Copy the new one.") from None
            await asyncio.sleep(_POLL_SECONDS)
        else:
            address = get_address_host(comm.local_address)
            await comm.close()
            return address


def _get_node_names(identity: Mapping[str, Any]) -> dict[str, str]:
    """Return each node's display name, keyed by its address."""
    return {address: f"{worker.get('machine')} ({worker['host']})" for address, worker in identity["workers"].items()}


class ClusterClient:
    """ComfyUI's RPC client. It polls the scheduler in a thread, so that no run blocks on that, and opens no port."""

    def __init__(self, credentials: Credentials, is_valid: Callable[[], bool]) -> None:
        self.credentials = credentials
        self.node_names: dict[str, str] = {}
        self._pending_calls: dict[asyncio.Task[Any], str] = {}  # task -> node address
        self._loop, first_poll_done = asyncio.SelectorEventLoop(), Event()
        self._thread = Thread(
            target=self._loop.run_until_complete, args=(self._poll_scheduler(is_valid, first_poll_done),), daemon=True
        )
        self._thread.start()
        first_poll_done.wait(2 * _POLL_SECONDS)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def submit_call(self, address: str, handler: str, **arguments: object) -> Future[Any]:
        """Call `handler` on the node at `address`. The future raises OSError if the node is lost."""
        if address not in self.node_names:
            raise ConnectionError
        return asyncio.run_coroutine_threadsafe(self._call_handler(address, handler, arguments), self._loop)

    async def _call_handler(self, address: str, handler: str, arguments: Mapping[str, object]) -> Any:
        if address not in self.node_names:
            raise ConnectionError
        task = asyncio.ensure_future(getattr(self._pool(address), handler)(**arguments))
        self._pending_calls[task] = address
        try:
            return await task
        except asyncio.CancelledError:
            raise ConnectionError from None
        finally:
            del self._pending_calls[task]

    async def _poll_scheduler(self, is_valid: Callable[[], bool], first_poll_done: Event) -> None:
        arguments = _build_security(
            self.credentials, self.credentials.peer_certificate + self.credentials.certificate
        ).get_connection_args("client")
        async with ConnectionPool(
            connection_args=arguments, timeout=_NODE_TIMEOUT_SECONDS, deserializers=[]
        ) as self._pool:
            while is_valid():
                try:
                    identity = self._pool(f"tls://{self.credentials.address}").identity(n_workers=-1)
                    self._update_nodes(_get_node_names(await asyncio.wait_for(identity, _NODE_TIMEOUT_SECONDS)))
                except (OSError, asyncio.TimeoutError):
                    self._update_nodes({})
                first_poll_done.set()
                await asyncio.sleep(_POLL_SECONDS)
            self._update_nodes({})
            await asyncio.sleep(_POLL_SECONDS)  # let the canceled calls finish

    def _update_nodes(self, node_names: dict[str, str]) -> None:
        for address in self.node_names.keys() - node_names.keys():
            self._pool.remove(address)
        self.node_names = node_names
        for task, address in self._pending_calls.items():
            if address not in node_names:
                task.cancel()
