//! The fault phase: a few episodes, each of which breaks something for a while and then mends it.

use std::time::Duration;

use crate::{
    checks,
    failure::Failure,
    plan::Script,
    power, slowness,
    volume::Health,
    workload::Mode,
    world::{World, address},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// Cuts a group of hosts off from the rest.
    Partition,
    OneWayPartition,
    /// Holds a host's messages and delivers them late.
    Freeze,
    Delay,
    CrashLeader,
    /// Any number of masters, which may lose what they had not synced.
    CrashMasters,
    CrashNode,
    /// A node saves what it can and leaves. If that outlasts the episode, it is killed.
    StopNode,
    /// A node restarts while nothing is written. When its replicas expire, writes resume and race the repairs,
    /// which slow links to the masters draw out.
    SlowRepair,
    CrashClient,
    /// A client's calls stop half-way, perhaps for longer than its session lasts.
    PauseClient,
    DrainNode,
    /// A master comes back with an empty disk.
    WipeMaster,
    /// The spare joins, and another master is removed.
    SwapMaster,
    /// A disk stalls, fills up, forgets writes or flips bits.
    BreakDisk,
    /// A node is down, or if that would lose all that it has, frozen, until it counts as away. Little is written meanwhile, so its objects live to come back.
    LongOutage,
    /// Some masters' syncs take longer than Raft's timeouts.
    SlowSyncs,
}

use Fault::*;

const FAULTS: [Fault; 20] = [
    Partition,
    Partition,
    OneWayPartition,
    Freeze,
    Delay,
    CrashLeader,
    CrashMasters,
    CrashNode,
    StopNode,
    SlowRepair,
    CrashClient,
    PauseClient,
    DrainNode,
    WipeMaster,
    SwapMaster,
    BreakDisk,
    BreakDisk,
    LongOutage,
    LongOutage,
    SlowSyncs,
];

/// The faults of one episode, and what it takes to mend them.
struct Episode<'a> {
    world: &'a mut World,
    /// The one node that a careful episode may harm.
    victim: String,
    /// The masters that a careful episode may cut off: a minority, or none of a lone master.
    minority: Vec<String>,
    down: Vec<String>,
    stopping: Vec<String>,
    draining: Option<String>,
    leaving: Option<String>,
}

pub fn run(world: &mut World) -> Result<(), Failure> {
    world.run_until(checks::settled)?;
    if world.plan.has_power_cut() {
        power::cut(world)?;
    }
    if world.plan.script == Script::PowerCut {
        return Ok(());
    }
    if let Script::Slow(slow) = world.plan.script {
        return slowness::fail_over(world, slow);
    }
    if world.plan.script == Script::Failover {
        return [Partition, CrashLeader]
            .into_iter()
            .try_for_each(|fault| episode(world, &[fault], Duration::from_secs(3)));
    }
    for _ in 0..world.plan.episodes {
        let mut faults: Vec<_> =
            (0..world.random.usize(1..=3)).map(|_| FAULTS[world.random.usize(..FAULTS.len())]).collect();
        faults.dedup();
        // Shorter than an election, longer than one, longer than a node's time, and longer than a session's.
        let lengths = [200..400, 1500..3000, 1500..3000, 4000..9000, 11_000..13_000];
        let kind =
            if faults.contains(&PauseClient) && world.random.bool() { 4 } else { world.random.usize(..5) };
        let length = Duration::from_millis(world.random.u64(lengths[kind].clone()));
        episode(world, &faults, length)?;
    }
    Ok(())
}

fn episode(world: &mut World, faults: &[Fault], length: Duration) -> Result<(), Failure> {
    let lull = Duration::from_millis(world.random.u64(300..1200));
    world.run_for(lull)?;
    // Two masters that lose their seats at once could lose the quorum for good, so that waits for calm.
    world.run_until(checks::masters_seated)?;
    let (victim, mut minority) = (pick(world, &world.nodes.clone()), world.masters.clone());
    world.random.shuffle(&mut minority);
    let leader = world.leader().filter(|_| world.plan.script == Script::Failover || world.random.u8(..4) > 0);
    minority.sort_by_key(|master| Some(master) != leader.as_ref());
    minority.truncate(world.plan.masters / 2);

    let mut episode = Episode {
        world,
        victim,
        minority,
        down: Vec::new(),
        stopping: Vec::new(),
        draining: None,
        leaving: None,
    };
    let mut reseating = false;
    for fault in faults.iter().copied() {
        if matches!(fault, WipeMaster | SwapMaster)
            && (episode.world.plan.masters == 1 || std::mem::replace(&mut reseating, true))
        {
            continue;
        }
        tracing::info!("fault: {fault:?}");
        episode.world.record.fault(format!("{fault:?}"));
        episode.inject(fault)?;
        let gap = Duration::from_millis(episode.world.random.u64(..500));
        episode.world.run_for(gap)?;
    }
    episode.world.run_for(length)?;
    episode.mend()
}

