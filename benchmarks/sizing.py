"""Compares the hit ratios that a master predicts during one replay with real replays at those capacities."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cluster import Cluster, wait_for
from shardwell import _native
from shardwell._views import view_of
from shardwell.vllm._settings import Settings
from wire import scrape

from .harness import check, table
from .hit_ratio import BLOCK, Requests, cache_of, read_trace, replay

FACTORS = [0.5, 2, 4, 8]


def replay_as_engine(cluster: Cluster, requests: Requests) -> int:
    """Makes the calls of the vLLM connector, with one chunk for each block."""
    pages = np.zeros((max(map(len, requests)), 16, 2, BLOCK // 256))
    cache = _native.KvCache(
        "model", [[view_of(pages, writable=True)]], (["NL_X_NB_BS_NH_HS"], 16, 1, [], 0, 1)
    )
    store, hits = Settings(cluster.masters, timeout=30).connect("model", None), 0
    for blocks in requests:
        hashes, places = [b"%d" % block for block in blocks], list(range(len(blocks)))
        answer = store.lookup([_native.kv_names(cache)], (b"", hashes)).poll(60)
        check(answer, "a lookup took too long")
        cached = answer[0] if answer else 0
        if cached:
            store.load(cache, (b"", hashes[:cached]), [places[:cached]]).wait()
        if cached < len(blocks):
            store.save(cache, (b"", hashes), [[-1] * cached + places[cached:]], False, None).wait()
        hits += cached
    return hits


def measure(
    requests: Requests, blocks: int, play: Callable[[Cluster, Requests], int]
) -> tuple[float, list[float]]:
    """The hit ratio, and the predictions at the end."""
    with cache_of(blocks) as cluster:
        ratio = play(cluster, requests) / sum(map(len, requests))
        http, names = (
            cluster.http[cluster.masters],
            [("predicted_hit_ratio", "default", str(f)) for f in FACTORS],
        )
        wait_for(lambda: names[0] in scrape(http), "the master predicts")
        metrics = scrape(http)
        return ratio, [metrics[name] for name in names]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="JSON lines, each with a list of `hash_ids`")
    parser.add_argument("--blocks", type=int, default=5859, help="the capacity at which it predicts")
    parser.add_argument("--engine", action="store_true", help="call as the vLLM connector does")
    options = parser.parse_args()
    requests, play = read_trace(options.trace), replay_as_engine if options.engine else replay
    today, predictions = measure(requests, options.blocks, play)
    print(f"{today:.3f} with {options.blocks:,} blocks\n")

    def row(factor: float, predicted: float) -> list[str]:
        real, _ = measure(requests, int(factor * options.blocks), play)
        return [str(factor), f"{predicted:.3f}", f"{real:.3f}", f"{100 * (predicted - real):+.1f}"]

    table(["Times the capacity", "Predicted", "Replayed", "Error in points"], map(row, FACTORS, predictions))
