"""ShardwellAdapter behind the storage manager of LMCache's multi-process server, and its controllers."""

import contextlib
import json
import signal

import pytest
import torch
from lmcache.v1.distributed.api import GroupedObjectKeys, MemoryLayoutDesc, ObjectKey, PrefetchTaskSpec
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager
from lmcache.v1.multiprocess.token_hasher import TokenHasher

import shardwell
from cluster import freeze, wait_for
from scenarios import *  # noqa: F403
from scenarios import HEAD_SIZE, HEADS, LAYERS, MODEL, POOL, TOKENS, make_prompt

CHUNK = 32


class Server:
    """Its own memory is emptied after each call, so whatever it finds comes from the adapter."""

    def __init__(self, masters, dtype=torch.bfloat16, salt="", beside=None, **settings):
        adapter = {"type": "plugin", "module_path": "shardwell.lmcache", "class_name": "ShardwellAdapter"}
        adapter |= {"adapter_params": {"masters": masters, "timeout": 60} | settings} | (beside or {})
        flags = ["--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        config = parse_args([*flags, "--l2-adapter", json.dumps(adapter)])
        # By default the servers of one process would share a segment.
        config.l1_manager_configs[0].memory_config.shm_name = ""
        self.manager = StorageManager(config)
        self.adapter, self.salt = self.manager.l2_adapters()[0][1], salt
        self.layout = MemoryLayoutDesc([torch.Size([2, LAYERS, CHUNK, HEADS * HEAD_SIZE])], [dtype])

    def keys(self, prompt):
        hashes = TokenHasher(CHUNK).compute_chunk_hashes(prompt)
        return [
            ObjectKey(chunk, MODEL, ObjectKey.ComputeKVRank(1, 0, 1, 0), 0, self.salt) for chunk in hashes
        ]

    def count(self, name):
        return self.adapter.report_status().get(name, 0)

    def save(self, prompt, kv):
        keys, saves = self.keys(prompt), self.count("saves")
        self.write(keys, kv)
        wait_for(lambda: self.count("saves") > saves, "the adapter has had the chunks")
        self.forget()

    def write(self, keys, kv):
        objects = self.manager.reserve_write(keys, self.layout)
        for key, part in zip(keys, kv.flatten(3).split(CHUNK, dim=2), strict=True):
            objects[key].tensor.copy_(part)
        self.manager.finish_write(keys, {key: objects[key].get_l1_manager() for key in keys})

    def forget(self):
        wait_for(
            lambda: self.manager.clear() or not self.manager.get_l1_usage()[0], "LMCache's memory is empty"
        )

    def fetch(self, prompt):
        """The chunks of the longest prefix."""
        keys = self.keys(prompt)
        handle = self.manager.submit_prefetch_task(
            PrefetchTaskSpec([GroupedObjectKeys(keys, 0, self.layout)])
        )
        result = wait_for(lambda: self.manager.query_prefetch_status(handle), "the prefetch ends")
        if not (keys := keys[: result.l2_hit_count]):
            return []
        with self.manager.read_prefetched_results(keys, result.l1_owners) as objects:
            chunks = [chunk.tensor.clone() for chunk in objects]
        self.manager.finish_read_prefetched(keys, l1_owners=result.l1_owners)
        self.forget()
        return chunks

    def cached(self, prompt):
        return CHUNK * len(self.fetch(prompt))

    def load(self, prompt, tokens):
        chunks = self.fetch(prompt[:tokens])
        return torch.cat(chunks, dim=2).unflatten(3, (HEADS, -1)) if CHUNK * len(chunks) == tokens else None


@pytest.fixture
def serve(cluster):
    with contextlib.ExitStack() as stack:

        def serve(masters=cluster.masters, **options):
            server = Server(masters, **options)
            stack.callback(server.manager.close)
            return server

        yield serve


@pytest.fixture
def connect(cluster, serve):
    def connect(masters, memory):
        cluster.start_node(f"node-{len(cluster.nodes())}", str(memory))
        return serve(masters)

    return connect


def test_entries_are_kept_apart_by_dtype_salt_weights_and_namespace(cluster, connect, serve, kv):
    connect(cluster.masters, POOL).save(make_prompt(0), kv)
    others = [{"dtype": torch.float16}, {"salt": "tenant"}, {"weights_version": 2}, {"namespace": "team"}]
    assert [serve(**other).cached(make_prompt(0)) for other in [*others, {}]] == [0, 0, 0, 0, TOKENS]


def test_an_entry_that_goes_or_changes_its_size_after_the_lookup_is_a_miss(cluster, connect, kv):
    server, store = connect(cluster.masters, POOL), cluster.observer
    server.save(make_prompt(0), kv)
    gone, short, *_ = store.list()
    store.remove(gone)
    store.upsert(short, b"short")
    keys = server.keys(make_prompt(0))
    objects = server.manager.reserve_write(keys, server.layout)
    for chunk in objects.values():
        chunk.tensor.zero_()
    task = server.adapter.submit_load_task(keys, [objects[key] for key in keys])
    (loaded,) = wait_for(
        lambda: (it := server.adapter.query_load_result(task)) is not None and [it], "it ends"
    )
    parts = kv.flatten(3).split(CHUNK, dim=2)
    right = [torch.equal(objects[key].tensor, part) for key, part in zip(keys, parts, strict=True)]
    assert [loaded.test(position) for position in range(4)] == right and sum(right) == 2


def test_a_store_without_room_fails_saves_and_frees_the_memory_that_they_held(cluster, connect, kv):
    server = connect(cluster.masters, POOL)
    cluster.observer.put("other", bytes(POOL - 65536), pin="hard")
    server.save(make_prompt(0), kv)
    assert (server.count("failed_saves"), server.cached(make_prompt(0))) == (1, 0)
    assert cluster.observer.list() == ["other"]


def test_nothing_is_removed_or_saved_twice(cluster, connect, kv):
    server = connect(cluster.masters, POOL)
    for _ in range(2):
        server.save(make_prompt(0), kv)
    with pytest.raises(shardwell.InvalidArgumentError, match="removes nothing"):
        server.adapter.delete(server.keys(make_prompt(0)))
    server.manager.clear(force=True)
    assert (server.count("saved_bytes"), server.cached(make_prompt(0))) == (kv.nbytes, TOKENS)


@pytest.mark.parametrize("victim", ["masters", "node"])
def test_a_frozen_store_causes_misses_until_it_is_back(cluster, serve, kv, victim):
    cluster.start_node("node", str(POOL))
    serve().save(make_prompt(0), kv)
    server = serve(timeout=1, transport="tcp")
    processes = [cluster.processes[name] for name in (cluster.addresses if victim == "masters" else ["node"])]
    for process in processes:
        freeze(process)
    assert [server.cached(make_prompt(0)) for _ in range(3)] == [0] * 3
    server.save(make_prompt(1), -kv)
    assert server.count("failed_saves") == 1 and server.manager.report_status()["is_healthy"]
    for process in processes:
        process.send_signal(signal.SIGCONT)
    assert torch.equal(
        wait_for(lambda: (it := server.load(make_prompt(0), TOKENS)) is not None and [it], "hits")[0], kv
    )


def test_a_server_starts_without_its_cluster_and_joins_it_later(cluster, serve, kv):
    cluster.start_node("node", str(POOL))
    serve().save(make_prompt(0), kv)
    for address in cluster.addresses:
        cluster.kill(address)
    server = serve()
    assert server.cached(make_prompt(0)) == 0
    for address in cluster.addresses:
        cluster.start_master(address)
    wait_for(lambda: server.cached(make_prompt(0)) == TOKENS, "the server has joined")


def test_closing_ends_a_load_from_a_frozen_node(cluster, serve, kv):
    cluster.start_node("node", str(POOL))
    server = Server(cluster.masters, timeout=3600, transport="tcp")
    server.save(make_prompt(0), kv)
    freeze(cluster.processes["node"])
    keys = server.keys(make_prompt(0))
    task = server.adapter.submit_load_task(
        keys, list(server.manager.reserve_write(keys, server.layout).values())
    )
    server.manager.close()
    assert server.adapter.query_load_result(task).popcount() == 0


def test_what_it_cannot_serve_is_refused_by_name(cluster, serve, kv, monkeypatch):
    monkeypatch.delenv("SHARDWELL_MASTERS", raising=False)
    for settings, cause in [
        ({"masters": ""}, "no embedded store"),
        ({"memory": "1GiB"}, "no embedded store"),
        ({"chunk": 256}, "no setting 'chunk'"),
        ({"fp8": True}, "recurrent state"),
    ]:
        with pytest.raises(shardwell.InvalidArgumentError, match=cause):
            serve(**settings)
    cluster.start_node("node", str(POOL))
    server, errors = serve(beside={"serde": {"type": "fp8"}}), []
    monkeypatch.setattr("shardwell.lmcache.logger.error", errors.append)
    server.write(server.keys(make_prompt(0)), kv)
    assert "behind a serde" in wait_for(lambda: errors, "the save is refused")[0]
    server.forget()
    assert cluster.observer.list() == []
