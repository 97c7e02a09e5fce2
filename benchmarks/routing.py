"""Bytes between 4 hosts that replay a trace, by how requests are routed. It needs root, for namespaces."""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shardwell
from cluster import PROGRAM, wait_for
from namespaces import Network

from .harness import KiB, MiB, check, table

BLOCK = 16 * KiB
HOSTS = ["h0", "h1", "h2", "h3"]
MASTER = "master:7000"
# A block that a host lacks weighs as much as this many that it has served beyond the least busy host.
LOAD_PER_BLOCK = 50
WINDOWS = 10


def engine() -> None:
    """Answers each request with the number of its cached blocks."""
    store = shardwell.connect(MASTER)
    wait_for(lambda: len(store.status()["nodes"]) == len(HOSTS), "all nodes have joined")
    for blocks in map(json.loads, sys.stdin):
        keys, values = [*map(str, blocks)], [np.full(BLOCK // 8, block).tobytes() for block in blocks]
        cached = store.batch_get(keys[: [*store.batch_exists(keys), False].index(False)])
        count = [*cached, None].index(None)
        check(cached[:count] == values[:count])
        store.batch_put(keys[count:], values[count:])
        print(count, flush=True)


def router() -> None:
    """Answers each request with the blocks of it that each host holds."""
    store = shardwell.connect(MASTER)
    for blocks in map(json.loads, sys.stdin):
        print(json.dumps({host.host: host.held for host in store.route(map(str, blocks)).hosts}), flush=True)


@contextlib.contextmanager
def cluster(blocks: int) -> Iterator[tuple[Network, dict[str, subprocess.Popen[str]]]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network, processes = Network(stack, folder / "hosts"), {}
        network.add("master", *HOSTS)
        for host in ["master", *HOSTS]:
            # The replay is far faster than life, so leases are shortened too.
            flags = ["master", "--data-dir", folder / "data", "--lease-ttl=20ms"]
            if host != "master":
                flags = ["node", "--masters", MASTER, "--memory", str(blocks // len(HOSTS) * BLOCK)]
            network.start(
                host, PROGRAM, *flags, "--listen", "0.0.0.0:7000", "--advertise", host, "--log=error"
            )
            role = "router" if host == "master" else "engine"
            command = [sys.executable, "-c", f"import benchmarks.routing as it; it.{role}()"]
            processes[host] = network.start(
                host, *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        yield network, processes


def replay(requests: list[list[int]], blocks: int, by_query: bool) -> list[object]:
    with cluster(blocks) as (network, processes):

        def ask(host: str, request: list[int]) -> object:
            print(request, file=processes[host].stdin, flush=True)
            return json.loads(processes[host].stdout.readline())

        served, load, hits = np.zeros((len(requests), len(HOSTS))), np.zeros(len(HOSTS)), 0
        for number, request in enumerate(requests):
            chosen = number % len(HOSTS)
            if by_query:
                held = ask("master", request)
                chosen = np.argmax([held.get(host, 0) for host in HOSTS] - load / LOAD_PER_BLOCK)
            hits += ask(HOSTS[chosen], request)
            served[number, chosen] = len(request)
            load[chosen] += len(request)
        # What a host receives from the master is no traffic between hosts.
        moved = sum(network.traffic(host)["rx"] for host in HOSTS) - network.traffic("master")["tx"]
    windows = [part.sum(0) for part in np.array_split(served, WINDOWS)]
    unevenness = [max(abs(part / part.mean() - 1).max() for part in parts) for parts in ([load], windows)]
    return [round(moved / MiB), f"{hits / load.sum():.3f}", *(f"{share:.1%}" for share in unevenness)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSON lines, each with a list of `hash_ids`")
    parser.add_argument(
        "--blocks", type=int, nargs="+", default=[5859, 20_000], help="the capacity of all hosts"
    )
    options = parser.parse_args()
    os.environ["SHARDWELL_TOKEN"] = secrets.token_hex()
    trace = [json.loads(line)["hash_ids"] for line in options.trace.read_text().splitlines()]
    rows = (
        [size, way, *replay(trace, size, way == "By the query")]
        for size in options.blocks
        for way in ("Round robin", "By the query")
    )
    table(
        [
            "Capacity in blocks",
            "Routing",
            "MiB between hosts",
            "Hit ratio",
            "Load off even",
            "In the worst tenth",
        ],
        rows,
    )
