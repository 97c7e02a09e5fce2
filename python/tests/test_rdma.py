"""Faults on the RDMA path. These change the lab's links and devices."""

import gc
import json
import mmap
import multiprocessing
import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardwell
from cluster import PROGRAM, holders, wait_for
from test_transports import MIB, noise, packets, registered

pytestmark = pytest.mark.rdma
TIMEOUT = 60


def shell(command):
    return subprocess.check_output(command.split(), text=True)


def verbs_objects():
    devices = json.loads(shell("rdma --json resource show"))
    return {kind: sum(device[kind] for device in devices) for kind in ("mr", "qp", "cq", "pd")}


def when_flowing(device, action):
    """Runs `action` in the background once bytes arrive. Until then the wire is slow, so it falls mid-way."""
    for link in ("lab0", "lab1"):
        shell(f"tc qdisc add dev {link} root netem rate 24mbit limit 10000")
    start = packets(device)

    def interfere():
        try:
            wait_for(lambda: packets(device) > start + 64, "bytes flow")
            action()
            return True
        finally:
            for link in ("lab0", "lab1"):
                shell(f"tc qdisc del dev {link} root")

    return ThreadPoolExecutor(1).submit(interfere)


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(master_flags=["--node-ttl", "5m", "--lease-ttl", "1ms"])
    cluster.strict = lambda devices="rxe0": cluster.connect(
        transport="rdma", rdma_devices=devices, timeout=TIMEOUT
    )
    return cluster


@pytest.fixture
def forked(cluster):
    """Runs a generator function in a child, one step for each `ask`. Starting Python would take too long."""
    context, children = multiprocessing.get_context("fork"), []

    def start(steps, stranger=False, memlock=256 * MIB):
        def run():
            if stranger:
                # Another user cannot map the node's memory, and so takes it for remote.
                resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
                os.setuid(65534)
            transport = "auto" if stranger else "rdma"
            store = shardwell.connect(cluster.masters, transport=transport, rdma_devices="rxe0", timeout=150)
            theirs.recv()
            for result in steps(store):
                theirs.send(result)
                theirs.recv()

        ours, theirs = context.Pipe()
        children.append(child := context.Process(target=run))
        child.start()
        theirs.close()
        child.ask, child.answer = lambda: ours.send(None), ours.recv
        child.next = lambda: child.ask() or child.answer()
        return child

    yield start
    for child in children:
        child.kill()
        child.join()


def round_trips(*sizes):
    """Yields the bytes read by RDMA and by TCP, and the fallbacks so far."""

    def steps(store):
        # The first calls take TCP if a probe is slow, as it may be in the lab.
        wait_for(lambda: (store.upsert("key", b"x"), store.traffic().rdma_written)[1], "a probe is answered")
        for size in sizes:
            store.upsert("key", value := os.urandom(size))
            before = store.traffic()
            assert store.get("key") == value
            after = store.traffic()
            yield after.rdma_read - before.rdma_read, after.tcp_read - before.tcp_read, after.rdma_fallbacks

    return steps


def test_nodes_copy_from_each_other_and_from_disks(cluster, tmp_path):
    flags = "--transport", "rdma", "--rdma-devices"
    cluster.start_node("a", "2MiB", *flags, "rxe0", "--disk", tmp_path / "disk")
    store, values = (
        cluster.strict("rxe0,rxe1"),
        {str(seed): noise(MIB - 1, seed).tobytes() for seed in range(4)},
    )
    for key, value in values.items():
        store.put(key, value)
    # They are too large to be promoted.
    assert ["disk"] in [stat.parts[0].tiers for stat in store.batch_stat(values)]
    assert store.batch_get(values) == list(values.values())

    cluster.start_node("b", "8MiB", *flags, "rxe1")
    before = packets("rxe1")
    shell(f"{PROGRAM} drain a --masters {cluster.masters} --timeout 60s")
    assert all(holders(store, key) == ["b"] for key in values)
    assert (packets("rxe1") - before) * 4096 > 4 * MIB and store.batch_get(values) == list(values.values())


