"""Writes five times a node's memory, and reads it back from the disk, beside fio in the same folder.

Its one argument is that folder, if not the temporary one.
"""

import json
import subprocess
import sys
import tempfile
import time

import numpy as np

from cluster import Cluster

MEMORY, OBJECT, BATCH = 512 << 20, 2 << 20, 32
TOTAL = 5 * MEMORY


def fio(folder: str, direction: str) -> float:
    job = [f"--directory={folder}", f"--size={TOTAL}", f"--rw={direction}", f"--bs={OBJECT}", "--end_fsync=1"]
    command = ["fio", "--name=fio", *job, "--direct=1", "--ioengine=libaio", "--iodepth=16"]
    report = subprocess.run([*command, "--output-format=json"], check=True, capture_output=True).stdout
    return float(json.loads(report)["jobs"][0][direction]["bw_bytes"])


def main() -> None:
    pages = np.random.default_rng(0).integers(1 << 62, size=(BATCH, OBJECT // 8))
    targets, firsts = np.ones_like(pages), range(0, TOTAL // OBJECT, BATCH)
    with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or [None])[0]) as folder, Cluster(folder) as cluster:
        flags = str(MEMORY), "--disk", folder, "--disk-size", str(TOTAL + MEMORY)
        cluster.start_node("node", *flags)
        store = cluster.connect()

        def keys(first: int) -> list[str]:
            pages[:, 0] = range(first, first + BATCH)
            return [str(number) for number in pages[:, 0]]

        def read(what: str, limit: float, firsts: list[int]) -> None:
            seconds = 0.0
            for first in firsts:
                names, start = keys(first), time.perf_counter()
                store.batch_get_into(names, targets)
                seconds += time.perf_counter() - start
                if not (targets == pages).all():
                    raise AssertionError("wrong bytes")
            report(what, len(firsts) * BATCH * OBJECT / seconds, limit)

        def report(what: str, rate: float, limit: float) -> None:
            print(f"{what:34} {rate / 1e6:6.0f} MB/s, fio {limit / 1e6:6.0f}: {rate / limit:.0%}")

        start = time.perf_counter()
        for first in firsts:
            store.batch_put(keys(first), pages)
        seconds = time.perf_counter() - start
        report(
            "writes to the disk", store.status()["nodes"][0]["disk"]["used"] / seconds, fio(folder, "write")
        )
        read("reads of everything", fio(folder, "read"), list(firsts))

        cluster.kill("node")
        cluster.start_node("node", *flags)
        kept = [first for first in firsts if all(store.batch_stat(keys(first)))]
        print(f"{len(store.list()) * OBJECT / TOTAL:.0%} came back after kill -9")
        read("reads with nothing in memory", fio(folder, "read"), kept)


if __name__ == "__main__":
    main()
