"""From 1 to 32 client processes against one node, with one master and with three."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

import shardwell

from .harness import GiB, KiB, MiB, check, running, table, under_load


def steps(rank: int, masters: str) -> Iterator[Callable[[], object]]:
    with shardwell.connect(masters) as store:
        value, names = bytes([rank]) * 4 * KiB, itertools.cycle([f"{rank}/{n}" for n in range(64)])
        yield lambda: store.upsert(next(names), value)
        store.upsert(f"{rank}", value)
        yield lambda: check(store.get(f"{rank}") == value)
        blocks, keys = np.full((8, 2 * MiB), rank, "uint8"), [f"{rank}/block/{n}" for n in range(8)]
        store.batch_upsert(keys, blocks)
        blocks[:] = 255
        yield lambda: store.batch_get_into(keys, blocks)
        check((blocks == rank).all())


def measure(masters: int, processes: int) -> list[object]:
    with running(2 * GiB, masters=masters) as cluster:
        put, get, blocks = under_load(processes, steps, cluster.masters, duration=2)
    rates, tails = zip(*((load.calls_per_second / 1e3, load.p99 * 1e3) for load in (put, get)), strict=True)
    return [masters, processes, rates, tails, blocks.calls_per_second * 16 * MiB / 1e9]


if __name__ == "__main__":
    heads = [
        "Masters",
        "Clients",
        "4 KiB put / get, 1,000 calls/s",
        "Their p99, ms",
        "Gets of 8 x 2 MiB, GB/s",
    ]
    table(heads, itertools.starmap(measure, itertools.product([1, 3], [1, 4, 16, 32])))
