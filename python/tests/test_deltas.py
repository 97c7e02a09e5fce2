"""`publish(delta=True)`: every reader gets the whole step, and little more than the changes moves."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwell
from cluster import run, wait_for
from shardwell import BlockFP8, Shard, tp
from tensors import chunk, nudge, quantize, random_bits, same_bits, same_values, scrambled


def bytes_read(store):
    traffic = store.traffic()
    return traffic.shm_read + traffic.tcp_read


def used(store):
    return sum(node["used"] for node in store.status()["nodes"])


def test_readers_in_any_layout_and_at_any_pace_get_each_step_whole(store, device):
    for seed in range(4):
        rng = random.Random(seed)
        shapes = [(), (0, 4), (7,), (70_000,), (300, 500), (3, 40, 700)]
        dtypes = [torch.bfloat16, torch.float32, torch.uint8, torch.int64]
        state = {str(shape): scrambled(rng, shape, rng.choice(dtypes), device) for shape in shapes}
        splits = {name: rng.randrange(tensor.dim()) for name, tensor in state.items() if tensor.dim()}

        def sharded(name, tensor, axis):
            return Shard(chunk(tensor, axis), axis, full_shape=tensor.shape)

        readers = []
        for pace in (1, 0.5, 0.1):
            axes = {name: tp(rng.randrange(3), 3, rng.randrange(state[name].dim())) for name in splits}
            parts = {name: chunk(t, axes[name]) if name in axes else t for name, t in state.items()}
            targets = {name: scrambled(rng, part.shape, part.dtype, device) for name, part in parts.items()}
            readers.append((pace, axes, parts, targets))
        for step in range(45):
            share = rng.choice([0, 0.001, 0.01, 0.01, 0.01, 0.3, 1]) if seed % 2 else 0.002
            for tensor in state.values():
                nudge(tensor, share)
            published = {
                n: [sharded(n, state[n], tp(r, 2, dim)) for r in range(2)] for n, dim in splits.items()
            }
            store.publish("m", step, state | published, delta=rng.random() < 0.97, keep=1)
            for pace, axes, parts, targets in readers:
                if rng.random() < pace:
                    if rng.random() < 0.2:
                        nudge(rng.choice(list(targets.values())), 0.001)
                    store.pull("m", {n: Shard(t, axes[n]) if n in axes else t for n, t in targets.items()})
                    assert all(same_bits(targets[n], parts[n]) for n in state), (seed, step, pace)
            if step % 11 == 0:
                assert all(same_bits(t, state[n]) for n, t in store.version("m").weights()), (seed, step)
        store.remove_versions("m")


@pytest.mark.parametrize("dim", [0, 1])
def test_with_2_percent_changed_a_step_moves_and_stores_under_a_tenth(make_cluster, device, dim):
    cluster = make_cluster(nodes=["a", "b"])
    trainer, reader = cluster.connect(), cluster.connect()
    weight = torch.randn(2048, 2048, device=device).bfloat16()
    mine = torch.empty_like(weight.chunk(4, dim)[1])
    for step in range(40):
        nudge(weight, 0.02)
        before = trainer.traffic().shm_written, bytes_read(reader)
        trainer.publish("m", step, {"w": weight}, delta=True)
        reader.pull("m", {"w": Shard(mine, tp(1, 4, dim))})
        assert torch.equal(mine.view(torch.int16), weight.chunk(4, dim)[1].view(torch.int16))
        if step:
            assert trainer.traffic().shm_written - before[0] < 0.08 * weight.nbytes
            assert bytes_read(reader) - before[1] < 0.04 * mine.nbytes
    assert [version.step for version in trainer.versions()] == [38, 39]
    wait_for(lambda: cluster.used() < 2 * weight.nbytes, "old bases are gone")
    newcomer = cluster.connect()
    assert same_bits(newcomer.version("m").get("w"), weight) and bytes_read(newcomer) < 1.72 * weight.nbytes
    trainer.remove_versions("m")
    wait_for(lambda: cluster.used() == 0, "all bases are gone")


def test_a_frozen_rank_does_not_keep_every_step_of_one_that_changes(make_cluster):
    cluster = make_cluster(nodes=["a"])
    weights = [torch.zeros(1 << 18), torch.zeros(1 << 18)]

    def train(rank):
        with shardwell.connect(cluster.masters) as store:
            for step in range(30):
                nudge(weights[rank], rank)
                store.publish("m", step, {f"w{rank}": weights[rank]}, rank=rank, ranks=2, delta=True, keep=1)
            return store.traffic().shm_written

    with ThreadPoolExecutor() as pool:
        written = list(pool.map(train, range(2)))
    assert written[1] <= 30 * weights[1].nbytes
    wait_for(lambda: cluster.used() < 4 * weights[1].nbytes, "old steps are gone")
    assert same_bits(cluster.observer.version("m").get("w1"), weights[1])


def test_deltas_are_of_what_is_stored_and_readers_may_convert_them(store, device):
    master = torch.randn(512, 512, device=device)
    half, values, scales = torch.empty_like(master, dtype=torch.float16), *quantize(master)
    for step in range(4):
        master.mul_(1 + 1e-5)
        before = store.traffic()
        store.publish("m", step, {"w": master, "q": BlockFP8(master)}, dtype=torch.bfloat16, delta=True)
        written = sum(
            getattr(store.traffic(), p) - getattr(before, p) for p in ("shm_written", "tcp_written")
        )
        before = bytes_read(store)
        store.pull("m", {"w": half, "q": BlockFP8(values, scales)})
        assert same_bits(half, master.bfloat16().half()) and same_values(values, quantize(master.cpu())[0])
        assert step == 0 or max(written, bytes_read(store) - before) < 0.1 * (half.nbytes + values.nbytes)


def test_an_open_version_keeps_its_bases(store):
    weight = torch.zeros(100_000)
    for step in range(5):
        weight[step] = 1
        store.publish("m", step, {"w": weight}, delta=True, keep=1)
    with store.version("m") as version:
        store.remove_versions("m")
        store.publish("m", 5, {"w": weight * 2}, delta=True)
        assert torch.equal(version.get("w"), weight) and torch.equal(store.version("m").get("w"), weight * 2)


def test_ranks_that_give_one_tensor_must_agree(store):
    def publish(step, tensors, deltas=(True, True)):
        with ThreadPoolExecutor() as pool:
            jobs = [
                pool.submit(store.publish, "m", step, {"w": tensor}, rank=rank, ranks=2, delta=deltas[rank])
                for rank, tensor in enumerate(tensors)
            ]
        return " ".join(str(job.exception() or "") for job in jobs).strip()

    weight = torch.zeros(50_000)
    for step in range(3):
        weight[step] = 1
        assert not publish(step, [weight, weight])
    assert "different values" in publish(3, [weight, weight.roll(1)])
    assert "not all as deltas" in publish(3, [weight, weight], (True, False))
    assert torch.equal(store.version("m").get("w"), weight)


def test_a_version_is_lost_with_its_base_and_the_next_is_whole(make_cluster):
    cluster = make_cluster(nodes=["a", "b"], master_flags=["--node-ttl", "2s"])
    store, weight = cluster.observer, random_bits((100_000,))
    for step, node in enumerate("abb"):
        weight[step] = 1
        store.publish("m", step, {"w": weight}, delta=True, prefer=node)
    cluster.kill("a")
    wait_for(lambda: not store.versions(), "the steps that need the first are lost")
    with pytest.raises(shardwell.IncompleteError):
        store.version("m", 2)
    store.publish("m", 3, {"w": weight}, delta=True)
    assert same_bits(store.version("m").get("w"), weight)


def test_bases_outlast_a_planned_stop_and_a_restart_of_the_master(make_cluster, tmp_path):
    cluster = make_cluster(nodes=["a", "b"])
    store, weight = cluster.observer, random_bits((100_000,))
    for step, node in enumerate("abb"):
        weight[step] = 1
        store.publish("m", step, {"w": weight}, delta=True, prefer=node, keep=1)
    cluster.processes["a"].terminate()
    assert cluster.processes["a"].wait() == 0
    cluster.kill(cluster.masters)
    cluster.start_master(cluster.masters)
    assert same_bits(wait_for(lambda: store.version("m"), "the master is back").get("w"), weight)
    assert run("export", "m", tmp_path / "out", "--masters", cluster.masters).returncode == 0
