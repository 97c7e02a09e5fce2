"""Namespaces, quotas, the cap on keys, and memory that is full."""

import contextlib
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from cluster import PROGRAM, freeze, holders, wait_for
from shardwell.compat.mooncake import store as mooncake

KIB = 1 << 10


def run(cluster, *arguments):
    command = [PROGRAM, *arguments, "--masters", cluster.masters]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def account(cluster, name):
    [found] = [space for space in cluster.observer.status()["namespaces"] if space["name"] == name]
    return found["objects"], found["used"], found["quota"]


def test_namespaces_share_no_key_group_or_model(make_cluster):
    cluster = make_cluster(nodes="xy")
    stores = {name: cluster.connect(namespace=name) for name in (None, "a", "a b/ü")}
    for step, (name, store) in enumerate(stores.items()):
        assert store.put("key", str(name).encode(), group="group", prefer="x")
        with store.stage({"staged": 1}) as staged:
            staged.write("staged", 0, bytes([step]))
        store.copy("key", "y")
        store.publish("model", step, {"w": np.full(2, step)})
    for step, (name, store) in enumerate(stores.items()):
        assert store.batch_get(["key", "staged"]) == [str(name).encode(), bytes([step])]
        assert (store.list(), store.list("k"), holders(store, "key")) == (
            ["key", "staged"],
            ["key"],
            ["x", "y"],
        )
        assert [(version.model, version.step) for version in store.versions()] == [("model", step)]
        assert store.pull("model", {"w": (pulled := np.full(2, -1))}) == step == pulled[0]
    assert account(cluster, "a") == (3, 2 + 1 + 16, None)
    assert "model" in run(cluster, "ls", "--namespace", "a") and "a b/ü" in run(cluster, "status")

    assert stores[None].remove_prefix("") == stores["a"].remove_prefix("") == 2
    assert [store.exists("key") for store in stores.values()] == [False, False, True]
    assert cluster.connect(namespace=" default ").versions() == stores[None].versions()
    for bad in (lambda: cluster.connect(namespace="a\0"), lambda: stores[None].get(b"\xffspacea\0key")):
        with pytest.raises(shardwell.InvalidArgumentError):
            bad()


def test_a_quota_evicts_its_own_and_is_not_pushed_out(make_cluster):
    cluster = make_cluster(nodes="x", memory="4MiB")
    for name, quota in (("quiet", "1 MiB"), ("busy", "1mb")):
        run(cluster, "quota", name, quota)
    quiet, keys = cluster.connect(namespace="quiet"), [str(number) for number in range(64)]
    quiet.batch_put(keys, [bytes(16 * KIB)] * 64)

    def flood(namespace):
        store = cluster.connect(namespace=namespace)
        for batch in range(40):
            names = [f"{id(store)}/{batch}/{number}" for number in range(8)]
            assert all(store.batch_put(names, [bytes(16 * KIB)] * 8))
            assert namespace != "busy" or account(cluster, "busy")[1] <= 1024 * KIB

    with ThreadPoolExecutor() as threads:
        list(threads.map(flood, ["busy"] * 3 + [None]))
    assert all(quiet.batch_stat(keys)) and account(cluster, "busy")[1] > 600 * KIB

    run(cluster, "quota", "quiet", "None")
    flood(None)
    assert account(cluster, "busy")[1] > 600 * KIB


def test_a_quota_of_pinned_data_refuses(make_cluster):
    cluster = make_cluster(nodes="x")
    run(cluster, "quota", "a", "64KiB")
    store = cluster.connect(namespace="a")
    # A batch beyond the quota pushes its own beginning out, as it would in a small memory.
    assert all(store.batch_put(map(str, range(40)), [bytes(8 * KIB)] * 40))
    with pytest.raises(shardwell.OverQuotaError, match="quota"):
        store.put("large", bytes(65 * KIB))
    assert account(cluster, "a")[0] > 0
    store.put("pinned", bytes(64 * KIB), pin="hard")
    store.upsert("pinned", bytes(64 * KIB), pin="hard")
    assert account(cluster, "a") == (1, 64 * KIB, 64 * KIB)

    with contextlib.closing(mooncake.MooncakeDistributedStore()) as tenant:
        assert tenant.setup("127.0.0.1", "", 0, KIB, "tcp", "", cluster.masters, tenant_id="a") == 0
        assert (tenant.is_exist("pinned"), tenant.put("more", b"x")) == (1, -1700)
    wait_for(lambda: cluster.used() == 64 * KIB, "refused writes give their room back")


