"""A node or master that has stopped answering costs a client one wait."""

import signal
import threading

import pytest

import shardwell
from cluster import freeze, holders, wait_for

NEVER_EXPIRES = ["--node-ttl", "1h"]
KEYS = [f"key/{number}" for number in range(40)]


def state_of(cluster, name):
    return next(node["state"] for node in cluster.nodes() if node["name"] == name)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_replicated_keys_come_from_the_other_node_within_a_short_timeout(make_cluster, transport):
    cluster = make_cluster(nodes="ab", master_flags=NEVER_EXPIRES)
    cluster.connect().batch_put(KEYS, [b"x" * 9999] * len(KEYS), replicas=2)
    # Shorter than any connection or transfer waits by itself.
    store = cluster.connect(transport=transport, timeout=1.9)
    freeze(cluster.processes["a"])
    assert store.batch_get(KEYS) == [b"x" * 9999] * len(KEYS) and all(store.batch_exists(KEYS))


def test_a_write_goes_to_another_node_within_a_short_timeout(make_cluster):
    cluster = make_cluster(nodes="ab", master_flags=NEVER_EXPIRES)
    store = cluster.connect(transport="tcp", timeout=2.9)
    store.put("warm", b"x", prefer="a")
    freeze(cluster.processes["a"])
    assert store.put("key", b"value", prefer="a") and holders(store, "key") == ["b"]


def test_keys_of_a_frozen_node_do_not_exist_and_fail_without_a_wait_until_it_is_back(make_cluster):
    cluster = make_cluster(nodes="ab", master_flags=NEVER_EXPIRES)
    near, far = cluster.connect(), cluster.connect(transport="tcp")
    near.batch_put(KEYS, [b"x"] * len(KEYS), prefer="a")
    near.put("elsewhere", b"y", prefer="b")
    assert far.get(KEYS[0]) == b"x"
    freeze(cluster.processes["a"])
    wait_for(lambda: not far.exists(KEYS[0]), "the client knows")
    assert far.batch_exists([*KEYS, "elsewhere"]) == [False] * len(KEYS) + [True]
    for key in KEYS:
        with pytest.raises(shardwell.UnavailableError, match='node "a"'):
            far.get(key)
    # Memory that is mapped needs no answer.
    assert near.exists(KEYS[0]) and near.get(KEYS[0]) == b"x"
    cluster.processes["a"].send_signal(signal.SIGCONT)
    wait_for(lambda: state_of(cluster, "a") == "serving" and far.exists(KEYS[0]), "the node is back")
    assert far.batch_get(KEYS) == [b"x"] * len(KEYS)


def test_closing_yields_to_ctrl_c_while_the_master_is_frozen(make_cluster, capfd):
    cluster = make_cluster()
    script = """
lender = shardwell.connect(sys.argv[1], memory="16MiB", timeout=3600)
print("ready")
sys.stdin.readline()
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
try:
    lender.close()
    print("ended")
except KeyboardInterrupt:
    print("interrupted")
"""
    process = cluster.python("lender", script, cluster.masters)
    assert process.stdout.readline() == "ready\n"
    freeze(cluster.processes[cluster.masters])
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "interrupted\n"
    assert "closing was interrupted" in capfd.readouterr().err
    cluster.processes[cluster.masters].send_signal(signal.SIGCONT)


def test_calls_do_not_queue_behind_others_that_wait():
    with shardwell.open("16MiB", timeout=3600) as store:
        entered = threading.Barrier(101)

        def follow():
            entered.wait()
            store.version("m", wait=3600).release()

        followers = [threading.Thread(target=follow) for _ in range(100)]
        for follower in followers:
            follower.start()
        entered.wait()
        assert all(store.put(str(number), b"x") for number in range(200))
        store.publish("m", 0, {"w": b"x"})
        for follower in followers:
            follower.join()
