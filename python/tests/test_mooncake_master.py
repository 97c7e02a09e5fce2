"""The flags and HTTP routes of Mooncake's master."""

import contextlib
import json
import os
import subprocess

import pytest

import shardwell
from cluster import PROGRAM, free_addresses, wait_for
from wire import fetch


def test_a_master_starts_from_mooncakes_flags_and_file_and_serves_its_routes(tmp_path):
    rpc, http, metadata = addresses = free_addresses(3)
    ports = [address.split(":")[1] for address in addresses]
    (tmp_path / "m.yaml").write_text(
        f"rpc_port: 1\nmetrics_port: {ports[1]}\neviction_ratio: 0.1\nenable_ha: false\n"
    )
    flags = [
        f"--config_path={tmp_path}/m.yaml",
        "--rpc_port",
        ports[0],
        "--allow_evict_soft_pinned_objects=false",
    ]
    flags += ["--enable_http_metadata_server=true", f"--http_metadata_server_port={ports[2]}"]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with (
        subprocess.Popen(
            [PROGRAM, "master", *flags], stderr=subprocess.PIPE, text=True, env=environment
        ) as master,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(master.kill)
        assert "no effect here: eviction_ratio" in master.stderr.readline()
        wait_for(lambda: fetch(http, "/get_all_segments") == (200, ""), "it serves HTTP")
        assert (tmp_path / f"shardwell/master-{ports[0]}/FORMAT").exists()

        store = stack.enter_context(shardwell.connect(rpc, memory="1MiB", name="host:1"))
        store.batch_put(["a b", "c\n<d>"], [b"x" * 64] * 2, pin="soft")
        with pytest.raises(shardwell.NoSpaceError):
            store.put("whole", bytes(1 << 20))
        wait_for(
            lambda: "\nmaster_allocated_bytes 128\n" in fetch(http, "/metrics")[1], "the fill is reported"
        )
        assert {"master_total_capacity_bytes 1048576", "master_key_count 2"} < set(
            fetch(http, "/metrics")[1].split("\n")
        )
        texts = {
            "/get_all_segments": "host:1\n",
            "/get_all_keys": "a b\nc\\n<d>\n",
            "/role": "leader",
            "/query_segment?segment=host:1": "host:1\nUsed(bytes): 128\nCapacity(bytes) : 1048576\n",
            "/metrics/summary": "role=leader, Mem Storage: 128 B / 1.0 MiB | Keys: 2\n",
        }
        assert {path: fetch(http, path)[1] for path in texts} == texts
        assert json.loads(fetch(http, "/health")[1]).items() >= {"status": "ok", "role": "leader"}.items()
        [replica] = json.loads(fetch(http, "/query_key?key=a%20b")[1])["data"]
        assert (replica["size_"], replica["transport_endpoint_"]) == (64, "host:1")
        data = json.loads(fetch(http, "/batch_query_keys?keys=a+b,z")[1])["data"]
        assert (data["a b"]["values"], data["z"]["ok"]) == ([replica], False)
        refused = ["/query_key?key=z", "/query_key", "/query_segment?segment=z", "/batch_query_keys"]
        assert [fetch(http, path)[0] for path in refused] == [404, 404, 404, 400]

        calls = [
            ("GET", None),
            ("PUT", b"1"),
            ("PUT", b"2"),
            ("GET", None),
            ("DELETE", None),
            ("DELETE", None),
        ]
        answers = [fetch(metadata, "/metadata?key=k", *call) for call in calls]
        assert answers == [(404, ""), (200, ""), (200, ""), (200, "2"), (200, ""), (404, "")]


def test_a_standby_answers_for_the_leader_and_gives_no_segments_without_one(make_cluster):
    cluster = make_cluster(masters=3, nodes="a")
    standby = next(address for address in cluster.addresses if address != cluster.leader())
    http = cluster.http[standby]
    wait_for(lambda: fetch(http, "/get_all_segments") == (200, "a\n"), "the standby answers")
    for address in set(cluster.addresses) - {standby}:
        cluster.kill(address)
    wait_for(lambda: fetch(http, "/get_all_segments") == (503, ""), "it finds no leader")
    assert json.loads(fetch(http, "/health")[1])["service_ready"] is False


@pytest.mark.parametrize("flag", ["--enable_cxl=true", "--root_fs_dir=/x", "--enable_ha", "--quota_bytes=1"])
def test_an_unsupported_flag_is_named(flag, tmp_path):
    command = [PROGRAM, "master", "--listen", "127.0.0.1:0", "--data-dir", tmp_path, flag]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and flag[2:].split("=")[0] in result.stderr
