"""What each release stored must open in every later one.

As a script this adds the running version's directories to `stored/`. Those are never rewritten.
"""

import itertools
import os
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

import shardwell
from cluster import Cluster, run, wait_for
from shardwell import Shard, dp, tp

STORED = Path(__file__).with_name("stored")
MEMORY_FILE = "shardwell.memory"
PHASES = ("in-snapshot", "in-log")
WEIGHT = np.arange(48, dtype="float16").reshape(6, 8)


def objects(phase):
    return {f"{phase}/{size}": random.Random(phase).randbytes(size) for size in (0, 1, 4096, 5000)}


def start_node(cluster, disk):
    cluster.start_node("a", "256KiB", "--disk", disk, "--disk-size", "4MiB")


def write_phase(cluster, phase):
    store, team = cluster.observer, cluster.connect(namespace=phase)
    assert run("quota", phase, "1MiB", "--masters", cluster.masters).returncode == 0
    team.put("key", b"of a namespace")
    store.batch_put(list(objects(phase)), list(objects(phase).values()), group=phase)
    for rank, columns in enumerate(np.split(WEIGHT, 2, axis=1)):
        store.put_tensor(f"{phase}/weight", Shard(columns, tp(rank, 2, dim=1), dp(0, 1)))
    store.put(f"{phase}/replaced", b"old")
    store.upsert(f"{phase}/replaced", b"new")
    store.put(f"{phase}/removed", b"gone")
    store.publish(phase, 7, {"weight": WEIGHT})

    def is_in_memory_alone(owner, key):
        return any(part.size and "disk" not in part.tiers for part in owner.stat(key).parts)

    keys = [(team, "key"), *((store, key) for key in store.list(phase))]
    for number in itertools.count():
        if not any(itertools.starmap(is_in_memory_alone, keys)):
            break
        # A soft pin makes the others go first, and the quota's keys after those.
        store.put(f"filler/{number}", bytes(32 << 10), pin="soft")
    store.remove_prefix("filler/")
    store.remove(f"{phase}/removed")


def write_archive():
    with tempfile.TemporaryDirectory() as folder:
        with Cluster(folder, master_flags=["--sync", "always"]) as cluster:
            data, disk = cluster.data_dir(cluster.masters), Path(folder, "disk")
            start_node(cluster, disk)
            write_phase(cluster, PHASES[0])
            # Long keys soon make enough log for a snapshot, and they compress well.
            wait_for(
                lambda: cluster.observer.remove("x" * (500 << 10)) or (data / "snapshot").exists(),
                "there is a snapshot",
            )
            write_phase(cluster, PHASES[1])
        STORED.mkdir(exist_ok=True)
        with tarfile.open(STORED / f"{shardwell.__version__}.tar.xz", "x:xz") as archive:
            archive.add(data, "master")
            archive.add(disk, "disk")


def write_memory_archive():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        with Cluster(folder, master_flags=["--sync", "always"]) as cluster:
            store, data, values = cluster.observer, cluster.data_dir(cluster.masters), objects("in-memory")
            cluster.start_node("a", "256KiB", "--memory-dir", memory)
            store.batch_put(list(values), list(values.values()))
            store.publish("model", 7, {"weight": WEIGHT})
        with tarfile.open(STORED / f"{shardwell.__version__}-memory.tar.xz", "x:xz") as archive:
            archive.add(data, "master")
            archive.add(Path(memory, MEMORY_FILE), MEMORY_FILE)


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_node_takes_up_a_releases_memory_file(release, tmp_path):
    shutil.unpack_archive(STORED / f"{release}-memory.tar.xz", tmp_path, filter="data")
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        Cluster(tmp_path, master_flags=["--node-ttl", "1h"], inherit=tmp_path / "master") as cluster,
    ):
        path = Path(shutil.move(tmp_path / MEMORY_FILE, memory))
        path.chmod(0o600)
        # A node discards a copy, which it tells by the inode's number in the header's fourth word.
        with path.open("r+b") as file:
            file.seek(-(2 << 20) + 3 * 8, os.SEEK_END)
            file.write(path.stat().st_ino.to_bytes(8, "little"))
        cluster.start_node("a", "256KiB", "--memory-dir", memory)
        store, values = cluster.observer, objects("in-memory")
        assert store.put("later", bytes(5000))
        assert store.batch_get(list(values)) == list(values.values())
        pulled = np.zeros_like(WEIGHT)
        store.pull("model", {"weight": pulled})
        assert (pulled == WEIGHT).all()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_releases_log_snapshot_and_disk_open_whole(release, tmp_path):
    shutil.unpack_archive(STORED / f"{release}.tar.xz", tmp_path, filter="data")
    assert (tmp_path / "master/snapshot").exists()
    with Cluster(tmp_path, master_flags=["--node-ttl", "1h"], inherit=tmp_path / "master") as cluster:
        store = cluster.observer
        assert [version.step for phase in PHASES for version in store.versions(phase)] == [7, 7]
        start_node(cluster, tmp_path / "disk")
        quotas = {space["name"]: space["quota"] for space in store.status()["namespaces"]}
        for phase in PHASES:
            expected = objects(phase) | {f"{phase}/replaced": b"new"}
            assert store.list(phase) == sorted([*expected, f"{phase}/weight"])
            assert store.batch_get(list(expected)) == list(expected.values())
            rows = store.get_tensor(f"{phase}/weight", tp(1, 2, dim=0))
            assert rows.dtype == WEIGHT.dtype and (rows == WEIGHT[3:]).all()
            assert cluster.connect(namespace=phase).get("key") == b"of a namespace"
            assert quotas[phase] == 1 << 20
            # A version is never evicted, so its bytes were only in the memory of the node that has restarted.
            wait_for(lambda phase=phase: not store.versions(phase), "the version is known to be lost")
        assert store.put("later", b"value") and store.get("later") == b"value"


if __name__ == "__main__":
    write_archive()
    write_memory_archive()
