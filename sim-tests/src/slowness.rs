//! Kills leaders while name lookups, syncs or the network are slow, and times how long a client's writes stall.

use std::{cell::Cell, rc::Rc, time::Duration};

use crate::{checks, failure::Failure, plan::Slow, world::World};

const KILLS: usize = 2;
/// How long a leader must keep its term under load, before it is killed.
const STEADY: Duration = Duration::from_secs(4);
/// By then the answers that a killed leader had sent have arrived.
const LAST_ANSWERS: Duration = Duration::from_millis(100);

fn longest_stall(slow: Slow) -> Duration {
    Duration::from_secs(match slow {
        Slow::Nothing => 1,
        Slow::Network => 3,
        Slow::Lookups | Slow::NameServer | Slow::Syncs | Slow::SomeSyncs => 10,
        Slow::StalledSyncs => 30,
    })
}

/// A client that keeps writing.
#[derive(Default)]
struct Probe {
    writes: Cell<u64>,
    is_over: Cell<bool>,
}

pub fn fail_over(world: &mut World, slow: Slow) -> Result<(), Failure> {
    let probe = start_probe(world);
    world.run_until(|_| {
        (probe.writes.get() > 0).then_some(()).ok_or_else(|| "a new client cannot write".into())
    })?;
    slow_down(world, slow);
    let mut longest = Duration::ZERO;
    for _ in 0..KILLS {
        let term = |world: &World| checks::leader(world).map(|leader| leader.replica().leading_term());
        let before = term(world)?;
        let steady = STEADY + Duration::from_millis(world.random.u64(..1000));
        world.run_for(steady)?;
        if term(world)? != before {
            return Err("a healthy leader was replaced".into());
        }

        let leader = world.leader().ok_or("no master leads")?;
        let killed = world.sim.elapsed();
        world.sim.crash(leader.as_str());
        world.run_for(LAST_ANSWERS)?;
        let writes = probe.writes.get();
        world.run_until_at_once(|_| probe.writes.get() > writes)?;
        longest = longest.max(world.sim.elapsed() - killed);
        if longest > longest_stall(slow) {
            return Err(format!("writes stalled for {longest:?} after the leader was killed").into());
        }
        world.sim.bounce(leader.as_str());
        world.run_until(checks::masters_seated)?;
    }
    probe.is_over.set(true);
    world.stage.disks.borrow().values().for_each(|disk| disk.set_sync_time(Duration::from_millis(1)));
    world.record.count("ms of stall", longest.as_millis() as usize);
    Ok(())
}

/// Lookups and the syncs of `Slow::Syncs` are slow from the start, as the plan says.
fn slow_down(world: &mut World, slow: Slow) {
    for (master, disk) in world.stage.disks.borrow().iter() {
        match slow {
            Slow::SomeSyncs => disk.set_sync_time(Duration::from_millis(1000 >> world.random.u8(..6))),
            Slow::StalledSyncs => disk.set_sync_time(Duration::from_secs(3)),
            Slow::Network => (world.masters.iter().filter(|other| *other != master))
                .for_each(|other| world.sim.set_link_latency(&**master, &**other, Duration::from_millis(50))),
            Slow::Nothing | Slow::Lookups | Slow::NameServer | Slow::Syncs => {}
        }
    }
}

fn start_probe(world: &mut World) -> Rc<Probe> {
    let probe = Rc::new(Probe::default());
    let shared = probe.clone();
    world.visit(async move |client| {
        while !shared.is_over.get() {
            client.upsert("probe", b"written").await?;
            shared.writes.update(|count| count + 1);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        client.close().await;
        Ok(())
    });
    probe
}
