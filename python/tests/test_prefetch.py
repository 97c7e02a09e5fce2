"""A lookup starts to move the KV that it finds on a disk into memory."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest

from cluster import freeze, wait_for
from mooncake_helpers import join
from shardwell import KVCache, KVGroup, _native
from shardwell._engines.settings import StoreSettings
from shardwell._views import view_of
from shardwell.compat.mooncake.store import ExistOptions

# A chunk is one block of one token.
MEMORY, CHUNK_BYTES, BLOCKS = 8 << 20, 128 << 10, 32


class Native:
    def __init__(self, cluster, **options):
        self.pages = np.random.default_rng(0).random((2, BLOCKS, 1, 1, CHUNK_BYTES // 16))
        self.cache = KVCache(cluster.connect(), "model", [self.pages], chunk=1, **options)
        self._tables = [range(BLOCKS)] if options else range(BLOCKS)

    def save(self, tokens):
        self.cache.save(tokens, self._tables)

    def lookup(self, tokens):
        return self.cache.lookup(tokens)


class Connector(Native):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.store = StoreSettings(cluster.masters, timeout=60).connect("model", None)

    def save(self, tokens):
        self.store.save(
            self.cache._cache, (b"", names(tokens)), [list(range(len(tokens)))], False, None
        ).wait()

    def lookup(self, tokens):
        return self.store.lookup([_native.kv_names(self.cache._cache)], (b"", names(tokens))).poll(60)[0]


class Packed(Connector):
    def save(self, tokens):
        views = [view_of(np.zeros(CHUNK_BYTES, "uint8")) for _ in tokens]
        _native.ObjectCalls(self.store).save(0, names(tokens), views).wait()

    def lookup(self, tokens):
        job = _native.ObjectCalls(self.store).lookup(0, names(tokens))
        job.wait()
        return job.results().count(0)


class Mooncake:
    def __init__(self, cluster):
        self.store, self.options = join(cluster.masters), ExistOptions(prefetch_to_memory=True)

    def save(self, tokens):
        for token in tokens:
            self.store.put(f"kv/{token}", bytes(CHUNK_BYTES))

    def lookup(self, tokens):
        return sum(self.store.batch_is_exist([f"kv/{token}" for token in tokens], self.options))


def names(tokens):
    return [str(token).encode() for token in tokens]


@pytest.fixture
def cluster(make_cluster, tmp_path):
    cluster = make_cluster()
    cluster.start_node("node", str(MEMORY), "--disk", tmp_path / "disk", "--disk-size", "256MiB")
    return cluster


def on_disk(cluster, engine, *prompts):
    """Saves the prompts, and then empties the memory. Returns each one's keys, in order."""
    store, keys = cluster.observer, []
    for tokens in prompts:
        keys.append([])
        for end in range(1, len(tokens) + 1):
            known = set(store.list())
            engine.save(tokens[:end])
            keys[-1] += set(store.list()) - known
    for number in range(1000):
        if not any(in_memory(cluster, store.list("kv/"))):
            break
        store.put(f"filler/{number}", bytes(1 << 20))
    store.remove_prefix("filler/")
    wait_for(lambda: cluster.used() == 0, "the memory is empty")
    return keys


def in_memory(cluster, keys):
    return ["dram" in stat.parts[0].tiers for stat in cluster.observer.batch_stat(keys)]


def await_promotions(cluster, engine, tokens, keys):
    """A client's prefixes take turns, so when this one is in memory, all earlier ones have had theirs."""
    assert engine.lookup(tokens) == len(tokens)
    wait_for(lambda: all(in_memory(cluster, keys)), "the prefix is in memory")


@pytest.mark.parametrize("kind", [Native, Connector, Packed, Mooncake])
def test_a_lookup_promotes_a_prefix_up_to_a_quarter_of_the_memory_and_a_save_does_not(cluster, kind):
    engine, long, saved, last = kind(cluster), range(BLOCKS), range(100, 104), range(200, 202)
    long_keys, saved_keys, last_keys = on_disk(cluster, engine, long, saved, last)
    engine.save(saved)
    assert engine.lookup(long) == BLOCKS
    await_promotions(cluster, engine, last, last_keys)
    fitting = MEMORY // 4 // CHUNK_BYTES
    assert in_memory(cluster, long_keys + saved_keys) == [True] * fitting + [False] * (BLOCKS - fitting + 4)


@pytest.mark.parametrize(
    ("kind", "options", "promoted"),
    [
        (Native, {}, [0, 1, 2, 3]),
        (Connector, {}, [0, 1, 2, 3]),
        (Native, {"groups": [KVGroup([0], 2)]}, [2, 3]),
    ],
)
def test_only_what_a_load_would_read_is_promoted(cluster, kind, options, promoted):
    engine, tokens, last = kind(cluster, **options), range(6), range(200, 201)
    keys, last_keys = on_disk(cluster, engine, tokens, last)
    cluster.observer.remove(keys.pop(4))
    assert engine.lookup(tokens) == 4
    await_promotions(cluster, engine, last, last_keys)
    assert np.flatnonzero(in_memory(cluster, keys)).tolist() == promoted


def test_lookups_wait_for_no_node_and_the_disk_is_read_once_however_many_there_are(cluster):
    engine, tokens, last, node = Native(cluster), range(12), range(200, 201), cluster.processes["node"]
    _, last_keys = on_disk(cluster, engine, tokens, last)

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path(f"/proc/{node.pid}/io").read_text())[1])

    before = bytes_read()
    freeze(node)
    assert [engine.lookup(tokens) for _ in range(20)] == [12] * 20
    node.send_signal(signal.SIGCONT)
    wait_for(lambda: engine.cache.load(tokens, range(12, 24)) == 12, "the node answers")
    assert (engine.pages[:, :12] == engine.pages[:, 12:24]).all()
    await_promotions(cluster, engine, last, last_keys)
    assert 12 * CHUNK_BYTES <= bytes_read() - before < 16 * CHUNK_BYTES
