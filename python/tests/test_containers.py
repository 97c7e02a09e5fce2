"""Shared memory between containers, which are made of network, mount, PID and user namespaces."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cluster import PROGRAM, wait_for

# The first address that the network gives out.
MASTER, MiB = "10.99.0.1:7000", 1 << 20
# It may read the interpreter's files wherever they are, which gives it no right to connect to a socket.
OTHER_USER = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]
OTHER_USER += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
RENAMED_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
MOUNT = 'mount -t tmpfs run /run && mkdir /run/shardwell && mount --bind -o "$0" "$1" /run/shardwell'
CLIENT = """
import json, sys, shardwell
from shardwell import connect
store = connect(sys.argv[1], **json.loads(sys.argv[2]))

def path_to(node):
    before = store.traffic()
    store.upsert(node, b"value" * 1000, prefer=node)
    assert store.get(node) == b"value" * 1000 and holder(node) == node
    after = store.traffic()
    moved = after.shm_read - before.shm_read, after.shm_written - before.shm_written
    return {(0, 0): "tcp", (5000, 5000): "shm"}[moved]

def holder(key):
    return store.stat(key).parts[0].replicas[0][0]

def fits(size, **options):
    try:
        return connect(sys.argv[1], **options).put("probe", bytes(size)) and store.remove("probe")
    except shardwell.NoSpaceError:
        return False

for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


