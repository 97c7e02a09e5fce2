"""Saves and loads 32k tokens of KV, in shuffled 16-token pages on a GPU.

Rates count the engine's bytes, also where the store has them in FP8.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

from cluster import Cluster, wait_for
from paged import through_fp8
from shardwell import KVCache

TOKENS, PAGE, ROUNDS = 32_768, 16, 7
BLOCKS = 2 * TOKENS // PAGE
# The layers, their format, and the shape of each.
SHAPES = {
    "llama-8b": (32, "NL_X_TWO_NB_BS_NH_HS", (2, BLOCKS, PAGE, 8, 128)),
    "tp-8": (32, "NL_X_TWO_NB_BS_NH_HS", (2, BLOCKS, PAGE, 1, 128)),
    "mla": (61, "NL_X_NB_BS_HS", (BLOCKS, PAGE, 576)),
}


def seconds(work: Callable[..., object], *arguments: object, **named: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*arguments, **named)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(count: int, format: str, shape: tuple[int, ...]) -> None:
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    # These views have the blocks second in every format.
    layers = [tensor.view(-1, *shape[shape.index(BLOCKS) :]) for tensor in tensors]
    source, target = torch.randperm(BLOCKS).view(2, -1).tolist()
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
            cache = KVCache(store, "model", tensors, format=format, fp8=fp8)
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
            print(f"  stored: {stored / size:.1%} of {size / 1e9:.2f} GB")
        if store.traffic().tcp_read:
            raise AssertionError("bytes went over TCP")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    for name in parser.parse_args().shapes:
        print(name)
        measure(*SHAPES[name])
