"""Mooncake's calls for bytes, sessions and replicas."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from cluster import free_addresses, wait_for
from mooncake_helpers import join, memory
from shardwell.compat.mooncake import store as api
from shardwell.compat.mooncake.async_store import MooncakeDistributedStoreAsync
from shardwell.compat.mooncake.buffer_pool import RegisteredBufferPool

MIB = 1 << 20
Config = api.ReplicateConfig


@pytest.fixture
def store(mooncake):
    return mooncake


@pytest.fixture
def other(shared_cluster):
    with contextlib.closing(join(shared_cluster.masters)) as store:
        yield store


def endpoints(store, key):
    return sorted(
        d.get_memory_descriptor().buffer_descriptor.transport_endpoint for d in store.get_replica_desc(key)
    )


def test_every_put_is_write_once_and_every_upsert_replaces(store):
    _, at = _data = memory(b"0123456789")
    puts = {
        "parts": lambda n: store.put_parts("parts", b"", b"0", memoryview(b"1x2x3")[: 2 * n - 2 : 2]),
        "batch": lambda n: store.put_batch(["batch"], [b"0123"[:n]]),
        "from": lambda n: store.put_from("from", at, n),
        "meta": lambda n: store.put_from_with_metadata("meta", at + 1, at, n - 1, 1),
    }
    for key, put in puts.items():
        assert (put(3), put(4), store.get(key), store.get_size(key)) == (0, 0, b"012", 3)
    assert (
        store.upsert("parts", np.int16([1, 2, 3])[::2])
        == store.upsert_parts("batch", b"a", b"b", config=Config())
        == 0
    )
    assert store.upsert_batch(["from", "new"], [b"c", b"d"]) == store.upsert_from("meta", at + 9, 1) == 0
    assert store.batch_upsert_from(["x", "x", ""], [at] * 3, [1, 2, 1]) == [0, 0, -600]
    assert store.get_batch([*puts, "new", "absent", "", "x"]) == [
        b"\1\0\3\0",
        b"ab",
        b"c",
        b"9",
        b"d",
        b"",
        b"",
        b"01",
    ]


def test_empty_and_oversized_values_are_refused_and_leave_no_key(store):
    _, at = _data = memory(2 * MIB)
    refusals = [
        store.put_parts("key"),
        store.put_parts("key", bytes(MIB), b"x"),
        store.put_batch(["key", "b"], [b"x", b""]),
        store.put_batch(["key"], []),
        store.put_from("key", at, 0),
        store.put_from_with_metadata("key", at, at, 0, 4),
        store.upsert("key", b""),
        store.upsert_from("key", 0, 1),
    ]
    assert (refusals, store.get_size("key"), store.get_batch([])) == ([-600] * 8, -704, [])
    with pytest.raises(RuntimeError):
        store.put_parts("key", np.zeros(2, "i4"))
    with pytest.raises(TypeError):
        store.put_from("key", -1, 1)
    assert store.put_from("key", at, 2 * MIB) == 0 and len(store.get("key")) == 2 * MIB


def test_buffers_and_ranges(store):
    store.put("key", b"0123456789")
    handle, (out, to) = store.get_buffer("key"), memory(16)
    assert (len(handle), handle.size(), bytes(handle)) == (10, 10, b"0123456789") and isinstance(
        handle, api.BufferHandle
    )
    assert torch.frombuffer(handle, dtype=torch.uint8).data_ptr() == handle.ptr()
    assert store.batch_get_buffer(["absent", ""]) == [None, None]
    assert [store.get_into(key, to, size) for key, size in [("key", 9), ("absent", 9), ("key", 16)]] == [
        -600,
        -704,
        10,
    ]
    assert store.batch_get_into(["key", "key"], [to], [16]) == [-600] * 2

    keys, sources = [["key", "absent", "key", "key"]], [[[8, 0, 9, 0], [0], [0], []]]
    ranges = [to], keys, [[[0, 14, 4, 15], [0], [0, 1], []]], sources, [[[2, 2, 2, 2], [1], [1], []]]
    assert store.get_into_ranges(*ranges)[0][0] == [-600] * 4
    store.register_buffer(to, 16)
    assert store.get_into_ranges(*ranges) == [[[2, 2, -600, -600], [-704], [-600, -600], []]]
    assert out.raw == b"8923456789\0\0\0\00001"
    assert store.get_into_ranges([to, to], keys, [], [], []) == [[[-600]] * 4]

    snapshot = store.prepare_get_into_ranges_snapshot(["key"])
    assert store.get_into_ranges_from_snapshot(snapshot, [to], [["key"]], [[[0]]], [[[4]]], [[[2]]]) == [
        [[2]]
    ]
    assert out.raw[:3] == b"452"


def test_lookups_lease_and_probes_do_not(store):
    keys = ["get", "size", "desc", "exist", "probe", "sibling"]
    store.put_batch(keys, [b"x"] * 6, Config(group_ids=["g", "", "", "", "", "g"]))
    store.get("get"), store.get_size("size"), store.get_replica_desc("desc"), store.is_exist("exist")
    assert store.batch_probe_key(["probe", "absent", ""]) == [1, 0, -600]
    assert store.batch_remove([*keys, "absent", ""]) == [-706] * 4 + [0, -706, -704, -600]
    store.put("resize", b"x")
    assert [store.remove_by_regex(*call) for call in [("(",), ("si",), ("^si", True)]] == [-600, 1, 2]
    assert store.batch_remove(["get", "size"], True) == [0, -704]


def test_a_probe_for_the_last_hit_leases_only_the_last_whole_candidate(store):
    keys = [f"{candidate}/{half}" for candidate in "abc" for half in range(2)]
    store.put_batch(keys[:5], [b"x"] * 5)
    assert [store.probe_key(key) for key in keys[4:]] == [1, 0]
    assert store.batch_probe_key(keys, "LastHitOnly", 2) == [1] * 5 + [0]
    assert store.batch_remove(keys) == [0, 0, -706, -706, 0, -704]
    assert store.batch_probe_key(keys[:3], "LastHitOnly", 2) == [-600] * 3
    with pytest.raises(ValueError, match="LastHitOnly"):
        store.batch_probe_key(keys, "first")


def test_a_put_session_is_invisible_until_it_ends(store, other):
    (_, at), (_, to) = _data = memory(b"abcdef"), memory(8)
    store.put("old", b"x")
    assert (
        store.batch_put_session_start(["a", "b", "old", "a", "c", ""], [6, 6, 6, 6, 0, 1])
        == [0, 0, -705] + [-600] * 3
    )
    assert (store.batch_put_session_start(["a"], [6]), other.batch_put_session_start(["a"], [7])) == (
        [-600],
        [-705],
    )
    assert (other.is_exist("a"), other.get("a"), other.get_replica_desc("a"), other.put("a", b"other")) == (
        0,
        b"",
        [],
        0,
    )
    unfinished = [
        other.get_size("a"),
        other.get_into("a", to, 8),
        other.remove("a", True),
        *other.batch_get_session_start(["a"]),
    ]
    assert unfinished == [-703] * 4

    written = store.batch_put_from_multi_buffer_ranges(
        ["a", "b", "old", "b"],
        [[at, at + 3], [at], [at], [at]],
        [[1, 3], [2], [1], [1]],
        [[5, 0], [5], [0], []],
    )
    assert written == [4, -600, -600, -600]
    assert store.batch_put_session_revoke(["b", "b"]) == store.batch_put_session_end(["a", "b"]) == [0, -600]
    assert (other.get("a"), other.get_size("b")) == (b"def\0\0a", -704)


def test_a_get_session_reads_ranges_until_its_lease_ends(make_cluster):
    cluster = make_cluster(nodes="a", master_flags=["--default_kv_lease_ttl=1500"])
    with contextlib.closing(join(cluster.masters)) as store:
        out, to = memory(4)
        store.put("key", b"0123456789")

        def read(key="key", start=8):
            return store.batch_get_into_multi_buffer_ranges([key], [[to, to + 2]], [[2, 2]], [[start, 0]])[0]

        assert (read(), store.batch_get_session_start(["key", "absent", ""])) == (-600, [0, -704, -600])
        assert (read("absent"), read(start=9), read(), out.raw) == (-600, -600, 4, b"8901")
        wait_for(lambda: read() == -707, "the lease ends")
        assert (store.batch_get_session_start(["key"]), read()) == ([0], 4)
        assert (store.batch_get_session_end(["key", "absent"]), read()) == (0, -600)
        wait_for(lambda: store.remove("key") == 0, "an unforced removal works")


def test_replicas_are_placed_described_copied_moved_and_cleared(make_cluster):
    cluster = make_cluster(nodes="ab", master_flags=["--lease-ttl", "0s"])
    with (
        contextlib.closing(join(cluster.masters, 4 * MIB)) as store,
        contextlib.closing(join(cluster.masters)) as other,
    ):
        own = store.get_hostname()

        def run(created):
            assert created[1] == 0
            wait_for(lambda: other.query_task(created[0])[0].status >= api.TaskStatus.FAILED, "the task ends")
            task = store.query_task(created[0])[0]
            return task.type.name, task.status.name, endpoints(store, "key")

        assert store.put("key", b"value", Config(preferred_segment="a")) == 0
        [descriptor] = store.batch_get_replica_desc(["key", "absent"]).pop("key")
        kinds = (
            descriptor.is_memory_replica(),
            descriptor.is_disk_replica(),
            descriptor.is_local_disk_replica(),
        )
        assert (descriptor.status, kinds) == (api.ReplicaStatus.COMPLETE, (True, False, False))
        with pytest.raises(RuntimeError):
            descriptor.get_disk_descriptor()
        assert run(store.create_copy_task("key", ["b"])) == ("REPLICA_COPY", "SUCCESS", ["a", "b"])
        assert run(store.create_move_task("key", "a", own)) == ("REPLICA_MOVE", "SUCCESS", [own, "b"])
        refused = [store.create_copy_task("key", t) for t in ([], ["x"])]
        refused += [store.create_move_task("key", source, "b") for source in "ab"]
        assert refused == [((0, 0), -600)] * 4 and store.create_copy_task("absent", ["a"]) == ((0, 0), -704)
        assert store.query_task((1, 2)) == (None, -1400)
        _, at = _data = memory(5 * MIB)
        store.put_from("large", at, 5 * MIB)
        assert run(store.create_copy_task("large", [own]))[1] == "FAILED"

        assert other.batch_replica_clear(["key"]) == store.batch_replica_clear(["key"], "a") == []
        assert (store.batch_replica_clear(["key"], "b"), endpoints(store, "key")) == (["key"], [own])
        assert (store.batch_replica_clear(["absent", "key"]), store.is_exist("key")) == (["key"], 0)
        assert store.put("wish", b"x", Config(replica_num=9)) == 0 and endpoints(store, "wish") == [
            own,
            "a",
            "b",
        ]


def test_pins_decide_what_a_full_pool_gives_up(make_cluster):
    with contextlib.closing(join(make_cluster().masters, 6 * MIB)) as store:
        soft, value = Config(soft_pin_action=api.SoftPinAction.ENABLE), bytes(MIB)
        assert store.put_batch(["kept", "dropped"], [value] * 2, soft) == 0
        assert store.put("hard", value, Config(with_hard_pin=True, data_type=api.ObjectDataType.WEIGHT)) == 0
        assert (
            store.upsert("kept", value)
            == store.upsert("dropped", value, Config(soft_pin_action=api.SoftPinAction.DISABLE))
            == 0
        )
        assert [store.put(f"{n}", value) for n in range(20)] == [0] * 20
        assert store.batch_probe_key(["hard", "kept", "dropped"]) == [1, 1, 0]
        assert [store.put(f"hard/{n}", value, Config(with_hard_pin=True)) for n in range(6)] == [0] * 5 + [
            -200
        ]
        assert store.remove("hard") == 0


def test_a_config_is_checked(store, caplog):
    config = Config()
    config.with_soft_pin = True
    config.soft_pin_ttl_ms = 25 * 3600_000
    bad = [
        config,
        Config(soft_pin_ttl_ms=5),
        Config(group_ids=[]),
        Config(nof_replica_num=1),
        Config(dfs_replica_num=1),
    ]
    assert [store.put("key", b"x", config) for config in bad] == [
        -600
    ] * 5 and "nof_replica_num" in caplog.text
    for ttl in (-1, 1 << 64):
        with pytest.raises(TypeError):
            config.soft_pin_ttl_ms = ttl
    assert "replica_num: 1" in str(config) and not hasattr(config, "session_ids")

    _, at = _data = memory(1)
    assert store.batch_put_from(list("abc"), [at] * 3, [0, 1, 1], Config(group_ids=["g", "", "g"])) == [
        -600,
        0,
        0,
    ]
    store.put("d", b"x", Config(group_ids=["g"]))
    assert (store.is_exist("d"), store.batch_remove(["b", "c"])) == (1, [0, -706])


def test_setup_takes_a_dictionary_of_strings(shared_cluster, caplog):
    store = api.MooncakeDistributedStore()
    given = {
        "local_hostname": "localhost",
        "metadata_server": "",
        "master_server_address": shared_cluster.masters,
    }
    assert (store.health_check(), store.get_hostname(), store.setup({"local_hostname": "localhost"})) == (
        1,
        "",
        -600,
    )
    for bad in (
        {"global_segment_size": "50%"},
        {"master_server_addr": "127.0.0.1:1"},
        {"enable_client_http_server": "true"},
    ):
        assert store.setup(given | bad) == -600 and next(iter(bad))[:13] in caplog.text
    for _ in range(2):
        assert (
            store.setup(
                config=given
                | {"global_segment_size": "0", "protocol": "rdma", "device_name": "x", "other": 1}
            )
            == 0
        )
        host, port = store.get_hostname().split(":")
        assert (host, store.health_check(), store.setup(given)) == ("localhost", 0, -600) and 12300 <= int(
            port
        ) <= 14300
        assert store.close() == 0


def test_rdma_without_a_device_warns_once(shared_cluster):
    script = f"""
