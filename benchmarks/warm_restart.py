"""Seconds until a node's objects are back, after a kill, a partition and an upgrade. It needs root."""

import argparse
import contextlib
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import shardwell
from cluster import PROGRAM, wait_for
from namespaces import Network

from .harness import GiB, MiB, check, table

OBJECT, BATCH = 256 << 10, 256
MASTERS = ["m0", "m1", "m2"]
ADDRESSES = ",".join(f"{host}:7000" for host in MASTERS)


def client(count: int) -> None:
    """Fills the node and keeps it busy. For each line it reads all objects, and says when it could begin."""
    store, buffers = shardwell.connect(ADDRESSES, timeout=1), np.zeros((BATCH, OBJECT // 8), np.int64)
    batches = [range(first, first + BATCH) for first in range(0, count, BATCH)]
    wait_for(lambda: store.status()["nodes"], "the node has joined")
    with shardwell.connect(ADDRESSES) as patient:
        for numbers in batches if patient.put("filled", b"") else []:
            buffers[:] = np.array(numbers)[:, None]
            patient.batch_put(map(str, numbers), buffers)

    def load() -> None:
        while True:
            number, byte = random.randrange(64), random.randrange(256)
            with contextlib.suppress(shardwell.ShardwellError):
                store.upsert(f"hot/{number}", bytes([byte]) * (byte + 1) * 1024)
                value = store.get(f"hot/{random.randrange(64)}")
                if value != value[:1] * (value[0] + 1) * 1024:
                    os.abort()

    def is_served() -> bool:
        """A write cannot be done through the last process's mapping."""
        with contextlib.suppress(shardwell.ShardwellError):
            store.upsert("probe", b"1")
            return store.get("0") is not None
        return False

    threading.Thread(target=load, daemon=True).start()
    for _ in sys.stdin:
        wait_for(is_served, "the node is back")
        back = time.time()
        for numbers in batches:
            store.batch_get_into(map(str, numbers), buffers)
            check((buffers == np.array(numbers)[:, None]).all())
        print(back, flush=True)


def main(size: int, partition: float) -> None:
    os.environ["SHARDWELL_TOKEN"] = secrets.token_hex()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        memory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        network = Network(stack, folder / "hosts")
        network.add(*MASTERS, "node", "client")

        def serve(host: str) -> subprocess.Popen[bytes]:
            flags = ["master", "--peers", ADDRESSES, "--data-dir", folder / host]
            if host == "node":
                flags = [
                    "node",
                    "--masters",
                    ADDRESSES,
                    "--memory",
                    str(size + 512 * MiB),
                    "--memory-dir",
                    memory,
                ]
            return network.start(
                host, PROGRAM, *flags, "--listen", "0.0.0.0:7000", "--advertise", host, "--log=error"
            )

        def seconds_from(moment: float, asked: list[subprocess.Popen[str]]) -> tuple[float, ...]:
            for process in asked:
                print(file=process.stdin, flush=True)
            return tuple(float(process.stdout.readline()) - moment for process in asked)

        def restart(host: str, how: signal.Signals) -> float:
            moment = time.time()
            servers[host].send_signal(how)
            servers[host].wait()
            servers[host] = serve(host)
            return moment

        servers, clients = {host: serve(host) for host in [*MASTERS, "node"]}, []
        script = f"import benchmarks.warm_restart as it; it.client({size // OBJECT})"
        for host in ("node", "client"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            clients.append(network.start(host, sys.executable, "-c", script, **pipes))
            seconds_from(0, clients[-1:])

        rows = [["`kill -9`, from the signal", seconds_from(restart("node", signal.SIGKILL), clients)]]
        network.ip("switch", "link set to-node nomaster")
        time.sleep(partition)
        network.ip("switch", "link set to-node master hub")
        rows.append([f"A partition of {partition:g} s, from its end", seconds_from(time.time(), clients)])
        for host in MASTERS:
            restart(host, signal.SIGTERM)
            time.sleep(3)
        rows.append(
            [
                "Each process in turn, from the node's SIGTERM",
                seconds_from(restart("node", signal.SIGTERM), clients),
            ]
        )
    table(["After", "Seconds, for a client on its host / another"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=8, help="of objects")
    parser.add_argument("--partition", type=float, default=60, help="in seconds")
    options = parser.parse_args()
    main(options.gib * GiB, options.partition)
