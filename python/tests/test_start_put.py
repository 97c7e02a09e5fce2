import asyncio
import gc
import random
import signal
from concurrent import futures

import numpy as np
import pytest

import shardwell
from cluster import freeze
from shardwell import aio


def test_started_puts_of_a_key_take_effect_in_their_order(store):
    rng, model, started = random.Random(0), {}, []
    for number in range(3000):
        key, value, replace = str(rng.randrange(200)), b"%d" % number * rng.randrange(40), rng.random() < 0.3
        is_stored = replace or key not in model
        model |= {key: value} if is_stored else {}
        started.append((store.start_put(key, value, replace=replace), is_stored))
    assert all(future.result() == is_stored for future, is_stored in started)
    assert store.batch_get(model) == list(model.values())


def test_the_value_may_change_once_the_call_has_returned(store, device):
    import torch

    value = torch.arange(4096, dtype=torch.int32, device=device).view(64, 64)
    expected, started = [], []
    for number in range(20):
        expected.append(value.T.contiguous().cpu().numpy().tobytes())
        started.append(store.start_put(str(number), value.T, pin="soft"))
        value += 1
    futures.wait(started)
    assert store.batch_get(map(str, range(20))) == expected


def test_bad_arguments_are_raised_at_once_and_a_refusal_by_the_future(store):
    for key, value, options in [("", b"", {}), ("key", b"", {"replicas": 0}), ("key", bytes(17 << 20), {})]:
        with pytest.raises(shardwell.InvalidArgumentError, match=r"empty|replicas|the limit is 16"):
            store.start_put(key, value, **options)
    refused, stored = store.start_put("two", b"x", replicas=2), store.start_put("one", b"x")
    assert isinstance(refused.exception(), shardwell.NoSpaceError) and stored.result()
    assert not stored.cancel()


def test_no_put_is_lost_to_closing_to_collection_or_to_the_programs_end(make_cluster):
    cluster = make_cluster(masters=3, nodes="a")
    with shardwell.connect(cluster.masters) as store:
        started = [store.start_put(f"closed/{number}", b"x") for number in range(500)]
    assert all(future.result(0) for future in started)
    with pytest.raises(shardwell.ClosedError):
        store.start_put("late", b"x")
    dropped = shardwell.connect(cluster.masters).start_put("dropped", b"x")
    gc.collect()
    assert dropped.result()
    assert cluster.python("writer", "[store.start_put(f'ended/{n}', b'x') for n in range(500)]").wait() == 0
    assert len(cluster.observer.list()) == 1001


def test_behind_a_frozen_master_the_queue_is_bounded_and_every_put_ends(make_cluster):
    cluster = make_cluster(nodes="a")
    store, value = cluster.connect(timeout=2), np.zeros(15 << 20, "uint8")
    freeze(master := cluster.processes[cluster.masters])
    started = [store.start_put(str(number), value) for number in range(4)]
    last = store.start_put("last", value)
    # Room came only with the end of an earlier put.
    assert futures.wait(started, 1, futures.FIRST_COMPLETED).done
    assert all(isinstance(future.exception(), shardwell.UnavailableError) for future in [*started, last])
    master.send_signal(signal.SIGCONT)


def test_asyncio_awaits_the_future():
    async def main():
        async with aio.open("16MiB") as store:
            assert await asyncio.wrap_future(await store.start_put("key", b"value"))

    asyncio.run(main())
