"""One client's load for `check_upgrade.py`, in the last release's API. It ends when its input does."""

import itertools
import json
import random
import select
import sys
import time

import numpy as np

import shardwell

KEYS = 40


def value(key, number):
    return random.Random(f"{key} {number}").randbytes(1 << number % 18)


def main():
    masters, name, transport = sys.argv[1:]
    written, failures, calls, slowest = {}, [], 0, 0.0

    def call(function, *arguments, **options):
        nonlocal calls, slowest
        began = time.monotonic()
        try:
            return function(*arguments, **options)
        finally:
            calls, slowest = calls + 1, max(slowest, time.monotonic() - began)

    def step(store, number):
        key, other = f"{name}/{number % KEYS}", f"{name}/{random.randrange(KEYS)}"
        call(store.upsert, key, value(key, number), replicas=2, pin="hard")
        written[key] = number
        assert call(store.exists, other) == (other in written), f"{other} is there or not, wrongly"
        if other in written:
            assert call(store.get, other) == value(other, written[other]), f"{other} has wrong bytes"
        if number % 50 == 0:
            weight, pulled = np.full((8, 8), number), np.zeros((8, 8), int)
            call(store.publish, name, number, {"w": weight}, replicas=2)
            call(store.pull, name, {"w": pulled})
            assert (pulled == weight).all(), f"step {number} has wrong bytes"

    with shardwell.connect(masters, transport=transport) as store:
        print("connected", flush=True)
        for number in itertools.count():
            try:
                step(store, number)
            except (shardwell.ShardwellError, AssertionError) as error:
                failures.append(repr(error))
            if select.select([sys.stdin], [], [], 0.002)[0]:
                break
    print(json.dumps({"calls": calls, "slowest": slowest, "failures": failures}))


if __name__ == "__main__":
    main()
