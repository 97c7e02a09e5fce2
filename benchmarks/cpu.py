"""The CPU time that Shardwell and Mooncake Store take: in the caller's process, and in all together."""

import argparse
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import contenders, pages
from .contenders import Running
from .harness import KiB, check, cpu_seconds, key, medians, table
from .hosts import Hosts, namespaces

ROUNDS, CALLS, CALLS_A_SECOND, IDLE_SECONDS = 3, 1500, 1000, 3


def spent(store: Running, work: Callable[[], object]) -> Any:
    def clocks() -> Any:
        return time.process_time() + np.array([0, sum(map(cpu_seconds, store.servers))])

    before = clocks()
    work()
    return clocks() - before


def paced(call: Callable[[str], object]) -> None:
    began = time.perf_counter()
    for number in range(CALLS):
        time.sleep(max(0, began + number / CALLS_A_SECOND - time.perf_counter()))
        call(key(number))


def measure(store: Running) -> dict[str, Any]:
    rows, value = {}, os.urandom(4 * KiB)
    with contextlib.closing(store.connect()) as client:
        buffers = pages.register_buffers(client)
        for name, shape in ("16 MiB", pages.LARGE), ("KV blocks", pages.BLOCKS):
            batch, rounds = pages.Batch(client, buffers, shape), []
            for _ in range(ROUNDS + 1):
                rounds.append([spent(store, batch.put), spent(store, batch.get)])
                batch.end_round()
            put, get = np.median(rounds[1:], axis=0) / batch.size * 1e9
            rows |= {f"{name}: put, s/GB": put, f"{name}: get, s/GB": get}
        # Neither the loop's own sleeps nor the servers' idling is a call's cost.
        loop = spent(store, partial(paced, len))
        for name, call in [
            ("put", lambda name: check(client.put(name, value) == 0)),
            ("get", lambda name: check(client.get(name) == value)),
        ]:
            rows[f"4 KiB: {name}, µs"] = (spent(store, partial(paced, call)) - loop) / CALLS * 1e6
        rows["Idle, % of a core"] = spent(store, partial(time.sleep, IDLE_SECONDS)) / IDLE_SECONDS * 100
    return {row: tuple(figures.tolist()) for row, figures in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespaces", action="store_true", help="one for each process; it needs root")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    options = parser.parse_args()
    stores = {"1 master": contenders.shardwell, "3 masters": partial(contenders.shardwell, masters=3)}
    if contenders.MOONCAKE and (options.namespaces or contenders.stay_on_loopback()):
        stores["Mooncake"] = contenders.mooncake
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in stores}
    with namespaces() if options.namespaces else contextlib.nullcontext(Hosts()) as hosts:
        for name in [*stores] * options.runs:
            with stores[name](hosts) as store:
                runs[name].append(hosts.run("client", measure, store))
    results = list(map(medians, runs.values()))
    table(["The caller / all", *stores], ([row, *(rows[row] for rows in results)] for row in results[0]))


if __name__ == "__main__":
    main()
