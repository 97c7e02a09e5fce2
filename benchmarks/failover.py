"""How long a client's steady puts stall when the leader of 3 masters is killed or frozen, how soon repair
restores a dead node's replicas, and whether every key outlives a minute without any master."""

import signal
import statistics
import sys
import tempfile
import time

from cluster import Cluster, holders, wait_for
from shardwell import Store

ROUNDS = 7


def longest_put(store: Store, keys: list[str], seconds: float) -> float:
    longest, end = 0.0, time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        keys.append(f"key/{len(keys)}")
        store.put(keys[-1], keys[-1].encode(), replicas=2)
        longest = max(longest, time.monotonic() - start)
    return longest


def main() -> None:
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
