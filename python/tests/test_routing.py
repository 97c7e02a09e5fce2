import dataclasses
import json
import random
import subprocess

import numpy as np
import pytest

import shardwell
from cluster import wait_for
from shardwell import KVCache, KVGroup, Shard, _native, tp
from shardwell._views import view_of
from shardwell.vllm._settings import Settings

HOSTS = {"a": "127.0.0.2", "a2": "127.0.0.2", "b": "127.0.0.3", "c": "127.0.0.4"}


@pytest.fixture
def cluster(token, make_cluster):
    cluster = make_cluster()
    for name, host in HOSTS.items():
        cluster.start_node(name, "16MiB", "--listen", f"{host}:0")
    return cluster


def ask(cluster, question, token):
    body = question if isinstance(question, str) else json.dumps(question)
    command = [
        "curl",
        "-s",
        "-w",
        "\n%{http_code}",
        "--digest",
        "-u",
        f"router:{token}",
        "--data-binary",
        "@-",
    ]
    url = f"http://{cluster.http[cluster.addresses[0]]}/route"
    answer, status = subprocess.check_output([*command, url], input=body, text=True).rsplit("\n", 1)
    return int(status), json.loads(answer) if status == "200" else answer


def test_routes_agree_with_where_the_keys_were_put(cluster):
    store = cluster.connect()
    for seed in range(30):
        rng = random.Random(seed)
        places = [rng.sample(list(HOSTS), rng.choice([0, *[1] * 6, 2, 3])) for _ in range(rng.randrange(9))]
        keys = [f"{seed}/{number}" for number in range(len(places))]
        for key, nodes in zip(keys, places, strict=True):
            if nodes:
                store.put(key, b"x", prefer=nodes, replicas=len(nodes))
        cached = [*map(bool, places), False].index(False)
        expected = {}
        for host in set(HOSTS.values()):
            has = [any(HOSTS[node] == host for node in nodes) for nodes in places[:cached]]
            if any(has):
                expected[host] = sum(has), [*has, False].index(False)
        route = store.route(keys)
        assert route.cached == cached
        assert {host.host: (host.held, host.prefix["dram"]) for host in route.hosts} == expected
        assert [host.held for host in route.hosts] == sorted(
            (held for held, _ in expected.values()), reverse=True
        )


def test_a_host_holds_a_tensor_only_with_all_its_shards(cluster):
    store = cluster.connect()
    for key, nodes in {"whole": ["a", "a2"], "split": ["a", "b"], "half": ["a"]}.items():
        for rank, node in enumerate(nodes):
            store.put_tensor(key, Shard(np.zeros(2), tp(rank, 2, dim=0)), prefer=node)
    route = store.route(["whole", "split", "half"])
    assert (route.cached, [(host.host, host.nodes, host.held) for host in route.hosts]) == (
        2,
        [("127.0.0.2", ["a", "a2"], 1)],
    )


def test_tiers_are_told_apart_and_a_silent_node_holds_nothing(make_cluster, tmp_path):
    cluster = make_cluster()
    cluster.start_node("a", "1MiB", "--disk", tmp_path / "disk")
    store = cluster.connect()
    store.put("first", bytes(65536), pin="hard")
    store.put("second", bytes(65536))
    for number in range(40):
        store.put(f"filler{number}", bytes(65536))
    wait_for(lambda: store.stat("second").parts[0].tiers == ["disk"], "it is demoted")
    store.put("third", b"3", pin="hard")
    (host,) = store.route(["first", "second", "third", "fourth"]).hosts
    assert (host.tiers, host.prefix) == ({"gpu": 0, "dram": 2, "disk": 1}, {"gpu": 0, "dram": 1, "disk": 3})
    assert store.stat("second").parts[0].tiers == ["disk"]
    cluster.kill("a")
    wait_for(lambda: store.route(["first"]).cached == 0, "the node is left out")


def test_the_query_is_served_over_http_to_those_with_the_token(cluster, token):
    team = cluster.connect(namespace="team")
    team.batch_put(["1", "2"], [b"1", b"2"], prefer="b")
    question = {"namespace": "team", "keys": ["1", "2", "3"]}
    assert ask(cluster, question, token) == (200, dataclasses.asdict(team.route(question["keys"])))
    assert ask(cluster, question, token)[1]["hosts"][0]["nodes"] == ["b"]
    assert ask(cluster, {"keys": ["1"]}, token) == (200, {"cached": 0, "hosts": []})
    assert ask(cluster, question, "wrong")[0] == 401
    for bad, complaint in [("{", "EOF"), ({"key": []}, "unknown field `key`"), ({"keys": [""]}, "empty")]:
        status, answer = ask(cluster, bad, token)
        assert status == 400 and complaint in answer
    assert ask(cluster, " " * (17 << 20), token)[0] == 413


