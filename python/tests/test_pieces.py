"""Staged writes, leases and layer-by-layer reads."""

import random
import signal

import numpy as np
import pytest
import torch

import shardwell
from cluster import holders, wait_for
from shardwell import Shard, tp

MIB = 1 << 20


def test_layers_go_in_and_come_out_one_at_a_time(store):
    store.put("old", b"kept")
    layers = torch.randn(4, 2, 5, 8).transpose(2, 3)
    with store.stage({"a": 640, "old": 640, "b": 640}) as write:
        assert write.needed == [True, False, True]
        for first, second in layers:
            write.write_layer([first, first, second])
        assert store.batch_exists(["a", "b"]) == [False, False] and not store.stat("a").complete
        with pytest.raises(shardwell.IncompleteError, match="still being written"):
            store.get("a")
    assert store.get("old") == b"kept"

    out = torch.zeros(2, 8, 5)
    with store.lease(["a", "absent", "b"]) as lease:
        assert lease.sizes == [640, None, 640]
        for layer in layers:
            assert lease.read_layer([out[0], None, out[1]]) == [True, False, True]
            assert torch.equal(out, layer)
        with pytest.raises(shardwell.InvalidArgumentError, match="not within"):
            lease.read_layer([out[0], None, out[1]])
    with pytest.raises(shardwell.LeaseExpiredError):
        lease.get("a")


def test_random_pieces_commit_exactly_when_they_leave_no_gap(store):
    outcomes = set()
    for seed in range(60):
        rng, model = random.Random(seed), [None] * 40
        write = store.stage({"key": len(model)}, replace=True)
        for _ in range(rng.randrange(14)):
            start = max(0, rng.randrange(-8, 40))
            piece = rng.randbytes(min(rng.randrange(25), 40 - start))
            write.write("key", start, piece)
            model[start : start + len(piece)] = piece
        [result] = write.commit(return_exceptions=True)
        outcomes.add(result is True)
        if None in model:
            assert f"bytes {model.index(None)} to" in str(result), seed
        else:
            assert store.get("key") == bytes(model), seed
    assert outcomes == {True, False}


def test_a_staged_write_that_fails_or_is_dropped_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.stage({"key": 4}) as write:
        write.write("key", 0, b"%d" % (1 / 0))
    assert store.stat("key") is None
    with pytest.raises(shardwell.NoSpaceError):
        store.stage({"key": 4, "huge": 1 << 40})
    assert store.stat("key") is None

    write = store.stage({"key": MIB})
    for key, offset, complaint in [("key", MIB, "not within"), ("other", 0, "not part"), ("key", -1, "-1")]:
        with pytest.raises(shardwell.InvalidArgumentError, match=complaint):
            write.write(key, offset, b"x")
    del write
    wait_for(lambda: store.stat("key") is None, "the reservation ends")
    wait_for(lambda: not any(node["used"] for node in store.status()["nodes"]), "the room comes back")


def test_of_two_writers_the_first_to_commit_wins(store):
    first, second = store.stage({"key": 1}), store.stage({"key": 1})
    with pytest.raises(shardwell.ConflictError, match="another size"):
        store.stage({"key": 2})
    first.write("key", 0, b"1")
    second.write("key", 0, b"2")
    assert (second.commit(), first.commit(), store.get("key")) == ([True], [False], b"2")
    with pytest.raises(shardwell.InvalidArgumentError, match="has ended"):
        second.write("key", 0, b"3")


def test_a_lease_keeps_its_value_through_an_upsert_and_eviction_pressure():
    with shardwell.open("8MiB") as store:
        full = np.arange(1 << 18, dtype="f4").reshape(2, -1)
        for rank in range(2):
            store.put_tensor("w", Shard(full[rank : rank + 1], tp(rank, 2, 0)))
        store.put("key", b"1" * MIB)
        with store.lease(["key", "w", "key"], ttl=600) as lease:
            store.upsert("key", b"2" * MIB)
            for number in range(30):
                store.put(f"filler/{number}", bytes(MIB))
            assert store.batch_exists(["key", "w"]) == [False, True] and store.remove("w")
            store.remove_prefix("")
            store.put("large", bytes(6 * MIB))
            assert lease.get("key") == b"1" * MIB
            assert (lease.get_tensor("w", np.s_[:, 5:9]) == full[:, 5:9]).all()
            with pytest.raises(shardwell.NoSpaceError):
                store.put("whole", bytes(8 * MIB))
        assert store.put("whole", bytes(8 * MIB))