fn pick(world: &mut World, hosts: &[String]) -> String {
    hosts[world.random.usize(..hosts.len())].clone()
}

fn switch(world: &World, from: Mode, to: Mode) {
    let modes = world.stage.modes.borrow();
    modes.values().filter(|mode| *mode.borrow() == from).for_each(|mode| mode.send_modify(|mode| *mode = to));
}

impl Episode<'_> {
    fn inject(&mut self, fault: Fault) -> Result<(), Failure> {
        let client = pick(self.world, &self.world.clients.clone());
        let node = if self.world.plan.reckless {
            pick(self.world, &self.world.nodes.clone())
        } else {
            self.victim.clone()
        };
        match fault {
            Partition => self.split(|sim, inside, outside| sim.partition(inside, outside)),
            OneWayPartition if self.world.random.bool() => {
                self.split(|sim, inside, outside| sim.partition_oneway(inside, outside))
            }
            OneWayPartition => self.split(|sim, inside, outside| sim.partition_oneway(outside, inside)),
            Freeze => {
                let host = pick(self.world, &[&self.minority[..], &[node, client]].concat());
                self.freeze(&host);
            }
            Delay => {
                let longest = Duration::from_millis(self.world.random.u64(20..60));
                self.world.set_latency(longest);
            }
            SlowSyncs => {
                for disk in self.world.stage.disks.borrow().values() {
                    disk.set_sync_time(Duration::from_millis(1000 >> self.world.random.u8(..8)));
                }
            }
            SlowRepair => self.slow_repair(node)?,
            LongOutage if !self.world.stage.volumes.is_empty() || self.world.plan.has_memory_files => {
                self.long_outage(node)?
            }
            LongOutage => self.long_freeze(&node)?,
            CrashLeader => self.world.leader().into_iter().for_each(|leader| self.crash(leader)),
            CrashMasters => self.crash_masters()?,
            CrashNode => self.crash(node),
            StopNode => {
                self.world.stage.stops[&node].notify_waiters();
                self.stopping.push(node);
            }
            CrashClient => self.crash(client),
            PauseClient => {
                self.world.stage.modes.borrow()[&client].send_replace(Mode::Pause);
                self.world.run_for(Duration::from_millis(300))?;
                self.freeze(&client);
                // The client goes on with the mapping that the last process gave it.
                if self.world.plan.restarts_are_warm() {
                    self.world.sim.bounce(node.as_str());
                }
            }
            DrainNode if self.draining.is_none() => {
                self.draining = Some(node.clone());
                self.world.stage.incarnations.borrow_mut().insert(node.clone(), None);
                // It may find the node dead, or nowhere to move its objects; neither may lose any.
                self.world.operate(async move |admin| {
                    tracing::info!("drain of {node}: {:?}", admin.drain(&node).await)
                });
            }
            DrainNode => {}
            BreakDisk => {
                for volume in self.world.stage.volumes.values() {
                    match self.world.random.choice([
                        Health::Good,
                        Health::Stalled,
                        Health::Full,
                        Health::Forgetful,
                    ]) {
                        Some(Health::Good) | None => volume.rot(&mut self.world.random),
                        Some(health) => *volume.health.lock() = health,
                    }
                }
            }
            WipeMaster => {
                let master = self.minority[0].clone();
                self.crash(master.clone());
                self.blank(&master);
            }
            SwapMaster => {
                let spare = self.world.spare.clone();
                self.blank(&spare);
                self.world.sim.bounce(spare.as_str());
                self.leaving = Some(self.minority[0].clone());
            }
        }
        Ok(())
    }

    fn long_outage(&mut self, node: String) -> Result<(), Failure> {
        let world = &mut *self.world;
        switch(world, Mode::Work, Mode::Read);
        world.sim.crash(node.as_str());
        world.run_for(world.plan.node_ttl + Duration::from_millis(500))?;
        switch(world, Mode::Read, Mode::Work);
        let changes = Duration::from_millis(world.random.u64(..300));
        world.run_for(changes)?;
        world.sim.bounce(node.as_str());
        Ok(())
    }

    fn long_freeze(&mut self, node: &str) -> Result<(), Failure> {
        switch(self.world, Mode::Work, Mode::Read);
        self.freeze(node);
        self.world.run_for(self.world.plan.node_ttl + Duration::from_millis(500))?;
        switch(self.world, Mode::Read, Mode::Work);
        Ok(())
    }

    fn slow_repair(&mut self, node: String) -> Result<(), Failure> {
        let world = &mut *self.world;
        switch(world, Mode::Work, Mode::Read);
        world.sim.bounce(node.as_str());
        let almost_expired = world.plan.node_ttl - Duration::from_millis(world.random.u64(..200));
        world.run_for(almost_expired)?;
        let latency = Duration::from_millis(world.random.u64(20..120));
        for (node, master) in
            world.nodes.iter().flat_map(|node| world.masters.iter().map(move |master| (node, master)))
        {
            world.sim.set_link_latency(node.as_str(), master.as_str(), latency);
        }
        world.run_for(3 * latency)?;
        switch(world, Mode::Read, Mode::Work);
        Ok(())
    }

    fn split(&mut self, cut: impl Fn(&turmoil::Sim<'_>, &str, &str)) {
        let world = &mut *self.world;
        let mut inside = if world.plan.reckless {
            world.hosts()
        } else {
            [&world.clients[..], std::slice::from_ref(&self.victim)].concat()
        };
        inside.retain(|_| world.random.bool());
        if !world.plan.reckless {
            inside.extend(self.minority.iter().cloned());
        }
        tracing::info!("cutting off {inside:?}");
        for outside in world.hosts().iter().filter(|host| !inside.contains(host)) {
            inside.iter().for_each(|inside| cut(&world.sim, inside, outside));
        }
    }

    fn freeze(&mut self, host: &str) {
        tracing::info!("freezing {host}");
        self.world
            .hosts()
            .iter()
            .filter(|other| *other != host)
            .for_each(|other| self.world.sim.hold(host, other.as_str()));
    }

    fn crash(&mut self, host: String) {
        if !self.down.contains(&host) {
            tracing::info!("crashing {host}");
            self.world.sim.crash(host.as_str());
            self.down.push(host);
        }
    }

    fn crash_masters(&mut self) -> Result<(), Failure> {
        let (all, mut victims) = (self.world.random.bool(), self.world.masters.clone());
        victims.retain(|_| all || self.world.random.bool());
        // A lone master that syncs lazily may lose its last entries in a power cut, which `power` deals with.
        let disks: Vec<_> = (victims.iter().filter(|_| !self.world.plan.syncs_lazily()))
            .filter_map(|master| self.world.stage.disks.borrow().get(master).cloned())
            .collect();
        // Unsynced records gather, so that the cut has something to tear.
        disks.iter().for_each(|disk| disk.stall_syncs());
        let stall = Duration::from_millis(self.world.random.u64(..400));
        self.world.run_for(stall)?;
        victims.into_iter().for_each(|master| self.crash(master));
        for disk in disks {
            let dropped = disk.tear(|_| self.world.random.bool())?;
            self.world.record.count("changes torn off", dropped);
        }
        Ok(())
    }

    fn blank(&mut self, master: &str) {
        self.world.stage.disks.borrow_mut().remove(master);
        self.world.stage.newcomers.borrow_mut().insert(master.into());
    }

    fn mend(self) -> Result<(), Failure> {
        let Self { world, down, stopping, draining, leaving, .. } = self;
        tracing::info!("mending");
        for (a, b) in world.links() {
            world.sim.release(&*a, &*b);
            world.sim.repair(&*a, &*b);
        }
        world.set_latency(world.plan.latency);
        world.stage.disks.borrow().values().for_each(|disk| disk.set_sync_time(world.plan.sync_time));
        world.tell_clients(Mode::Work);
        world.stage.volumes.values().for_each(|volume| *volume.health.lock() = Health::Good);
        down.iter().chain(&stopping).for_each(|host| world.sim.bounce(host.as_str()));

        if let Some(leaving) = leaving {
            world.masters.push(world.spare.clone());
            world.run_until(checks::masters_seated)?;
            world.masters.retain(|master| *master != leaving);
            world.spare = leaving.clone();
            world.operate(async move |admin| {
                admin.remove_master(&address(&leaving)).await.expect("a master can be removed")
            });
            world.run_until(checks::masters_seated)?;
            world.sim.crash(world.spare.as_str());
        }
        if let Some(node) = draining {
            world.run_until(|world| checks::drain_is_over(world, &node))?;
            world.run_for(Duration::from_secs(1))?;
            if world.node(&node).is_none() {
                world.sim.bounce(node.as_str());
            }
        }
        if world.plan.reckless { Ok(()) } else { checks::settle(world) }
    }
}
