use std::process::Command;

/// The simulator's output, which must be that of a pass.
fn simulate(arguments: &[&str]) -> String {
    // Its clock is its own, so it can give way to tests that run in real time.
    let mut simulator = Command::new("nice");
    simulator.arg(env!("CARGO_BIN_EXE_shardwell-sim-tests"));
    let output = simulator.args(arguments).env_remove("SHARDWELL_LOG").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

fn trace(output: &str) -> &str {
    output.split_once("trace ").expect("a pass prints its trace").1
}

#[test]
fn a_partition_and_a_leader_crash_lose_nothing_and_replay_exactly() {
    let [first, again, other] = ["1", "1", "2"].map(|seed| simulate(&[seed, "--failover"]));
    assert!(first.contains("Partition CrashLeader") && !first.contains(" 0 hits"), "{first}");
    assert_eq!(first, again);
    assert_ne!(trace(&first), trace(&other));
}

/// The simulator fails a run whose writes stall for longer than its case allows.
#[test]
fn a_killed_leader_is_replaced_in_time_whatever_is_slow() {
    for slow in ["nothing", "lookups", "name-server", "syncs", "some-syncs", "stalled-syncs", "network"] {
        let output = simulate(&["2", "--slow", slow]);
        assert!(output.contains("3 masters") && output.contains("ms of stall"), "{output}");
        assert!(
            slow != "lookups" || output == simulate(&["2", "--slow", slow]),
            "slow lookups do not replay"
        );
    }
}

#[test]
fn random_faults_replay_exactly() {
    for seed in ["101", "102", "103"] {
        assert_eq!(simulate(&[seed]), simulate(&[seed]));
    }
}

#[test]
fn the_power_is_cut_during_each_kind_of_wait_for_a_sync() {
    let output = simulate(&["1", "--count", "6", "--power-cut"]);
    let cuts: Vec<_> =
        output.split("PowerCut(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)).collect();
    for reason in ["identity", "version id", "frees", "verdicts", "expiry", "floor", "events"] {
        assert!(
            cuts.iter().any(|waiting| waiting.contains(reason)),
            "no cut met a wait for {reason}: {cuts:?}"
        );
    }
}

#[test]
fn fifty_seeds_of_random_faults_pass() {
    let output = simulate(&["201", "--count", "50"]);
    assert!(output.ends_with("seeds: 50 passed, 0 failed\n"));
    let seeds_with = |what: &str| {
        output.matches(&format!(" {what}")).count() - output.matches(&format!(" 0 {what}")).count()
    };
    for (what, fewest) in [
        ("steps pulled", 11),
        ("pulls of deltas", 3),
        ("pulls in place", 3),
        ("stale pulls", 2),
        ("relayed copies", 5),
        ("cached replicas", 5),
        ("demoted", 10),
        ("promoted", 10),
        ("returned", 1),
        ("near quota", 5),
        ("tokens restored", 10),
        ("blocking calls", 8),
        ("interrupted", 3),
        ("upgraded", 1),
        ("planned stops", 3),
        ("changes torn off", 3),
        ("subscribers resumed", 2),
        ("lists again", 3),
        ("moves heard", 8),
        ("warm restarts", 5),
        ("rejoins", 2),
    ] {
        assert!(seeds_with(what) >= fewest, "only {} seeds have any {what}", seeds_with(what));
    }
}

#[test]
fn direct_transfers_survive_releases_and_faults_and_replay_exactly() {
    let output = simulate(&["1", "--count", "10", "--direct"]);
    assert!(output.ends_with("seeds: 10 passed, 0 failed\n"));
    for what in
        ["releases under a write", "stale in flight", "stale from the start", "local releases", "restarts"]
    {
        assert!(output.matches(what).count() >= 5, "few seeds have any {what}: {output}");
    }
    assert_eq!(simulate(&["1", "--direct"]), simulate(&["1", "--direct"]));
}
