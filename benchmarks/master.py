"""Keys a second that masters look up and commit, in batches, with keys of 64 bytes and values of one."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator

import shardwell

from .harness import CORES, check, cpu_seconds, key, running, table, under_load

BATCH, PUT_BATCH, NODES, SECONDS = 1024, 4096, 4, 8
# The room that a node gives a value of one byte.
EXTENT = 64


def fill(store: shardwell.Store, numbers: range) -> None:
    for first in numbers[::4096]:
        keys = list(map(key, range(first, min(first + 4096, numbers.stop))))
        store.batch_upsert(keys, [b"x"] * len(keys))


def lookups(rank: int, masters: str, keys: int) -> Iterator[Callable[[], object]]:
    # Far more than the master's caches hold.
    batches = itertools.cycle([list(map(key, random.sample(range(keys), BATCH))) for _ in range(200)])
    with shardwell.connect(masters) as store:
        yield lambda: check(all(store.batch_exists(next(batches))), "a key is missing")
        yield lambda: check(all(store.batch_get(next(batches))), "a key is missing")


def commits(rank: int, masters: str) -> Iterator[Callable[[], object]]:
    numbers, values = itertools.count((rank + 1) << 32), [b"x"] * PUT_BATCH
    with shardwell.connect(masters) as store:
        yield lambda: check(all(store.batch_put(map(key, itertools.islice(numbers, PUT_BATCH)), values)))


def measure(masters: int, keys: int, processes: int) -> list[object]:
    with running(*[keys * EXTENT // NODES * 11 // 10] * NODES, masters=masters) as cluster:
        fill(cluster.observer, range(keys))
        loads = under_load(processes, lookups, cluster.masters, keys)
        fill(cluster.observer, range(keys, keys * 6 // 5))
        check(cluster.observer.status()["objects"] < keys * 6 // 5, "the cache is not full")
        leader = cluster.processes[cluster.leader()].pid
        before = cpu_seconds(leader)
        (puts,) = under_load(min(processes, 8), commits, cluster.masters, duration=SECONDS)
        spent = (cpu_seconds(leader) - before) / (puts.calls_per_second * SECONDS * PUT_BATCH)
    rates = [(loads[0], BATCH), (loads[1], BATCH), (puts, PUT_BATCH)]
    return [masters, *((load.calls_per_second * n / 1e6, load.p99 * 1e3) for load, n in rates), spent * 1e6]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000, help="stored beforehand")
    parser.add_argument("--clients", type=int, default=max(2, CORES * 3 // 4))
    parser.add_argument("--masters", type=int, nargs="+", default=[1, 3])
    options = parser.parse_args()
    print(f"Million keys a second / a call's p99 in ms; {options.clients} clients\n")
    rows = (measure(masters, options.keys, options.clients) for masters in options.masters)
    table(["Masters", "`exists`", "Gets", "New keys into a full cache", "The leader's µs for each"], rows)
