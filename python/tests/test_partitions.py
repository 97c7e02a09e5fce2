"""Links between hosts that really go silent."""

import json
import subprocess
import sys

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


def test_no_call_fails_while_a_leader_and_then_one_node_after_another_are_cut_off(
    network, token, monkeypatch, tmp_path
):
    monkeypatch.setenv("SHARDWELL_TLS", "1")
    network.add(*HOSTS)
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
    network.add("m0", "n0")
    network.start("m0", PROGRAM, "master", "--listen", "m0:7000", "--data-dir", tmp_path / "m0", "--insecure")
    monkeypatch.setenv("SHARDWELL_INSECURE", "1")
    script = (
        "import shardwell; assert shardwell.connect('m0:7000', memory='1m', listen='n0:0').put('k', b'v')"
    )
    assert network.start("n0", sys.executable, "-c", script).wait() == 0
