"""Publishing that does not hold the trainer up: from a snapshot, in place, and from an iterator."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwell
from cluster import wait_for
from shardwell import BlockFP8, Shard, tp
from tensors import quantize, random_bits, same_bits, same_values, scrambled


def make_state(device):
    rng = random.Random(0)
    shapes = [(), (0, 3), (9,), (300, 200), (64, 64, 3)]
    return {str(shape): scrambled(rng, shape, torch.float32, device) for shape in shapes}


def written(store):
    return store.traffic().shm_written + store.traffic().tcp_written


@pytest.mark.parametrize("budget", [None, "100KiB", 0])
@pytest.mark.parametrize("delta", [False, True])
def test_the_trainer_may_go_on_once_start_publish_returns(store, device, budget, delta):
    state, expected, futures = make_state(device), [], []
    for step in range(4):
        expected.append({name: tensor.to(torch.bfloat16) for name, tensor in state.items()})
        given = state | {"q": BlockFP8(state["(300, 200)"].nan_to_num_(0, 0, 0))}
        expected[-1] |= {
            "(300, 200)": state["(300, 200)"].bfloat16(),
            "q": quantize(given["q"].tensor.cpu())[0],
        }
        futures.append(
            store.start_publish("m", step, given, budget=budget, keep=4, dtype="bfloat16", delta=delta)
        )
        for tensor in state.values():
            tensor.fill_(step)
    assert [future.result() for future in futures] == [None] * 4
    assert [version.step for version in store.versions()] == [0, 1, 2, 3]
    for step, tensors in enumerate(expected):
        with store.version("m", step) as version:
            assert all(same_values(version.get(name), tensor) for name, tensor in tensors.items())


def test_a_snapshot_waits_for_no_other_rank_and_writes_nothing_yet(store, device):
    weight = torch.randn(8, 6, device=device)
    halves = [{"w": Shard(part.clone(), tp(rank, 2, 0))} for rank, part in enumerate(weight.chunk(2))]
    first = store.start_publish("m", 0, halves[0], rank=0, ranks=2)
    halves[0]["w"].tensor.zero_()
    assert not first.done() and not first.cancel() and written(store) == 0
    store.publish("m", 0, halves[1], rank=1, ranks=2)
    assert first.result() is None and same_bits(store.version("m").get("w"), weight)


def test_a_failure_comes_through_the_future_and_the_log(caplog):
    with shardwell.open("1MiB") as store:
        future = store.start_publish("m", 0, {"w": torch.zeros(1 << 20)})
        assert isinstance(future.exception(), shardwell.NoSpaceError) and "no room" in caplog.text
        with pytest.raises(TypeError, match="'w'"):
            store.start_publish("m", 0, {"w": "text"})
        with pytest.raises(shardwell.InvalidArgumentError, match="budget"):
            store.start_publish("m", 0, {"w": torch.zeros(1)}, budget=-1)


@pytest.mark.parametrize("ending", ["", "store.close()", "del store"])
def test_a_program_that_ends_finishes_its_last_step(make_cluster, ending):
    cluster = make_cluster(nodes=["a"])
    script = f"import numpy\nstore.start_publish('m', 0, {{'w': numpy.ones(1 << 22)}})\n{ending}"
    assert cluster.python("trainer", script).wait() == 0
    assert cluster.observer.version("m").get("w").all()


def test_an_iterator_may_reuse_its_memory_and_its_failure_reaches_the_other_ranks(store, device):
    def pairs(fails=False):
        buffer = torch.empty(5, device=device)
        yield from ((f"w{number}", buffer.fill_(number)) for number in range(3))
        if fails:
            raise RuntimeError("the gather broke")

    store.publish("m", 0, pairs())
    assert [tensor.tolist() for _, tensor in store.version("m").weights(batch=30)] == [
        [n] * 5 for n in range(3)
    ]
    other = store.start_publish("m", 1, {"v": torch.zeros(1)}, rank=1, ranks=2)
    with pytest.raises(RuntimeError, match="the gather broke"):
        store.publish("m", 1, pairs(fails=True), rank=0, ranks=2)
    assert "the gather broke" in str(other.exception())


def test_in_place_nothing_is_stored_and_any_layout_reads_it(store, device):
    weight, rng = random_bits((3000, 3001), device=device), random.Random(0)
    halves = [Shard(part, tp(rank, 2, 0)) for rank, part in enumerate(weight.chunk(2))]
    store.publish("m", 0, {"w": halves, "whole": weight, "none": weight[:0]}, in_place=True)
    assert written(store) == 0
    for name, dtype, place in [
        ("w", torch.float32, device),
        ("whole", torch.float32, "cpu"),
        ("w", torch.bfloat16, device),
    ]:
        out = scrambled(rng, (2000, 1001), dtype, place)
        store.pull("m", {name: Shard(out, offset=(500, 2000))})
        assert same_values(out, weight[500:2500, 2000:].to(dtype))
    store.publish("m", 1, {"gaps": weight[:9, :9], "small": weight[0]}, in_place=True)
    assert written(store) == 9 * 9 * 4 and same_bits(store.version("m").get("gaps"), weight[:9, :9])
    assert [version.step for version in store.versions()] == [1]


def test_in_place_a_reader_gets_the_whole_step_or_an_error(store, device):
    state = {name: torch.zeros(1 << 20, device=device) for name in "ab"}
    store.publish("m", 0, state, in_place=True)
    with store.version("m") as version:
        state["b"][-1] = 1
        assert not state["a"].any().item() and not version.get("a").any()
        with pytest.raises(shardwell.StaleError, match=r'step 0 of model "m".*"b" has changed'):
            version.get("b", slice(0, 1))

    stop, outcomes = threading.Event(), []

    def read():
        targets = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        while not stop.is_set():
            try:
                step = store.pull("m", targets, after=0, wait=1)
                assert all((target == step).all() for target in targets.values())
                outcomes.append(step)
            except (shardwell.StaleError, shardwell.NotFoundError):
                outcomes.append(None)

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read)
        for step in range(1, 20):
            for tensor in state.values():
                tensor.fill_(step)
            store.publish("m", step, state, in_place=True)
            if step % 3 == 0:
                wait_for(lambda step=step: step in outcomes or reader.done(), "the reader has the step")
        stop.set()
        reader.result()


def test_in_place_the_memory_is_held_until_the_version_ends(store):
    for end in (lambda: store.remove_versions("m"), lambda: store.publish("m", 1, {"w": torch.ones(1)})):
        weight = torch.nn.Parameter(torch.ones(1 << 20))
        store.publish("m", 0, {"w": weight}, in_place=True)
        storage, weight.data = weakref.ref(weight.untyped_storage()), torch.zeros(1)
        assert store.version("m").get("w").all() and storage()
        end()
        wait_for(lambda storage=storage: [store.versions(), gc.collect()] and not storage(), "it is let go")
    with pytest.raises(shardwell.InvalidArgumentError, match="not both"):
        store.publish("m", 2, {"w": weight}, in_place=True, delta=True)


def test_in_place_another_process_reads_it_and_it_ends_with_its_publisher(make_cluster, device):
    cluster = make_cluster()
    script = f"""
import torch
store.publish("m", 0, {{"w": torch.arange(1 << 26, dtype=torch.int32, device={device!r})}}, in_place=True)
print(flush=True)
input()
"""
    cluster.python("trainer", script).stdout.readline()
    mine = torch.zeros(1 << 26, dtype=torch.int32, device=device)
    with cluster.observer.version("m") as version:
        version.pull({"w": mine})
        assert torch.equal(mine, torch.arange(1 << 26, dtype=torch.int32, device=device))
        assert cluster.observer.traffic().shm_read == mine.nbytes
        cluster.kill("trainer")
        with pytest.raises(shardwell.UnavailableError, match="publisher's memory"):
            version.pull({"w": mine})
    wait_for(lambda: not cluster.observer.versions(), "the version has ended")
