"""Loads a prefix that lies on a node's disk, alone and some time after a lookup of it.

The prefix is 4,096 tokens of Llama-8B-shaped KV.
Its one argument is the disk's folder, if not the temporary one.
"""

import statistics
import sys
import tempfile
import time

import numpy as np

from cluster import Cluster, wait_for
from shardwell import KVCache

LAYERS, TOKENS, PAGE, ROUNDS = 32, 4096, 16, 5
MEMORY = 2 << 30
# From the lookup to the load, in seconds. With None there is no lookup.
GAPS = [None, 0, 0.05, 0.2, 1]


def main() -> None:
    pool = np.random.default_rng(0).integers(
        1 << 16, size=(LAYERS, 2, 2 * TOKENS // PAGE, PAGE, 8, 128), dtype="uint16"
    )
    source, target = range(TOKENS // PAGE), range(TOKENS // PAGE, 2 * TOKENS // PAGE)
    with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or [None])[0]) as folder, Cluster(folder) as cluster:
        cluster.start_node("node", str(MEMORY), "--disk", folder, "--disk-size", str(2 * MEMORY))
        store = cluster.connect()
        cache, tokens = KVCache(store, "llama", list(pool)), list(range(TOKENS))
        cache.save(tokens, source)
        keys, filler = store.list(), bytes(64 << 20)

        def push_out() -> None:
            number = 0
            while any("dram" in stat.parts[0].tiers for stat in store.batch_stat(keys)):
                store.put(f"filler/{(number := number + 1)}", filler, pin="hard")
            store.remove_prefix("filler/")
            wait_for(lambda: cluster.used() == 0, "the memory is empty")

        def milliseconds(gap: float | None) -> tuple[float, float]:
            pool[:, :, target] = 0
            start = time.perf_counter()
            if gap is not None:
                cache.lookup(tokens)
            lookup = time.perf_counter() - start
            time.sleep(gap or 0)
            start = time.perf_counter()
            cache.load(tokens, target)
            load = time.perf_counter() - start
            if not (pool[:, :, : len(source)] == pool[:, :, len(source) :]).all():
                raise AssertionError("wrong bytes")
            return 1000 * lookup, 1000 * load

        times: dict[str, list[tuple[float, float]]] = {}
        for _ in range(ROUNDS):
            for gap in GAPS:
                push_out()
                what = "on disk, no lookup" if gap is None else f"on disk, {1000 * gap:.0f} ms after a lookup"
                times.setdefault(what, []).append(milliseconds(gap))
            times.setdefault("in memory", []).append(milliseconds(0))
        for what, measured in times.items():
            lookups, loads = zip(*measured, strict=True)
            print(
                f"{what:34} lookup {statistics.median(lookups):5.2f} ms, "
                f"load {statistics.median(loads):5.0f} ms ({min(loads):.0f} to {max(loads):.0f})"
            )


if __name__ == "__main__":
    main()
