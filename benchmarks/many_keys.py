"""One master with many keys of 64 bytes: its memory, its restart, and its lookups during housekeeping."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable

from cluster import Cluster, wait_for
from shardwell import Store

from .harness import key, resident_bytes
from .master import EXTENT, fill

BATCH = 4096


def probe(store: Store, count: int, going_on: Callable[[], bool]) -> str:
    """Looks a key up every millisecond. A late answer also counts against the lookups that it delays."""
    latencies, began = [], time.perf_counter()
    while len(latencies) % 100 or going_on():
        due = began + len(latencies) / 1000
        time.sleep(max(0, due - time.perf_counter()))
        store.exists(key(random.randrange(count)))
        latencies.append((time.perf_counter() - due) * 1000)
    cuts = statistics.quantiles(latencies, n=100)
    return f"p50 {cuts[49]:.2f}, p99 {cuts[98]:.2f}, max {max(latencies):.1f} ms in {len(latencies)} lookups"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    count = parser.parse_args().keys
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        for name in "abc":
            cluster.start_node(name, str(count * 32 + (16 << 20)))
        store, master = cluster.connect(timeout=300), cluster.masters

        def snapshotting() -> bool:
            return any(cluster.data_dir(master).glob("unfinished-*"))

        began = time.monotonic()
        fill(store, range(count))
        print(f"wrote {count} keys at {count / (time.monotonic() - began):.0f} a second")
        wait_for(lambda: not snapshotting(), "the snapshot ends")
        idle_until = time.monotonic() + 3
        print("idle:", probe(store, count, lambda: time.monotonic() < idle_until))
        print(f"master memory: {resident_bytes(cluster.processes[master].pid) / count:.0f} bytes a key")

        while not snapshotting():
            first = random.randrange(count - BATCH)
            fill(store, range(first, first + BATCH))
        # Now the log is at its longest, which is the worst moment for a restart.
        cluster.kill(master)
        began = time.monotonic()
        cluster.start_master(master)
        assert store.exists(key(count - 1))
        print(f"restart: {time.monotonic() - began:.1f} s")

        wait_for(snapshotting, "the snapshot begins again")
        print("during a snapshot:", probe(store, count, snapshotting))

        def settled_fill() -> dict[str, int] | None:
            held = {node["name"]: node["used"] // EXTENT for node in cluster.nodes()}
            return held if sum(held.values()) == count else None

        survivors = count - wait_for(settled_fill, "the nodes have freed what was replaced", 600)["a"]
        cluster.kill("a")
        wait_for(lambda: len(cluster.nodes()) == 2, "the node expires")
        report = probe(store, count, lambda: store.status()["objects"] > survivors)
        print("during the loss of a node:", report)
        print(f"{store.status()['objects']} keys and {len(cluster.nodes())} nodes are left")


if __name__ == "__main__":
    main()
