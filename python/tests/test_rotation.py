"""Tokens and certificates change under load, and no call fails."""

import contextlib
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
import wire
from cluster import wait_for
from shardwell.direct import Endpoint, Plan
from tenancy import accepts, certify, replace, token_of, write_grants


@contextlib.contextmanager
def under_load(*calls):
    """Repeats each call on a thread of its own. Yields a function that waits until each has run some more."""
    counts, stop = [0] * len(calls), threading.Event()

    def repeat(position):
        while not stop.is_set():
            calls[position]()
            counts[position] += 1

    def advance():
        goals = [count + 20 for count in counts]
        has_failed = lambda: [future.result() for future in futures if future.done()]  # noqa: E731
        wait_for(lambda: has_failed() or all(map(int.__ge__, counts, goals)), "the load goes on")

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(repeat, position) for position in range(len(calls))]
        try:
            advance()
            yield advance
            advance()
        finally:
            stop.set()
    for future in futures:
        future.result()


def round_trips(store):
    sizes, name = itertools.cycle([100, 30_000, 1 << 20]), os.urandom(8).hex()

    def call():
        store.upsert(name, value := os.urandom(next(sizes)), replicas=2)
        assert store.get(name) == value
        with store.stage({name + "/staged": 4}) as staged:
            staged.write(name + "/staged", 0, b"four")
        assert store.remove(name + "/staged")

    return call


def wait_until_all(cluster, token, *, accept=True):
    places = [(address, wire.MASTER) for address in cluster.addresses]
    places += [(node["address"], wire.NODE) for node in cluster.nodes()]
    wait_for(lambda: all(accepts(at, token, door) == accept for at, door in places), "the files are read")


def test_the_single_token_is_replaced(make_cluster, tmp_path, monkeypatch):
    old, new, *markers = map(token_of, ["old", "new", "first marker", "second marker"])
    replace(path := tmp_path / "token", old)
    monkeypatch.setenv("SHARDWELL_TOKEN_FILE", str(path))
    cluster = make_cluster(masters=3, nodes="ab")
    members = [node["id"] for node in cluster.nodes()]
    with contextlib.ExitStack() as stack:
        calls = [round_trips(cluster.connect(transport=transport)) for transport in ("auto", "tcp")]
        for transport in "auto", "tcp":
            near, far = (stack.enter_context(Endpoint(transport=transport)) for _ in range(2))
            region = stack.enter_context(far.expose(np.ones(100_000, "uint8"), "write"))
            plan = Plan().add(near.expose(np.zeros(100_000, "uint8")), region.descriptor)
            calls.append(lambda near=near, plan=plan: (near.read(plan), near.write(plan)))
        with under_load(*calls) as advance:
            for order in [old, new], [new, old]:
                # Nothing shows that a client has read its file, so the servers read theirs twice.
                for marker in markers:
                    replace(path, "\r\n".join([*order, marker]))
                    wait_until_all(cluster, marker)
                    advance()
            replace(path, new)
            wait_until_all(cluster, old, accept=False)
    assert [node["id"] for node in cluster.nodes()] == members
    assert cluster.connect(token=new).put("key", b"value")


def test_the_tokens_of_a_tenant_and_of_the_nodes_are_replaced(make_cluster, tmp_path, monkeypatch, capfd):
    def grant(*suffixes):
        entries = {"node": {"role": "node"}, "a": {"role": "write", "namespaces": ["a"]}}
        tokens = lambda name: {"tokens": [token_of(name + suffix) for suffix in suffixes]}  # noqa: E731
        write_grants(grants, {name: entry | tokens(name) for name, entry in entries.items()})

    def hand_out(suffix):
        for name in "node", "a":
            replace(tmp_path / name, token_of(name + suffix))

    grants = tmp_path / "grants.toml"
    grant("1")
    hand_out("1")
    monkeypatch.setenv("SHARDWELL_TOKEN", token_of("admin"))
    cluster = make_cluster(master_flags=["--grants", grants])
    monkeypatch.delenv("SHARDWELL_TOKEN")
    for name in "ab":
        cluster.start_node(name, "64MiB", "--grants", grants, "--token-file", tmp_path / "node")
    monkeypatch.setenv("SHARDWELL_TOKEN_FILE", str(tmp_path / "a"))
    store = cluster.connect(namespace="a")
    with under_load(round_trips(store), round_trips(store)) as advance:
        replace(grants, "[broken")
        # `readouterr` empties the capture, and so would lose a line that arrives while it reads.
        # The master follows the file three times, and each node once.
        wait_for(lambda: os.pread(2, 1 << 20, 0).count(b"keeping the credentials") == 5, "all warn")
        advance()
        grant("1", "2")
        wait_until_all(cluster, token_of("a2"))
        hand_out("2")
        for marker in "34":
            grant("1", "2", marker)
            wait_until_all(cluster, token_of("a" + marker))
            advance()
        grant("2")
        wait_until_all(cluster, token_of("a1"), accept=False)
    assert "secret" not in capfd.readouterr().err


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_and_their_authority_are_replaced(token, make_cluster, tmp_path, monkeypatch):
    def trust(*names):
        replace(tmp_path / "trusted.pem", "".join((tmp_path / f"{name}.pem").read_text() for name in names))

    def works_under(authority):
        monkeypatch.setenv("SHARDWELL_TLS_CA", str(tmp_path / f"{authority}.pem"))
        with (
            contextlib.suppress(shardwell.AccessDeniedError),
            shardwell.connect(cluster.masters, transport="tcp", timeout=2) as store,
        ):
            return store.put(os.urandom(8), b"value", replicas=2)

    for name, authority in ("old", None), ("new", None), ("host", "old"):
        certify(tmp_path, name, authority)
    trust("old")
    for name, file in ("CA", "trusted.pem"), ("CERT", "host.pem"), ("KEY", "host.key"):
        monkeypatch.setenv(f"SHARDWELL_TLS_{name}", str(tmp_path / file))
    cluster = make_cluster(nodes="ab")
    store = cluster.connect(transport="tcp")
    with under_load(round_trips(store)) as advance:
        trust("old", "new")
        advance()
        certify(tmp_path, "host", "new")
        wait_for(lambda: works_under("new"), "every server shows the new certificate")
        assert not works_under("old")
        # The running client and the nodes have to dial this one, and so to trust the new authority.
        monkeypatch.setenv("SHARDWELL_TLS_CA", str(tmp_path / "new.pem"))
        cluster.start_node("c")
        wait_for(lambda: len(store.status()["nodes"]) == 3, "the client knows it")
        assert store.put("key", b"value", replicas=3)
