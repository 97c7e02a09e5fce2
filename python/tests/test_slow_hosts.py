"""Slow name servers and disks delay a failover, and do not prevent it. `benchmarks/failover.py` times it."""

import re

import pytest

from cluster import run
from slow_cluster import SlowCluster


@pytest.mark.parametrize("delay", [{"lookup_ms": 5000}, {"sync_ms": 1000}], ids=["lookups", "syncs"])
def test_a_killed_leader_is_replaced(tmp_path, delay):
    with SlowCluster(tmp_path, **delay) as cluster:
        cluster.start()
        leader = cluster.leader()
        cluster.kill(leader)
        cluster.wait_for_a_write()
        assert cluster.leader() != leader
        doctor = run("doctor", "--masters", cluster.masters, env=cluster.environment).stdout
        assert re.search(r"node node\.test:\d+\W+connected", doctor), doctor
