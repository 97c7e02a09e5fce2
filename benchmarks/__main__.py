"""Runs one benchmark with its own options, or else all quick ones that need no GPU, model or trace."""

import argparse
import os
import subprocess
import sys

PLAIN = ["stores", "clients", "bulk", "master", "growth", "nodes", "startup", "failover", "reshard", "direct"]
PLAIN += ["weight_sync", "cpu"]
OTHERS = ["crowd", "many_keys", "disk_tier", "hit_ratio", "sizing", "paged_kv", "first_token"]
OTHERS += ["weight_update", "relays", "routing", "warm_restart", "sparsity", "containers"]
OTHERS += ["prefetch", "fp8_kv", "hot_key", "round_trips"]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("name", nargs="?", choices=PLAIN + OTHERS)
parser.add_argument("options", nargs=argparse.REMAINDER)
chosen = parser.parse_args()
os.environ.setdefault("SHARDWELL_LOG", "warn")
failed = []
for name in [chosen.name] if chosen.name else PLAIN:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-u", "-m", f"benchmarks.{name}", *chosen.options]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
