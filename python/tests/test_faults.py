"""The guarantees, on real processes that are killed, frozen, forked and interrupted."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardwell
from cluster import PROGRAM, free_addresses, freeze, holders, wait_for

MiB = 1 << 20
QUICK_EXPIRY = ["--node-ttl", "3s"]


def value_of(key, size=2000):
    return (key.encode() * size)[:size]


def fill(store, count=200, **options):
    keys = [f"key/{i}" for i in range(count)]
    store.batch_put(keys, map(value_of, keys), **options)
    return keys


def assert_all_read_back(store, keys):
    assert store.batch_get(keys) == [value_of(key) for key in keys]


@contextlib.contextmanager
def steady_puts(store, **options):
    """Yields a function that waits for more puts. Any failed call or lost key fails the test."""
    done, stop = [], threading.Event()

    def work():
        while not stop.wait(0.002):
            key = f"steady/{len(done)}"
            assert store.put(key, value_of(key), **options)
            assert store.get(key) == value_of(key)
            done.append(key)

    def progress():
        goal = len(done) + 20
        wait_for(lambda: len(done) >= goal or (worker.done() and worker.result()), "the puts go on")

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            progress()
            yield progress
            progress()
        finally:
            stop.set()
    worker.result()
    assert_all_read_back(store, done)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_calls_ride_through_the_loss_of_the_leader(make_cluster, fault):
    cluster = make_cluster(3, nodes="a")
    leader = cluster.leader()
    with steady_puts(cluster.connect(leader)) as progress:
        cluster.processes[leader].send_signal(fault)
        progress()
        assert cluster.leader() != leader
        cluster.processes[leader].send_signal(signal.SIGCONT)


def test_every_master_can_be_replaced_under_load(make_cluster):
    cluster = make_cluster(3, nodes="a")
    store = cluster.connect()
    keys = fill(store)

    def voters():
        return sorted(m["address"] for m in store.status()["masters"] if m["role"] != "learner")

    with steady_puts(store):
        for old, new in zip(cluster.addresses, free_addresses(3), strict=True):
            before = voters()
            follower = next(address for address in before if address != cluster.leader())
            cluster.start_master(new, "--join", follower)
            wait_for(lambda: new in voters(), "the new master votes")  # noqa: B023 - used at once
            subprocess.run(
                [PROGRAM, "members", "remove", old, "--masters", new, "--timeout", "30s"], check=True
            )
            cluster.kill(old)
            assert voters() == sorted({*before, new} - {old})
    assert_all_read_back(store, keys)


def test_a_master_that_lost_its_disk_takes_its_own_place(make_cluster):
    cluster = make_cluster(3, nodes="a")
    store, wiped = cluster.connect(), cluster.leader()
    keys = fill(store)
    cluster.kill(wiped)
    shutil.rmtree(cluster.data_dir(wiped))
    old_ids = {master["id"] for master in store.status()["masters"]}
    cluster.start_master(wiped)

    def replaced():
        masters = store.status()["masters"]
        return len(masters) == 3 and {master["id"] for master in masters} != old_ids

    wait_for(replaced, "it has a new seat")
    cluster.kill(next(address for address in cluster.addresses if address != wiped))
    assert_all_read_back(store, keys)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_two_replicas_survive_one_node_after_another(make_cluster, transport):
    cluster = make_cluster(nodes="abc", master_flags=QUICK_EXPIRY)
    store = cluster.connect(transport=transport)
    keys = fill(store, replicas=2)
    with steady_puts(store, replicas=2):
        cluster.kill("a")
    wait_for(lambda: all(holders(store, key) == ["b", "c"] for key in store.list()), "all keys are repaired")
    cluster.kill("b")
    assert_all_read_back(cluster.connect(transport=transport), keys)


def test_an_idle_client_lets_go_of_a_dead_nodes_memory(make_cluster):
    cluster = make_cluster(nodes="a", master_flags=QUICK_EXPIRY)
    client = cluster.python("idle", "print(store.put('key', b'value')); input()")
    maps = Path(f"/proc/{client.pid}/maps")
    assert client.stdout.readline() == "True\n" and "memfd:shardwell" in maps.read_text()
    cluster.kill("a")
    wait_for(lambda: "memfd:shardwell" not in maps.read_text(), "the segment is unmapped")


def test_a_frozen_node_that_is_not_waited_for_expires_and_comes_back_empty(make_cluster):
    cluster = make_cluster(nodes="a", master_flags=[*QUICK_EXPIRY, "--rejoin-ttl", "0s"])
    store = cluster.connect(transport="tcp")
    store.put("key", b"value")
    [before] = cluster.nodes()
    freeze(cluster.processes["a"])
    wait_for(lambda: store.stat("key") is None, "the key is gone")
    cluster.processes["a"].send_signal(signal.SIGCONT)
    [after] = wait_for(cluster.nodes, "the node joins again")
    assert after["address"] == before["address"] and after["id"] != before["id"]
    wait_for(lambda: cluster.used() == 0, "it is empty")
    assert store.put("key", b"again") and store.get("key") == b"again"


def test_a_node_restarted_on_its_port_never_serves_its_predecessors_keys(make_cluster):
    cluster, [address] = make_cluster(master_flags=["--node-ttl", "1h"]), free_addresses(1)
    cluster.start_node("old", "8MiB", "--listen", address)
    store = cluster.connect(transport="tcp")
    store.put("old", b"old bytes")
    cluster.kill("old")
    cluster.start_node("new", "8MiB", "--listen", address)
    store.put("new", b"new bytes", prefer="new")
    with pytest.raises(shardwell.UnavailableError):
        store.get("old")


@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_drained_node_leaves_without_losing_a_key(make_cluster, how):
    cluster = make_cluster(nodes="ab")
    store = cluster.connect(transport="tcp")
    keys = fill(store, prefer="a")
    with steady_puts(store, prefer="a"):
        if how == "command":
            subprocess.run([PROGRAM, "drain", "a", "--masters", cluster.masters], check=True)
        else:
            cluster.processes["a"].terminate()
        assert cluster.processes["a"].wait() == 0
    assert [node["name"] for node in cluster.nodes()] == ["b"]
    assert_all_read_back(store, keys)


def test_a_drain_waits_while_pinned_data_has_nowhere_to_go(make_cluster):
    cluster = make_cluster(nodes="a")
    store = cluster.connect()
    keys = fill(store, pin="hard")
    refused = subprocess.run(
        [PROGRAM, "drain", "a", "--masters", cluster.masters], capture_output=True, text=True
    )
    assert refused.returncode == 1 and "no other node can take" in refused.stderr
    with shardwell.connect(cluster.masters, memory="8MiB"):
        assert cluster.processes["a"].wait() == 0
        cluster.start_node("b")
    # The lender has handed them on in its turn.
    assert_all_read_back(store, keys)


ENDLESS_WRITER = """
value = b"\\xee" * (24 << 20)
while True:
    store.upsert("theirs", value)
    print(flush=True)
