import contextlib
import ctypes
import json
import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cluster import PROGRAM
from fuzzing import mutations
from mooncake_helpers import join, memory, parallelism, target
from shardwell.compat import memcache
from shardwell.compat.mooncake import store as api
from shardwell.compat.mooncake.mooncake_config import MooncakeConfig
from tensors import DTYPES, random_bits, same_bits


@pytest.fixture
def store(mooncake):
    return mooncake


def hex_bytes(text):
    """Hex in which `ff*48` stands for 48 bytes of `ff`."""
    return b"".join(
        bytes.fromhex(part) * int(count or 1) for part, _, count in (w.partition("*") for w in text.split())
    )


def test_stored_tensors_have_the_bytes_that_mooncake_stores(store):
    assert store.put_tensor("a", torch.tensor(7)) == 0
    start = "4e4f4f4d 0100 3001"
    assert store.get("a") == hex_bytes(f"{start} 08 00*15 3001 00*6 08 00*7 ff*128 00*136 07 00*7")

    shard = torch.tensor([[1], [2]], dtype=torch.bfloat16)
    assert store.put_tensor_with_parallelism("c", shard, parallelism(("tp", 1, 2, 1))) == 0
    assert store.get("c_tp_1") == hex_bytes(
        f"{start} 0c000000 02000000 01 00*7 3001 00*6 04 00*7 02 00*7 02 00*7 ff*48 "
        "02 00*7 01 00*7 ff*48 01 00*7 "
        "01000000 00000000 01000000 02000000 01000000 00000000 01 00*7 00*96 803f0040"
    )

    axes = [("pp", 0, 2, None, None, 7), ("tp", 1, 2, 0)]
    assert store.put_tensor_with_parallelism("d", torch.arange(8).byte().view(4, 2), parallelism(*axes)) == 0
    room = ctypes.create_string_buffer(308)
    assert (
        store.get_tensor_with_parallelism_into("d", ctypes.addressof(room), 308, target("shard", *axes))
        is not None
    )
    assert room.raw == hex_bytes(
        f"{start} 03000000 02000000 01 00*7 3001 00*6 04 00*7 04 00*7 02 00*7 ff*48 "
        "02 00*7 02 00*7 ff*48 02 00*7 "
        "03000000 00000000 00000000 02000000 ffffffff 07000000 00*8 "
        "01000000 01000000 01000000 02000000 00000000 00000000 02 00*7 00*64 04050607"
    )


def test_every_dtype_and_odd_shape_round_trips_also_through_a_buffer(store):
    room = ctypes.create_string_buffer(1024)
    address = ctypes.addressof(room) + 1
    for i, tensor in enumerate(
        random_bits(shape, dtype) for dtype in DTYPES for shape in [(), (2, 0), (3, 5)]
    ):
        assert store.put_tensor(f"{i}", tensor) == 0
        assert store.get_tensor_into(f"{i}", address, 303 + tensor.nbytes) is None
        assert store.get_tensor_into(f"{i}", address, 1000).shape == tensor.shape
        assert store.put_tensor_from(f"{i}/copy", address, 305 + tensor.nbytes) == -600
        assert store.put_tensor_from(f"{i}/copy", address, 304 + tensor.nbytes) == 0
        assert same_bits(store.get_tensor(f"{i}/copy"), tensor)


def test_a_damaged_header_is_not_a_tensor(store):
    store.put_tensor("good", torch.zeros(2, 3))
    image = store.get("good")
    for offset, value in [
        (0, 1),
        (4, 2),
        (8, 15),
        (12, 9),
        (16, 2),
        (24, 200),
        (32, 25),
        (104, -1),
        (108, 1),
        (168, 5),
        (168, 1),
    ]:
        damaged = image[:offset] + struct.pack("<i", value) + image[offset + 4 :]
        assert store.put(f"{offset}/{value}", damaged) == 0
        assert store.get_tensor(f"{offset}/{value}") is None
    assert store.put("again", image) == 0 and store.get_tensor("again").shape == (2, 3)


