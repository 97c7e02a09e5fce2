"""Where a benchmark's processes run: all on one host, or each in a network namespace, which needs root."""

import contextlib
import ctypes
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from namespaces import Network

from .harness import apart, check

NAMES = ["client", "memory", "master0", "master1", "master2"]
CLONE_NEWNET = 0x40000000


def enter(namespace: str | None) -> None:
    """Moves the calling thread, and those that it starts from now on."""
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            check(ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0, "cannot enter a namespace")


def _within(namespace: str | None, work: Callable[..., Any], *arguments: Any) -> Any:
    enter(namespace)
    return work(*arguments)


class Hosts:
    """Without a network, every name stands for this host."""

    def __init__(self, network: Network | None = None) -> None:
        self.network = network

    def address(self, host: str) -> str:
        return self.network.addresses[host] if self.network else "127.0.0.1"

    def namespace(self, host: str) -> str | None:
        return self.network.namespace(host) if self.network else None

    @contextlib.contextmanager
    def server(self, host: str, *command: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        launcher = ["ip", "netns", "exec", self.namespace(host)] if self.network else []
        with subprocess.Popen([*launcher, *map(str, command)], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, host: str, work: Callable[..., Any], *arguments: Any) -> Any:
        """In a process of its own."""
        return apart(_within, self.namespace(host), work, *arguments)


@contextlib.contextmanager
def namespaces(names: list[str] = NAMES, delay: float = 0) -> Iterator[Hosts]:
    """`delay` is the seconds that are added to a round trip between any two hosts."""
    os.environ.update(SHARDWELL_TOKEN=secrets.token_hex(), SHARDWELL_SOCKET_DIR="off")
    with contextlib.ExitStack() as stack:
        network = Network(stack, Path(stack.enter_context(tempfile.TemporaryDirectory()), "hosts"))
        network.add(*names)
        if delay:
            places = [f"{network.namespace(name)}={network.addresses[name]}" for name in names]
            command = [sys.executable, "-m", "benchmarks.delay", delay / 2, *places]
            relay = stack.enter_context(Hosts().server("", *command, stdout=subprocess.PIPE))
            check(relay.stdout.readline(), "the relay did not start")
        yield Hosts(network)
