"""How long a client's steady puts stall when the leader of 3 masters is killed or frozen, also with slow name
lookups or syncs; how soon repair restores a dead node's replicas; and whether every key outlives a minute
without any master."""

import signal
import statistics
import sys
import tempfile
import time

from cluster import Cluster, holders, wait_for
from shardwell import Store
from slow_cluster import SlowCluster

ROUNDS = 7
# Milliseconds for each name lookup, and for each sync. glibc waits 5 s for a name server that is silent.
DELAYS = [(0, 0), (1000, 0), (5000, 0), (0, 1000)]


def longest_put(store: Store, keys: list[str], seconds: float) -> float:
    longest, end = 0.0, time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        keys.append(f"key/{len(keys)}")
        store.put(keys[-1], keys[-1].encode(), replicas=2)
        longest = max(longest, time.monotonic() - start)
    return longest


def fail_over_slowly(lookup_ms: int, sync_ms: int) -> None:
    with tempfile.TemporaryDirectory() as folder, SlowCluster(folder, lookup_ms, sync_ms) as cluster:
        cluster.start()
        stalls = []
        for _ in range(ROUNDS):
            leader, killed = cluster.leader(), time.monotonic()
            cluster.kill(leader)
            cluster.wait_for_a_write()
            stalls.append(time.monotonic() - killed)
            cluster.start_master(leader)
            # It looks up its own name and then the others', and syncs several times, before it has caught up.
            time.sleep(2 + (2 * lookup_ms + 6 * sync_ms) / 1000)
        print(
            f"named leader killed, lookups {lookup_ms} ms, syncs {sync_ms} ms: "
            f"next put after median {statistics.median(stalls):.2f} s, longest {max(stalls):.2f} s"
        )


def main() -> None:
    for delays in DELAYS:
        fail_over_slowly(*delays)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, masters=3) as cluster:
        for name in "abc":
            cluster.start_node(name)
        store = cluster.connect()
        keys: list[str] = []
        for name, fault in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            stalls = []
            for _ in range(ROUNDS):
                longest_put(store, keys, 1)
                leader = cluster.leader()
                cluster.processes[leader].send_signal(fault)
                stalls.append(longest_put(store, keys, 1))
                cluster.kill(leader)
                cluster.start_master(leader)
            print(
                f"leader {name}: stall median {statistics.median(stalls):.2f} s, longest {max(stalls):.2f} s"
            )

        first = next(key for key in sorted(keys) if "a" in holders(store, key))
        cluster.kill("a")
        killed = time.monotonic()
        wait_for(lambda: holders(store, first) == ["b", "c"], "repair begins")
        print(f"node killed: first replica restored after {time.monotonic() - killed:.1f} s")

        for address in cluster.addresses:
            cluster.kill(address)
        time.sleep(60)
        for address in cluster.addresses:
            cluster.start_master(address)
        intact = sum(value == key.encode() for key, value in zip(keys, store.batch_get(keys), strict=True))
        print(f"all masters killed for a minute: {intact} of {len(keys)} keys read back")
        sys.exit(intact != len(keys))


if __name__ == "__main__":
    main()
