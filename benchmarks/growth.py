"""Time and memory for each unit of work, at one size and at ten times that."""

import resource
from collections.abc import Callable

import numpy as np

import shardwell

from .harness import GiB, KiB, apart, check, key, median_seconds, resident_bytes, running, seconds, table
from .master import fill

Costs = dict[str, float]


def stored_keys(count: int) -> Costs:
    with running(GiB) as cluster:
        store, master = cluster.observer, cluster.masters
        empty = resident_bytes(cluster.processes[master].pid)
        times = {"put": seconds(fill, store, range(count))}
        memory = resident_bytes(cluster.processes[master].pid) - empty
        keys = list(map(key, np.random.default_rng(0).permutation(count).tolist()))
        times["exists"] = seconds(
            lambda: [store.batch_exists(keys[n : n + 1000]) for n in range(0, count, 1000)]
        )
        times["list"] = seconds(store.list)
        cluster.kill(master)
        times["restart"] = seconds(lambda: (cluster.start_master(master), check(store.exists(keys[0]))))
        times["remove"] = seconds(lambda: check(store.remove_prefix("") == count))
    return {f"{what}, µs": time * 1e6 for what, time in times.items()} | {"the master's bytes": memory}


def batch_items(count: int) -> Costs:
    with running(GiB) as cluster:
        # A mapped segment would count as the client's memory.
        store, keys, values = cluster.connect(transport="tcp"), list(map(key, range(count))), [b"x"] * count
        store.upsert("first", b"x")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        costs = {"put, µs": median_seconds(store.batch_upsert, keys, values) * 1e6}
        costs["get, µs"] = median_seconds(store.batch_get, keys) * 1e6
        return costs | {
            "the client's bytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * KiB
        }


def tensor_shards(count: int) -> Costs:
    with running(GiB) as cluster:
        store, row = cluster.observer, np.ones((1, 16), "float32")
        shards = [shardwell.Shard(row, shardwell.tp(rank, count, dim=0)) for rank in range(count)]
        put = seconds(store.batch_put_tensor, ["tensor"] * count, shards)
        return {"put, µs": put * 1e6, "get, µs": median_seconds(store.get_tensor, "tensor") * 1e6}


def compare(what: str, costs: Callable[[int], Costs], count: int) -> list[list[object]]:
    small, large = (apart(costs, size) for size in (count, 10 * count))
    return [[f"{count:,} {what}: {cost}", small[cost] / count, large[cost] / count / 10] for cost in small]


if __name__ == "__main__":
    sizes = (
        ("keys", stored_keys, 200_000),
        ("in a batch", batch_items, 20_000),
        ("shards", tensor_shards, 400),
    )
    table(["For each of", "At that size", "At ten times"], (row for size in sizes for row in compare(*size)))
