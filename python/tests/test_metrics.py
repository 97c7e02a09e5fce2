"""What a master reports of known workloads, and what the dashboard and alerts ask of it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import shardwell
from cluster import wait_for
from wire import fetch, samples, scrape

KiB, MiB = 1 << 10, 1 << 20
MONITORING = Path(__file__).parents[2] / "deploy/monitoring"


def counts(*addresses):
    """The counters that are not zero, summed over masters."""
    totals = {}
    for name, value in (item for address in addresses for item in scrape(address).items()):
        if value and name[0].endswith(("_total", "_count")) and not name[0].startswith("master_"):
            totals[name] = totals.get(name, 0) + value
    return totals


def test_counters_match_a_known_workload_exactly(make_cluster):
    cluster = make_cluster(masters=3, nodes=['a "quoted"\n\\name'], memory="4MiB")
    with (
        shardwell.connect(cluster.masters) as near,
        shardwell.connect(cluster.masters, transport="tcp") as far,
    ):
        near.batch_put(["a", "b", "c"], [bytes(KiB)] * 3)
        far.put_tensor("w", shardwell.Shard(np.zeros(64, "int8"), shardwell.tp(0, 2, dim=0)))
        near.batch_get(["a", "b", "absent"])
        assert far.get("c", 0, 100) and far.batch_exists(["a", "w", "x", "y"]) == [True, False, False, False]
        with pytest.raises(shardwell.NoSpaceError):
            near.put("huge", bytes(5 * MiB))
        with pytest.raises(shardwell.InvalidArgumentError):
            near.put("", b"x")
        far.remove("b")

        own = near.statistics()
        assert (own.hits, own.misses, own.stored) == ({"dram": 2, "gpu": 0, "disk": 0}, 1, 3)
        assert (own.refusals["no_space"], own.latency["write"].calls, own.traffic.shm_read) == (1, 3, 2 * KiB)
        wait_for(lambda: counts(*cluster.http.values()).get(("read_hits_total", "dram")) == 3, "they report")
        assert near.get("a")
    assert counts(*cluster.http.values()) == {
        ("read_hits_total", "dram"): 4,
        ("read_misses_total",): 1,
        ("exists_total", "found"): 1,
        ("exists_total", "absent"): 3,
        ("objects_stored_total",): 4,
        ("write_refusals_total", "no_space"): 1,
        ("write_refusals_total", "invalid"): 1,
        ("transferred_bytes_total", "shm", "write"): 3 * KiB,
        ("transferred_bytes_total", "shm", "read"): 3 * KiB,
        ("transferred_bytes_total", "tcp", "write"): 64,
        ("transferred_bytes_total", "tcp", "read"): 100,
        ("call_duration_seconds_count", "write"): 4,
        ("call_duration_seconds_count", "read"): 3,
        ("call_duration_seconds_count", "exists"): 1,
        ("call_duration_seconds_count", "remove"): 1,
    }
    leader, node = cluster.http[cluster.leader()], ('a "quoted"\n\\name', "dram")
    wait_for(lambda: scrape(leader)["node_used_bytes", *node] == 2 * KiB + 64, "the removal is reported")
    expected = {
        ("node_capacity_bytes", *node): 4 * MiB,
        ("nodes", "serving"): 1,
        ("namespace_keys", "default"): 3,
        ("sessions",): 1,
        ("raft_voters",): 3,
        ("repair_backlog_keys",): 0,
    }
    assert expected.items() <= scrape(leader).items()
    assert sorted(scrape(http)["raft_is_leader",] for http in cluster.http.values()) == [0, 0, 1]


def test_evictions_disk_hits_and_the_repair_backlog_are_exact(make_cluster, tmp_path):
    cluster = make_cluster(nodes="ab", memory="1MiB", master_flags=["--node-ttl", "2s"])
    http, keys = cluster.http[cluster.masters], [str(number) for number in range(40)]
    cluster.observer.batch_put(["x", "y"], [b"value"] * 2, replicas=2, pin="hard")
    cluster.kill("b")
    wait_for(lambda: scrape(http)["repair_backlog_keys",] == 2, "two keys lack a replica")
    for key in keys:
        cluster.observer.put(key, bytes(100 * KiB))
    assert scrape(http)["evictions_total", "space", "dropped"] == 42 - len(cluster.observer.list()) >= 30

    cluster.start_node("c", "1MiB", "--disk", tmp_path / "disk")
    with shardwell.connect(cluster.masters, namespace="tiers") as store:
        for key in keys:
            store.put(key, bytes(100 * KiB), prefer="c")
        on_disk = [key for key in keys if store.stat(key).parts[0].tiers == ["disk"]]
        assert scrape(http)["evictions_total", "space", "other_tier"] == len(on_disk) >= 30
        assert store.get(on_disk[0]) == store.get(on_disk[0])
    assert [scrape(http)["read_hits_total", tier] for tier in ("disk", "dram")] == [1, 1]


def queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    return [item["expr"] for item in group["rules"] + [t for panel in panels for t in panel["targets"]]]


def test_a_leader_without_a_quorum_reports_that_nobody_leads(make_cluster):
    cluster = make_cluster(masters=3, nodes="")
    leader = cluster.leader()

    def reports(value):
        figures = scrape(cluster.http[leader])
        return figures.get(("raft_is_leader",)) == figures.get(("raft_knows_leader",)) == value

    wait_for(lambda: reports(1), "it leads")
    for address in set(cluster.addresses) - {leader}:
        cluster.kill(address)
    wait_for(lambda: reports(0), "it says that it has no quorum")


def test_the_dashboard_and_alerts_ask_only_for_what_exists(shared_cluster):
    labels = {}
    shared_cluster.observer.put("key", b"value")
    http = shared_cluster.http[shared_cluster.masters]

    def predicts():
        shared_cluster.observer.batch_exists(map(str, range(1000)))
        return ("predicted_hit_ratio", "default", "2") in scrape(http)

    wait_for(predicts, "it has seen enough lookups")
    for sample in samples(http):
        labels.setdefault(sample.name, set()).update(sample.labels.items())
    shared_cluster.observer.remove("key")
    for query in queries():
        used = re.findall(r"\b(?:shardwell|master)_\w+", query)
        assert used and set(used) <= labels.keys(), query
        pairs = set().union(*(labels[name] for name in used))
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(grouped) <= {"job", *dict(pairs)}, query
        for label, values in re.findall(r'(\w+)=~?"([^"$]*)"', query):
            assert {(label, value) for value in values.split("|")} <= pairs, query
    documented = re.findall(r"`(\w+)`", (MONITORING.parents[1] / "docs/monitoring.md").read_text())
    names = {re.sub(r"^shardwell_|(?<=seconds)_.*", "", name) for name in labels}
    assert names <= set(documented)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_prometheus_accepts_the_metrics_the_alerts_and_the_queries(shared_cluster, tmp_path):
    lines = fetch(shared_cluster.http[shared_cluster.masters], "/metrics")[1].splitlines(keepends=True)
    # Mooncake's names break Prometheus's conventions.
    ours = "".join(line for line in lines if "master_key_count" not in line and "master_total" not in line)
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)
    rules = [{"record": "query", "expr": query.replace("$__rate_interval", "1m")} for query in queries()]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    command = [
        "promtool",
        "check",
        "rules",
        "--lint=none",
        MONITORING / "alerts.yaml",
        tmp_path / "rules.yaml",
    ]
    subprocess.run(command, check=True)
