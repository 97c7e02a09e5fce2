"""Replays requests that each look for their prefix, read it, and store the blocks after it."""

import argparse
import functools
import json
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from cluster import Cluster

from .harness import KiB, check, running, table

BLOCK = 16 * KiB
Requests = list[list[int]]


def read_trace(path: Path) -> Requests:
    return [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]


def prefix_length(found: list[bool]) -> int:
    return [*found, False].index(False)


def with_lru(requests: Requests, capacity: int) -> int:
    @functools.lru_cache(capacity)
    def touch(block: int) -> None: ...

    def is_hit(block: int) -> bool:
        before = touch.cache_info().hits
        touch(block)
        return touch.cache_info().hits > before

    return sum(prefix_length(list(map(is_hit, blocks))) for blocks in requests)


def cache_of(capacity: int) -> AbstractContextManager[Cluster]:
    # The replay is far faster than life, so leases are shortened too.
    return running(capacity * BLOCK, flags=["--lease-ttl=20ms"])


def replay(cluster: Cluster, requests: Requests) -> int:
    store, hits = cluster.observer, 0
    for blocks in requests:
        keys = list(map(str, blocks))
        values = [np.full(BLOCK // 8, block).tobytes() for block in blocks]
        cached = store.batch_get(keys[: prefix_length(store.batch_exists(keys))])
        count = prefix_length([value is not None for value in cached])
        check(cached[:count] == values[:count])
        store.batch_put(keys[count:], values[count:])
        hits += count
    return hits


def with_store(requests: Requests, capacity: int) -> int:
    with cache_of(capacity) as cluster:
        return replay(cluster, requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSON lines, each with a list of `hash_ids`")
    parser.add_argument("--blocks", type=int, nargs="+", default=[5859, 20_000])
    options = parser.parse_args()
    requests = read_trace(options.trace)
    total = sum(map(len, requests))
    rows = (
        [size, *(f"{count(requests, size) / total:.3f}" for count in (with_store, with_lru))]
        for size in options.blocks
    )
    table(["Capacity in blocks", "Shardwell", "Ideal LRU"], rows)