def test_failures_are_values(store):
    assert store and store.put("key", b"first") == store.put("key", b"second") == 0
    assert [store.put("", b"x"), store.put("new", b""), store.put("new", bytes(2 << 20))] == [-600] * 3
    assert store.batch_is_exist(["key", "", "absent"]) == [1, -600, 0]
    assert (store.get("key"), store.get("absent"), store.get_tensor("key")) == (b"first", b"", None)
    assert store.batch_put_tensor(
        list("abcd"), [None, np.zeros(2), torch.zeros([1] * 9), torch.zeros(1)]
    ) == [-600] * 3 + [0]
    assert (
        store.batch_put_tensor(["a", "b"], [torch.zeros(1)])
        == store.batch_get_tensor_into(["a", "b"], [1], [1])
        == [-600] * 2
    )
    assert store.batch_get_tensor_with_parallelism(["a", "b"], [None]) == [None] * 2
    assert store.batch_put_tensor([], []) == store.batch_get_tensor([]) == store.batch_is_exist([]) == []
    assert store.pub_tensor("a", torch.zeros(1), api.ReplicateConfig(replica_num=0)) == -600
    assert store.pub_tensor("a", torch.zeros(1), api.ReplicateConfig(replica_num=3)) == 0
    with pytest.raises(TypeError):
        store.put("key", "text")

    assert [store.remove("absent"), store.remove("key"), store.remove_all(), store.remove("key", True)] == [
        -704,
        -706,
        2,
        0,
    ]
    assert store.close() == store.close() == 0
    assert (store.put("key", b"x"), store.get("key"), store.put_tensor("key", torch.zeros(1))) == (
        -600,
        b"",
        -600,
    )


def test_pieces_may_be_cut_differently_and_have_room_to_spare(store):
    source, out = np.arange(100, dtype="u1"), np.zeros(120, "u1")
    at, to = source.ctypes.data, out.ctypes.data
    assert [store.register_buffer(at, n) for n in (0, 100, 100)] + [store.register_buffer(at + 99, 5)] == [
        -600,
        0,
        -600,
        -600,
    ]
    puts = store.batch_put_from_multi_buffers(
        list("abcd"), [[at + 60, at], [at], [0], [at]], [[40, 60], [0], [1], [1, 1]]
    )
    assert puts == [0, -600, -600, -600]
    gets = store.batch_get_into_multi_buffers(
        list("aab"), [[to, to + 20], [to], [to]], [[10, 100], [99], [1]]
    )
    assert gets == [100, -600, -704]
    assert out.tolist() == [*range(60, 70), *[0] * 10, *range(70, 100), *range(60), *[0] * 10]
    assert [store.unregister_buffer(p) for p in (at + 1, at, at)] == [-600, 0, -600]


def test_shards_are_resliced_or_refused_but_never_the_wrong_shape(store):
    full = torch.randn(6, 8)
    assert store.put_tensor_with_tp("w", full, tp_size=3, split_dim=1) == -600
    assert store.put_tensor_with_tp("w", full, tp_size=2, split_dim=1) == 0
    assert store.batch_is_exist(["w", "w_tp_0", "w_tp_1"]) == [0, 1, 1]
    assert store.get_tensor_with_tp("w", 1, 4) is None
    assert torch.equal(store.get_tensor_with_parallelism("w", target("shard", ("tp", 2, 3, 0))), full[4:])
    assert store.get_tensor_with_parallelism("w", target("shard", ("tp", 0, 3, 1))) is None

    # Ranks 0 and 1 exist, so only ranks 2 and 3 of the second layout are stored.
    assert store.put_tensor_with_tp("w", -full, tp_size=4, split_dim=1) == 0
    assert torch.equal(store.get_tensor_with_parallelism("w", target("FULL", ("tp", 0, 4, 1))), full)
    assert store.remove("w_tp_1", True) == 0
    assert store.get_tensor_with_parallelism("w", target("full", ("tp", 0, 2, 1))) is None


def test_a_scope_must_match_in_any_order(store):
    full, expert = torch.randn(4, 4), ("ep", 1, 2, None, 3)
    for rank in range(2):
        assert (
            store.put_tensor_with_parallelism(
                "w", full, parallelism(expert, ("TP", rank, 2, 0), ("dp", 0, 2))
            )
            == 0
        )
    assert torch.equal(
        store.get_tensor_with_parallelism("w", target("full", ("dp", 0, 2), ("tp", 0, 3, 0), expert)), full
    )
    for wanted in (
        target("full", ("dp", 1, 2), ("tp", 0, 2, 0), expert),
        target("full", ("tp", 0, 2, 0)),
        target("shard"),
        None,
    ):
        assert store.get_tensor_with_parallelism("w", wanted) is None
    for axes in ([], [("tp", 0, 2)], [("dp", 2, 2)], [("pp", 0, 2)], [("xp", 0, 1)], [("dp", 0, 2)] * 2):
        assert store.put_tensor_with_parallelism("bad", full, parallelism(*axes)) == -600


