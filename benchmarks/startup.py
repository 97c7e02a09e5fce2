"""From starting a node until a client has stored a value in it."""

import statistics

from .harness import GiB, running, seconds, table


def measure(size: int) -> float:
    with running() as cluster:
        started = seconds(cluster.start_node, "node", str(size))
        return started + seconds(cluster.observer.put, "key", b"value")


if __name__ == "__main__":
    sizes = GiB // 8, GiB, 10 * GiB
    rows = ([size / GiB, statistics.median(measure(size) for _ in range(3))] for size in sizes)
    table(["Memory, GiB", "Seconds"], rows)