def test_a_killed_peer_gives_another_replica_or_an_error_and_leaves_nothing(cluster, forked):
    for name, device in (("a", "rxe1"), ("b", "rxe0")):
        cluster.start_node(name, "64MiB", "--rdma-devices", device)
    store, value = cluster.strict(), noise(12 * MIB)
    store.put("single", value, prefer="a")
    store.put("double", value[:MIB], replicas=2)

    writer, used = forked(lambda store: [store.put("late", bytes(24 * MIB), prefer="a")]), 14 * MIB
    killing = when_flowing("rxe1", writer.kill)
    writer.ask()
    killing.result()
    wait_for(lambda: cluster.used() == used, "the dead writer's room is back")
    assert not store.exists("late")

    target, killing, began = (
        np.zeros_like(value),
        when_flowing("rxe0", lambda: cluster.kill("a")),
        time.time(),
    )
    with registered(store, target), pytest.raises(shardwell.UnavailableError):
        store.get_into("single", target)
    assert time.time() - began < TIMEOUT and killing.result()
    target[:] = 0
    assert all(store.get("double") == value[:MIB].tobytes() for _ in range(3)) and not target.any()


def test_a_stale_location_never_gives_other_bytes(cluster):
    cluster.start_node("a", "1MiB", "--listen", "127.0.0.1:7001", "--rdma-devices", "rxe1")
    store = cluster.strict()
    store.put("key", b"1" * 500_000)
    with store.lease(["key"], ttl=600) as lease:
        assert lease.get("key") == b"1" * 500_000
        cluster.kill("a")
        cluster.start_node("b", "1MiB", "--listen", "127.0.0.1:7001", "--rdma-devices", "rxe1")
        # It has the same address, slot, generation and offset.
        cluster.strict().put("other", b"2" * 500_000, prefer="b")
        with pytest.raises((shardwell.UnavailableError, shardwell.LeaseExpiredError)):
            lease.get("key")


