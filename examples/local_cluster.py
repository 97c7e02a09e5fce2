"""Three masters and two nodes on this host, for the examples."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import shardwell


@contextlib.contextmanager
def cluster(memory: int) -> Iterator[dict[str, subprocess.Popen[bytes]]]:
    """Yields the masters' processes by address, once both nodes have joined."""
    with contextlib.ExitStack() as stack:

        def start(*arguments: Any) -> subprocess.Popen[bytes]:
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "shardwell", *map(str, arguments), "--log", "error"])
            )
            stack.callback(process.kill)
            return process

        with contextlib.ExitStack() as ports:
            free = [
                ports.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname() for _ in range(3)
            ]
        addresses, data = (
            [f"{host}:{port}" for host, port in free],
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        peers = ",".join(addresses)
        masters = {
            a: start("master", "--listen", a, "--peers", peers, "--data-dir", f"{data}/{i}")
            for i, a in enumerate(addresses)
        }
        nodes = [start("node", "--masters", peers, "--memory", memory) for _ in range(2)]
        with shardwell.connect(peers) as store:
            while len(store.status()["nodes"]) < len(nodes):
                if any(node.poll() is not None for node in nodes):
                    sys.exit("a node did not start")
                time.sleep(0.05)
        yield masters
