"""The same calls to Shardwell, and to Mooncake Store and Valkey where they are installed."""

import argparse
import contextlib
import functools
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import contenders, limits
from .harness import KiB, MiB, apart, check, key, median_seconds, p99, seconds, table

ROUNDS, SMALL_CALLS = 7, 3000
LARGE, BLOCKS = "16 objects of 16 MiB, GB/s", "128 KV blocks of 64 x 32 KiB, GB/s"
SMALL, TAIL, EXISTS = "4 KiB, 1,000 calls/s", "4 KiB, p99 in ms", "`exists` of 256 keys, million keys/s"
Rows = dict[str, Any]


def scattered(client: Any, buffers: Any, objects: int, pages: int) -> tuple[float, ...]:
    import torch

    page = buffers[0].nbytes // objects // pages
    order = np.random.default_rng(0).permutation(objects * pages).reshape(objects, pages) * page
    sources, targets = ((order + buffer.data_ptr()).tolist() for buffer in buffers)
    sizes, times = [[page] * pages] * objects, []
    for number in range(ROUNDS + 1):
        keys = [f"{pages}/{number}/{index}" for index in range(objects)]
        # Reading a value back waits for a GPU.
        buffers[1].zero_()[0].item()
        put = seconds(client.batch_put_from_multi_buffers, keys, sources, sizes)
        times.append((put, seconds(client.batch_get_into_multi_buffers, keys, targets, sizes)))
        check(torch.equal(*buffers))
        client.remove_all(True)
    return tuple(buffers[0].nbytes / statistics.median(call) / 1e9 for call in zip(*times[1:], strict=True))


def small(client: Any) -> Rows:
    keys, value = list(map(key, range(SMALL_CALLS))), os.urandom(4 * KiB)
    puts = [seconds(lambda name: check(client.put(name, value) == 0), name) for name in keys]
    gets = [seconds(lambda name: check(client.get(name) == value), name) for name in keys]
    half_there = keys[:128] + [f"{name}?" for name in keys[:128]]
    check(sum(client.batch_is_exist(half_there)) == 128)
    return {
        SMALL: tuple(len(times) / sum(times) / 1e3 for times in (puts, gets)),
        TAIL: tuple(p99(times) * 1e3 for times in (puts, gets)),
        EXISTS: 256 / median_seconds(client.batch_is_exist, half_there, rounds=300) / 1e6,
    }


def measure(device: str, connect: Callable[..., Any], *arguments: Any) -> Rows:
    import torch

    buffers = torch.randint(256, (2, 256 * MiB), dtype=torch.uint8, device=device)
    with contextlib.closing(connect(*arguments)) as client:
        check(client.register_buffer(buffers.data_ptr(), buffers.nbytes) == 0, "cannot register a buffer")
        rows = {LARGE: scattered(client, buffers, 16, 1), BLOCKS: scattered(client, buffers, 128, 64)}
        return rows | (small(client) if device == "cpu" else {})


def stay_on_loopback() -> bool:
    """Mooncake's clients listen on every interface, so this process starts again where there is only one."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] or os.environ.pop("SHARDWELL_ISOLATED", None):
        return True
    launcher = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with contextlib.suppress(OSError):
        if subprocess.run([*launcher, "true"]).returncode == 0:
            os.execvpe("unshare", launcher + sys.orig_argv, os.environ | {"SHARDWELL_ISOLATED": "1"})
    print("Mooncake is left out: it needs a network namespace of its own.")
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="of the caller's buffers")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    parser.add_argument("--chart", metavar="FILE.svg")
    options = parser.parse_args()
    stores = {
        "Shardwell": contenders.shardwell,
        "Shardwell, own memory": functools.partial(contenders.shardwell, own=True),
        "Shardwell, 3 masters": functools.partial(contenders.shardwell, masters=3),
        "Shardwell, TCP": functools.partial(contenders.shardwell, transport="tcp"),
    }
    if contenders.MOONCAKE and stay_on_loopback():
        stores["Mooncake"] = contenders.mooncake
        stores["Mooncake, own memory"] = functools.partial(contenders.mooncake, own=True)
    if contenders.VALKEY and options.device == "cpu":
        stores["Valkey"] = contenders.valkey

    runs: dict[str, list[Rows]] = {name: [] for name in stores}
    for _ in range(options.runs):
        for name, start in stores.items():
            with start() as client:
                runs[name].append(apart(measure, options.device, *client))

    def median(figures: list[Any]) -> Any:
        middle = np.median(figures, axis=0).tolist()
        return tuple(middle) if isinstance(middle, list) else middle

    results = {
        name: {row: median([run[row] for run in repeats]) for row in repeats[0]}
        for name, repeats in runs.items()
    }
    table(["Put / get", *results["Shardwell"]], ([name, *rows.values()] for name, rows in results.items()))
    copy, trips = limits.memcpy() / 1e9, limits.round_trips() / 1e3
    print(f"\nmemcpy on all cores: {copy:.1f} GB/s. One socket: {limits.stream() / 1e9:.1f} GB/s,", end=" ")
    print(f"or {trips:.1f} thousand trips a second.")
    if options.device == "cuda":
        print("A pinned copy: {:.1f} / {:.1f} GB/s.".format(*(rate / 1e9 for rate in limits.pinned_copy())))
    elif options.chart:
        from .chart import draw

        shown = {name: rows for name, rows in results.items() if "own" not in name}
        panels = {LARGE: ("memcpy", copy), BLOCKS: ("memcpy", copy), SMALL: ("bare socket", trips)}
        draw(options.chart, shown, panels)


if __name__ == "__main__":
    main()