class Stage:
    """One pipeline stage of a connector, with chunks of 8 tokens."""

    def __init__(self, cluster, name, **settings):
        self.pages = np.random.rand(64, 8, 2, 256)
        options = ["NL_X_NB_BS_NH_HS"], 8, 1, [], 0, 1
        self.cache = _native.KvCache(name, [[view_of(self.pages, writable=True)]], options)
        self.names = _native.kv_names(self.cache)
        self.store = Settings(cluster.masters, timeout=30, **settings).connect("llama", None)

    def save(self, prompt):
        self.store.save(self.cache, prompt, [[*range(len(prompt[1]))]], False, None).wait()


def hashed(tokens, salt=b"", scope=b"weights"):
    return scope, _native.chunk_hashes(_native.pack_tokens(tokens), salt, 8)


def test_a_router_needs_only_a_models_name_and_the_tokens(cluster, token):
    first, second = Stage(cluster, "first"), Stage(cluster, "second")
    router, tokens = cluster.connect(), [*range(100, 135)]
    with pytest.raises(shardwell.UnavailableError, match='has reported a model called "llama"'):
        router.route_prompt("llama", tokens)
    first.store.describe([first.names, second.names], b"weights", 8)
    first.save(hashed(tokens))
    second.save(hashed(tokens[:24]))
    for key in router.list():
        router.copy(key, "c")
    route = wait_for(lambda: router.route_prompt("llama", tokens), "the engine has reported")
    assert (route.cached, route.hosts[0].held, route.hosts[0].prefix["dram"]) == (24, 24, 24)
    assert ["c"] in [host.nodes for host in route.hosts if host.held == 24]
    assert ask(cluster, {"model": "llama", "token_ids": tokens}, token) == (200, dataclasses.asdict(route))
    assert ask(cluster, {"model": "llama", "token_ids": tokens, "cache_salt": "s"}, token)[1]["cached"] == 0
    assert ask(cluster, {"model": "llama", "token_ids": tokens, "namespace": "team"}, token)[0] == 503
    assert [
        ask(cluster, bad, token)[0] for bad in ({"model": "llama"}, {"model": "llama", "token_ids": [-1]})
    ] == [400] * 2

    first.store.describe([first.names, second.names], b"new weights", 8)
    wait_for(lambda: router.route_prompt("llama", tokens).cached == 0, "the old weights' KV is left out")


def test_a_window_needs_only_its_last_chunks(cluster):
    store, tokens = cluster.connect(), [*range(32)]
    tensors = [np.zeros((4, 8, 2, 2, 4)) for _ in range(2)]
    cache = KVCache(
        store,
        "model",
        tensors,
        format="NL_X_NB_BS_NH_TWO_HS",
        chunk=8,
        groups=[KVGroup([0]), KVGroup([1], window=8)],
    )
    cache.save(tokens[:16], [[0, 1], [0, 1]], prefer="a")
    cache.save(tokens, [[0, 1, 2, 3], [-1, -1, -1, 3]], prefer="b")
    route = cache.route(tokens)
    assert route.cached == cache.lookup(tokens) == 32
    assert [(host.nodes, host.held, host.prefix["dram"]) for host in route.hosts] == [
        (["a"], 16, 16),
        (["b"], 16, 0),
    ]


def test_an_engine_hears_when_its_chunks_come_change_tiers_and_go(make_cluster, tmp_path):
    cluster = make_cluster(master_flags=["--eviction", "lru"])
    cluster.start_node("a", "1MiB", "--disk", tmp_path / "disk")
    stage, store, places = Stage(cluster, "only"), cluster.observer, {}
    watch, prompt = stage.store.watch(), hashed([*range(24)])

    def settles_at(*expected):
        def is_there():
            for id, before, now in watch.take():
                assert places.get(id) == before
                places[id] = now
            return [places.get(id) for id in ids] == [*expected]

        wait_for(is_there, f"the chunks are at {expected}")

    ids = watch.add([stage.names], prompt)
    assert watch.add([stage.names], prompt) == [None] * 3 and ids == sorted(set(ids))
    stage.save((prompt[0], prompt[1][:2]))
    settles_at("memory", "memory", None)
    stage.save(prompt)
    settles_at("memory", "memory", "memory")
    store.remove_prefix("kv/")
    settles_at(None, None, None)

    ids = watch.add([stage.names], prompt)
    stage.save(prompt)
    settles_at("memory", "memory", "memory")
    for number in range(40):
        store.put(f"filler{number}", bytes(65536))
    settles_at("disk", "disk", "disk")
    watch.clear()
    settles_at(None, None, None)