"""


def freeze_mid_write(cluster, store):
    """Stops a writer that has the node's memory mapped, at a moment when it holds an uncommitted extent."""
    writer = cluster.python("writer", ENDLESS_WRITER)
    while True:
        writer.stdout.readline()
        freeze(writer)
        store.remove("theirs")
        try:
            store.put("probe", bytes(48 * MiB))
        except shardwell.NoSpaceError:
            return writer
        store.remove("probe")
        writer.send_signal(signal.SIGCONT)


def test_a_killed_writers_space_comes_back(make_cluster):
    cluster = make_cluster(nodes="a")
    freeze_mid_write(cluster, cluster.connect(timeout=2))
    cluster.kill("writer")
    wait_for(lambda: cluster.used() == 0, "the node is empty")


def test_a_paused_writer_cannot_damage_what_is_written_meanwhile(make_cluster):
    cluster = make_cluster(nodes="a")
    writer = freeze_mid_write(cluster, cluster.connect(timeout=2))
    # This outlasts the writer's session, so its extent is abandoned; it must still not be reused.
    with pytest.raises(shardwell.NoSpaceError):
        cluster.connect(timeout=13).put("large", bytes(48 * MiB))
    store = cluster.connect()
    store.put("ours", bytes(15 * MiB), pin="hard")
    writer.send_signal(signal.SIGCONT)
    wait_for(lambda: store.stat("theirs"), "the writer has recovered")
    assert store.get("ours") == bytes(15 * MiB)