def images(store, *tensors):
    """Buffers with each tensor's header and data, then their addresses and sizes."""
    store.batch_upsert_tensor([f"image/{n}" for n in range(len(tensors))], tensors)
    buffers, addresses = zip(*(memory(store.get(f"image/{n}")) for n in range(len(tensors))), strict=True)
    return buffers, list(addresses), [len(buffer) for buffer in buffers]


def test_every_tensor_upsert_replaces_and_every_put_does_not(store):
    old, new = torch.zeros(2), torch.randn(3, 2)
    _buffers, [at], [size] = images(store, new)
    writes = {
        "upsert_tensor": [new],
        "upsert_pub_tensor": [new],
        "upsert_tensor_from": [at, size],
        "upsert_tensor_with_parallelism": [new],
        "upsert_tensor_with_parallelism_from": [at, size],
        "put_tensor_from": [at, size],
        "put_tensor_with_parallelism": [new],
        "put_tensor_with_parallelism_from": [at, size],
        "put_tensor_with_tp": [new],
        "put_tensor_with_tp_from": [at, size],
        "pub_tensor": [new],
        "pub_tensor_with_tp": [new],
    }
    for name, arguments in writes.items():
        single, batch = getattr(store, name), getattr(store, f"batch_{name}")
        assert store.batch_put_tensor([name, f"batch_{name}"], [old, old]) == [0, 0]
        assert (single(name, *arguments), single("", *arguments)) == (0, -600)
        assert batch([f"batch_{name}", "", f"new_{name}"], *([a] * 3 for a in arguments)) == [0, -600, 0]
        assert batch(["a", "b"], *([a] for a in arguments)) == [-600] * 2
        expected = [new if name.startswith("upsert") else old] * 2 + [new]
        assert all(
            map(torch.equal, store.batch_get_tensor([name, f"batch_{name}", f"new_{name}"]), expected)
        ), name


def test_shards_are_written_from_buffers_upserted_and_read_into_buffers(store):
    full, (_room, to) = torch.randn(4, 6), memory(400)
    _buffers, at, sizes = images(store, full, -full)
    assert store.batch_put_tensor_with_tp_from(["w"], at[:1], sizes[:1], tp_size=2, split_dim=1) == [0]
    assert torch.equal(store.get_tensor_with_tp_into("w", to, 352, 1, 2), full[:, 3:])
    assert store.batch_get_tensor_with_tp_into(["w", "absent"], [to] * 2, [351, 400], 1, 2) == [None] * 2
    assert store.upsert_tensor_with_parallelism_from("w", at[1], sizes[1], parallelism(("tp", 0, 2, 1))) == 0
    assert torch.equal(store.batch_get_tensor_with_tp(["w"], 0, 2)[0], -full[:, :3])

    for tensor, rank in [(full, 0), (full, 1), (-full, 1)]:
        partition = SimpleNamespace(rank=rank, size=2, split_dim=0)
        assert store.upsert_tensor_with_parallelism("p", tensor, writer_partition=partition) == 0
    [joined] = store.batch_get_tensor_with_parallelism_into(["p"], [to], [400], [target("full")])
    assert torch.equal(joined, torch.cat([full[:2], -full[2:]])) and joined.data_ptr() == to + 304

    grouped = api.ReplicateConfig(group_ids=["g", "", "g"])
    assert store.batch_pub_tensor_with_tp(list("abc"), [None, full, full], grouped, tp_size=2) == [-600, 0, 0]
    assert (store.is_exist("c_tp_0"), store.batch_remove(["b_tp_1", "c_tp_1"])) == (1, [0, -706])


def test_elements_go_into_a_matching_tensor_and_through_safetensors(store, tmp_path):
    tensor, out, file = torch.randn(2, 3).bfloat16(), torch.zeros(2, 3).bfloat16(), str(tmp_path / "file")
    store.put_tensor("t", tensor), store.put("bytes", b"x" * 400)
    assert store.get_tensor_into_cuda("t", out) == 0 and torch.equal(out, tensor)
    wrong = [out.half(), out.view(3, 2), out.view(3, 2).t(), None, out, out]
    assert store.batch_get_tensor_into_cuda(["t"] * 4 + ["absent", "bytes"], wrong) == [-600] * 6

    saves = [("absent", file), ("t", f"{file}/file"), ("t", file)]
    assert [store.save_tensor_to_safetensor(*save) for save in saves] == [-1100, -600, 0]
    loaded = [
        store.load_tensor_from_safetensor("copy", file),
        store.load_tensor_from_safetensor(file_name=file),
    ]
    assert all(same_bits(each, tensor) for each in [*loaded, *store.batch_get_tensor(["copy", file])])
    Path(file).write_bytes(Path(file).read_bytes()[:-1])
    assert store.load_tensor_from_safetensor("cut", file) is None and store.is_exist("cut") == 0


