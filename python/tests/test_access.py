"""Tokens, TLS, and what a server does with strangers."""

import contextlib
import os
import random
import resource
import shutil
import socket
import struct
import subprocess
import threading
from pathlib import Path

import pytest

import shardwell
import wire
from cluster import free_addresses, run, wait_for
from wire import answer, answer_to, dial, fetch, hello, prove, receive

MiB = 1 << 20
KEY_ROUTES = ["/get_all_keys", "/query_key?key=hidden", "/batch_query_keys?keys=hidden", "/page/keys"]


def segment_socket(process):
    held = {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir() if path.exists()}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return next("\0" + row[7][1:] for row in rows if f"socket:[{row[6]}]" in held and row[7:])


def doors(cluster, name):
    [node] = (node["address"] for node in cluster.nodes() if node["name"] == name)
    places = [cluster.masters] * 2 + [node] * 3 + [segment_socket(cluster.processes[name])]
    return dict(enumerate(places, wire.MASTER))


def lookup_of(empty_keys):
    return b"\0\x3c\0" + bytes(16) + b"\0\0\0\x05\xfc" + struct.pack("<I", empty_keys) + bytes(empty_keys + 1)


def descriptors_handed_over(connection):
    with contextlib.suppress(ConnectionError):
        connection.sendall(bytes(8))
        _, descriptors, _, _ = socket.recv_fds(connection, 8, 2)
        return len([os.close(descriptor) for descriptor in descriptors])
    return 0


def test_every_door_refuses_a_missing_or_wrong_token(token, make_cluster, capfd, monkeypatch):
    monkeypatch.setenv("SHARDWELL_LOG", "debug")
    cluster = make_cluster(nodes="a")
    for service, address in doors(cluster, "a").items():
        # Only the server's own hello comes back, however the stranger goes on.
        assert len(answer_to(address, hello(service) + bytes(64))) == 46
        with dial(address) as wrong, dial(address) as right:
            assert not prove(wrong, service, token + "x")
            assert descriptors_handed_over(wrong) == 0 if service == wire.SEGMENT else receive(wrong) == b""
            assert prove(right, service, token)
            assert service != wire.SEGMENT or descriptors_handed_over(right) == 1
    assert wire.scrape(cluster.http[cluster.masters])["connections_refused_total",] == 4
    store = cluster.connect()
    assert store.put("key", b"value") and store.traffic().shm_written == 5
    log = capfd.readouterr().err
    assert "refused a connection" in log and token not in log


def test_clients_and_members_are_told_what_is_wrong(
    token, make_cluster, shared_cluster, monkeypatch, tmp_path
):
    cluster = make_cluster(masters=3)
    for masters, options, cause in [
        (cluster.masters, {"token": "wrong"}, "different tokens"),
        (cluster.addresses[0], {"tls": True}, "this side uses TLS"),
        (shared_cluster.masters, {}, "this side uses a token"),
    ]:
        with pytest.raises(shardwell.AccessDeniedError, match=cause):
            shardwell.connect(masters, **options)
    monkeypatch.delenv("SHARDWELL_TOKEN")
    for command in ["status"], ["node", "--memory", "1m"]:
        result = run(*command, "--masters", cluster.addresses[0])
        assert result.returncode == 1 and "the peer uses a token (SHARDWELL_TOKEN)" in result.stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_http_shows_keys_only_to_who_proves_the_token(token, make_cluster):
    cluster = make_cluster(nodes="a")
    cluster.observer.put("hidden", b"value")
    http = cluster.http[cluster.masters]

    def curl(path, password):
        command = [
            "curl",
            "-sv",
            "--noproxy",
            "*",
            "--digest",
            "-u",
            f"me:{password}",
            f"http://{http}{path}",
        ]
        result = subprocess.run([*command, "-w", "%{http_code}"], capture_output=True, text=True)
        assert "> Authorization: Digest" in result.stderr and token not in result.stderr
        return int(result.stdout[-3:])

    for path in [*KEY_ROUTES, "/", "/page/overview"]:
        assert (
            fetch(http, path)[0] == fetch(http, path, headers={"Authorization": f"Bearer {token}"})[0] == 401
        )
        assert (curl(path, "wrong"), curl(path, token)) == (401, 200)
    for path in [
        "/metrics",
        "/metrics/summary",
        "/health",
        "/role",
        "/get_all_segments",
        "/livez",
        "/readyz",
    ]:
        status, text = fetch(http, path)
        assert status == 200 and "hidden" not in text