class Machine:
    """Containers mount one directory at the default place. Its own path is too long for a socket."""

    def __init__(self, network, folder):
        self.network, self.directory = network, folder / ("long" * 30)
        self.directory.mkdir()
        flags = ["--listen", MASTER, "--data-dir", folder / "master", "--node-ttl", "1h"]
        self.start("master", PROGRAM, "master", *flags)
        self.observer = self.client("observer", mount=None)

    def start(self, name, *command, mount="rw", variable="", user=(), **options):
        self.network.add(name)
        command = [str(word).replace("OWN_ADDRESS", self.network.addresses[name]) for word in command]
        mounting = ["sh", "-c", f'{MOUNT} && shift && exec "$@"', mount, self.directory] if mount else []
        variables = ["env", f"SHARDWELL_SOCKET_DIR={variable}"]
        apart = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        return self.network.start(name, *mounting, *variables, *apart, *user, *command, **options)

    def node(self, name, *flags, **options):
        flags = ["--masters", MASTER, "--memory", "64m", "--listen", "OWN_ADDRESS:0", "--name", name, *flags]
        process = self.start(name, PROGRAM, "node", *flags, **options)
        wait_for(lambda: name in ask(self.observer, "[n['name'] for n in store.status()['nodes']]"), name)
        return process

    def client(self, name, settings=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.start(
            name, sys.executable, "-c", CLIENT, MASTER, json.dumps(settings or {}), **pipes, **options
        )

    def doctor(self, name, *flags, **options):
        command = [PROGRAM, "doctor", "--json", "--masters", MASTER, *flags]
        findings = json.load(self.start(name, *command, stdout=subprocess.PIPE, **options).stdout)
        return {
            finding["check"].split()[-1]: "{state}: {detail}. {remedy}".format(**finding)
            for finding in findings
            if finding["check"].startswith("shared memory")
        }

    def sockets(self):
        return set(self.directory.glob("*shardwell-*"))


def ask(client, call):
    print(call, file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


def pid_inside(container):
    return int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())


@pytest.fixture
def machine(network, token, tmp_path):
    return Machine(network, tmp_path)


def test_a_client_maps_the_nodes_in_its_directory_and_prefers_them(machine):
    machine.node("far", mount=None)
    machine.node("near", "--any-user", mount=None, variable=f" {machine.directory} ")
    client = machine.client("client", mount="ro", user=OTHER_USER)
    assert ask(client, "[path_to('near'), path_to('far')]") == ["shm", "tcp"]
    assert ask(client, "[store.put(key, b'x') and holder(key) for key in 'abcdefgh']") == ["near"] * 8
    received = ask(client, "store.traffic().tcp_read")
    assert ask(client, "all(store.put(key, b'x', replicas=2) and store.get(key) for key in 'ijklmnop')")
    assert ask(client, "store.traffic().tcp_read") == received
    assert ask(machine.client("off", variable=" Off "), "path_to('near')") == "tcp"


def test_another_user_needs_the_nodes_consent_and_the_doctor_says_why_it_gets_tcp(machine):
    machine.node("private")
    machine.node("shared", "--any-user")
    machine.node("apart", mount="ro")
    paths = "[path_to(node) for node in ('private', 'shared', 'apart')]"
    assert ask(machine.client("other", user=OTHER_USER), paths) == ["tcp", "shm", "tcp"]
    assert ask(machine.client("renamed", user=RENAMED_USER), paths) == ["shm", "shm", "tcp"]

    found = machine.doctor("d1", user=OTHER_USER)
    assert found["shared"].startswith("ok: mapped")
    assert all(word in found["private"] for word in ("warning", "over TCP", "this user", "--any-user"))
    assert 'its socket is not in "/run/shardwell"' in found["apart"]
    assert 'cannot open "/absent"' in machine.doctor("d2", variable="/absent")["shared"]
    assert "the transport is not auto" in machine.doctor("d3", "--transport", "tcp")["shared"]


def test_a_client_that_lends_memory_offers_it_if_it_may_write_to_the_directory(machine):
    def lender(name, mount):
        process = machine.client(name, {"memory": "8m", "name": name, "listen": "OWN_ADDRESS:0"}, mount=mount)
        assert ask(process, f"path_to({name!r})") == "shm"
        return process

    writer, reader = lender("writer", "rw"), lender("reader", "ro")
    assert ask(reader, "path_to('writer')") == "shm"
    assert ask(machine.client("client"), "[path_to('writer'), path_to('reader')]") == ["shm", "tcp"]
    ask(writer, "store.close()")
    assert not machine.sockets()


def test_nodes_remove_their_own_sockets_and_stale_ones_and_nothing_else(machine):
    with socket.socket(socket.AF_UNIX) as foreign:
        directory = os.open(machine.directory, os.O_PATH)
        foreign.bind(f"/proc/self/fd/{directory}/foreign")
        os.close(directory)
    (machine.directory / f"shardwell-{0:016}").touch()
    machine.node("stays")
    kept = set(machine.directory.iterdir())
    killed = machine.node("killed")
    [stale] = machine.sockets() - kept
    os.kill(pid_inside(killed), signal.SIGKILL)
    killed.wait()
    stopped = machine.node("stopped")
    assert not stale.exists() and len(machine.sockets() - kept) == 1
    os.kill(pid_inside(stopped), signal.SIGTERM)
    assert stopped.wait() == 0 and set(machine.directory.iterdir()) == kept and len(kept) == 3
    assert ask(machine.client("client"), "path_to('stays')") == "shm"


def test_a_node_whose_socket_was_deleted_is_still_reached(machine):
    machine.node("node")
    client = machine.client("client")
    ask(client, "store.exists('key')")
    machine.sockets().pop().unlink()
    assert ask(client, "path_to('node')") == "tcp"


def test_a_paused_writers_room_is_kept_and_a_dead_ones_comes_back(machine):
    node = machine.node("node", "--any-user")
    writer = machine.client("writer", mount="ro", user=OTHER_USER)
    assert ask(writer, "path_to('node')") == "shm"
    descriptors = subprocess.run(["ls", "-l", f"/proc/{pid_inside(node)}/fd"], stdout=subprocess.PIPE)
    assert b"pidfd" in descriptors.stdout
    ask(writer, f"globals().update(staged=store.stage(dict(theirs={24 * MiB})))")
    os.kill(pid_inside(writer), signal.SIGSTOP)
    # This outlasts the writer's session, after which only its mapping holds the room.
    assert not ask(machine.observer, f"fits({48 * MiB}, timeout=13)")
    os.kill(pid_inside(writer), signal.SIGKILL)
    assert ask(machine.observer, f"fits({48 * MiB})")
