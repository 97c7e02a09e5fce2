"""The `shardwell` program as people and scripts use it."""

import contextlib
import json
import os
import pty
import random
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import shardwell
from cluster import PROGRAM, free_addresses, run, wait_for
from wire import fetch

MiB = 1 << 20


@pytest.fixture
def store(shared_cluster, monkeypatch):
    monkeypatch.setenv("SHARDWELL_MASTERS", shared_cluster.masters)
    monkeypatch.setenv("SHARDWELL_NAMESPACE", "program")
    with shardwell.connect(namespace="program") as store:
        yield store
        store.remove_prefix("")


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("size", [0, 5, 70 * MiB])
def test_files_and_streams_go_in_and_come_out(store, tmp_path, size):
    value = random.randbytes(size)
    (tmp_path / "in").write_bytes(value)
    assert report("put", "file", tmp_path / "in") == {"key": "file", "size": size}
    assert run("put", "stream", input=value, text=False).returncode == 0
    assert store.get("file") == run("get", "stream", text=False).stdout == value
    assert (
        run("get", "file", "out", cwd=tmp_path).returncode == 0 and (tmp_path / "out").read_bytes() == value
    )


def test_nothing_is_lost_by_accident(store, tmp_path):
    store.put("key", b"old")
    (tmp_path / "out").write_text("precious")
    for arguments, complaint in [
        (["put", "key"], "--replace"),
        (["put", "new", tmp_path], "directory"),
        (["put", "new", "--replicas", "2"], "2 nodes"),
        (["get", "absent", tmp_path / "out"], "does not exist"),
        (["stat", "key", "absent"], "absent"),
        (["rm"], "required"),
    ]:
        result = run(*arguments, input="new")
        assert result.returncode and complaint in result.stderr, arguments
    assert (store.list(), store.get("key")) == (["key"], b"old")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
    assert run("put", "key", "--replace", "--pin", "HARD", input="new").returncode == 0
    assert (store.get("key"), store.stat("key").parts[0].pin) == (b"new", "hard")


def test_keys_are_listed_described_and_removed(store):
    store.batch_put(["a/1", "a/\x1b[2J\n", b"a/\xff"], [b"xyz"] * 3)
    store.put_tensor("b", shardwell.Shard(np.zeros((2, 3), "int8"), shardwell.tp(1, 2, dim=0)))
    assert [line.split()[0] for line in run("ls", "a").stdout.splitlines()] == [
        "KEY",
        r"a/\u{1b}[2J\n",
        "a/1",
        r"a/\xff",
    ]
    listed = report("ls", "--limit", "2")
    assert listed["truncated"] and listed["keys"][1:] == [
        {"key": "a/1", "size": 3, "replicas": 1, "tiers": ["dram"], "pin": "none", "complete": True}
    ]
    assert "only (dram)  int8 [2, 3] at [2, 0] of [4, 3], incomplete" in run("stat", "b").stdout
    assert report("stat", "a/1")[0]["parts"][0]["replicas"] == [["only"]]
    partly = run("rm", "b", "b", "absent", "--json")
    assert (partly.returncode, json.loads(partly.stdout)) == (1, {"removed": 1, "missing": ["absent"]})
    assert report("rm", "--prefix", "a/")["removed"] == 3 and store.list() == []


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(store):
    store.put("key", bytes(MiB))
    screen, terminal = pty.openpty()
    command = [PROGRAM, "get", "key", os.devnull]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    assert b"/1.00 MiB" in os.read(screen, 4096)
    os.close(screen)
    assert run(*command[1:]).stderr == ""


def test_bash_completes_commands_and_flags():
    ask = "COMP_WORDS=({}); COMP_CWORD={}; _shardwell shardwell {} {}; echo $COMPREPLY\n"
    script = run("completions", "bash").stdout + ask.format("shardwell doc", 1, "doc", "shardwell")
    script += ask.format("shardwell node --adv", 2, "--adv", "node")
    assert (
        subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout
        == "doctor\n--advertise\n"
    )


def test_the_doctor_finds_an_unreachable_node_and_says_what_to_do(make_cluster):
    cluster, [nowhere] = make_cluster(nodes="a"), free_addresses(1)
    findings = {finding["check"]: finding for finding in report("doctor", "--masters", cluster.masters)}
    assert {"CUDA", "NCCL", "RDMA", "memlock", f"master {cluster.masters}"} < findings.keys()
    assert all((finding["state"] == "ok") == (finding["remedy"] is None) for finding in findings.values())
    cluster.start_node("b", "1MiB", "--advertise", nowhere)
    result = run("doctor", "--masters", cluster.masters)
    assert (
        result.returncode == 1
        and f"FAILED   node {nowhere}" in result.stdout
        and "--advertise" in result.stdout
    )


