"""Clusters, clocks and tables."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cluster import Cluster

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
CORES = len(os.sched_getaffinity(0))
SPAWN = multiprocessing.get_context("spawn")


class Load(NamedTuple):
    calls_per_second: float
    median: float
    p99: float


@contextlib.contextmanager
def running(*memories: int | str, masters: int = 1, flags: Iterable[str] = ()) -> Iterator[Cluster]:
    """With a node for each size."""
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, masters, list(flags)) as cluster:
        for number, memory in enumerate(memories):
            cluster.start_node(f"node{number}", str(memory))
        yield cluster


def key(number: int) -> str:
    # Scrambled like the hashes that engines use, so that the ordered index gets no easy time.
    return f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" * 4


def seconds(work: Callable[..., object], *arguments: Any, **named: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - start


def median_seconds(work: Callable[..., object], *arguments: Any, rounds: int = 5) -> float:
    """After one round to warm up."""
    return statistics.median([seconds(work, *arguments) for _ in range(rounds + 1)][1:])


def p99(times: list[float]) -> float:
    return sorted(times)[len(times) * 99 // 100]


def medians(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Of each figure, or of each place in a tuple of them."""

    def middle(figures: Any) -> Any:
        is_tuple = isinstance(figures[0], tuple)
        return tuple(map(middle, zip(*figures, strict=True))) if is_tuple else statistics.median(figures)

    return {row: middle([run[row] for run in runs]) for row in runs[0]}


def check(good: object, fault: str = "wrong bytes") -> None:
    if not good:
        raise AssertionError(fault)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * KiB


def cpu_seconds(pid: int) -> float:
    # This is the clock that `clock_getcpuclockid` gives. The counts in /proc are in steps of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(work, *arguments).result()


Steps = Callable[..., Iterator[Callable[[], object]]]


def _repeat(steps: Steps, arguments: Any, together: Any, duration: float) -> list[tuple[float, list[float]]]:
    results = []
    for step in steps(*arguments):
        step()
        together.wait(300)
        times, start = [], time.perf_counter()
        while time.perf_counter() < start + duration:
            times.append(seconds(step))
        results.append((len(times) / (time.perf_counter() - start), times))
        together.wait(300)
    return results


def under_load(processes: int, steps: Steps, *arguments: Any, duration: float = 3) -> list[Load]:
    """`steps(rank, *arguments)` yields calls. All processes repeat each of them at the same time."""
    with SPAWN.Manager() as manager, ProcessPoolExecutor(processes, SPAWN) as pool:
        together = manager.Barrier(processes)
        jobs = [
            pool.submit(_repeat, steps, (rank, *arguments), together, duration) for rank in range(processes)
        ]
        results = [job.result() for job in jobs]
    loads = []
    for step in zip(*results, strict=True):
        times = [time for _, times in step for time in times]
        loads.append(Load(sum(rate for rate, _ in step), statistics.median(times), p99(times)))
    return loads


def figure(value: object) -> str:
    if isinstance(value, tuple):
        return " / ".join(map(figure, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(heads: list[str], rows: Iterable[Iterable[object]]) -> None:
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for row in rows:
        print("| " + " | ".join(map(figure, row)) + " |")
