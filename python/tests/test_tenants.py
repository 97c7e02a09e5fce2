"""Roles and namespaces, with real processes. `actors/src/access/tests.rs` has the forged requests."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import shardwell
import wire
from cluster import Cluster, free_addresses, holders, run, wait_for
from fabric import Fabric
from shardwell import AccessDeniedError
from shardwell.direct import Endpoint, Plan
from tenancy import ROLES, accepts, certify, token_of, write_grants
from test_access import descriptors_handed_over, doors

MiB = 1 << 20


@pytest.fixture
def grants(tmp_path, monkeypatch):
    """This process and the masters have the token `admin`."""
    write_grants(path := tmp_path / "grants.toml", ROLES)
    monkeypatch.setenv("SHARDWELL_TOKEN", token_of("admin"))
    monkeypatch.setenv("SHARDWELL_GRANTS", str(path))
    return path


def start_node(cluster, name, memory="64MiB", *flags):
    cluster.start_node(name, memory, *flags, env=os.environ | {"SHARDWELL_TOKEN": token_of("node")})


def connect(cluster, name, namespace="b", **options):
    return cluster.connect(token=token_of(name), namespace=namespace, **options)


@pytest.fixture
def cluster(grants, make_cluster):
    start_node(cluster := make_cluster(), "one")
    return cluster


def test_each_door_opens_only_to_its_roles(cluster):
    everyone = {*ROLES, "admin"}
    # No node knows the masters' token.
    expected = {
        wire.MASTER: everyone,
        wire.RAFT: {"admin"},
        wire.NODE: everyone - {"admin"},
        wire.DATA: everyone - {"admin"},
        wire.RDMA: {"read", "write", "node"},
        wire.SEGMENT: {"write", "node"},
    }
    for service, address in doors(cluster, "one").items():
        for name in everyone:
            with wire.dial(address) as connection:
                is_in = wire.prove(connection, service, token_of(name))
                assert is_in == (name in expected[service]), (service, name)
                if service == wire.SEGMENT:
                    assert descriptors_handed_over(connection) == is_in
                elif not is_in:
                    assert wire.receive(connection) == b""


def test_a_tenant_has_the_whole_api_in_its_namespace(cluster):
    start_node(cluster, "two")
    store, reader, large = connect(cluster, "b"), connect(cluster, "b-read"), os.urandom(20 * MiB + 1)
    assert store.put("large", large, replicas=2) and store.put("empty", b"")
    keys = [f"small/{number}" for number in range(5000)]
    assert all(store.batch_put(keys, [key.encode() for key in keys]))
    assert reader.get("large") == large and reader.batch_get(keys) == [key.encode() for key in keys]
    assert store.remove_prefix("small/") == 5000 and reader.list() == ["empty", "large"]

    matrix = np.arange(600, dtype="int32").reshape(20, 30)
    store.put_tensor("transposed", matrix.T)
    assert (reader.get_tensor("transposed") == matrix.T).all()
    with store.stage({"staged": 6}) as staged:
        staged.write("staged", 3, b"def")
        staged.write("staged", 0, b"abc")
    [first] = holders(store, "staged")
    store.move("staged", first, other := {"one": "two", "two": "one"}[first])
    assert holders(store, "staged") == [other]
    with reader.lease(["staged"]) as lease:
        assert store.remove("staged") and lease.get("staged") == b"abcdef"
    store.publish("model", 1, {"w": matrix})
    reader.pull("model", targets := {"w": np.zeros_like(matrix)})
    assert (targets["w"] == matrix).all() and store.remove_versions("model") == 1
    assert store.traffic().shm_written == reader.traffic().shm_read == 0
    unlimited = connect(cluster, "write")
    assert unlimited.get("large") == large and unlimited.traffic().shm_read == len(large)


def test_a_tenant_reads_its_values_from_a_disk(grants, make_cluster, tmp_path):
    start_node(cluster := make_cluster(), "one", "4MiB", "--disk", tmp_path / "disk")
    store, values = connect(cluster, "b"), {f"key{n}": os.urandom(MiB * (1 + n % 2) - 5) for n in range(8)}
    for key, value in values.items():
        store.put(key, value)
    assert "one/disk" in holders(store, "key0")
    reader = connect(cluster, "b-read")
    assert {key: reader.get(key) for key in values} == values


def test_a_refusal_comes_at_once_and_names_its_cause(cluster, monkeypatch):
    connect(cluster, "b").put("key", b"value")
    stranger, status = connect(cluster, "a"), connect(cluster, "a", "a").status()
    assert status["namespaces"] == [] and len(status["nodes"]) == 1
    reads = [
        lambda s: s.get("key"),
        lambda s: s.exists("key"),
        lambda s: s.list(),
        lambda s: s.events().poll(),
    ]
    writes = [
        lambda s: s.upsert("key", b"other"),
        lambda s: s.remove("key"),
        lambda s: s.stage({"new": 1}),
        lambda s: s.publish("model", 1, {"w": np.zeros(1)}),
    ]
    for call in reads + writes:
        with pytest.raises(AccessDeniedError, match='"a" may not use the namespace "b"'):
            call(stranger)
    for reader in connect(cluster, "read"), connect(cluster, "b-read"):
        for call in writes:
            with pytest.raises(AccessDeniedError, match="has the role read, and this needs write"):
                call(reader)
        assert reader.get("key") == b"value" and reader.traffic().shm_read == 0
    with pytest.raises(AccessDeniedError, match="this needs node"):
        connect(cluster, "write", memory="1MiB")
    monkeypatch.setenv("SHARDWELL_TOKEN", token_of("node"))
    assert "this needs admin" in run("quota", "b", "1MiB", "--masters", cluster.masters).stderr


def test_a_tenants_staged_write_outlasts_an_election(grants, make_cluster):
    start_node(cluster := make_cluster(masters=3), "one")
    store = connect(cluster, "b")
    with store.stage({"staged": 3}) as staged:
        staged.write("staged", 0, b"abc")
        cluster.kill(cluster.leader())
    assert store.put("later", b"value") and store.batch_get(["staged", "later"]) == [b"abc", b"value"]


def test_a_withdrawn_token_loses_its_open_connections(cluster, grants):
    store, other = connect(cluster, "b"), connect(cluster, "a", "a")
    store.put("key", b"value")
    with wire.dial(doors(cluster, "one")[wire.DATA]) as data:
        assert wire.prove(data, wire.DATA, token_of("b"))
        write_grants(grants, {name: entry for name, entry in ROLES.items() if name != "b"})
        assert wire.receive(data) == b""
    wait_for(lambda: not accepts(cluster.masters, token_of("b")), "the master forgets it")
    with pytest.raises(AccessDeniedError):
        store.get("key")
    assert other.put("key", b"value")


def test_rdma_is_closed_to_a_tenant_and_only_reads_for_a_reader(grants, make_cluster, standin_libraries):
    fabric = Fabric(make_cluster(), standin_libraries)
    fabric.host("server", SHARDWELL_TOKEN=token_of("node")).add_nic("mlx5_0").start_node()
    host = fabric.host("client").add_nic("mlx5_0")
    tenant = host.connect(token=token_of("b"), namespace="b")
    assert tenant("round_trips(3)") == ["tcp"] and fabric.payload() == []
    reader = host.connect(token=token_of("read"), namespace="b", transport="rdma")
    assert reader("[len(store.get('key')), store.traffic().rdma_read]") == [100_000, 100_000]

    writer = host.connect(token=token_of("write"), transport="rdma")
    assert writer("(staged := store.stage({'staged': 200_000})).write('staged', 0, bytes(100_000))") is None
    [node] = (node["address"] for node in fabric.cluster.nodes())
    write_grants(grants, ROLES | {"write": {"role": "read"}, "marker": {"role": "read"}})
    wait_for(lambda: accepts(node, token_of("marker"), wire.DATA), "the node has the new grants")
    pulled = len(fabric.payload(host="server"))
    assert "Error" in writer("staged.write('staged', 100_000, bytes(100_000))")
    assert pulled == len(fabric.payload(host="server")) > 0


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_endpoint_serves_only_its_own_token(grants, transport):
    with Endpoint(token=token_of("b"), transport=transport) as server:
        region = server.expose(np.ones(8, "uint8"), "write")
        for name in "b", "a", "read", "write", "node":
            with Endpoint(token=token_of(name), transport=transport) as peer:
                plan = Plan().add(peer.expose(memory := np.zeros(8, "uint8")), region.descriptor)
                if name == "b":
                    peer.read(plan)
                else:
                    for transfer in peer.read, peer.write:
                        with pytest.raises(AccessDeniedError):
                            transfer(plan)
                assert memory.all() == (name == "b")


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("openssl")), reason="needs curl and openssl")
def test_https_shows_each_token_its_namespaces(grants, tmp_path):
    certify(tmp_path, "ca")
    certify(tmp_path, "host", "ca")
    flags = ["--http-cert", tmp_path / "host.pem", "--http-key", tmp_path / "host.key"]

    def curl(path, *options, authority="ca", scheme="https"):
        command = ["curl", "-s", "--noproxy", "*", "--cacert", tmp_path / f"{authority}.pem", *options]
        url = f"{scheme}://{cluster.http[cluster.masters]}{path}"
        text = subprocess.run([*command, "-w", "%{http_code}", url], capture_output=True, text=True).stdout
        return int(text[-3:]), text[:-3]

    def bearer(name):
        return "-H", f"Authorization: Bearer {token_of(name)}"

    with Cluster(tmp_path, master_flags=flags) as cluster:
        start_node(cluster, "one")
        for namespace in "b", "default":
            connect(cluster, "write", namespace).put("hidden", b"value")
        assert (curl("/livez")[0], curl("/livez", scheme="http")[0], curl("/")[0]) == (200, 0, 401)
        assert curl("/", *bearer("nobody"))[0] == 401
        for ways in bearer, lambda name: ("--digest", "-u", f"me:{token_of(name)}"):
            for allowed, path, *more in [
                ("b-read read", "/page/keys?namespace=b"),
                ("b-read read", "/route", "--data", json.dumps({"namespace": "b", "keys": ["hidden"]})),
                ("read", "/page/keys"),
                ("read", "/get_all_keys"),
                ("read", "/query_key?key=hidden"),
                ("read", "/batch_query_keys?keys=hidden"),
            ]:
                for name in "a", "b-read", "read":
                    status, _ = curl(path, *ways(name), *more)
                    assert status == (200 if name in allowed.split() else 403), (path, name)
        seen = json.loads(curl("/page/overview", *bearer("b-read"))[1])
        assert [namespace["name"] for namespace in seen["status"]["namespaces"]] == ["b"]

        certify(tmp_path, "next")
        certify(tmp_path, "host", "next")
        wait_for(lambda: curl("/livez", authority="next")[0] == 200, "it shows the new certificate")


def test_a_file_that_cannot_be_used_stops_the_start(grants, tmp_path, monkeypatch):
    master = ["master", "--listen", *free_addresses(1), "--data-dir", tmp_path / "data"]
    grants.write_text("[a]\nrole = 'write'\nnamespace = 'a'\ntokens = ['hush']")
    result = run(*master)
    assert result.returncode == 1 and "grants.toml" in result.stderr and "hush" not in result.stderr
    monkeypatch.delenv("SHARDWELL_TOKEN")
    with pytest.raises(shardwell.InvalidArgumentError, match="needs a token of its own"):
        shardwell.connect(master[2])