@pytest.mark.parametrize(
    ("kind", "files"),
    [(api.MooncakeDistributedStore, "test_mooncake*"), (memcache.DistributedObjectStore, "test_memcache*")],
)
def test_no_method_goes_untested(kind, files):
    text = "".join(file.read_text() for file in Path(__file__).parent.glob(files))
    tabled = re.findall(r'"(\w+)": \[(?:new|at)', text)
    called = {*re.findall(r"\.(\w+)", text), *tabled, *(f"batch_{name}" for name in tabled)}
    assert [name for name in dir(kind) if name[0] != "_" and name not in called] == []


@pytest.mark.parametrize("address", ["etcd://a:2379;b:2379", " Redis://a:6379", "k8s://space/lease"])
def test_an_ha_config_stays_as_it_is_once_the_masters_are_named(shared_cluster, monkeypatch, caplog, address):
    config = {"local_hostname": "127.0.0.1", "metadata_server": address, "master_server_address": address}
    monkeypatch.delenv("SHARDWELL_MASTERS", raising=False)
    with contextlib.closing(api.MooncakeDistributedStore()) as store:
        assert store.setup(config) == -600 and "SHARDWELL_MASTERS" in caplog.text
        monkeypatch.setenv("SHARDWELL_MASTERS", shared_cluster.masters)
        assert store.setup(config) == 0 and store.put("ha", b"value") == 0
        assert shared_cluster.observer.get("ha") == b"value" and shared_cluster.observer.remove("ha")


def test_a_failed_lookup_has_its_number_and_is_not_taken_for_a_hit(store):
    refused = api.MooncakeDistributedStore()
    assert refused.setup("127.0.0.1", "", 0, 0, "tcp", "", "no address") == -600
    failures = [refused.is_exist("key"), *refused.batch_is_exist(["key"]), *refused.batch_probe_key(["key"])]
    assert failures == [-600] * 3 and not any(failures)
    store.put("key", b"value")
    answers = store.batch_is_exist(["key", "", "missing"])
    assert answers == [1, -600, 0] and list(map(bool, answers)) == [True, False, False]


def test_lent_memory_takes_its_failure_domain_from_an_argument_or_the_variable(make_cluster, monkeypatch):
    cluster = make_cluster()
    cluster.connect(memory="1MiB", name="default")
    monkeypatch.setenv("SHARDWELL_DOMAIN", " rack-1 ")
    cluster.connect(memory="1MiB", name="variable")
    cluster.connect(memory="1MiB", name="argument", domain="rack-2")
    with contextlib.closing(join(cluster.masters, 1 << 20, "127.0.0.1:1")):
        assert {node["name"]: node["domain"] for node in cluster.nodes()} == {
            "default": "127.0.0.1",
            "variable": "rack-1",
            "argument": "rack-2",
            "127.0.0.1:1": "rack-1",
        }


def test_setup_refuses_what_it_cannot_do(shared_cluster, caplog):
    store, arguments = (
        api.MooncakeDistributedStore(),
        ["127.0.0.1", "", 0, 0, "tcp", "", shared_cluster.masters],
    )
    assert store.setup(*arguments, enable_ssd_offload=True) == -600
    assert "enable_ssd_offload" in caplog.text
    assert store.setup(*arguments[:4], "pigeon", *arguments[5:]) == -1
    assert [store.setup(*arguments), store.close(), store.setup(*arguments), store.close()] == [0] * 4


