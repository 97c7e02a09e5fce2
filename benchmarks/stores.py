"""The same calls to Shardwell, and to Mooncake Store and Valkey where they are installed."""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import contenders, limits, pages
from .contenders import Running
from .harness import KiB, check, key, median_seconds, medians, p99, seconds, table
from .hosts import Hosts, namespaces

ROUNDS, SMALL_CALLS, SMALL_SECONDS, PIPELINED_CALLS = 5, 3000, 2, 20_000
LARGE, BLOCKS = "16 MiB objects, GB/s", "KV blocks of 64 x 32 KiB, GB/s"
SHAPES = {
    LARGE: pages.LARGE,
    BLOCKS: pages.BLOCKS,
    "MLA: 61 x 18 KiB": pages.MLA,
    "TP-8: 64 x 4 KiB": pages.TP8,
}
SMALL, TAIL, EXISTS = "4 KiB, 1,000 calls/s", "4 KiB, p99 in ms", "`exists` of 256 keys, million keys/s"
PIPELINED = "`start_put` of 4 KiB, 1,000 calls/s"
Rows = dict[str, Any]


def bulk(batch: pages.Batch) -> tuple[float, ...]:
    times = []
    for _ in range(ROUNDS + 1):
        times.append((seconds(batch.put), seconds(batch.get)))
        batch.end_round()
    return tuple(batch.size / statistics.median(call) / 1e9 for call in zip(*times[1:], strict=True))


def small(client: Any) -> Rows:
    keys, value, until = list(map(key, range(SMALL_CALLS))), os.urandom(4 * KiB), time.time() + SMALL_SECONDS
    put, get = lambda name: check(client.put(name, value) == 0), lambda name: check(client.get(name) == value)
    puts = [seconds(put, name) for number, name in enumerate(keys) if number < 128 or time.time() < until]
    gets = [seconds(get, name) for name in keys[: len(puts)]]
    half_there = keys[:128] + [f"{name}?" for name in keys[:128]]
    check(sum(client.batch_is_exist(half_there)) == 128)
    return {
        SMALL: tuple(len(times) / sum(times) / 1e3 for times in (puts, gets)),
        TAIL: tuple(p99(times) * 1e3 for times in (puts, gets)),
        EXISTS: 256 / median_seconds(client.batch_is_exist, half_there, rounds=200) / 1e6,
    }


def pipelined(connect: Callable[[], Any]) -> float:
    """One thread, until its last put is committed."""
    keys, value = [f"started/{key(number)}" for number in range(PIPELINED_CALLS)], os.urandom(4 * KiB)
    with connect() as store:
        began = time.perf_counter()
        futures = [store.start_put(name, value) for name in keys]
        check(all(future.result() for future in futures), "a put failed")
        rate = len(keys) / (time.perf_counter() - began) / 1e3
        check(store.batch_get(keys) == [value] * len(keys))
    return rate


def measure(store: Running, device: str, shapes: int) -> Rows:
    with contextlib.closing(store.connect()) as client:
        buffers = pages.register_buffers(client, device)
        rows = {row: bulk(pages.Batch(client, buffers, shape)) for row, shape in [*SHAPES.items()][:shapes]}
        if device == "cuda":
            return rows
        return (
            rows
            | small(client)
            | {PIPELINED: pipelined(store.connect_natively) if store.connect_natively else 0.0}
        )


def line_up(is_between_hosts: bool, device: str) -> dict[str, Any]:
    ours = contenders.shardwell
    stores = {"Shardwell, 3 masters": partial(ours, masters=3), "Shardwell, 1 master": ours}
    if is_between_hosts:
        stores["Shardwell, 3 masters, TLS"] = partial(ours, masters=3, tls=True)
    else:
        stores["Shardwell, own memory"] = partial(ours, own=True)
        stores["Shardwell, TCP"] = partial(ours, transport="tcp")
    if contenders.MOONCAKE and (is_between_hosts or contenders.stay_on_loopback()):
        stores["Mooncake"] = contenders.mooncake
        stores |= {} if is_between_hosts else {"Mooncake, own memory": partial(contenders.mooncake, own=True)}
    return stores | ({"Valkey": contenders.valkey} if contenders.VALKEY and device == "cpu" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="of the caller's buffers")
    parser.add_argument("--namespaces", action="store_true", help="one for each process; it needs root")
    parser.add_argument("--delay", type=float, default=0, help="ms that are added to their round trips")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the stores to run")
    parser.add_argument("--shapes", type=int, default=len(SHAPES), help="how many of the bulk columns to run")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    parser.add_argument("--chart", metavar="FILE.svg")
    options = parser.parse_args()
    is_between_hosts = options.namespaces or options.delay > 0
    stores = line_up(is_between_hosts, options.device)
    runs: dict[str, list[Rows]] = {name: [] for name in options.only or stores}
    with (
        namespaces(delay=options.delay / 1e3)
        if is_between_hosts
        else contextlib.nullcontext(Hosts()) as hosts
    ):
        for name in [*runs] * options.runs:
            with stores[name](hosts) as store:
                runs[name].append(hosts.run("client", measure, store, options.device, options.shapes))
        stream, trips = limits.sockets(hosts)

    results = {name: medians(repeats) for name, repeats in runs.items()}
    heads = ["Put / get", *next(iter(results.values()))]
    table(heads, ([name, *(cell or "" for cell in rows.values())] for name, rows in results.items()))
    print(f"\nmemcpy on all cores: {limits.memcpy() / 1e9:.1f} GB/s.", end=" ")
    print(f"One socket: {stream / 1e9:.2f} GB/s, or {trips / 1e3:.2f} thousand trips a second.")
    if options.device == "cuda":
        print("A pinned copy: {:.1f} / {:.1f} GB/s.".format(*(rate / 1e9 for rate in limits.pinned_copy())))
    elif options.chart:
        from .chart import draw

        draw(options.chart, results, [LARGE, BLOCKS, SMALL], PIPELINED)


if __name__ == "__main__":
    main()
