"""A planned stop saves what it can, the most valuable first, and says what it lost."""

import subprocess

import numpy as np
import pytest

import shardwell
from cluster import wait_for

MiB = 1 << 20
WEIGHTS = {str(number): np.full(MiB, number, "uint8") for number in range(8)}
CACHED = [f"kv/{number}" for number in range(24)]


def fill(store):
    """The cache comes first, and so lies in the node's first slots."""
    store.batch_put(CACHED, [bytes(MiB)] * len(CACHED))
    store.put("pinned", b"x" * 4096, pin="hard")
    store.publish("policy", 1, WEIGHTS)


def assert_vital_data_reads_back(store):
    pulled = {name: np.empty(MiB, "uint8") for name in WEIGHTS}
    assert store.pull("policy", pulled) == 1 and all((pulled[n] == WEIGHTS[n]).all() for n in WEIGHTS)
    assert store.get("pinned") == b"x" * 4096


def start_loud(cluster, *flags):
    cluster.start_node("a", "64MiB", *flags, stderr=subprocess.PIPE, text=True)


def stop(cluster):
    cluster.processes["a"].terminate()
    log = cluster.processes["a"].communicate()[1]
    return cluster.processes["a"].returncode, log


@pytest.mark.parametrize(("disk_size", "holds_all"), [("64MiB", True), ("12MiB", False)])
def test_the_only_node_saves_to_its_disk(make_cluster, tmp_path, disk_size, holds_all):
    cluster, flags = make_cluster(), ("--disk", tmp_path / "disk", "--disk-size", disk_size)
    start_loud(cluster, *flags)
    fill(store := cluster.connect())
    status, log = stop(cluster)
    assert status == 0 and ("cached objects that were dropped" in log) != holds_all
    with pytest.raises(shardwell.IncompleteError, match="disk of a node that is down"):
        store.version("policy")
    cluster.start_node("a", "64MiB", *flags)
    assert_vital_data_reads_back(store)
    assert all(store.batch_exists(CACHED)) == holds_all


@pytest.mark.parametrize(("memory", "holds_all"), [("64MiB", True), ("12MiB", False)])
def test_another_node_takes_over_whatever_its_repair_rate(make_cluster, memory, holds_all):
    cluster = make_cluster()
    start_loud(cluster, "--grace", "10m")
    fill(store := cluster.connect())
    cluster.start_node("b", memory, "--repair-rate", "1KiB")
    assert stop(cluster)[0] == 0
    assert_vital_data_reads_back(store)
    assert all(store.batch_exists(CACHED)) == holds_all


def test_a_loss_is_named_and_fails_the_process(make_cluster):
    cluster = make_cluster()
    start_loud(cluster)
    fill(store := cluster.connect())
    status, log = stop(cluster)
    assert status == 1 and "has lost 9 (" in log and 'step 1 of model "policy" is lost' in log
    wait_for(lambda: store.versions() == [], "the version is no longer listed")


@pytest.mark.parametrize(("eviction", "expected"), [("lru", 0), ("off", 1)])
def test_unpinned_objects_matter_only_with_eviction_off(make_cluster, eviction, expected):
    cluster = make_cluster(master_flags=["--eviction", eviction])
    start_loud(cluster)
    cluster.connect().put("key", b"value")
    assert stop(cluster)[0] == expected


def test_a_client_that_lends_memory_saves_its_versions_to_its_disk(make_cluster, tmp_path):
    cluster = make_cluster()
    with cluster.connect(memory="64MiB", disk=tmp_path / "disk") as store:
        fill(store)
    assert_vital_data_reads_back(cluster.connect(memory="64MiB", disk=tmp_path / "disk"))
