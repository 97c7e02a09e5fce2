import contextlib
import os
import signal
import sys

import pytest

from cluster import PROGRAM, free_addresses, wait_for
from fuzzing import mutations
from mooncake_helpers import memory
from shardwell.compat import memcache as api
from shardwell.compat.memcache import AUTO, G2H, G2L, H2G, L2G, _config


def join(masters, dram_size="0"):
    store, config = api.DistributedObjectStore(), api.LocalConfig()
    config.meta_service_url, config.protocol, config.dram_size = f"tcp://{masters}", "host_tcp", dram_size
    assert store.setup(config) == store.init(0) == 0
    return contextlib.closing(store)


@pytest.fixture
def store(shared_cluster):
    with join(shared_cluster.masters) as store:
        yield store
        store.remove_all()


@pytest.fixture
def other(shared_cluster):
    with join(shared_cluster.masters) as store:
        yield store


def test_one_address_serves_every_layer_and_every_client(store, other):
    (_, at), (out, to) = _data = memory(b"abcdefgh"), memory(8)
    first, second = store.batch_alloc(["a", "b"], [8, 5000])
    assert first > 0 and (first + 8 <= second or second + 5000 <= first) and second < 1 << 63
    assert store.batch_copy_layers([first, second], [[at, at + 2], [at]], [[2, 2], [8]], L2G) == 0
    assert store.batch_copy([first + 4], [at + 4], [4], AUTO) == 0
    assert (other.is_exist("a"), other.batch_add_lease(["a", "absent"])) == (0, [-3101, -3102])
    assert (store.batch_copy([first], [to], [8]), other.get_key_info("a").gva_list()) == (-3101, [first])
    assert store.batch_write_finish(["a", "b", "c"], [0, 0, 0]) == [0, 0, -3102]

    assert store.batch_copy([first], [to], [8], H2G) == 0
    assert store.batch_copy([first], [to], [8]) == other.batch_copy([first], [to], [8]) == -3102
    assert other.batch_add_lease(["a", "a", "b"]) == [0] * 3 and other.remove("a") == 0
    assert (
        other.batch_copy_layers([first + 1], [[to + 4, to]], [[3, 4]], G2L) == 0 and out.raw == b"efghbcd\0"
    )
    assert other.batch_copy([second + 4992], [to], [8], AUTO) == 0 and out.raw == bytes(8)
    assert (
        other.batch_remove_lease(["a"]) == other.batch_copy([first], [to], [8], G2H) == 0
        and out.raw == b"abcdefgh"
    )
    assert [other.batch_remove_lease(["a"]) for _ in range(2)] == [0, -3102]
    assert other.batch_copy([first], [to], [8]) == -3102


def test_bad_allocations_and_copies_are_refused(store):
    _, at = _data = memory(16)
    assert store.batch_alloc(["a", "b"], [8]) == store.batch_alloc(["a", "k" * 257], [8, 8]) == [0, 0]
    assert (store.batch_alloc([], []), store.batch_alloc(["zero", "huge"], [0, 1 << 40])) == ([], [0, 0])
    [address] = store.batch_alloc(["a"], [8])
    outside = [(address + 1, 8), (address + 8, 1), (address - 1, 1), (0, 1), (2**64 - 1, 1)]
    assert [store.batch_copy([gva], [at], [size], L2G) for gva, size in outside] == [-3102] * 5
    assert (
        store.batch_copy_layers([address], [[at, at]], [[1]], L2G)
        == store.batch_copy([address], [at], [1], 7)
        == -3000
    )
    assert store.batch_write_finish(["a", "b"], [0]) == [-3000] * 2
    assert (store.batch_write_finish(["a"], [1]), store.get_key_info("a").size()) == ([0], 0)
    assert store.batch_copy([address], [at], [1], L2G) == -3102


