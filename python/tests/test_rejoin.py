"""Nodes that come back with their objects: after a restart, a freeze or a partition."""

import contextlib
import os
import random
import shutil
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardwell
from cluster import freeze, holders, run, wait_for

KiB, MiB = 1 << 10, 1 << 20
QUICK = ["--node-ttl", "2s"]


def value_of(key, size=20 * KiB):
    return random.Random(key).randbytes(size)


def fill(store, count=100, **options):
    keys = [f"key/{number}" for number in range(count)]
    store.batch_put(keys, map(value_of, keys), **options)
    return keys


def reads_back(store, keys):
    return store.batch_get(keys) == [*map(value_of, keys)]


def away(cluster):
    return sorted(node["name"] for node in cluster.observer.status()["away_nodes"])


@pytest.fixture
def memory():
    """A directory in memory. `SHARDWELL_TEST_MEMORY_DIR` may name a hugetlbfs."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("SHARDWELL_TEST_MEMORY_DIR", "/dev/shm")) as folder:
        yield Path(folder)


def start(cluster, name, memory, *flags, size="16MiB"):
    """Returns when the node serves from its new process."""
    return cluster.start_node(name, size, *flags, "--memory-dir", memory / name)


@contextlib.contextmanager
def load(store):
    """Rewrites and checks a few keys. Yields a function that waits for more of that."""
    rounds, stop = [0], threading.Event()

    def work():
        rng = random.Random(0)
        while not stop.is_set():
            key, byte = f"hot/{rng.randrange(8)}", rng.randrange(256)
            with contextlib.suppress(
                shardwell.UnavailableError, shardwell.NotFoundError, shardwell.NoSpaceError
            ):
                store.upsert(key, bytes([byte]) * (byte + 1) * KiB)
                value = store.get(f"hot/{rng.randrange(8)}")
                assert value == value[:1] * (value[0] + 1) * KiB
                rounds[0] += 1

    def go_on():
        goal = rounds[0] + 30
        wait_for(lambda: rounds[0] >= goal or (worker.done() and worker.result()), "the load goes on")

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            yield go_on
        finally:
            stop.set()
    worker.result()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_node_that_is_killed_or_stopped_under_load_comes_back_with_its_objects(
    make_cluster, memory, transport
):
    cluster = make_cluster()
    first, store = start(cluster, "a", memory), cluster.connect(transport=transport)
    keys = fill(store)
    with load(store) as go_on:
        for end in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]:
            go_on()
            cluster.processes["a"].send_signal(end)
            assert cluster.processes["a"].wait() == (0 if end == signal.SIGTERM else -end)
            assert start(cluster, "a", memory)["id"] == first["id"]
            assert reads_back(cluster.connect(transport=transport), keys)
        go_on()
    assert reads_back(store, keys) and (store.traffic().tcp_read > 0) == (transport == "tcp")
    store.remove_prefix("")
    wait_for(lambda: cluster.used() == 0, "nothing has leaked")


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_what_changed_while_a_node_was_away_stays_changed(make_cluster, memory, fault):
    cluster = make_cluster(nodes="bc", master_flags=QUICK)
    start(cluster, "a", memory) if fault == "killed" else cluster.start_node("a")
    store = cluster.connect(transport="tcp")
    kept, removed, replaced, written_again = fill(store, 4, prefer="a")
    store.put("twice", value_of("twice"), replicas=2, prefer=["a", "b"])
    cluster.kill("a") if fault == "killed" else freeze(cluster.processes["a"])
    wait_for(lambda: away(cluster) == ["a"], "the node is away")
    assert "away" in run("status", "--masters", cluster.masters).stdout

    assert not store.exists(kept)
    with pytest.raises(shardwell.UnavailableError, match="down or cut off"):
        store.get(kept)
    assert store.remove(removed) and store.put(written_again, b"again")
    store.upsert(replaced, b"new")
    wait_for(lambda: holders(store, "twice") == ["b", "c"], "the replica is restored")

    start(cluster, "a", memory) if fault == "killed" else cluster.processes["a"].send_signal(signal.SIGCONT)
    wait_for(lambda: reads_back(store, [kept, "twice"]), "the node is back")
    assert store.batch_get([replaced, written_again]) == [b"new", b"again"] and store.stat(removed) is None
    wait_for(
        lambda: [n["used"] for n in cluster.nodes() if n["name"] == "a"] == [20 * KiB], "the rest is freed"
    )


def test_a_node_that_is_dead_or_stays_away_too_long_is_given_up(make_cluster, memory):
    cluster = make_cluster(nodes=["dead", "other"], master_flags=[*QUICK, "--rejoin-ttl", "2s"])
    first, store = start(cluster, "late", memory), cluster.connect(transport="tcp")
    for name in ("dead", "late"):
        store.put(name, b"value", prefer=name)
        cluster.kill(name)
    seen_away = set()
    wait_for(lambda: seen_away.update(away(cluster)) or store.list() == [], "both keys are lost")
    assert seen_away == {"late"}
    assert start(cluster, "late", memory)["id"] != first["id"]
    wait_for(lambda: cluster.used() == 0, "it is empty")


def test_nothing_is_set_aside_while_most_nodes_are_silent(make_cluster):
    cluster = make_cluster(nodes="abcd", master_flags=QUICK)
    keys = fill(cluster.connect(), prefer="a")
    for name in "ab":
        freeze(cluster.processes[name])
    cluster.kill("c")
    wait_for(lambda: [node["name"] for node in cluster.nodes()] == ["a", "b", "d"], "the dead node expires")
    assert [node["state"] for node in cluster.nodes()] == ["suspect", "suspect", "serving"]
    for name in "ab":
        cluster.processes[name].send_signal(signal.SIGCONT)
    assert reads_back(cluster.connect(), keys)


# It stops between the two halves of a write into the node's memory.
HALTING_WRITER = """
write = store.stage({"theirs": 6 << 20})
write.write("theirs", 0, b"\\xee" * (3 << 20))
print(flush=True)
input()
write.write("theirs", 0, b"\\xee" * (6 << 20))
print(flush=True)
input()
"""


def test_a_writer_that_mapped_the_old_process_cannot_spoil_the_new_ones_objects(make_cluster, memory):
    cluster = make_cluster()
    start(cluster, "a", memory)
    writer = cluster.python("writer", HALTING_WRITER)
    writer.stdout.readline()
    freeze(writer)
    cluster.kill("a")
    start(cluster, "a", memory)
    store = cluster.connect()
    wait_for(lambda: store.stat("theirs") is None, "the frozen writer's write is abandoned")
    keys = fill(store, 1000)
    assert cluster.used() >= 6 * MiB and len(store.list()) * 20 * KiB <= 10 * MiB

    writer.send_signal(signal.SIGCONT)
    print(file=writer.stdin, flush=True)
    writer.stdout.readline()
    assert reads_back(store, [key for key in keys if store.exists(key)])
    cluster.kill("writer")
    store.remove_prefix("")
    wait_for(lambda: cluster.used() == 0, "the writer's extent comes back")


def test_a_whole_cluster_restarts_one_process_at_a_time(make_cluster, memory, tmp_path):
    cluster = make_cluster(3)
    disk = {name: ["--disk", tmp_path / name, "--disk-size", "16MiB"] for name in "ab"}
    for name in "ab":
        start(cluster, name, memory, *disk[name], size="2MiB")
    store = cluster.connect()
    keys = fill(store, 300)
    store.put("pinned", b"vital", pin="hard", prefer="a")
    assert {tier for stat in store.batch_stat(keys) for tier in stat.parts[0].tiers} == {"dram", "disk"}
    for name in [*cluster.addresses, "a", "b"]:
        cluster.processes[name].terminate()
        assert cluster.processes[name].wait() == 0
        cluster.start_master(name) if name in cluster.addresses else start(
            cluster, name, memory, *disk[name], size="2MiB"
        )
        wait_for(lambda: all(store.batch_exists(keys[:1])), "the cluster answers")
    wait_for(lambda: all(store.batch_stat(keys)), "the disks are back")
    assert all(reads_back(store, [key]) for key in keys)

    # A reboot takes the memory. The pinned object was also saved to the disk.
    cluster.kill("a")
    shutil.rmtree(memory / "a")
    start(cluster, "a", memory, *disk["a"], size="2MiB")
    assert cluster.connect().get("pinned") == b"vital" and (away(cluster), len(cluster.nodes())) == ([], 2)


def test_a_drain_gives_the_memory_back(make_cluster, memory):
    cluster = make_cluster()
    start(cluster, "a", memory)
    keys = fill(cluster.observer)
    cluster.start_node("b")
    assert run("drain", "a", "--masters", cluster.masters).returncode == 0 == cluster.processes["a"].wait()
    assert reads_back(cluster.observer, keys) and os.listdir(memory / "a") == ["shardwell.lock"]


def test_a_directory_that_cannot_be_used_is_refused_and_left_whole(make_cluster, memory, tmp_path):
    cluster = make_cluster()
    first, keys = start(cluster, "a", memory), fill(cluster.observer)

    def complaint(folder, size="16MiB"):
        result = run("node", "--masters", cluster.masters, "--memory", size, "--memory-dir", folder)
        assert result.returncode == 1
        return result.stderr

    assert "another node is using it" in complaint(memory / "a")
    cluster.kill("a")
    assert "16.0 MiB of memory, and not 32.0 MiB" in complaint(memory / "a", "32MiB")
    assert "tmpfs or hugetlbfs" in complaint("/proc/self")
    assert "cannot set aside" in complaint(memory / "huge", "60TiB")
    assert os.listdir(memory / "huge") == ["shardwell.lock"]
    assert start(cluster, "a", memory)["id"] == first["id"] and reads_back(cluster.connect(), keys)


def test_an_object_that_spans_nodes_is_repaired(make_cluster):
    cluster = make_cluster(nodes="abcd", memory="24MiB", master_flags=QUICK)
    store, value = cluster.connect(), value_of("large", 40 * MiB)
    store.put("large", value, replicas=2)
    (lost, _), (second, _) = store.stat("large").parts[0].replicas
    cluster.start_node("e", "24MiB")
    cluster.kill(lost)
    wait_for(lambda: holders(store, "large") == sorted(set("abcde") - {lost}), "it has two replicas again")
    cluster.kill(second)
    assert cluster.connect().get("large") == value
