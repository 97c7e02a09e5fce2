"""What an idle cluster costs its master. Each member is a client that lends memory, as engines do."""

import argparse
import contextlib
import resource
import time
from typing import Any

import shardwell

from .harness import SPAWN, MiB, check, cpu_seconds, median_seconds, resident_bytes, running, table

PER_PROCESS, KEYS_EACH, WATCH_SECONDS = 50, 500, 20


def members(masters: str, count: int, parent: Any) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stores = [shardwell.connect(masters, memory=MiB) for _ in range(count)]
    for store in stores:
        keys = [f"{store.node_name}/{number}" for number in range(KEYS_EACH)]
        store.batch_put(keys, [b"x"] * KEYS_EACH, prefer=store.node_name)
    parent.send(len(stores))
    parent.recv()


def measure(count: int) -> list[object]:
    with running() as cluster, contextlib.ExitStack() as stack:
        for first in range(0, count, PER_PROCESS):
            ours, theirs = map(stack.enter_context, SPAWN.Pipe())
            host = SPAWN.Process(
                target=members, args=(cluster.masters, min(PER_PROCESS, count - first), theirs)
            )
            host.start()
            stack.callback(host.kill)
            check(ours.poll(120), "the members did not start")
        master = cluster.processes[cluster.masters].pid
        before = cpu_seconds(master)
        time.sleep(WATCH_SECONDS)
        busy = (cpu_seconds(master) - before) / WATCH_SECONDS
        check([node["state"] for node in cluster.nodes()] == ["serving"] * count, "a node fell silent")
        with shardwell.connect(cluster.masters, transport="tcp") as store:
            put = median_seconds(store.upsert, "key", b"value", rounds=300)
        return [count, busy * 100, resident_bytes(master) / MiB, put * 1e3]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100, 1000])
    heads = ["Members", "The master's load, % of a core", "Its memory, MiB", "A put over TCP, ms"]
    table(heads, map(measure, parser.parse_args().counts))
