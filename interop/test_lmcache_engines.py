"""Whole vLLM engines, each with an `lmcache server` of its own, which share KV through ShardwellAdapter."""

import json
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

from cluster import Cluster, free_addresses, freeze, wait_for
from vllm_engine import CACHED, CHUNK, make_model, prompt


class Server:
    def __init__(self, cluster, name):
        (self.host, self.port), (_, http_port) = (address.split(":") for address in free_addresses(2))
        adapter = {"type": "plugin", "module_path": "shardwell.lmcache", "class_name": "ShardwellAdapter"}
        adapter["adapter_params"] = {"masters": cluster.masters, "timeout": 4}
        command = [Path(sys.executable).with_name("lmcache"), "server", "--l2-adapter", json.dumps(adapter)]
        command += ["--host", self.host, "--port", self.port, "--http-port", http_port, "--disable-metrics"]
        command += ["--chunk-size", str(CHUNK), "--supported-transfer-mode", "auto"]
        command += ["--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        self.process, self._url = cluster.spawn(name, command), f"http://{self.host}:{http_port}"

    def connector(self, role):
        wait_for(self._answers, "LMCache's server answers", 300)
        settings = {"lmcache.mp.host": f"tcp://{self.host}", "lmcache.mp.port": int(self.port)}
        names = {"kv_connector": "LMCacheMPConnector", "kv_connector_module_path": "lmcache_connector"}
        return names | {"kv_role": role, "kv_connector_extra_config": settings}

    def count(self, name):
        with urllib.request.urlopen(f"{self._url}/status") as answer:
            return json.load(answer)["storage_manager"]["l2_adapters"][0].get(name, 0)

    def _answers(self):
        assert self.process.poll() is None, "LMCache's server has ended"
        try:
            return self.count("engines")
        except OSError:
            return False


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, masters=3) as cluster:
        cluster.start_node("node", "8MiB")
        yield cluster


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engine_answers_from_the_kv_of_another_through_evictions_and_outages(
    cluster, folder, start, ranks
):
    model, servers = make_model(folder), [Server(cluster, name) for name in ("first", "second")]
    writer, reader = (
        start(model, kv_transfer_config=server.connector(role), tensor_parallel_size=ranks)
        for server, role in zip(servers, ["kv_both", "kv_consumer"], strict=True)
    )

    def saved():
        tokens, before = prompt(), set(cluster.observer.list())
        assert writer.ask(tokens) == 0
        wait_for(lambda: len(set(cluster.observer.list()) - before) == ranks * CACHED // CHUNK, "it is saved")
        return tokens

    tokens = saved()
    assert [reader.ask(tokens[:150] + prompt(150)), reader.ask(tokens), reader.ask(prompt())] == [
        128,
        CACHED,
        0,
    ]
    assert servers[1].count("loaded_bytes") == servers[0].count("saved_bytes") > 0

    # Each prompt takes 1 MiB.
    oldest, *_, newest = (saved() for _ in range(12))
    assert reader.ask(oldest) < reader.ask(newest) == CACHED

    def shares():
        writer.ask(tokens := prompt())
        return reader.ask(tokens) == CACHED

    cluster.start_node("roomy", "256MiB")
    cluster.observer.remove_prefix("")
    tokens = saved()
    cluster.kill(cluster.leader())
    wait_for(shares, "both servers have found the new leader", 180)
    assert reader.ask(tokens) == CACHED

    tokens, masters = saved(), [cluster.processes[name] for name in cluster.addresses]
    for master in (masters := [master for master in masters if master.poll() is None]):
        freeze(master)
    assert reader.ask(tokens) == 0 and servers[1].count("failed_lookups")
    for master in masters:
        master.send_signal(signal.SIGCONT)
