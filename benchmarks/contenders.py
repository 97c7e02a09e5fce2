"""Each store's servers, and a client with the calls of Mooncake's that the comparison makes."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import shardwell as native
from cluster import PROGRAM, free_addresses, wait_for

from .harness import SPAWN, GiB, MiB, check
from .hosts import Hosts, enter

VALKEY = importlib.util.find_spec("redis") and (shutil.which("valkey-server") or shutil.which("redis-server"))
MOONCAKE = importlib.util.find_spec("mooncake")
# Mooncake is slower without these, and with its default queue it refuses batches of KV blocks.
TUNING = {
    "MC_STORE_MEMCPY": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": str(MiB),
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "GLOG_minloglevel": "2",
}
MEMORY = 2 * GiB


class Running(NamedTuple):
    """A store whose servers are up. Its functions are for a process on the host `client`."""

    connect: Callable[[], Any]
    servers: list[int]
    """Their process ids."""
    connect_natively: Callable[[], native.Store] | None = None


def stay_on_loopback() -> bool:
    """Mooncake's clients listen on every interface, so this process starts again where there is only one."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] or os.environ.pop("SHARDWELL_ISOLATED", None):
        return True
    launcher = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with contextlib.suppress(OSError):
        if subprocess.run([*launcher, "true"]).returncode == 0:
            os.execvpe("unshare", launcher + sys.orig_argv, os.environ | {"SHARDWELL_ISOLATED": "1"})
    print("Mooncake is left out: it needs a network namespace of its own.")
    return False


def _join(module: str, own: str, master: str, lent: int, **settings: str) -> Any:
    """Shardwell has `settings`, and Mooncake its tuning."""
    os.environ.update(settings or TUNING | {"MC_TCP_BIND_ADDRESS": own})
    client = importlib.import_module(module).MooncakeDistributedStore()
    check(client.setup(own, "P2PHANDSHAKE", lent, 64 * MiB, "tcp", "", master) == 0, "setup failed")
    return client


def _ports(count: int) -> list[int]:
    return [int(address.split(":")[1]) for address in free_addresses(count)]


def _wait_for_port(address: str, port: int) -> None:
    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    wait_for(listens, f"port {port} is open")


def _wait_for_nodes(connect: Callable[[], native.Store], count: int) -> None:
    with connect() as store:
        wait_for(lambda: len(store.status()["nodes"]) == count, "the nodes have joined")


@contextlib.contextmanager
def shardwell(
    hosts: Hosts, masters: int = 1, transport: str = "auto", own: bool = False, tls: bool = False
) -> Iterator[Running]:
    places = {f"master{number}": port for number, port in enumerate(_ports(masters))}
    listens = {host: f"{hosts.address(host)}:{port}" for host, port in places.items()}
    peers, settings = ",".join(listens.values()), {"SHARDWELL_TLS": str(tls).lower()}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def serve(host: str, *arguments: object) -> int:
            return stack.enter_context(hosts.server(host, PROGRAM, *arguments, env=os.environ | settings)).pid

        flags = ["--peers", peers, "--http", "off"]
        servers = [
            serve(host, "master", "--listen", address, "--data-dir", Path(folder, host), *flags)
            for host, address in listens.items()
        ]
        if not own:
            flags = ["--masters", peers, "--memory", str(MEMORY), "--listen", f"{hosts.address('memory')}:0"]
            servers.append(serve("memory", "node", *flags))
        natively = functools.partial(native.connect, peers, transport=transport, tls=tls)
        hosts.run("client", _wait_for_nodes, natively, int(not own))
        arguments = "shardwell.compat.mooncake.store", hosts.address("client"), peers, MEMORY * own
        connect = functools.partial(_join, *arguments, SHARDWELL_TRANSPORT=transport, **settings)
        yield Running(connect, servers, None if own else natively)


def _lend(namespace: str | None, own: str, master: str, parent: Any) -> None:
    enter(namespace)
    with contextlib.closing(_join("mooncake.store", own, master, MEMORY)):
        parent.send("ready")
        parent.recv()


@contextlib.contextmanager
def mooncake(hosts: Hosts, own: bool = False) -> Iterator[Running]:
    address, (port, metrics) = hosts.address("master0"), _ports(2)
    program, master = Path(MOONCAKE.submodule_search_locations[0], "mooncake_master"), f"{address}:{port}"
    program.chmod(0o755)
    flags = f"--rpc_address={address} --rpc_port={port} --metrics_host=127.0.0.1 --metrics_port={metrics}"
    with contextlib.ExitStack() as stack:
        options = {"stdout": subprocess.DEVNULL, "env": os.environ | TUNING}
        servers = [stack.enter_context(hosts.server("master0", program, *flags.split(), **options)).pid]
        hosts.run("client", _wait_for_port, address, port)
        if not own:
            ours, theirs = SPAWN.Pipe()
            place = hosts.namespace("memory"), hosts.address("memory")
            lender = SPAWN.Process(target=_lend, args=(*place, master, theirs))
            lender.start()
            stack.callback(lender.kill)
            check(ours.poll(60), "Mooncake's memory did not start")
            servers.append(lender.pid)
        connect = functools.partial(_join, "mooncake.store", hosts.address("client"), master, MEMORY * own)
        yield Running(connect, servers)


@contextlib.contextmanager
def valkey(hosts: Hosts) -> Iterator[Running]:
    address, (port,) = hosts.address("memory"), _ports(1)
    flags = "--bind", address, "--port", port, "--save", "", "--protected-mode", "no"
    with hosts.server("memory", VALKEY, *flags, stdout=subprocess.DEVNULL) as server:
        hosts.run("client", _wait_for_port, address, port)
        yield Running(functools.partial(Valkey, address, port), [server.pid])


class Valkey:
    """Batches are pipelines. It cannot gather or scatter, so the client does."""

    def __init__(self, address: str, port: int) -> None:
        self._server = importlib.import_module("redis").Redis(address, port)
        self.get, self.close = self._server.get, self._server.close

    def put(self, key: str, value: bytes) -> int:
        return int(not self._server.set(key, value))

    def register_buffer(self, address: int, size: int) -> int:
        return 0

    def remove_all(self, force: bool) -> None:
        self._server.flushall()

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        pipeline = self._server.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(key)
        return pipeline.execute()

    def batch_put_from_multi_buffers(self, keys: list[str], addresses: Any, sizes: Any) -> list[int]:
        pipeline = self._server.pipeline(transaction=False)
        for key, *pieces in zip(keys, addresses, sizes, strict=True):
            views = list(map(_view, *pieces))
            pipeline.set(key, b"".join(views) if views[1:] else views[0])
        return [int(not stored) for stored in pipeline.execute()]

    def batch_get_into_multi_buffers(self, keys: list[str], addresses: Any, sizes: Any) -> None:
        for key, *pieces in zip(keys, addresses, sizes, strict=True):
            rest = memoryview(self._server.get(key))
            for view in map(_view, *pieces):
                view[:], rest = rest[: len(view)], rest[len(view) :]


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
