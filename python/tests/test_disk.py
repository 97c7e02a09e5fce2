"""The disk tier, with real nodes and files."""

import contextlib
import os
import random
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from cluster import PROGRAM, wait_for
from shardwell import KVCache, Shard, tp
from shardwell.compat.mooncake import store as mooncake

MIB = 1 << 20
MEMORY = 8 * MIB


def value(key):
    rng = random.Random(key)
    return rng.randbytes(rng.choice([1, 4096, rng.randrange(1, 300_000), rng.randrange(1, 300_000)]))


def fill(store, times, prefix="key", **options):
    keys, written = [], 0
    while written < times * MEMORY:
        batch = [f"{prefix}/{len(keys) + number}" for number in range(8)]
        values = [value(key) for key in batch]
        assert all(store.batch_put(batch, values, **options))
        keys, written = keys + batch, written + sum(map(len, values))
    return keys


def tiers(store, key):
    stat = store.stat(key)
    return sorted(stat.parts[0].tiers) if stat else []


def readable(store, keys):
    """The keys that read back. Every other read must fail, rather than give other bytes."""
    results = [got for key in keys for got in store.batch_get([key], return_exceptions=True)]
    found = {key: got for key, got in zip(keys, results, strict=True) if isinstance(got, bytes)}
    assert [key for key, got in found.items() if got != value(key)] == []
    return list(found)


@pytest.fixture
def cluster(make_cluster, tmp_path):
    cluster = make_cluster(master_flags=["--node-ttl", "2s"])
    cluster.disk = tmp_path / "disk"
    cluster.start = lambda size="64MiB", name="a": cluster.start_node(
        name, str(MEMORY), "--disk", cluster.disk / name, "--disk-size", size
    )
    return cluster


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_five_times_the_memory_reads_back_and_outlasts_a_kill(cluster, transport):
    cluster.start()
    store = cluster.connect(transport=transport)
    keys = fill(store, 5)
    assert readable(store, keys) == keys
    # One call for all of it is more than can be promoted.
    assert store.batch_get(keys) == [value(key) for key in keys]

    saved = [key for key in keys if "disk" in tiers(store, key)]
    assert sum(len(value(key)) for key in saved) >= 4 * MEMORY
    assert all(store.batch_remove(saved[:10]))
    cluster.kill("a")
    cluster.start()
    assert readable(store, keys) == saved[10:]
    assert store.list() == sorted(saved[10:])


def test_what_changed_while_the_node_was_down_stays_changed(cluster):
    cluster.start()
    store = cluster.connect()
    removed, rewritten, *kept = [key for key in fill(store, 3) if "disk" in tiers(store, key)]
    cluster.kill("a")
    wait_for(lambda: store.status()["away_disks"] and not cluster.nodes(), "the node is given up")
    assert not store.exists(kept[0]) and store.stat(kept[0]) is None
    with pytest.raises(shardwell.UnavailableError, match="disk of a node that is down"):
        store.get(kept[0])
    cluster.start_node("b")
    assert store.remove(removed) and store.put(rewritten, b"new")

    cluster.start()
    assert readable(store, [removed, *kept]) == kept and store.get(rewritten) == b"new"
    store.remove_prefix("")
    wait_for(lambda: cluster.used() == 0 and cluster.nodes()[-1]["disk"]["used"] == 0, "all is free")

    cluster.processes["a"].send_signal(signal.SIGTERM)
    assert cluster.processes["a"].wait() == 0
    assert [disk["name"] for disk in store.status()["away_disks"]] == ["a/disk"]
    subprocess.run([PROGRAM, "drain", "a/disk", "--masters", cluster.masters], check=True)
    assert store.status()["away_disks"] == []


def test_a_hit_promotes_and_pins_stay_in_memory(tmp_path):
    with shardwell.open(MEMORY, disk=tmp_path) as store:
        store.put("pinned", b"x", pin="hard")
        cold = next(key for key in fill(store, 2) if tiers(store, key) == ["disk"])
        assert store.exists(cold) and tiers(store, cold) == ["disk"]
        assert store.get(cold) == value(cold)
        assert (tiers(store, cold), tiers(store, "pinned")) == (["disk", "dram"], ["dram"])
        assert store.status()["nodes"][0]["disk"]["capacity"] == 8 * MEMORY


@pytest.mark.parametrize("promotable", [True, False])
def test_every_kind_of_read_works_on_a_disk(cluster, promotable):
    cluster.start()
    store, weight = cluster.connect(), np.arange(600 * 512, dtype="int32").reshape(600, 512)
    for rank, columns in enumerate(np.split(weight, 2, axis=1)):
        store.put_tensor("weight", Shard(columns, tp(rank, 2, dim=1)))
    layers = [np.random.default_rng(n).random((2, 8, 4, 2, 16), "float32") for n in range(3)]
    cache, tokens = KVCache(store, "model", layers, chunk=8), range(16)
    cache.save(tokens, [0, 1, 2, 3])
    keys = store.list()
    for round in range(100):
        if all(set(part.tiers) == {"disk"} for stat in store.batch_stat(keys) for part in stat.parts):
            break
        fill(store, 0.5, round)
    with contextlib.suppress(shardwell.NoSpaceError):
        for number in range(0 if promotable else 10_000):
            store.put(f"pinned/{number}", bytes(2048), pin="hard")
    assert tiers(store, "weight") == ["disk"]

    assert (store.get_tensor("weight", tp(1, 4, dim=1)) == weight[:, 128:256]).all()
    assert (store.get_tensor("weight", tp(2, 3, dim=0)) == weight[400:]).all()
    for load in (lambda *request: cache.start_load(*request).wait(), cache.load):
        for layer in layers:
            layer[:, 4:] = 0
        assert load(tokens, [4, 5, 6, 7]) == 16
        assert all((layer[:, :4] == layer[:, 4:]).all() for layer in layers)
    assert (store.traffic().tcp_read == 0) == promotable