def test_a_cluster_runs_from_a_file_over_ipv6_and_host_names_and_logs_json(tmp_path):
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as probe:
            address = f"[::1]:{probe.getsockname()[1]}"
    except OSError:
        pytest.skip("needs IPv6")
    (tmp_path / "s.toml").write_text(
        f"masters = ['{address}']\nlog_format = 'JSON'\ntls = true\ntoken-file = 'token'\n"
        f"[master]\nlisten = '{address}'\ndata-dir = 'data'\n"
        "[node]\nmemory = '2 mb'\nname = 'file'\nlisten = '127.0.0.1:0'\nadvertise = 'LocalHost'\n"
    )
    (tmp_path / "token").write_text("\ufeff" + "x" * 32 + "\r\n")
    config, environment = ["--config", tmp_path / "s.toml"], os.environ | {"SHARDWELL_NAME": "variable"}
    with contextlib.ExitStack() as stack:
        for role in "master", "node":
            server = subprocess.Popen([PROGRAM, role, *config], stderr=subprocess.PIPE, env=environment)
            stack.callback(stack.enter_context(server).kill)
            assert any(json.loads(line)["message"] == f"{role} started" for line in server.stderr)
        [node] = report("status", *config)["nodes"]
        assert (node["name"], node["capacity"], node["domain"]) == ("variable", 2 * MiB, "localhost")
        assert [master["address"] for master in report("members", *config)] == [address]
        with shardwell.connect(address, token="x" * 32, tls=True, transport="tcp") as store:
            assert store.put("key", b"value") and store.get("key") == b"value"
        assert (tmp_path / "data").stat().st_mode & 0o777 == 0o700
        assert report("drain", "variable", *config) == {"drained": "variable"}


def test_health_routes_follow_the_quorum_and_the_nodes_life(make_cluster):
    cluster, [node] = make_cluster(masters=3), free_addresses(1)

    def health(address):
        return [(fetch(address, path) or [None])[0] for path in ("/livez", "/readyz")]

    wait_for(lambda: all(health(http) == [200, 200] for http in cluster.http.values()), "all are ready")
    leader = cluster.leader()
    others = [address for address in cluster.addresses if address != leader]
    for address in others:
        cluster.kill(address)
    cluster.spawn("a", [PROGRAM, "node", "--masters", cluster.masters, "--memory", "1m", "--http", node])
    wait_for(lambda: health(cluster.http[leader]) == health(node) == [200, 503], "both live, and wait")
    assert "shardwell_raft_term" in fetch(cluster.http[leader], "/metrics")[1]
    cluster.start_master(others[0])
    wait_for(lambda: health(cluster.http[others[0]]) == health(node) == [200, 200], "both are ready")


def test_up_serves_until_interrupted():
    with subprocess.Popen(
        [PROGRAM, "up", "--port", "0", "--memory", "8 mb"], stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            masters = up.stdout.readline().strip().removeprefix("export SHARDWELL_MASTERS=")
            script = "import shardwell, sys; shardwell.connect().put('key', b'x', replicas=2)"
            script += "; assert 'torch' not in sys.modules"
            subprocess.run(
                [sys.executable, "-c", script], env=os.environ | {"SHARDWELL_MASTERS": masters}, check=True
            )
            status = json.loads(run("status", "--masters", masters, "--json").stdout)
            assert status["leader"] in masters.split(",") and status["objects"] == 1
            assert sorted(master["role"] for master in status["masters"]) == [
                "follower",
                "follower",
                "leader",
            ]
            assert [node["capacity"] for node in status["nodes"]] == [8 * MiB] * 2
            assert run("status", "--masters", masters).stdout.count("8.0 MiB") == 2
            up.send_signal(signal.SIGINT)
            assert up.wait() == 0
        finally:
            up.kill()


def test_the_program_explains_what_it_refuses(shared_cluster, tmp_path):
    a, b, c = free_addresses(3)
    taken = shared_cluster.addresses[0]
    for arguments, message in [
        (["master", "--listen", a, "--data-dir", tmp_path, "--peers", f"{a},{b}"], "1, 3 or 5"),
        (["master", "--listen", a, "--data-dir", tmp_path, "--peers", f"{b},{c}"], "own address"),
        (
            ["master", "--listen", a, "--data-dir", shared_cluster.data_dir(taken)],
            "another master is using it",
        ),
        (["master", "--listen", taken, "--data-dir", tmp_path], "cannot listen"),
        (["master", "--data-dir", tmp_path, "--lease-ttl", "10"], "with a unit"),
        (["node", "--masters", a, "--memory", "2 gigs"], "not a size"),
        (["node", "--masters", a, "--memory", "1m", "--listen", "0.0.0.0:0"], "advertise"),
        (["node", "--masters", a, "--memory", "1m", "--any-user"], "needs a token"),
        (["node", "--masters", a, "--memory", "1m", "--tls"], "needs a token"),
        (["node", "--masters", a, "--memory", "1m", "--log", "loud"], "give off, error"),
        (["node", "--masters", "nowhere", "--memory", "1m"], "HOST:PORT"),
        (["status", "--masters", a, "--timeout", "200ms"], "refused"),
        (["run", "--", tmp_path / "absent"], "cannot run"),
    ]:
        result = run(*arguments)
        assert result.returncode != 0 and message in result.stderr, (arguments, result.stderr)
