"""Shows that the simulator can fail: plants bugs, and looks for a seed that catches each.

The bugs go into a copy of the tree under target/, so no switch for them exists in the real code. Arguments
choose bugs by the start of their names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SEEDS = 1000


class Edit(NamedTuple):
    """`PLANTED` in the new text is true in the runs of that bug."""

    file: str
    old: str
    new: str


REPLICAS = "store/src/catalog/replicas.rs"
PROPOSER = "actors/src/master/proposer.rs"
PULL = "actors/src/client/weights/pull"
WAIT_FOR_SYNC = "self.replica.durable().await"
BUGS = {
    "skip read validation": [
        Edit(
            "transport/src/segment.rs", "self.slot(id).is_some_and(", "PLANTED || self.slot(id).is_some_and("
        ),
    ],
    "weights: trust memory that was published in place": [
        Edit(f"{PULL}/in_place.rs", "published != now)", "published != now && !PLANTED)"),
    ],
    "weights: trust a target to hold its last step": [
        Edit(f"{PULL}/refresh.rs", "if digest != now", "if (digest != now && !PLANTED)"),
    ],
    "weights: take one shard's relayed copy for another's": [
        Edit(
            f"{PULL}/relay.rs",
            ".update(shard.key.as_bytes())",
            ".update(if PLANTED { &[] } else { shard.key.as_bytes() })",
        ),
    ],
    "weights: keep no bases": [
        Edit(
            "store/src/models/mod.rs",
            "move |id| !bases.contains(id)",
            "move |id| PLANTED || !bases.contains(id)",
        ),
    ],
    "serve reads from a deposed leader": [
        Edit("raft/src/replica.rs", "} else if !alone {", "} else if !alone && !PLANTED {"),
    ],
    "serve reads from an early answer that was not confirmed": [
        Edit(
            "actors/src/client/read/batch.rs", "if receipts.is_empty()", "if PLANTED || receipts.is_empty()"
        ),
    ],
    "reuse an abandoned extent early": [
        Edit(
            "store/src/ledger.rs", "if self.mapped.contains_key(", "if !PLANTED && self.mapped.contains_key("
        ),
    ],
    "drop request dedup": [
        Edit(
            "store/src/catalog/apply.rs",
            "match session.get(&request.slot) {",
            "match session.get(&request.slot).filter(|_| !PLANTED) {",
        ),
    ],
    "unconditional repair": [
        Edit(
            REPLICAS,
            "part.extents.contains(&copy.source)",
            "PLANTED && copy.purpose == Purpose::Restore || part.extents.contains(&copy.source)",
        ),
        Edit(
            REPLICAS,
            "positions.get(&(copy.source.node, copy.source.id))",
            "positions.get(&(copy.source.node, copy.source.id)).or(PLANTED.then_some(&0))",
        ),
        Edit(REPLICAS, "if needless ||", "if needless && !PLANTED ||"),
    ],
    "trust the disk": [
        Edit("transport/src/disk/transfer.rs", "|own| own ==", "|own| PLANTED || own =="),
    ],
    "ignore quotas": [
        Edit("store/src/catalog/quotas.rs", "Some(quota) if growth >", "Some(quota) if !PLANTED && growth >"),
    ],
    "name a KV chunk without the chunks before it": [
        Edit(
            "actors/src/client/kv/cache.rs",
            "hash = blake3::keyed_hash(hash.as_bytes(),",
            "if PLANTED { hash = root.finalize() } hash = blake3::keyed_hash(hash.as_bytes(),",
        ),
    ],
    "give a KV restore's second try a new deadline": [
        Edit(
            "actors/src/client/kv/load.rs",
            "let prefix = open(call,",
            "let mut call = call; if PLANTED { call.deadline += call.timeout } let prefix = open(call,",
        ),
    ],
    "say that an interrupted blocking call changed nothing": [
        Edit(
            "actors/src/client/blocking.rs",
            "ended.unwrap_or(Err(Error::Interrupted))",
            "ended"
            ".unwrap_or(Err(if PLANTED { Error::Unavailable(String::new()) } else { Error::Interrupted }))",
        ),
    ],
    "raise the cluster version without asking every master": [
        Edit(
            "raft/src/upgrade.rs",
            "|master| master.id != self.id()",
            "|master| !PLANTED && master.id != self.id()",
        ),
    ],
    "events: skip what the history has lost": [
        Edit(
            "store/src/catalog/events.rs",
            "resets: known.is_none()",
            "resets: known.is_none() && !PLANTED",
        ),
    ],
    "warm restart: forget the writers of the last process": [
        Edit(
            "actors/src/node/predecessors.rs",
            "let mut inherited = find()?;",
            "let mut inherited = if PLANTED { BTreeSet::new() } else { find()? };",
        ),
    ],
    "rejoin: bring back what was removed": [
        Edit(
            "store/src/catalog/apply.rs",
            "(Some(_), _) if removal.spare => Outcome::Leased,",
            "(Some(entry), None) if PLANTED && entry.extents().all(|at| self.is_absent_memory(at.node))"
            " => Outcome::Done, (Some(_), _) if removal.spare => Outcome::Leased,",
        ),
    ],
    "direct: go on after a release": [
        Edit(
            "transport/src/direct/exposure.rs",
            "self.released.cancel();",
            "if !PLANTED { self.released.cancel(); }",
        ),
        Edit("transport/src/direct/exposure.rs", "uses.wait().await;", "if !PLANTED { uses.wait().await; }"),
    ],
    "direct: let a late write land": [
        Edit(
            "transport/src/direct/clock.rs",
            "Duration::from_micros(until)",
            "Duration::from_micros(if PLANTED { u64::MAX } else { until })",
        ),
    ],
}
# A disk's floor waits too. Each answer that could follow from an unsynced floor waits again, so skipping that
# wait shows nowhere.
for reason in ["Identity", "VersionId", "Frees", "Verdicts", "Expiry", "Events"]:
    skip = f"if PLANTED && matches!(reason, SyncReason::{reason}) {{ return Ok(()); }} "
    BUGS[f"answer before the sync: {reason}"] = [Edit(PROPOSER, WAIT_FOR_SYNC, skip + WAIT_FOR_SYNC)]


def plant(tree: Path) -> None:
    for number, edits in enumerate(BUGS.values()):
        for file, old, new in edits:
            source = (tree / file).read_text()
            if source.count(old) != 1:
                sys.exit(f"{file} no longer has exactly one {old!r}")
            switch = f'std::env::var_os("PLANTED_BUG_{number}").is_some()'
            (tree / file).write_text(source.replace(old, new.replace("PLANTED", switch)))


def main() -> None:
    tree, target = ROOT / "target/planted/tree", ROOT / "target/planted/target"
    shutil.rmtree(tree, ignore_errors=True)
    # Leaving out the hidden folders includes .cargo, whose flags already apply from above.
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns("target", ".*", "*.so"))
    plant(tree)
    build = ["cargo", "build", "--release", "--package", "shardwell-sim-tests", "--target-dir", str(target)]
    subprocess.run(build, cwd=tree, check=True)

    def simulate(*arguments: str, bug: int | None) -> list[str]:
        """The lines that report failures."""
        environment = os.environ | ({} if bug is None else {f"PLANTED_BUG_{bug}": "1"})
        command = [str(target / "release/shardwell-sim-tests"), *arguments]
        output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
        return [line for line in output.splitlines() if " failed: " in line]

    caught = 0
    chosen = [
        (number, name) for number, name in enumerate(BUGS) if name.startswith(tuple(sys.argv[1:]) or "")
    ]
    for number, name in chosen:
        script = ["--power-cut"] if "before the sync" in name else ["--direct"] * name.startswith("direct")
        failures = simulate("1", "--count", str(SEEDS), "--fail-fast", *script, bug=number)
        # A cluster that hangs may have another cause; only a wrong answer shows this bug.
        failures = [failure for failure in failures if "no convergence" not in failure]
        # It counts only if the same seed passes without the bug.
        if failures and not simulate(failures[0].split()[1], *script, bug=None):
            caught += 1
            print(f"caught: {name}: {failures[0]}", flush=True)
        else:
            print(f"NOT CAUGHT: {name}", *failures, flush=True)
    sys.exit(caught != len(chosen))


if __name__ == "__main__":
    main()
