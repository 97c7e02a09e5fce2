"""Keys a second that masters look up and commit, in batches, with keys of 64 bytes and values of one."""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator

import shardwell

from .harness import CORES, GiB, check, key, running, table, under_load

BATCH = 1024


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
    numbers, values = itertools.count((rank + 1) << 32), [b"x"] * BATCH
    with shardwell.connect(masters) as store:
        yield lambda: check(all(store.batch_put(map(key, itertools.islice(numbers, BATCH)), values)))


def measure(masters: int, keys: int, processes: int) -> list[object]:
    with running(GiB, GiB, masters=masters) as cluster:
        fill(cluster.observer, range(keys))
        loads = under_load(processes, lookups, cluster.masters, keys)
        loads += under_load(min(processes, 6), commits, cluster.masters, duration=5)
    cells = [(load.calls_per_second * BATCH / 1e6, load.p99 * 1e3) for load in loads]
    return [masters, *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000, help="stored beforehand")
    parser.add_argument("--clients", type=int, default=max(2, CORES * 3 // 4))
    options = parser.parse_args()
    print(f"Million keys a second / a call's p99 in ms; {options.clients} clients, batches of {BATCH}\n")
    rows = (measure(masters, options.keys, options.clients) for masters in (1, 3))
    table(["Masters", "`exists`", "Gets", "Puts of new keys"], rows)
