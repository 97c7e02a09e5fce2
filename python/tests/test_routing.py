import dataclasses
import json
import random
import subprocess

import numpy as np
import pytest

from cluster import wait_for
from shardwell import Shard, tp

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
