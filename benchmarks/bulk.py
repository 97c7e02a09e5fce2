"""One client reads 2 GiB from a node on its host, beside memcpy with various numbers of threads."""

import numpy as np

from . import limits
from .harness import CORES, GiB, MiB, check, median_seconds, running

if __name__ == "__main__":
    objects = np.arange(2 * GiB // 8).reshape(-1, 16 * MiB // 8)
    keys, targets = [str(number) for number in range(len(objects))], np.ones_like(objects)
    with running(3 * GiB) as cluster:
        cluster.observer.batch_put(keys, objects)
        rate = objects.nbytes / median_seconds(cluster.observer.batch_get_into, keys, targets)
    check((targets == objects).all())
    copies = {threads: limits.memcpy(threads, 2 * GiB) for threads in sorted({1, CORES // 2 or 1, CORES})}
    for threads, limit in copies.items():
        print(f"memcpy with {threads} threads: {limit / 1e9:.1f} GB/s")
    print(f"Reads: {rate / 1e9:.1f} GB/s, or {rate / max(copies.values()):.0%} of the best")