import sys
from shardwell.compat.mooncake.store import MooncakeDistributedStore as Store
for protocol in ("tcp", "rdma", "rdma"):
    assert Store().setup("localhost", "", 0, 0, protocol, "x", {shared_cluster.masters!r}) == 0
    print(protocol, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ["no RDMA" in line for line in result.stderr.splitlines()] == [False, True, False, False]


def test_init_all_joins_the_default_master(shared_cluster, monkeypatch):
    monkeypatch.setattr("shardwell._native.DEFAULT_MASTER", shared_cluster.masters)
    with contextlib.closing(api.MooncakeDistributedStore()) as store:
        assert (store.init_all("pigeon", "", 0), store.init_all("tcp", "", 0), store.is_exist("absent")) == (
            -1,
            0,
            0,
        )


def test_a_thin_client_finds_the_cluster_through_a_node(make_cluster):
    cluster, [address] = make_cluster(), free_addresses(1)
    cluster.start_node("a", "8MiB", "--listen", address)
    with contextlib.closing(api.MooncakeDistributedStore()) as store:
        assert [store.setup_dummy(MIB, MIB, where) for where in ("nowhere", cluster.masters, address)] == [
            -600,
            -900,
            0,
        ]
        allocator, pooled = api.MooncakeHostMemAllocator(), store.alloc_from_mem_pool(MIB)
        own = allocator.alloc(MIB)
        assert (store.alloc_from_mem_pool(1), allocator.alloc(0), allocator.alloc(1 << 70)) == (0, 0, 0)
        assert (
            store.register_buffer(own, MIB),
            store.put_from("key", own, MIB),
            store.get_into("key", pooled, MIB),
        ) == (0, 0, MIB)
        assert [allocator.free(own), allocator.free(own)] == [0, -1]
        cluster.kill(cluster.masters)
        assert store.health_check() == 2


def test_segments_are_mounted_and_unmounted(make_cluster):
    cluster = make_cluster()
    with contextlib.closing(join(cluster.masters)) as store:
        assert store.put("key", b"x") == -200
        for unmount in (store.unmount_and_free_segment, lambda ids: store.unmount_segment(ids, 0.05)):
            mounted = store.allocate_and_mount_segment(4 * MIB)
            assert (mounted["ret"], mounted["allocated_size"], store.put("key", b"x")) == (0, 4 * MIB, 0)
            assert endpoints(store, "key") == [store.get_hostname()]
            assert [unmount(mounted["segment_ids"]) for _ in range(2)] == [0, -1]
            wait_for(lambda: store.is_exist("key") == 0, "the segment's objects vanish")
        assert store.allocate_and_mount_segment(0) == {"ret": -600, "segment_ids": [], "allocated_size": 0}
        assert store.mount_segment("file", MIB) == {"ret": -1012, "segment_ids": []}
        assert store.unmount_local_disk_segment() == store.get_offload_rpc_read_count() == 0


def test_a_buffer_pool_reuses_waits_and_unregisters(store):
    pool = RegisteredBufferPool(store, MIB)
    pool.prewarm(1000, 2)
    with pool.buffer(1000) as lease:
        lease.buffer[:] = b"x" * 1000
        address = lease.ptr
        assert (store.put_from("key", address, lease.size), store.register_buffer(address, 1)) == (0, -600)
    lease = pool.acquire(5)
    assert (lease.ptr, store.get("key")) == (address, b"x" * 1000)
    for refused in (
        pool.close,
        lambda: pool.acquire(MIB, block=False),
        lambda: pool.acquire(MIB, timeout=0.01),
        lambda: pool.acquire(MIB + 1),
    ):
        with pytest.raises(RuntimeError):
            refused()
    threading.Thread(target=lease.release).start()
    address = pool.acquire(MIB).ptr
    pool.close()
    assert store.unregister_buffer(address) == -600
    for refused in (lambda: lease.ptr, lambda: pool.acquire(1)):
        with pytest.raises(RuntimeError, match="closed"):
            refused()


def test_numa_binding_affects_only_its_thread(caplog):
    before, seen = os.sched_getaffinity(0), []

    def bind():
        os.sched_setaffinity(0, [min(before)])
        api.bind_to_numa_node(9999)
        seen.append(os.sched_getaffinity(0))
        api.bind_to_numa_node(0)

    thread = threading.Thread(target=bind)
    thread.start()
    thread.join()
    assert (seen, os.sched_getaffinity(0)) == ([{min(before)}], before) and "NUMA node 9999" in caplog.text


def test_the_async_store_runs_any_method(shared_cluster, store):
    async def main():
        with contextlib.closing(join(shared_cluster.masters, kind=MooncakeDistributedStoreAsync)) as client:
            assert await asyncio.gather(client.async_put("a", b"1"), client.async_put("b", value=b"")) == [
                0,
                -600,
            ]
            assert not hasattr(client, "async_nothing") and not hasattr(client, "set_request_context")

    asyncio.run(main())
    assert store.get("a") == b"1"