def test_without_a_token_a_page_from_elsewhere_cannot_read_keys(shared_cluster):
    http = shared_cluster.http[shared_cluster.masters]
    hosts = ["localhost:1", "[::1]", "rebound.test"]
    assert [fetch(http, "/get_all_keys", headers={"Host": host})[0] for host in hosts] == [200, 200, 403]


@contextlib.contextmanager
def tap(listen, target):
    """Passes connections on, and yields a list of the bytes in each direction of each."""
    streams = []

    def pump(source, sink):
        streams.append(seen := bytearray())
        with contextlib.suppress(OSError), source:
            while chunk := source.recv(1 << 16):
                seen += chunk
                sink.sendall(chunk)

    def serve():
        with contextlib.suppress(OSError):
            while near := server.accept()[0]:
                far = dial(target)
                for ends in (near, far), (far, near):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", int(listen.split(":")[1]))) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield streams


@pytest.mark.parametrize("tls", [False, True])
def test_the_wire_never_shows_the_token_and_with_tls_no_key_or_value(token, make_cluster, monkeypatch, tls):
    monkeypatch.setenv("SHARDWELL_TLS", str(tls))
    cluster, (front, advertised, bound) = make_cluster(), free_addresses(3)
    with tap(front, cluster.masters) as control, tap(advertised, bound) as data:
        # A client goes over to the address that a master advertises, so that must be the tap's too.
        cluster.kill(cluster.masters)
        shutil.rmtree(cluster.data_dir(cluster.masters))
        cluster.start_master(cluster.masters, "--advertise", front)
        cluster.start_node("a", "64MiB", "--listen", bound, "--advertise", advertised)
        store, values = cluster.connect(front, transport="tcp"), [b"plain value", random.randbytes(20 * MiB)]
        assert all(store.batch_put(["plain key", "large"], values))
        assert store.batch_get(["plain key", "large"]) == values
    seen = b"".join(control + data)
    assert len(seen) > 40 * MiB and token.encode() not in seen
    assert (b"plain key" in seen, b"plain value" in seen) == (not tls, not tls)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_must_come_from_the_authority_and_name_the_host(
    token, make_cluster, monkeypatch, tmp_path
):
    def certify(name, *more):
        command = (
            f"openssl req -x509 -nodes -newkey ed25519 -subj /CN={name} -keyout {name}.key -out {name}.pem"
        )
        subprocess.run([*command.split(), *more], cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    certify("other")
    extensions = "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    certify("host", *f"-CA ca.pem -CAkey ca.key {extensions}".split())
    for name, file in ("CA", "ca.pem"), ("CERT", "host.pem"), ("KEY", "host.key"):
        monkeypatch.setenv(f"SHARDWELL_TLS_{name}", str(tmp_path / file))
    cluster = make_cluster(nodes="a")
    assert "ca.key" in run("status", "--masters", cluster.masters, "--tls-key", tmp_path / "ca.key").stderr
    monkeypatch.delenv("SHARDWELL_TLS_CERT")
    monkeypatch.delenv("SHARDWELL_TLS_KEY")
    store = cluster.connect(transport="tcp")
    assert store.put("key", b"value") and store.get("key") == b"value"
    with pytest.raises(shardwell.InvalidArgumentError, match="needs a tls-cert"):
        cluster.connect(memory="1MiB")
    with pytest.raises(shardwell.AccessDeniedError, match="not valid for name"):
        cluster.connect(cluster.masters.replace("127.0.0.1", "localhost"))
    monkeypatch.setenv("SHARDWELL_TLS_CA", str(tmp_path / "other.pem"))
    with pytest.raises(shardwell.AccessDeniedError, match="UnknownIssuer"):
        cluster.connect()


def test_listening_beyond_loopback_needs_a_token_or_consent(shared_cluster, tmp_path):
    master, anywhere = ["master", "--data-dir", tmp_path], "0.0.0.0:0"
    for command in [
        [*master, "--listen", anywhere],
        [*master, "--listen", "127.0.0.1:0", "--http", anywhere],
        [*master, "--listen", "127.0.0.1:0", "--engine-metadata", anywhere],
        [
            "node",
            "--masters",
            shared_cluster.masters,
            "--memory",
            "1m",
            "--listen",
            anywhere,
            "--advertise",
            "localhost",
        ],
    ]:
        result = run(*command)
        assert result.returncode == 1 and "--insecure" in result.stderr, command
    with pytest.raises(shardwell.InvalidArgumentError, match="SHARDWELL_INSECURE"):
        shardwell.connect(shared_cluster.masters, memory="1MiB", listen=anywhere, advertise="localhost")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_another_user_maps_memory_only_where_that_is_allowed(token, make_cluster):
    cluster = make_cluster(nodes=["private"])
    cluster.start_node("shared", "1MiB", "--any-user")

    def handed_over(name, token):
        address = segment_socket(cluster.processes[name])
        os.seteuid(65534)
        try:
            connection = dial(address)
        finally:
            os.seteuid(0)
        with connection, contextlib.suppress(ConnectionError):
            prove(connection, wire.SEGMENT, token)
            return descriptors_handed_over(connection)
        return 0

    assert [handed_over("private", token), handed_over("shared", "wrong"), handed_over("shared", token)] == [
        0,
        0,
        1,
    ]


CAPPED = ["prlimit", f"--data={256 * MiB}", "--nofile=1024", "env", "TOKIO_WORKER_THREADS=2"]


def test_oversized_and_garbage_input_is_refused_under_a_memory_cap(token, make_cluster):
    cluster, rng = make_cluster(nodes="a", launcher=CAPPED), random.Random(0)
    http = cluster.http[cluster.masters]
    with dial(cluster.masters) as connection:
        assert prove(connection, wire.MASTER, token)
        connection.sendall(struct.pack(">I", len(lookup_of(3))) + lookup_of(3))
        assert receive(connection, 1), "the request below would fail for another reason than its size"
    # Its keys would take 480 MB.
    request = lookup_of(30_000_000)
    for service, address in doors(cluster, "a").items():
        order = ">I" if service in (wire.MASTER, wire.RAFT, wire.NODE) else "<I"
        assert answer_to(address, rng.randbytes(MiB)) == b""
        bodies = [request, rng.randbytes(4 * MiB)] if service != wire.SEGMENT else []
        for frame in [b"\xff" * 4, *(struct.pack(order, len(body)) + body for body in bodies)]:
            with dial(address) as connection:
                assert prove(connection, service, token)
                assert answer(connection, frame) == b""
    for garbage in rng.randbytes(MiB), b"GET /" + b"x" * 50 * MiB, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * MiB:
        assert answer_to(http, garbage)[:10] in (b"", b"HTTP/1.1 4")
    assert cluster.connect(transport="tcp").put("key", b"value")
    for process in cluster.processes.values():
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert int(status.partition("VmHWM:")[2].split()[0]) < 256 << 10


def test_connections_that_say_nothing_cannot_use_up_a_server(token, make_cluster):
    cluster = make_cluster(nodes="a", launcher=CAPPED)
    http, places = cluster.http[cluster.masters], doors(cluster, "a")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        for address in {http, *places.values()}:
            for _ in range(1100):
                stack.enter_context(dial(address))
        for transport in "auto", "tcp":
            assert cluster.connect(transport=transport).put(transport, b"value")
        assert fetch(http, "/readyz") == (200, "ok\n")
        wait_for(lambda: wire.scrape(http)["connections_refused_total",] >= 2 * (1100 - 256), "they give way")
