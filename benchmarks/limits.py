"""What the machine itself can do, in bytes or trips a second."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .harness import CORES, SPAWN, KiB, MiB, median_seconds
from .hosts import Hosts, enter


def memcpy(threads: int = CORES, size: int = 1024 * MiB) -> float:
    # Shares this large let the C library use streaming stores, as the store does.
    source, target = np.ones((2, threads, size // threads), "uint8")
    with ThreadPoolExecutor(threads) as pool:
        return source.nbytes / median_seconds(lambda: list(pool.map(np.copyto, target, source)))


def pinned_copy() -> tuple[float, float]:
    """From the GPU, and to it."""
    import torch

    host = torch.empty(256 * MiB, dtype=torch.uint8, pin_memory=True)
    gpu = host.cuda()
    return host.nbytes / median_seconds(host.copy_, gpu), host.nbytes / median_seconds(gpu.copy_, host)


def _answer(namespace: str | None, address: Any, size: int) -> None:
    enter(namespace)
    with socket.create_connection(address) as connection:
        payload = b"x" * size
        while connection.recv(1):
            connection.sendall(payload)


def _trips(own: str, peer: str | None, size: int, rounds: int) -> float:
    with socket.create_server((own, 0)) as server:
        SPAWN.Process(target=_answer, args=(peer, server.getsockname(), size)).start()
        with server.accept()[0] as connection:
            room = bytearray(size)

            def trip() -> None:
                connection.send(b"?")
                connection.recv_into(room, size, socket.MSG_WAITALL)

            return 1 / median_seconds(trip, rounds=rounds)


def sockets(hosts: Hosts) -> tuple[float, float]:
    """One connection's bytes a second, and its trips for 4 KiB."""
    trips = functools.partial(hosts.run, "client", _trips, hosts.address("client"), hosts.namespace("memory"))
    return 256 * MiB * trips(256 * MiB, 5), trips(4 * KiB, 1000)
