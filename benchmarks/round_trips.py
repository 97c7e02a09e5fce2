"""The round trips that each call waits for, from its time where one takes 20 ms. It needs root."""

import contextlib
import itertools
import os
from functools import partial
from typing import Any

import numpy as np

from . import contenders
from .contenders import Running
from .harness import KiB, check, median_seconds, table
from .hosts import namespaces

ROUND_TRIP, ROUNDS, BATCH = 0.02, 9, 8


def measure(store: Running) -> dict[str, float]:
    value, numbers, room = os.urandom(4 * KiB), map(str, itertools.count()), np.zeros(BATCH * KiB, "uint8")
    pieces = [[room.ctypes.data + number * KiB] for number in range(BATCH)], [[KiB]] * BATCH
    with contextlib.closing(store.connect()) as client:
        client.register_buffer(room.ctypes.data, room.nbytes)

        def put_batch() -> list[str]:
            keys = list(itertools.islice(numbers, BATCH))
            check(not any(client.batch_put_from_multi_buffers(keys, *pieces)), "a put failed")
            return keys

        keys = put_batch()
        calls = {
            "A run of puts": lambda: check(client.put(next(numbers), value) == 0),
            "A batch of puts": put_batch,
            "Get": lambda: check(len(client.get(keys[0])) == KiB),
            "A batch of gets": lambda: client.batch_get_into_multi_buffers(keys, *pieces),
            "`exists`": lambda: check(all(client.batch_is_exist(keys))),
        }
        return {name: median_seconds(call, rounds=ROUNDS) / ROUND_TRIP for name, call in calls.items()}


def main() -> None:
    stores: dict[str, Any] = {
        "1 master": contenders.shardwell,
        "3 masters": partial(contenders.shardwell, masters=3),
    }
    stores |= {"Mooncake": contenders.mooncake} if contenders.MOONCAKE else {}
    results = {}
    with namespaces(delay=ROUND_TRIP) as hosts:
        for name, start in stores.items():
            with start(hosts) as store:
                results[name] = hosts.run("client", measure, store)
    table(["", *results["1 master"]], ([name, *map(round, row.values())] for name, row in results.items()))


if __name__ == "__main__":
    main()
