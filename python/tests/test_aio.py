import asyncio
import gc
import inspect
import signal

import numpy as np
import pytest

import shardwell
from cluster import freeze
from shardwell import aio


def test_every_call_that_can_wait_has_an_async_form():
    pairs = {
        shardwell.Store: aio.AsyncStore,
        shardwell.Version: aio.AsyncVersion,
        shardwell.Lease: aio.AsyncLease,
        shardwell.Events: aio.AsyncEvents,
        shardwell.StagedWrite: aio.AsyncStagedWrite,
    }
    for blocking, asynchronous in pairs.items():
        names = {name for name in dir(blocking) if name[0] != "_"} - {
            "node_name",
            "traffic",
            "statistics",
            "events",
            "position",
            "stage",
            "lease",
            "version",
            "tensors",
        }
        is_async = {"weights": inspect.isasyncgenfunction}
        assert [
            name
            for name in names
            if not is_async.get(name, inspect.iscoroutinefunction)(getattr(asynchronous, name, None))
        ] == []


def test_calls_run_side_by_side():
    async def main():
        async with aio.open("16MiB") as store:
            assert await asyncio.gather(*(store.put(f"{n}", b"%d" % n) for n in range(200))) == [True] * 200
            async with store.stage({"key": 8}) as write:
                await write.write_layer([np.float32([1])])
                await write.write("key", 4, b"tail")
            async with store.lease(["key", "199"]) as lease:
                assert (lease.sizes, await lease.get("key", 4), await lease.get("199")) == (
                    [8, 3],
                    b"tail",
                    b"199",
                )
            with pytest.raises(shardwell.NotFoundError):
                await store.get("absent")
        with pytest.raises(shardwell.ClosedError):
            await store.exists("key")

    asyncio.run(main())


def test_a_cancelled_read_has_ended_and_leaves_its_buffer_alone(make_cluster):
    cluster = make_cluster(nodes="a")

    async def main():
        # Without cancellation the reads would outlast the test.
        store, outs = await aio.connect(cluster.masters, timeout=3600), [bytearray(5) for _ in range(40)]
        await store.put("key", b"value")
        freeze(cluster.processes[cluster.masters])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(store.get_into("key", out) for out in outs)), 0.2)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        cluster.processes[cluster.masters].send_signal(signal.SIGCONT)
        assert await store.get("key") == b"value"
        await store.close()
        assert outs == [bytes(5)] * 40

    asyncio.run(main())


def test_a_cancelled_call_leaves_asyncio_nothing_to_log():
    logged = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
        async with aio.open("16MiB") as store:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.pull("never published", {}, after=1), 0.2)

    asyncio.run(main())
    gc.collect()
    assert logged == []


def test_a_step_is_started_and_its_weights_are_iterated():
    async def main():
        async with aio.open("4MiB") as store:
            await asyncio.wrap_future(await store.start_publish("m", 0, {"a": b"12", "b": b"3"}))
            async with store.version("m") as version:
                return {name: tensor.tolist() async for name, tensor in version.weights(batch=1)}

    assert asyncio.run(main()) == {"a": [49, 50], "b": [51]}