def flip_bits(path):
    with open(path, "r+b") as file:
        for offset in range(0, path.stat().st_size, 300_001):
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "no checksums", "smaller"])
def test_damage_costs_hits_and_its_keys_go(cluster, damage):
    cluster.start()
    store = cluster.connect()
    keys = fill(store, 4)
    pages = cluster.disk / "a/shardwell.pages"
    if damage == "flipped":
        flip_bits(pages)
    elif damage == "truncated":
        os.truncate(pages, MEMORY)
    elif damage == "no checksums":
        os.truncate(cluster.disk / "a/shardwell.checksums", 0)
    else:
        cluster.kill("a")
        cluster.start("8MiB")
    left = readable(store, keys)
    assert 0 < len(left) < len(keys) * 0.9
    wait_for(lambda: store.list() == sorted(left), "only readable keys are listed")
    fresh = fill(store, 0.9 if damage == "smaller" else 3, "fresh")
    assert readable(store, fresh[-8:]) == fresh[-8:]


def test_a_full_disk_evicts_and_a_failing_one_is_left_out(cluster):
    cluster.start("8MiB")
    store = cluster.connect()
    keys = fill(store, 5)
    left = readable(store, keys)
    assert MEMORY < sum(len(value(key)) for key in left) <= 2 * MEMORY

    # A write beyond this limit fails, as on a file system without room.
    resource.prlimit(cluster.processes["a"].pid, resource.RLIMIT_FSIZE, (4096, 4096))
    keys = fill(store, 3, "later")
    assert readable(store, keys)


def test_many_readers_share_the_bounded_queues(cluster):
    cluster.start()
    store = cluster.connect()
    keys = fill(store, 4)
    with ThreadPoolExecutor(64) as threads:
        samples = [random.Random(seed // 2).sample(keys, 20) for seed in range(64)]
        results = list(threads.map(store.batch_get, samples))
    assert results == [[value(key) for key in sample] for sample in samples]


def test_a_replica_on_a_disk_counts_and_is_repaired(cluster):
    for name in "ab":
        cluster.start(name=name)
    store = cluster.connect()
    keys = fill(store, 2, replicas=2)
    cluster.start(name="c")
    cluster.kill("a")

    def homes(stat):
        return {nodes[0].removesuffix("/disk") for nodes in stat.parts[0].replicas}

    wait_for(lambda: all(homes(stat) == {"b", "c"} for stat in store.batch_stat(keys)), "it is repaired")
    cluster.kill("b")
    assert readable(store, keys) == keys


def test_a_directory_that_cannot_be_used_says_why(tmp_path):
    with shardwell.open(MEMORY, disk=tmp_path), pytest.raises(shardwell.ShardwellError, match="is using it"):
        shardwell.open(MEMORY, disk=tmp_path)
    with pytest.raises(shardwell.ShardwellError, match="as a disk tier"):
        shardwell.open(MEMORY, disk=tmp_path / "shardwell.label")
    with pytest.raises(shardwell.ShardwellError, match="size must be between"):
        shardwell.open(MEMORY, disk=tmp_path, disk_size=1)
    with pytest.raises(shardwell.InvalidArgumentError, match="needs a disk"):
        shardwell.open(MEMORY, disk_size="1GiB")


def test_mooncake_stores_share_one_offload_path(make_cluster, tmp_path):
    masters, stores = make_cluster().masters, [mooncake.MooncakeDistributedStore() for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for store in stores:
            offload = {"enable_ssd_offload": True, "ssd_offload_path": str(tmp_path / "ssd")}
            assert store.setup("127.0.0.1", "", MIB, MIB, "tcp", "", masters, **offload) == 0
            stack.callback(store.close)
        keys = [f"key/{number}" for number in range(60)]
        assert [stores[0].put(key, value(key)) for key in keys] == [0] * 60
        replicas = [r for found in stores[1].batch_get_replica_desc(keys).values() for r in found]
        assert {(r.is_memory_replica(), r.is_local_disk_replica()) for r in replicas} == {(1, 0), (0, 1)}
        assert [stores[1].get(key) for key in keys] == [value(key) for key in keys]


@pytest.mark.parametrize("has_disk", [False, True])
def test_with_eviction_off_puts_are_refused_and_no_key_is_dropped(make_cluster, tmp_path, has_disk):
    cluster = make_cluster(
        nodes="", master_flags=["--eviction_high_watermark_ratio=1.0", "--eviction_ratio=0"]
    )
    cluster.start_node("a", "8MiB", *(["--disk", tmp_path / "disk", "--disk-size", "16MiB"] * has_disk))
    store, keys = cluster.connect(timeout=10), []
    with pytest.raises(shardwell.NoSpaceError, match="eviction is off"):
        while len(keys) < 1000:
            store.put(key := f"key/{len(keys)}", value(key))
            keys.append(key)
    assert sum(len(value(key)) for key in keys) > (2 if has_disk else 0.9) * MEMORY
    assert readable(store, keys) == keys
    store.batch_remove(keys)
    wait_for(lambda: cluster.used() == 0, "the memory is free")
    assert store.put("again", bytes(MIB))
