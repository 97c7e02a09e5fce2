//! Runs Shardwell's real masters, nodes and clients under turmoil. One seed picks the cluster, the workload
//! and the faults, and always gives the same run.

mod blocking;
mod checks;
mod determinism;
mod direct;
mod failure;
mod faults;
mod history;
mod kv;
mod network;
mod plan;
mod power;
mod sharing;
mod slowness;
mod subscriber;
mod training;
mod volume;
mod watcher;
mod workload;
mod world;

use std::{
    process::{Command, ExitCode},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use clap::{Parser, ValueEnum};

use self::{
    failure::Failure,
    plan::{Plan, Script, Slow},
    world::World,
};

/// Simulates a cluster under faults. `SHARDWELL_LOG=info` shows what happens in a single run.
#[derive(Parser)]
struct Arguments {
    /// The seed, or the first of several.
    seed: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Stop at the first seed that fails.
    #[arg(long)]
    fail_fast: bool,
    /// Instead of random faults: cut the leader of three masters off, and then crash its successor.
    #[arg(long)]
    failover: bool,
    /// Instead of random faults: stall a lone master's syncs, and then cut its power.
    #[arg(long, conflicts_with = "failover")]
    power_cut: bool,
    /// Instead of random faults: kill leaders while this is slow, and time how long writes stall.
    #[arg(long, conflicts_with_all = ["failover", "power_cut"])]
    slow: Option<Slow>,
    /// Instead of a cluster: direct transfers between endpoints that release their regions.
    #[arg(long, conflicts_with_all = ["failover", "power_cut", "slow"])]
    direct: bool,
}

impl Arguments {
    /// With the flag that selects it.
    fn script(&self) -> (Script, Option<String>) {
        match (self.failover, self.power_cut, self.slow) {
            (true, ..) => (Script::Failover, Some("--failover".into())),
            (_, true, _) => (Script::PowerCut, Some("--power-cut".into())),
            (.., Some(slow)) => (
                Script::Slow(slow),
                slow.to_possible_value().map(|value| format!("--slow={}", value.get_name())),
            ),
            _ => (Script::Random, self.direct.then(|| "--direct".into())),
        }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if arguments.count > 1 {
        return run_many(&arguments);
    }
    let (seed, (script, flag)) = (arguments.seed, arguments.script());
    let flag = flag.map_or_else(String::new, |flag| format!(" {flag}"));
    let report = move |cause: &dyn std::fmt::Display| {
        println!("seed {seed} failed: {cause}\n  replay: cargo run -p shardwell-sim-tests -- {seed}{flag}");
    };
    let report_panic = report.clone();
    // ractor would catch a panic in an actor, and its supervisor would hide it.
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(1);
    }));
    match if arguments.direct { direct::simulate(seed) } else { simulate(Plan::new(seed, script)) } {
        Ok(summary) => println!("seed {seed} passed: {summary}"),
        Err(cause) => {
            report(&cause);
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn simulate(plan: Plan) -> Result<String, Failure> {
    determinism::begin(plan.seed);
    let mut world = World::new(plan);
    let outcome = faults::run(&mut world).and_then(|()| checks::converge(&mut world));
    determinism::end();
    let record = world.record.clone();
    let summary =
        format!("{}; {:.0?}; {}; {}", world.plan, world.sim.elapsed(), world.watcher, record.summary());
    // Stopping the hosts would only run destructors outside the simulation.
    std::mem::forget(world);
    // Wrong answers come first, since they may be why the cluster did not converge.
    record.check().and(outcome).map(|()| summary)
}

/// Each seed gets a process, because tokio's task ids are global to one and decide the order of some events.
fn run_many(arguments: &Arguments) -> ExitCode {
    let (next, passed, failed) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        while let offset = next.fetch_add(1, Relaxed)
            && offset < arguments.count
            && !(arguments.fail_fast && failed.load(Relaxed) > 0)
        {
            let mut command = Command::new(std::env::current_exe().expect("the simulator has a path"));
            command.arg((arguments.seed + offset).to_string()).args(arguments.script().1);
            let status = command.status().expect("the simulator can start itself");
            if status.success() { &passed } else { &failed }.fetch_add(1, Relaxed);
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    let failed = failed.into_inner();
    println!("seeds: {} passed, {failed} failed", passed.into_inner());
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
