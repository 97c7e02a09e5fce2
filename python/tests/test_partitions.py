"""Hosts with addresses of their own, in network namespaces, and links between them that really go silent."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

from cluster import PROGRAM, wait_for

HOSTS = ["m0", "m1", "m2", "n0", "n1", "n2", "client"]
MASTERS = ",".join(f"{host}:7000" for host in HOSTS[:3])

# For each number that it is given, it writes that many more keys, reads them all, and prints the status.
CLIENT = """
import json, sys, shardwell
store, keys = shardwell.connect(sys.argv[1]), []
for line in sys.stdin:
    for key in [f"key/{len(keys) + i}" for i in range(int(line))]:
        assert store.put(key, key.encode() * 5000, replicas=2)
        keys.append(key)
    assert store.batch_get(keys) == [key.encode() * 5000 for key in keys]
    assert store.traffic().shm_read == 0
    copies = min((len(stat.parts[0].replicas) for stat in store.batch_stat(keys)), default=2)
    print(json.dumps(store.status() | {"copies": copies}), flush=True)
"""


class Network:
    """One namespace for each host, joined by a bridge in another. Nothing leads out of it."""

    def __init__(self, stack, hosts_file):
        self.stack, self.hosts_file, self.addresses = stack, hosts_file, {}
        self.numbers = itertools.count(1)
        for name in ["switch", *HOSTS]:
            subprocess.run(["ip", "netns", "add", self.namespace(name)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", self.namespace(name)])
        self.ip("switch", "link add name hub up type bridge")
        for host in HOSTS:
            self.ip(
                "switch",
                f"link add to-{host} up master hub type veth peer name eth0 netns {self.namespace(host)}",
            )
            self.renumber(host)
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")

    def renumber(self, host):
        self.addresses[host] = f"10.99.0.{next(self.numbers)}"
        self.ip(host, "address flush dev eth0")
        self.ip(host, f"address add {self.addresses[host]}/24 dev eth0")
        self.hosts_file.write_text("".join(f"{address} {name}\n" for name, address in self.addresses.items()))

    def namespace(self, host):
        return f"shardwell-{os.getpid()}-{host}"

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.namespace(host), *command.split()], check=True)

    def start(self, host, *command, **options):
        named = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.hosts_file, *command]
        process = subprocess.Popen(["ip", "netns", "exec", self.namespace(host), *named], **options)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    @contextlib.contextmanager
    def cut_off(self, *hosts):
        """Their links stay up, so nothing tells them or their peers. They come back with new addresses."""
        for host in hosts:
            self.ip("switch", f"link set to-{host} nomaster")
        yield
        for host in hosts:
            self.renumber(host)
            self.ip("switch", f"link set to-{host} master hub")


@pytest.fixture
def network(tmp_path):
    if (
        not shutil.which("ip")
        or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        yield Network(stack, tmp_path / "hosts")


def test_no_call_fails_while_a_leader_and_then_one_node_after_another_are_cut_off(
    network, token, monkeypatch, tmp_path
):
    monkeypatch.setenv("SHARDWELL_TLS", "1")
    for host in HOSTS[:6]:
        flags = ["node", "--masters", MASTERS, "--memory", "64m"]
        if host.startswith("m"):
            flags = ["master", "--peers", MASTERS, "--data-dir", tmp_path / host, "--node-ttl", "4s"]
        network.start(host, PROGRAM, *flags, "--listen", "0.0.0.0:7000", "--advertise", host)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    client = network.start("client", sys.executable, "-c", CLIENT, MASTERS, **pipes)

    def work(new_keys=0):
        print(new_keys, file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    def settled(nodes):
        status = work()
        return status["copies"] == 2 and [node["state"] for node in status["nodes"]] == ["serving"] * nodes

    wait_for(lambda: settled(3), "the nodes join")
    for node in ("n0", "n1"):
        leader = work(50)["leader"]
        with network.cut_off(leader.split(":")[0], node):
            assert work(50)["leader"] != leader
            wait_for(lambda: settled(2), "the node expires and its keys are repaired")
        wait_for(lambda: settled(3), "the node joins again")
    assert work(50)["objects"] == 250


def test_insecure_lets_a_cluster_without_a_token_listen_beyond_loopback(network, monkeypatch, tmp_path):
    network.start("m0", PROGRAM, "master", "--listen", "m0:7000", "--data-dir", tmp_path / "m0", "--insecure")
    monkeypatch.setenv("SHARDWELL_INSECURE", "1")
    script = (
        "import shardwell; assert shardwell.connect('m0:7000', memory='1m', listen='n0:0').put('k', b'v')"
    )
    assert network.start("n0", sys.executable, "-c", script).wait() == 0