@pytest.mark.parametrize("second_result", [0, 1])
def test_two_writers_share_an_address_and_the_first_success_stays(store, other, second_result):
    _, at = _data = memory(b"12")
    addresses = (
        store.batch_alloc(["key", "key"], [1, 1])
        + store.batch_alloc(["key"], [1])
        + other.batch_alloc(["key"], [1])
    )
    [address] = set(addresses)
    assert store.batch_copy([address], [at], [1], L2G) == other.batch_copy([address], [at + 1], [1], L2G) == 0
    assert store.batch_write_finish(["key"] * 4, [0, second_result, 0, 0]) == [0, 0, 0, -3102]
    assert other.batch_write_finish(["key"], [second_result]) == [0]
    assert (
        other.batch_alloc(["key"], [9]) == [address] and other.batch_copy([address], [at + 1], [1], L2G) == 0
    )
    assert (other.batch_write_finish(["key"], [1]), store.get("key")) == ([0], b"1")


def test_holds_end_with_their_time(store, other):
    _, to = _data = memory(1)
    store.put("read", b"x")
    [written], [read] = (
        store.batch_alloc(["written"], [1], leaseTtlMs=50),
        store.get_key_info("read").gva_list(),
    )
    assert written and store.batch_add_lease(["read"], 50) == [0]
    wait_for(lambda: store.batch_copy([read], [to], [1]) == -3105, "the lease ends")
    wait_for(lambda: other.batch_add_lease(["written"]) == [-3102], "the allocation ends")
    assert (store.batch_write_finish(["written"], [0]), store.batch_remove_lease(["read"])) == ([-3102], 0)


def test_calls_by_key_give_zero_for_success(store):
    (_, at), (out, to) = _data = memory(b"abcdef"), memory(8)
    assert store.register_buffer(at, 6) == store.put("a", b"first") == store.put("a", b"second") == 0
    assert store.put_batch(["b", "", "c"], [b"1", b"2", b""]) == -3000
    assert store.put_from("d", at, 2) == store.put_from_layers("e", [at + 4, at], [2, 1], L2G) == 0
    assert store.batch_put_from(["f", "k" * 257, "g"], [at] * 3, [6, 1, 0]) == [0, -3000, -3000]
    assert store.batch_put_from_layers(["h", "i"], [[at] * 255, [at] * 256], [[1] * 255, [1] * 256]) == [
        0,
        -3000,
    ]
    assert store.get_batch(list("abcde")) == [b"first", b"1", b"", b"ab", b"efa"]
    assert store.batch_is_exist(["a", "c", ""]) == [1, 0, -3000] and set(
        store.batch_is_exist(["a"] * 16385)
    ) == {-3000}

    assert (store.get_into("f", to, 8), out.raw, store.get_into("f", to, 5)) == (0, b"abcdef\0\0", -3000)
    assert store.batch_get_into(["d", "d", "c"], [to] * 3, [2, 3, 1]) == [0, -3000, -3102]
    assert (store.get_into_layers("e", [to + 7, to], [1, 2], G2L), out.raw) == (0, b"facdef\0e")
    assert (
        store.batch_get_into_layers(["e"], [[to]], [[3]], H2G) == [store.put_from("j", at, 1, G2H)] == [-3000]
    )
    assert [
        store.prefetch(["a"]),
        store.prefetch(["c"]),
        store.prefetch(["a"], 1, 0),
        store.evict(["a"]),
    ] == [0, -3102, -3000, -3000]
    assert (store.remove_batch(["a", "a"]), store.remove_all(), store.get("b")) == ([0, -3102], 0, b"")
    assert [store.unregister_buffer(at, 6) for _ in range(2)] == [0, -3000]
    assert store.close() == store.close() == 0 and (store.put("a", b"x"), store.batch_alloc(["a"], [1])) == (
        -3019,
        [0],
    )


