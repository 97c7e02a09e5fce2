import os
import random
import socket
import struct
import threading

import pytest

import shardwell
from cluster import holders, wait_for
from wire import answer_to, hello

MiB = 1 << 20


def test_replicas_go_to_different_nodes_and_preferences_are_followed(make_cluster):
    cluster = make_cluster(nodes="abc")
    store = cluster.connect()
    store.put("two", b"value", replicas=2, prefer=["c", "unknown", "a"])
    assert holders(store, "two") == ["a", "c"]
    with pytest.raises(shardwell.NoSpaceError, match="4 replicas need 4 nodes, and the cluster has 3"):
        store.put("four", b"value", replicas=4)
    cluster.kill("c")
    assert [cluster.connect(transport=path).get("two") for path in ("auto", "tcp")] == [b"value"] * 2


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_object_larger_than_any_node_spans_several(make_cluster, transport):
    store, value = (
        make_cluster(nodes="abc", memory="8MiB").connect(transport=transport),
        random.randbytes(20 * MiB),
    )
    store.put("large", value)
    assert holders(store, "large") == ["a", "b", "c"]
    assert store.get("large") == value and store.get("large", 7 * MiB, 17 * MiB) == value[7 * MiB : 17 * MiB]


def test_lent_memory_serves_others_and_leaves_with_its_lender(make_cluster):
    cluster = make_cluster()
    reader = cluster.connect()
    with pytest.raises(shardwell.NoSpaceError, match="no nodes"):
        reader.put("key", b"value")
    with shardwell.connect(cluster.masters, memory="8MiB", name="lender") as lender:
        assert lender.node_name == "lender"
        assert reader.put("key", b"value") and lender.get("key") == b"value"
    assert (reader.exists("key"), reader.list(), cluster.nodes()) == (False, [], [])


def test_a_lease_ends_by_itself(make_cluster):
    store = make_cluster(nodes="a", memory="4MiB", master_flags=["--lease-ttl", "300ms"]).connect()
    store.put("old", bytes(3 * MiB))
    assert store.exists("old")
    assert store.put("new", bytes(3 * MiB)) and store.list() == ["new"]


@pytest.mark.parametrize("masters", [1, 3, 5])
def test_keys_survive_kill_of_every_master(make_cluster, masters):
    cluster = make_cluster(masters, nodes="a")
    # One address is enough to learn the others.
    store, keys = cluster.connect(cluster.addresses[-1]), [f"key/{i}" for i in range(500)]
    store.batch_put(keys, [key.encode() for key in keys])
    store.batch_remove(keys[:100])
    for address in cluster.addresses:
        cluster.kill(address)
    for address in cluster.addresses[: masters // 2 + 1]:
        cluster.start_master(address)
    assert store.batch_get(keys) == [None] * 100 + [key.encode() for key in keys[100:]]
    assert store.put("later", b"value")


def test_a_master_restarts_from_its_snapshot(make_cluster):
    cluster = make_cluster(nodes="a")
    store, (address,) = cluster.connect(), cluster.addresses
    keys = [f"{i}/" + "x" * 100_000 for i in range(1400)]
    store.batch_put(keys, [key[:5].encode() for key in keys])
    wait_for((cluster.data_dir(address) / "snapshot").exists, "a snapshot is written")
    store.remove(keys[0])
    cluster.kill(address)
    cluster.start_master(address)
    assert store.batch_get(keys) == [None] + [key[:5].encode() for key in keys[1:]]


def test_a_malformed_frame_closes_only_its_connection(make_cluster):
    cluster = make_cluster(nodes="a")
    store, master, node = (
        cluster.connect(transport="tcp"),
        cluster.addresses[0],
        cluster.nodes()[0]["address"],
    )
    store.put("key", b"value")
    endless_deadline = b"\0\xfd" + b"\xff" * 8 + bytes(40)
    for address, service, newest in [
        (master, 1, 1),
        (master, 1, 2),
        (master, 2, 2),
        (node, 3, 2),
        (node, 4, 2),
    ]:
        order = "<I" if service == 4 else ">I"
        frames = [struct.pack(order, len(body)) + body for body in (b"\xfe" * 40, endless_deadline)]
        for frame in [struct.pack(order, 2**31), *frames]:
            assert answer_to(address, hello(service, (1, newest)) + frame) == hello(service, (1, 2))
        assert answer_to(address, b"GET / HTTP/1.1\r\n\r\n") == b""
        assert answer_to(address, hello(service, (8, 9))) == hello(service, (1, 2))
    assert store.get("key") == b"value"


def test_an_unknown_service_is_refused_after_the_versions_are_named(shared_cluster):
    assert answer_to(shared_cluster.addresses[0], hello(7, (1, 3))) == hello(0, (1, 2))


def test_a_mismatch_names_both_versions_or_the_wrong_role(shared_cluster):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.recv(14)
                connection.sendall(hello(1, (7, 9)))

        threading.Thread(target=serve).start()
        with pytest.raises(
            shardwell.IncompatibleError, match=r"versions 7 to 9, and this release speaks 1 to 2"
        ):
            shardwell.connect(f"127.0.0.1:{server.getsockname()[1]}")
    with pytest.raises(shardwell.IncompatibleError, match="not a master"):
        shardwell.connect(shared_cluster.nodes()[0]["address"])


def test_in_a_large_cluster_a_client_writes_to_few_nodes_and_yet_reaches_all(make_cluster):
    cluster = make_cluster()
    names = [cluster.connect(memory="4MiB", name=f"n{number}").node_name for number in range(40)]
    store = cluster.connect(transport="tcp")
    keys = [f"small/{number}" for number in range(300)]
    store.batch_put(keys, [b"x"] * 300)
    assert 8 < len({name for key in keys for name in holders(store, key)}) <= 16
    assert all(store.put(name, b"x", prefer=name) and holders(store, name) == [name] for name in names)
    # This needs nearly all of them.
    assert store.put("large", value := os.urandom(140 << 20), pin="hard") and store.get("large") == value