def test_a_forked_child_gets_an_error_and_harms_nothing(make_cluster):
    script = """
import os, threading
lender = shardwell.connect(sys.argv[1], memory="32MiB")
def churn():
    while True:
        lender.upsert("busy", bytes(4 << 20))
threading.Thread(target=churn, daemon=True).start()
store.put("key", b"value")
for _ in range(5):
    if (child := os.fork()) == 0:
        try:
            store.get("key")
        except shardwell.ClosedError as error:
            lender.close()
            with shardwell.connect(sys.argv[1]) as fresh:
                sys.exit("parent" not in str(error) or fresh.get("key") != b"value")
        sys.exit(2)
    assert os.waitpid(child, 0)[1] == 0
print(store.get("key"), store.put("later", b"x"), flush=True)
os._exit(0)
"""
    cluster = make_cluster()
    assert cluster.python("parent", script, cluster.masters).stdout.read() == "b'value' True\n"


def test_a_blocked_call_lets_other_threads_run_and_yields_to_ctrl_c(make_cluster):
    script = """
import signal, threading
store = shardwell.connect(sys.argv[1], timeout=3600)
signal.signal(signal.SIGINT, signal.default_int_handler)
print("connected")
input()
threading.Timer(0.3, print, ["another thread ran"]).start()
try:
    store.get("key")
except KeyboardInterrupt:
    print("interrupted")
"""
    cluster = make_cluster()
    caller = cluster.python("caller", script, cluster.masters)
    assert caller.stdout.readline() == "connected\n"
    freeze(cluster.processes[cluster.masters])
    print(file=caller.stdin, flush=True)
    assert caller.stdout.readline() == "another thread ran\n"
    caller.send_signal(signal.SIGINT)
    assert caller.stdout.readline() == "interrupted\n"


def test_calls_end_at_their_deadline_and_say_whether_they_may_have_changed_anything(make_cluster):
    cluster = make_cluster(nodes="a")
    store = cluster.connect(timeout=2)
    store.put("key", b"value")
    freeze(cluster.processes[cluster.masters])
    with pytest.raises(shardwell.OutcomeUnknownError):
        store.remove("key")
    with pytest.raises(shardwell.UnavailableError):
        store.get("key")
    cluster.processes[cluster.masters].send_signal(signal.SIGCONT)


def test_many_threads_share_a_bounded_number_of_sockets(make_cluster):
    script = """
from concurrent.futures import ThreadPoolExecutor
store = shardwell.connect(sys.argv[1], transport="tcp")
with ThreadPoolExecutor(64) as pool:
    print(all(pool.map(lambda i: store.put(str(i), b"x") and store.get(str(i)) == b"x", range(5000))))
input()
"""
    cluster = make_cluster(nodes="a")
    caller = cluster.python("caller", script, cluster.masters)
    assert caller.stdout.readline() == "True\n"
    held = {os.readlink(descriptor) for descriptor in Path(f"/proc/{caller.pid}/fd").iterdir()}
    # Each of 32 calls has one to the master and two to the node; the rest are the two clients' own.
    assert sum(name.startswith("socket:") for name in held) <= 32 * 3 + 10