def test_replicas_go_to_the_ranks_that_are_preferred(make_cluster):
    masters = make_cluster(nodes="a").masters
    with join(masters, "2mb") as first, join(masters, "2048K") as second, join(masters) as reader:
        ranks = [first.get_local_service_id(), second.get_local_service_id()]
        assert first.put("key", b"abc", api.ReplicateConfig(2, ranks[::-1])) == 0
        info, missing = reader.batch_get_key_info(["key", "absent"])
        assert (info.size(), sorted(info.loc_list()), info.type_list(), len(info.gva_list())) == (
            3,
            ranks,
            [1, 1],
            2,
        )
        assert (missing.size(), missing.gva_list(), missing.loc_list(), missing.type_list()) == (
            0,
            [],
            [],
            [],
        )
        assert [first.put("other", b"x", api.ReplicateConfig(count)) for count in (0, 9, 4)] == [
            -3000,
            -3000,
            -3016,
        ]
        assert reader.get_local_service_id() == 2**32 - 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_be_typed_loosely(shared_cluster, tmp_path, monkeypatch, caplog, encoding):
    lines = f"# 配置\n OCK.mmc.meta_service_url= TCP://{shared_cluster.masters} # here\n\n"
    lines += 'ock.mmc.local_service.dram.size = "0.5 MiB"\n'
    lines += "ock.mmc.local_service.protocol=Device_SDMA\nock.mmc.typo = 1"
    (tmp_path / "c").write_text(lines, encoding, newline="\r\n")
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "c"))
    for lends in (False, True):
        with contextlib.closing(api.DistributedObjectStore()) as store:
            assert store.init(0, init_bm=lends) == 0 and "ock.mmc.typo" in caplog.text
            assert [node["capacity"] for node in shared_cluster.nodes()[1:]] == [1 << 19] * lends


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ock.mmc.tls.enable = true", "tls_enable is not supported"),
        ("ock.mmc.local_service.storage.enabled = 1", "storage_enabled is not supported"),
        ("ock.mmc.local_service.dram.size = lots", "not a size"),
        ("ock.mmc.local_service.protocol = pigeon", "pigeon"),
        ("ock.mmc.client.timeout.seconds = soon", "client_timeout_seconds"),
        ("ock.mmc.log_level = a\nock.mmc.log_level = b", "twice"),
        ("dram.size 1GB", "line 2"),
    ],
)
def test_a_bad_config_file_names_the_cause(shared_cluster, tmp_path, monkeypatch, caplog, line, complaint):
    (tmp_path / "c").write_text(f"ock.mmc.meta_service_url = {shared_cluster.masters}\n{line}")
    monkeypatch.setenv("MMC_LOCAL_CONFIG_PATH", str(tmp_path / "c"))
    assert api.DistributedObjectStore().init(0) == -3000 and complaint in caplog.text


def test_fuzzed_config_files_load_or_raise_value_error(tmp_path):
    loaded = 0
    for text in mutations(b"# c\nock.mmc.tls.enable = false\nock.mmc.local_service.world_size = 8\n", 2000):
        (tmp_path / "c").write_bytes(text)
        with contextlib.suppress(ValueError):
            loaded += isinstance(_config.load(api.LocalConfig, tmp_path / "c").world_size, int)
    assert 0 < loaded < 2000


def test_the_meta_service_is_a_master(make_cluster, tmp_path):
    assert api.MetaService.setup(api.MetaConfig(ha_enable=True)) == -3000
    address, http = free_addresses(2)
    (tmp_path / "m").write_text(
        f"ock.mmc.meta_service_url = tcp://{address}\nock.mmc.meta_service.metrics_url = http://{http}"
    )
    environment = os.environ | {"MMC_META_CONFIG_PATH": str(tmp_path / "m"), "XDG_STATE_HOME": str(tmp_path)}
    script = "from memcache_hybrid import MetaService; exit(MetaService.main())"
    service = make_cluster().spawn(
        "meta", [PROGRAM, "run", "--", sys.executable, "-c", script], env=environment
    )
    with join(address, "1mb") as store:
        assert (store.put("key", b"x"), store.get("key")) == (0, b"x")
    service.send_signal(signal.SIGTERM)
    assert service.wait() == 0
