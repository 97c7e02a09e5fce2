"""Saves and loads 32k tokens of Llama-8B-shaped KV, in shuffled 16-token pages on a GPU.

Rates count the engine's bytes, also where the store has them in FP8.
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch

from cluster import Cluster, wait_for
from paged import through_fp8
from shardwell import KVCache

LAYERS, TOKENS, PAGE, ROUNDS = 32, 32_768, 16, 7


def seconds(work: Callable[..., object], *arguments: object, **named: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*arguments, **named)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    shape = (2, 2 * TOKENS // PAGE, PAGE, 8, 128)
    layers = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(LAYERS)]
    source, target = torch.randperm(shape[1]).view(2, -1).tolist()
    rounded = [through_fp8(layer[:, source]) for layer in layers]
    size = sum(layer.nbytes for layer in layers) // 2

    def report(what: str, times: list[float]) -> None:
        print(f"{what:28} {size / statistics.median(times) / 1e9:7.1f} GB/s (first {times[0]:.3f} s)")

    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    plain = pinned.cuda()
    report("pinned copy from the GPU", [seconds(pinned.copy_, plain) for _ in range(ROUNDS)])
    report("pinned copy to the GPU", [seconds(plain.copy_, pinned) for _ in range(ROUNDS)])
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        cluster.start_node("node", "5GiB", "--gpu-memory", "5GiB")
        wait_for(lambda: len(cluster.nodes()) == 2, "its GPU joins")
        store = cluster.connect()
        for tier, fp8 in [("dram", False), ("dram", True), ("gpu", False), ("gpu", True)]:
            cache = KVCache(store, "llama", layers, fp8=fp8)
            expected = rounded if fp8 else [layer[:, source] for layer in layers]
            times: dict[str, list[float]] = {"save": [], "load": [], "load by layer": []}
            for _ in range(ROUNDS):
                tokens = torch.randint(128_000, (TOKENS,)).tolist()
                times["save"].append(seconds(cache.save, tokens, source, tier=tier))
                for what, load in (
                    ("load", cache.load),
                    ("load by layer", lambda *a, cache=cache: cache.start_load(*a).wait()),
                ):
                    for layer in layers:
                        layer[:, target] = 0
                    times[what].append(seconds(load, tokens, target))
                    if not all(map(torch.equal, expected, (layer[:, target] for layer in layers))):
                        raise AssertionError(f"{what} gave wrong bytes")
                stored = sum(stat.size for stat in store.batch_stat(store.list()) if stat)
                store.remove_prefix("")
                wait_for(lambda: cluster.used() == 0, "the memory is free")
            for what, measured in times.items():
                report(f"{tier}{', FP8' * fp8}: {what}", measured)
            print(f"  stored: {stored / size:.1%} of {size / 2**30:.0f} GiB")
        if store.traffic().tcp_read:
            raise AssertionError("bytes went over TCP")


if __name__ == "__main__":
    main()
