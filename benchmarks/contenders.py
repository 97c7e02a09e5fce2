"""Each store's servers, and a client with the calls of Mooncake's that the comparison makes."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cluster import free_addresses, wait_for

from .harness import SPAWN, GiB, MiB, check, running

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


def join(module: str, master: str, lent: int = 0, transport: str = "auto") -> Any:
    os.environ.update(TUNING, SHARDWELL_TRANSPORT=transport)
    client = importlib.import_module(module).MooncakeDistributedStore()
    check(client.setup("127.0.0.1", "P2PHANDSHAKE", lent, 64 * MiB, "tcp", "", master) == 0, "setup failed")
    return client


@contextlib.contextmanager
def shardwell(masters: int = 1, transport: str = "auto", own: bool = False) -> Iterator[tuple[Any, ...]]:
    """Like the others, it yields a function that makes a client, and its arguments."""
    with running(*[MEMORY] * (not own), masters=masters) as cluster:
        yield join, "shardwell.compat.mooncake.store", cluster.masters, MEMORY * own, transport


@contextlib.contextmanager
def _server(command: list[Any], port: str) -> Iterator[None]:
    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(port))) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | TUNING) as process:
        try:
            wait_for(listens, f"{command[0]} listens")
            yield
        finally:
            process.kill()


def _lend(master: str, parent: Any) -> None:
    with contextlib.closing(join("mooncake.store", master, MEMORY)):
        parent.send("ready")
        parent.recv()


@contextlib.contextmanager
def mooncake(own: bool = False) -> Iterator[tuple[Any, ...]]:
    port, metrics = (address.split(":")[1] for address in free_addresses(2))
    program = Path(MOONCAKE.submodule_search_locations[0], "mooncake_master")
    program.chmod(0o755)
    flags = f"--rpc_address=127.0.0.1 --rpc_port={port} --metrics_host=127.0.0.1 --metrics_port={metrics}"
    with _server([program, *flags.split()], port), contextlib.ExitStack() as stack:
        if not own:
            ours, theirs = SPAWN.Pipe()
            lender = SPAWN.Process(target=_lend, args=(f"127.0.0.1:{port}", theirs))
            lender.start()
            stack.callback(lender.kill)
            check(ours.poll(60), "Mooncake's memory did not start")
        yield join, "mooncake.store", f"127.0.0.1:{port}", MEMORY * own


@contextlib.contextmanager
def valkey() -> Iterator[tuple[Any, ...]]:
    port = free_addresses(1)[0].split(":")[1]
    with _server([VALKEY, "--bind", "127.0.0.1", "--port", port, "--save", ""], port):
        yield Valkey, int(port)


class Valkey:
    """Batches are pipelines. It cannot gather or scatter, so the client does."""

    def __init__(self, port: int) -> None:
        self._server = importlib.import_module("redis").Redis("127.0.0.1", port)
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