@pytest.mark.parametrize("columns", [8192, 256], ids=["one-sided", "gathered"])
def test_a_paused_reader_gets_one_whole_value(cluster, forked, columns):
    cluster.start_node("a", "18MiB", "--rdma-devices", "rxe1")
    near, shape = cluster.connect(), (2048 * 8192 // (columns + 8), columns + 8)
    near.put_tensor("key", np.full(shape, 1, "uint8"))

    def read(store):
        got = store.get_tensor("key", np.s_[:, :columns])
        yield got.min(), got.max()

    reader = forked(read)
    pausing = when_flowing("rxe0", lambda: os.kill(reader.pid, signal.SIGSTOP))
    reader.ask()
    pausing.result()
    # The memory holds only one, so the new value takes the old one's place.
    near.remove("key")
    near.put_tensor("key", np.full(shape, 2, "uint8"))
    os.kill(reader.pid, signal.SIGCONT)
    assert reader.answer() == (2, 2)


def test_a_dead_fabric_falls_back_to_tcp_unless_that_is_refused(cluster, forked, capfd):
    cluster.start_node("a", "32MiB", "--rdma-devices", "rxe1")
    client = forked(round_trips(1000, 2000, 3000), stranger=True)
    assert client.next() == (1000, 0, 0)
    store, value = cluster.strict(), noise(12 * MIB)
    cluster.connect().put("large", value)

    downing, target = when_flowing("rxe0", lambda: shell("ip link set lab1 down")), np.zeros_like(value)
    try:
        with registered(store, target):
            with pytest.raises(shardwell.UnavailableError, match="RDMA"):
                store.get_into("large", target)
            target[:] = 0
            assert downing.result() and [client.next(), client.next()] == [(0, 2000, 2), (0, 3000, 4)]
            shell("ip link set lab1 up")
            assert wait_for(lambda: store.get("large", 0, 9), "it is up") == value[:9].tobytes()
            assert not target.any()
    finally:
        shell("ip link set lab1 up")
    assert capfd.readouterr().err.count("using TCP for node") == 1 and store.traffic().tcp_read == 0


def test_a_transfer_that_times_out_never_touches_its_buffer_again(cluster):
    cluster.start_node("a", "32MiB", "--rdma-devices", "rxe1")
    near, target = cluster.connect(), np.zeros(30 * MIB, "uint8")
    near.put("key", np.ones_like(target))
    store = cluster.connect(transport="rdma", rdma_devices="rxe0", timeout=3)
    shell("tc qdisc add dev lab1 root netem delay 100ms rate 40mbit")
    try:
        with registered(store, target):
            with pytest.raises(shardwell.UnavailableError):
                store.get_into("key", target)
            assert target.any()
            target[:] = 0
            wait_for(lambda: "backlog 0b" in shell("tc -s qdisc show dev lab1"), "every packet has arrived")
            assert not target.any()
    finally:
        shell("tc qdisc del dev lab1 root")


def test_a_failed_nic_is_retried_on_another(cluster):
    cluster.start_node("a", "32MiB")
    store, value = cluster.strict("rxe0,rxe1"), noise(8 * MIB).tobytes()

    def is_spread():
        before = [packets("rxe0"), packets("rxe1")]
        store.upsert("key", value)
        return min(packets(f"rxe{n}") - before[n] for n in (0, 1)) * 4096 >= 2 * MIB

    wait_for(is_spread, "both NICs carry a value")
    try:
        failing = when_flowing("rxe1", lambda: shell("ip address flush dev lab1"))
        assert [store.get("key") == value for _ in range(2)] == [True, True] and failing.result()
        store.upsert("key", value[1:])
        assert cluster.connect().get("key") == value[1:] and store.traffic().tcp_read == 0
    finally:
        shell("ip address add 10.77.0.2/24 dev lab1")


def test_the_doctor_sends_bytes_over_each_rail(cluster):
    cluster.start_node("a", "1MiB", "--rdma-devices", "rxe1")

    def path():
        output = shell(f"{PROGRAM} doctor --json --masters {cluster.masters} --rdma-devices rxe0")
        return next(finding for finding in json.loads(output) if "RDMA to" in finding["check"])

    assert path()["detail"] == "rxe0:1:1 to rxe1:1"
    shell("tc qdisc add dev lab1 root netem loss 100%")
    try:
        assert path()["state"] == "warning"
    finally:
        shell("tc qdisc del dev lab1 root")


def test_the_memlock_limit_is_named_with_its_remedy(cluster, forked, capfd):
    cluster.start_node("a", "32MiB", "--rdma-devices", "rxe1")
    client = forked(round_trips(1000, 3 * MIB), stranger=True, memlock=MIB)
    assert [client.next(), client.next()] == [(1000, 0, 0), (0, 3 * MIB, 2)]
    assert "the memlock limit is 1.0 MiB. Raise it with `ulimit -l" in capfd.readouterr().err


def test_registrations_follow_their_memory_and_leak_nothing(cluster):
    cluster.start_node("a", "8MiB", "--rdma-devices", "rxe1")
    # Stores of earlier tests would otherwise give their registrations back in between.
    gc.collect()
    start = verbs_objects()
    store, value = cluster.strict(), noise(4096)
    store.put("key", value)
    store.get("key")

    def pinned():
        return next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmPin" in line)

    steady, addresses = (verbs_objects(), pinned()), set()
    for cycle in range(40):
        # New pages each time, mostly at addresses that were registered before.
        targets = [np.frombuffer(mmap.mmap(-1, 4096), "uint8") for _ in range(50)]
        with registered(store, *targets):
            store.batch_get_into(["key"] * 50, targets)
            assert cycle or verbs_objects()["mr"] == steady[0]["mr"] + 50
        assert all(np.array_equal(target, value) for target in targets)
        addresses.update(target.ctypes.data for target in targets)
    assert len(addresses) < 500 and (verbs_objects(), pinned()) == steady

    if not (child := os.fork()):
        store.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and store.get("key") == value.tobytes()
    store.close()
    wait_for(lambda: verbs_objects()["qp"] == start["qp"], "the node closes its side")
