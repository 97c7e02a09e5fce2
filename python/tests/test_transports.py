"""One suite for every path. It needs neither torch nor AVX, so that it runs in the RDMA lab."""

import contextlib
import dataclasses
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardwell
from cluster import PROGRAM, Cluster
from shardwell import KVCache, Shard, tp

KIB, MIB = 1 << 10, 1 << 20
SIZES = [1, 63, 4096, 65_537, MIB - 1, 4 * MIB + 1]
PATHS = [
    pytest.param(("shm", None), id="shm"),
    pytest.param(("tcp", None), id="tcp"),
    pytest.param(("rdma", "rxe0"), id="rxe0", marks=pytest.mark.rdma),
    pytest.param(("rdma", "rxe1"), id="rxe1", marks=pytest.mark.rdma),
]


def packets(device):
    counter = Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters")
    # Without this, the kernel answers from a cache.
    (counter / "lifespan").write_text("0")
    return int((counter / "rcvd_pkts").read_text())


def noise(size, seed=0):
    return np.frombuffer(random.Random(seed).randbytes(size), "uint8").copy()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Transfers then cross the borders between regions, on both sides.
        patch.setenv("SHARDWELL_RDMA_REGION", "3MiB")
        with Cluster(tmp_path_factory.mktemp("paths"), master_flags=["--node-ttl", "5m"]) as cluster:
            cluster.start_node("node", "80MiB")
            yield cluster


@pytest.fixture(params=PATHS)
def store(request, cluster):
    path, device = request.param
    transport = "auto" if path == "shm" else path
    with shardwell.connect(cluster.masters, transport=transport, rdma_devices=device, timeout=150) as store:
        store.flags = ["--transport", transport, "--rdma-devices", device or "none"]
        store.path, before = path, packets(device) if device else 0
        yield store
        traffic = {name: count for name, count in dataclasses.asdict(store.traffic()).items() if count}
        assert set(traffic) == {f"{path}_read", f"{path}_written"}
        # A packet carries at most 4 KiB, so the device's own count shows that the bytes went through it.
        assert not device or (packets(device) - before) * 4096 >= traffic["rdma_read"]
        store.remove_prefix("")


@contextlib.contextmanager
def registered(store, *arrays):
    for array in arrays:
        store._client.register(array.ctypes.data, array.nbytes)
    yield
    for array in arrays:
        store._client.unregister(array.ctypes.data)


@pytest.mark.parametrize("register", [False, True])
def test_every_size_arrives_and_its_neighbours_are_left_alone(store, register):
    source, target = noise(SIZES[-1] + 3), np.empty(SIZES[-1] + 2, "uint8")
    with registered(store, *[source, target][: 2 * register]):
        for size in SIZES:
            value, target[:] = source[3 : 3 + size], 7
            store.put(str(size), value)
            assert store.get_into(str(size), target[1 : 1 + size]) == size
            assert (target[1 : 1 + size] == value).all() and target[0] == target[1 + size] == 7
            assert store.get(str(size), size // 2) == value[size // 2 :].tobytes()


def test_64_mib(store):
    value = np.arange(8 * MIB, dtype="int64")
    store.put_tensor("large", value)
    assert np.array_equal(store.get_tensor("large"), value)


@pytest.mark.parametrize("register", [False, True])
@pytest.mark.parametrize("shape", [(600, 40), (24, 16 * KIB)], ids=["short runs", "long runs"])
def test_strided_plans(store, shape, register):
    whole = noise(shape[0] * shape[1] * 2).view("int16").reshape(shape)
    roomy = np.zeros((shape[0], 2 * shape[1]), "int16")
    with registered(store, *[whole, roomy][: 2 * register]):
        for rank, columns in enumerate(np.split(whole, 4, axis=1)):
            store.put_tensor("w", Shard(columns, tp(rank, 4, dim=1)))
        store.put_tensor("transposed", whole.T[::-1])
        inner = np.s_[1:-1, 3 : shape[1] * 5 // 8]
        store.get_tensor("w", inner, out=roomy[inner])
        assert np.array_equal(roomy[inner], whole[inner])
        roomy[inner] = 0
        assert not roomy.any()
        store.get_tensor("w", out=roomy[::-1, ::2])
        assert np.array_equal(roomy[::-1, ::2], whole)
        assert np.array_equal(store.get_tensor("transposed", tp(1, 2, dim=1)), whole.T[::-1, shape[0] // 2 :])


def test_pages_and_many_small_objects(store):
    layers = [noise(2 * 64 * 4 * KIB, seed).reshape(2, 64, 8, 4, 128) for seed in range(4)]
    blocks = random.Random(0).sample(range(64), 64)
    cache = KVCache(store, "model", layers, chunk=64)
    assert cache.save(range(256), blocks[:32]) == cache.load(range(256), blocks[32:]) == 256
    assert all(np.array_equal(layer[:, blocks[:32]], layer[:, blocks[32:]]) for layer in layers)

    values = {str(number): str(number).encode() * (1 + number % 50) for number in range(1500)}
    store.batch_put(values, values.values())
    assert store.batch_get(values) == list(values.values())


def test_threads_share_a_store(store):
    def work(seed):
        for round in range(4):
            store.upsert(str(seed), value := noise(50_000 * (1 + round), seed).tobytes())
            assert store.get(str(seed)) == value

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))


def test_bench_reports_the_path(store, cluster):
    store.put("other", b"x")
    command = [
        PROGRAM,
        "bench",
        "--masters",
        cluster.masters,
        "--size",
        "100kb",
        "--batch",
        "3",
        *store.flags,
    ]
    output = subprocess.check_output([*command, "--threads", "2", "--rounds", "2", "--json"])
    for call in json.loads(output)["calls"]:
        moved = {path: call[path] for path in ("shm", "tcp", "rdma") if call[path]}
        assert moved == {store.path: 100 * KIB * 3 * 2 * 3} and call["bytes_per_second"] > 0
    assert (store.list(), store.get("other")) == (["other"], b"x")


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this host has an RDMA device")
def test_rdma_that_is_asked_for_and_missing_is_reported(cluster, monkeypatch):
    command = [PROGRAM, "bench", "--masters", cluster.masters, "--rounds", "1", "--size", "1k"]
    result = subprocess.run([*command, "--rdma-devices", "mlx5_0"], capture_output=True, text=True)
    assert result.returncode == 0 and result.stderr.count("over TCP") == 1 and "GB/S" in result.stdout
    with pytest.raises(shardwell.InvalidArgumentError, match="not an RDMA device"):
        shardwell.connect(cluster.masters, rdma_devices="mlx5_0:x")
    monkeypatch.setenv("SHARDWELL_TRANSPORT", " RDMA ")
    with pytest.raises(shardwell.ShardwellError, match="the transport is rdma, but"):
        shardwell.connect(cluster.masters)
    result = subprocess.run(
        [PROGRAM, "node", "--masters", cluster.masters, "--memory", "1m"], capture_output=True
    )
    assert result.returncode == 1 and b"the transport is rdma, but" in result.stderr


def test_the_module_needs_no_optional_library():
    needed = subprocess.check_output(["readelf", "--dynamic", shardwell._native.__file__], text=True)
    assert "libc.so" in needed and not any(name in needed for name in ("verbs", "rdmacm", "cuda", "nccl"))
