"""Holds many connected clients on three masters, while some of them put and get without pause."""

import argparse
import contextlib
import os
import resource
import statistics
import threading
import time
from typing import Any

import shardwell
from cluster import Cluster
from wire import scrape

from .harness import SPAWN, MiB, check, cpu_seconds, p99, resident_bytes, running, seconds, table

IDLE_PER_PROCESS, BUSY_PER_PROCESS = 500, 25


def connect_all(masters: str, count: int, lenders: int) -> list[shardwell.Store]:
    # The scheduler shares the cores by thread, and real clients have hosts of their own.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Shared memory would map every node into every client, which no host has so many of.
    memories = [MiB] * lenders + [0] * (count - lenders)
    return [shardwell.connect(masters, memory=memory, transport="tcp") for memory in memories]


def stay_idle(masters: str, count: int, lenders: int, parent: Any) -> None:
    """Each client makes one call, at the end."""
    stores = connect_all(masters, count, lenders)
    parent.send(None)
    parent.recv()
    failures = []
    for store in stores:
        try:
            store.upsert(f"idle/{os.getpid()}", b"x")
        except shardwell.ShardwellError as error:
            failures.append(str(error))
    parent.send(([], failures))
    parent.recv()


def stay_busy(masters: str, count: int, lenders: int, parent: Any) -> None:
    stores, stop, times, failures = connect_all(masters, count, lenders), threading.Event(), [], []

    def work(store: shardwell.Store) -> None:
        key = f"busy/{os.getpid()}/{id(store)}"
        while not stop.is_set():
            try:
                value = os.urandom(4096)
                times.append(seconds(store.upsert, key, value))
                check(store.get(key) == value)
            except (shardwell.ShardwellError, AssertionError) as error:
                failures.append(str(error))

    threads = [threading.Thread(target=work, args=[store]) for store in stores]
    for thread in threads:
        thread.start()
    parent.send(None)
    parent.recv()
    stop.set()
    for thread in threads:
        thread.join()
    parent.send((times, failures))
    parent.recv()


def start(stack: contextlib.ExitStack, cluster: Cluster, role: Any, count: int, lenders: int = 0) -> Any:
    ours, theirs = map(stack.enter_context, SPAWN.Pipe())
    host = SPAWN.Process(target=role, args=(cluster.masters, count, lenders, theirs))
    host.start()
    stack.callback(host.kill)
    theirs.close()
    ours.recv()
    return ours


def shares(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]


def measure(clients: int, busy: int, lenders: int, duration: float) -> None:
    with running("1GiB", "1GiB", masters=3) as cluster, contextlib.ExitStack() as stack:

        def term() -> float:
            return max(scrape(address)["raft_term",] for address in cluster.http.values())

        first_term, processes = term(), -((busy - clients) // IDLE_PER_PROCESS)
        idle = zip(shares(clients - busy, processes), shares(lenders, processes), strict=True)
        hosts = [start(stack, cluster, stay_idle, *counts) for counts in idle]
        hosts[:0] = [start(stack, cluster, stay_busy, n) for n in shares(busy, -(-busy // BUSY_PER_PROCESS))]
        leader = cluster.processes[cluster.leader()].pid
        cpu = cpu_seconds(leader)
        time.sleep(duration)
        rows: list[list[object]] = [
            ["Sessions", int(scrape(cluster.http[cluster.leader()])["sessions",])],
            ["Nodes that serve", sum(node["state"] == "serving" for node in cluster.nodes())],
            ["The leader's descriptors", len(os.listdir(f"/proc/{leader}/fd"))],
            ["Its load, % of a core", (cpu_seconds(leader) - cpu) / duration * 100],
            ["Its memory, MiB", resident_bytes(leader) / MiB],
            [
                "A new client's connection and put, ms",
                seconds(lambda: cluster.connect().put("new", b"x")) * 1e3,
            ],
        ]
        times, failures = [], []
        for host in hosts:
            host.send(None)
            more_times, more_failures = host.recv()
            times += more_times
            failures += more_failures
        elections = int(term() - first_term)
        rows += [
            ["Puts and gets of the busy clients", 2 * len(times)],
            [
                "Their puts' median / p99 / slowest, ms",
                tuple(f(times) * 1e3 for f in (statistics.median, p99, max)),
            ],
            ["Failed calls", len(failures)],
            ["Elections", elections],
        ]
        table([f"{clients:,} clients, {busy} of them busy, for {duration:.0f} s", "Result"], rows)
        check(not failures and not elections, f"an election, or a failed call: {failures[:3]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--busy", type=int, default=100)
    parser.add_argument("--lenders", type=int, default=0, help="how many of the idle clients are nodes too")
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    # A huge page for each client's thread would take 17 GB.
    os.environ["MIMALLOC_ALLOW_THP"] = "0"
    measure(arguments.clients, arguments.busy, arguments.lenders, arguments.seconds)