def test_a_lease_ends_with_its_time(store):
    store.put("key", b"value")
    wait_for(lambda: store.status()["nodes"][0]["used"] == 64, "the node reports the value alone")
    lease = store.lease(["key"], ttl=0.05)
    store.remove("key")
    wait_for(lambda: not any(node["used"] for node in store.status()["nodes"]), "the memory is freed")
    with pytest.raises(shardwell.LeaseExpiredError):
        lease.get("key")
    for ttl in (-1, 1e9, float("nan")):
        with pytest.raises(shardwell.InvalidArgumentError):
            store.lease(["key"], ttl)


def test_a_group_is_evicted_whole_and_a_soft_pin_last():
    with shardwell.open("8MiB") as store:
        store.put("soft", bytes(MIB), pin="soft")
        store.put("lapsed", bytes(MIB), pin="soft", pin_ttl=0)
        store.batch_put(["k", "v"], [bytes(MIB)] * 2, group="page")
        for number in range(12):
            store.put(f"filler/{number}", bytes(MIB))
            keys = store.list()
            assert ("k" in keys) == ("v" in keys)
        assert [key for key in store.list() if "/" not in key] == ["soft"]


def test_pieces_ride_through_a_failover_and_a_dead_clients_holds_end(make_cluster):
    cluster = make_cluster(masters=3, nodes="a")
    store = cluster.connect()
    store.put("read", b"value")
    with store.stage({"written": 4}) as write, store.lease(["read"], ttl=120) as lease:
        write.write_layer([b"ab"])
        cluster.kill(cluster.leader())
        write.write_layer([b"cd"])
        assert lease.get("read") == b"value"
    assert store.get("written") == b"abcd"

    script = "held = store.stage({'staged': 1 << 20}), store.lease(['read'], 3600); print(); input()"
    holder = cluster.python("holder", script)
    holder.stdout.readline()
    store.remove_prefix("")
    holder.send_signal(signal.SIGKILL)
    wait_for(lambda: cluster.used() == 0 and store.stat("staged") is None, "all that it held comes back")


def test_replicas_are_copied_and_moved_under_a_lease(make_cluster):
    cluster = make_cluster(nodes="abc")
    store, value = cluster.connect(transport="tcp"), random.randbytes(3 * MIB)
    store.put("key", value, prefer="a")
    lease = store.lease(["key"], ttl=120)
    for _ in range(2):
        store.copy("key", "b")
    assert holders(store, "key") == ["a", "b"]
    store.move("key", "a", "c")
    assert holders(store, "key") == ["b", "c"]
    store.move("key", "b", "c")
    assert holders(store, "key") == ["c"] and store.traffic().tcp_read == 0
    cluster.kill("a")
    assert lease.get("key") == value

    for source, target, complaint in [("b", "c", "no replica"), ("c", "x", "no node"), ("c", "c", "itself")]:
        with pytest.raises(shardwell.InvalidArgumentError, match=complaint):
            store.move("key", source, target)
    with pytest.raises(shardwell.NotFoundError):
        store.copy("absent", "b")


def test_a_tensor_in_shards_is_copied_and_moved(make_cluster):
    cluster, weight = make_cluster(nodes="abc"), np.arange(24.0).reshape(4, 6)
    store = cluster.connect()
    for rank, rows in enumerate(np.split(weight, 2)):
        store.put_tensor("weight", Shard(rows, tp(rank, 2, dim=0)), prefer="a")
    store.copy("weight", "b")
    store.move("weight", "a", "c")
    assert [sorted(part.replicas) for part in store.stat("weight").parts] == [[["b"], ["c"]]] * 2
    assert (store.get_tensor("weight") == weight).all()