@pytest.mark.parametrize("policy", ["adaptive", "LRU"])
def test_the_cap_on_keys_evicts_and_refuses_only_for_pins(make_cluster, policy):
    cluster = make_cluster(nodes="x", master_flags=["--max-keys", "200", "--eviction", policy])
    store = cluster.connect()
    for batch in range(30):
        assert all(store.batch_put([f"{batch}/{number}" for number in range(50)], [b"", b"x"] * 25))
        assert store.status()["objects"] <= 200
    assert store.status()["objects"] > 150
    assert all(store.batch_put(map(str, range(200)), [b""] * 200, pin="hard"))
    with pytest.raises(shardwell.NoSpaceError, match="as many keys as they may"):
        store.put("one more", b"")
    assert store.remove("0") and store.put("one more", b"")


@pytest.mark.parametrize("seed", range(3))
def test_pinned_objects_under_churn_fill_the_memory(seed):
    capacity, rng, sizes = 64 << 20, random.Random(seed), {}
    data = memoryview(bytes(capacity))
    with shardwell.open(capacity) as store, pytest.raises(shardwell.NoSpaceError, match="pinned"):
        for number in range(1_000_000):
            size = int(2 ** rng.uniform(8, 21))
            # The first 3,000 churn at 80% full, and the rest creep upwards from there.
            while sizes and (sum(sizes.values()) > 0.8 * capacity if number < 3000 else rng.random() < 0.4):
                store.remove(key := rng.choice(list(sizes)))
                del sizes[key]
            store.put(str(number), data[:size], pin="hard")
            sizes[str(number)] = size
    assert number > 3000 and sum(sizes.values()) >= 0.95 * capacity
    print(f"filled {sum(sizes.values()) / capacity:.1%}")


def test_free_space_in_small_holes_is_named_as_the_cause():
    with shardwell.open("32MiB") as store:
        keys = [str(number) for number in range(31_000)]
        store.batch_put(keys, [bytes(KIB)] * len(keys), pin="hard")
        store.batch_remove(keys[::2])
        wait_for(lambda: store.status()["nodes"][0]["used"] < 16 << 20, "half is free")
        with pytest.raises(shardwell.NoSpaceError, match=r"fragmented.*4096"):
            store.put("large", bytes(8 << 20))


def test_a_batch_of_several_slices_keeps_its_order_and_leases():
    with shardwell.open("64MiB") as store:
        keys = [str(number) for number in range(70_000)]
        assert all(store.batch_put(keys, map(str.encode, keys)))
        with store.lease(keys, ttl=600) as lease:
            assert lease.batch_get(keys) == store.batch_get(keys) == [key.encode() for key in keys]


def test_a_batch_that_outlasts_its_timeout_says_how_far_it_got(make_cluster):
    cluster = make_cluster(nodes="x")
    store = cluster.connect(timeout=1)
    freeze(cluster.processes[cluster.masters])
    errors = store.batch_get(["key"] * 100_000, return_exceptions=True)
    assert "no leader" in str(errors[0]) and "after 32768 of the batch's 100000" in str(errors[-1])


def test_a_batch_of_many_failures_makes_few_exceptions():
    with shardwell.open("1MiB") as store:
        keys = [str(number) for number in range(20_000)]
        assert store.batch_get(keys) == [None] * len(keys)
        errors = store.batch_put(keys, [b""] * len(keys), replicas=99, return_exceptions=True)
        assert all(
            isinstance(error, shardwell.InvalidArgumentError) and "replicas" in str(error) for error in errors
        )
        assert len(set(map(id, errors))) < 5000