SETTINGS = {"local_hostname": "a", "metadata_server": "P2PHANDSHAKE", "master_server_address": "m:1"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_be_typed_loosely(tmp_path, monkeypatch, encoding):
    typed = SETTINGS | {
        " Protocol": " RDMA ",
        "global_segment_size": "1.5 GiB",
        "enable_ssd_offload": "On",
        "other": 1,
    }
    (tmp_path / "c.json").write_text(json.dumps(typed, indent=1), encoding, newline="\r\n")
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "c.json"))
    config = MooncakeConfig.load_from_env()
    assert MooncakeConfig(**config.__dict__) == MooncakeConfig(
        "a", "P2PHANDSHAKE", 3 << 29, 1 << 30, "rdma", "", "m:1", True
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"local_hostname": " "}, "Missing required config field: local_hostname"),
        ({"local_buffer_size": -1}, "local_buffer_size"),
        ({"local_buffer_size": float("nan")}, "not a size"),
        ({"enable_ssd_offload": "maybe"}, "neither true nor false"),
        ({"LOCAL_HOSTNAME": "b"}, "given twice"),
    ],
)
def test_a_bad_config_file_names_the_field(tmp_path, change, message):
    (tmp_path / "c.json").write_text(json.dumps(SETTINGS | change))
    with pytest.raises(ValueError, match=message):
        MooncakeConfig.from_file(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("typed", "size"), [("1e9", 10**9), (1e16, 10**16), ("1_000", 1000), ("+2.5E-1 gb", 1 << 28)]
)
def test_a_size_may_be_any_number_that_python_reads(tmp_path, typed, size):
    (tmp_path / "c.json").write_text(json.dumps(SETTINGS | {"global_segment_size": typed}))
    assert MooncakeConfig.from_file(tmp_path / "c.json").global_segment_size == size


def test_an_ipv6_address_may_have_a_port_without_brackets(shared_cluster):
    with contextlib.closing(join(shared_cluster.masters, hostname="::1:23456")) as store:
        assert store.get_hostname() == "::1:23456"


def test_a_reset_under_run_removes_only_its_own_namespace(make_cluster):
    cluster = make_cluster(nodes="a")
    others = [cluster.observer, cluster.connect(namespace="llama/team")]
    for store in others:
        store.put("kept", b"x", pin="hard")
    script = f"""
import mooncake.store
store = mooncake.store.MooncakeDistributedStore()
assert store.setup("127.0.0.1", "", 0, 64, "tcp", "", {cluster.masters!r}, tenant_id="default") == 0
assert (store.put("old", b"x"), store.remove_all(True), store.put("new", b"x")) == (0, 1, 0)
store.close()
assert store.setup("127.0.0.1", "", 0, 64, "tcp", "", {cluster.masters!r}, tenant_id="team") == 0
assert (store.is_exist("kept"), store.is_exist("new")) == (1, 0)
"""
    subprocess.run([PROGRAM, "run", "--namespace", "llama", "--", sys.executable, "-c", script], check=True)
    assert all(store.exists("kept") for store in others) and cluster.connect(namespace="llama").exists("new")


def test_run_replaces_the_store_and_leaves_the_rest_of_mooncake(tmp_path, monkeypatch):
    (tmp_path / "mooncake").mkdir()
    for module in ("__init__", "store", "engine"):
        (tmp_path / "mooncake" / f"{module}.py").write_text("ORIGINAL = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    child = "import mooncake.store as s, mooncake.engine as e\nfrom mooncake import BufferPool\n"
    child += "print(s.MooncakeDistributedStore.__module__, e.ORIGINAL); exit(3)"
    parent = f"import subprocess, sys; exit(subprocess.call([sys.executable, '-c', {child!r}]))"
    result = subprocess.run(
        [PROGRAM, "run", "--", sys.executable, "-c", parent], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (3, "shardwell.compat.mooncake.store True\n")


def test_fuzzed_headers_give_a_tensor_of_their_size_or_none(store):
    store.put_tensor_with_tp("seed", torch.zeros(2, 4), tp_size=2)
    images = list(mutations(store.get("seed_tp_1"), 3000))
    keys, addresses = (
        [f"fuzz/{i}" for i in range(len(images))],
        [np.frombuffer(i, "u1").ctypes.data for i in images],
    )
    assert not any(store.batch_put_from(keys, addresses, [len(image) for image in images]))
    tensors = store.batch_get_tensor(keys)
    assert 0 < sum(tensor is None for tensor in tensors) < len(tensors)
    assert all(t is None or t.nbytes <= len(image) - 304 for t, image in zip(tensors, images, strict=True))


@pytest.mark.filterwarnings("ignore:unknown protocol")
def test_fuzzed_config_files_load_or_raise_value_error(tmp_path):
    settings = SETTINGS | {
        "global_segment_size": "1.5gb",
        "client_http_port": 9300,
        "enable_ssd_offload": True,
    }
    loaded = 0
    for text in mutations(json.dumps(settings).encode(), 3000):
        (tmp_path / "c.json").write_bytes(text)
        with contextlib.suppress(ValueError):
            loaded += MooncakeConfig.from_file(tmp_path / "c.json").global_segment_size >= 0
    assert 0 < loaded < 3000
