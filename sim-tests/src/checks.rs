//! What must become true again once the faults stop. Each condition says what is still missing.

use std::{rc::Rc, time::Duration};

use shardwell::server::Master;
use shardwell_store::{Medium, NodeId, NodeInfo, Touch, catalog::NodeState, models};

use crate::{failure::Failure, training::KEEP, watcher::all_keys, workload::Mode, world::World};

macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        if !$condition {
            return Err(format!($($complaint)*));
        }
    };
}

pub fn leader(world: &World) -> Result<Rc<Master>, String> {
    world.leader().and_then(|host| world.master(&host)).ok_or_else(|| "no master leads".into())
}

/// The incarnation and the used bytes of whatever runs under a node's name now.
fn running(world: &World, info: &NodeInfo) -> Option<(NodeId, u64)> {
    let host = world.node(info.name.trim_end_matches("/disk"))?;
    let node = if info.medium == Medium::Disk { host.disk()? } else { &host };
    Some((node.incarnation()?, node.used_bytes()))
}

/// Every master runs, and all agree that exactly they are the voters.
pub fn masters_seated(world: &World) -> Result<(), String> {
    let seats = leader(world)?.replica().masters();
    require!(
        seats.len() == world.masters.len() && seats.iter().all(|seat| seat.voter),
        "the masters are {seats:?}"
    );
    for host in &world.masters {
        let master = world.master(host).ok_or_else(|| format!("{host} is not running"))?;
        let seated = seats.iter().any(|seat| seat.id == master.replica().id());
        require!(seated && master.replica().masters() == seats, "{host} has not taken its seat");
    }
    Ok(())
}

/// The catalog lists exactly the running nodes, and every object has all its replicas.
pub fn settled(world: &World) -> Result<(), String> {
    masters_seated(world)?;
    let leader = leader(world)?;
    let catalog = leader.replica().catalog();
    for (id, info, state) in catalog.nodes() {
        let running = running(world, info).is_some_and(|(node, _)| node == id);
        require!(
            running && state == NodeState::Serving,
            "an old {} is still listed, as {state:?}",
            info.name
        );
    }
    require!(
        catalog.nodes().count() == world.nodes.len() + world.stage.volumes.len(),
        "a node has not joined"
    );
    let lacking = catalog.lacking_replicas(None).next();
    lacking.map_or(Ok(()), |entry| Err(format!("key {entry:?} lacks replicas")))
}

/// The operator's command has returned and the node has left, or has nothing left to do.
pub fn drain_is_over(world: &World, node: &str) -> Result<(), String> {
    let leader = leader(world)?;
    let catalog = leader.replica().catalog();
    let draining = catalog.nodes().any(|(_, info, state)| {
        info.name.starts_with(node) && state != NodeState::Away && state != NodeState::Serving
    });
    require!(!draining && world.stage.operators.get() == 0, "{node} is still draining");
    Ok(())
}

/// Settles twice, because an expiry may already be on its way for a node that looks well again.
pub fn settle(world: &mut World) -> Result<(), Failure> {
    world.run_until(settled)?;
    world.run_for(Duration::from_secs(1))?;
    world.run_until(settled)
}

/// The calm phase.
pub fn converge(world: &mut World) -> Result<(), Failure> {
    settle(world)?;
    world.tell_clients(Mode::Rest);
    world.run_until(|world| {
        require!(world.stage.rested.get() == world.clients.len(), "a client is still busy");
        settled(world).and_then(|()| nothing_leaks(world)).and_then(|()| masters_agree(world))?;
        world.stage.subscribers.agree_with(&leader(world)?.replica().catalog())
    })
}

/// Each node uses exactly the memory that keys refer to, and dead clients' sessions are gone.
fn nothing_leaks(world: &World) -> Result<(), String> {
    let leader = leader(world)?;
    let catalog = leader.replica().catalog();
    let keys = all_keys(&catalog);
    let found: Vec<_> = catalog.lookup(&keys, Touch::Peek, 0, 0).flatten().flatten().collect();
    for (id, info, _) in catalog.nodes() {
        let extents = found.iter().flat_map(|found| found.extents()).filter(|extent| extent.node == id);
        let referenced: u64 = extents.map(|extent| extent.len.next_multiple_of(info.medium.grain())).sum();
        let used = running(world, info).map_or(0, |(_, used)| used);
        require!(used == referenced, "{} uses {used} bytes, and keys refer to {referenced}", info.name);
    }
    require!(catalog.holders().next().is_none(), "a key is still reserved, or a version held");
    let (mut versions, needed) = (catalog.models().summaries(None), catalog.models().needed());
    versions.retain(|version| needed.get(&version.id).is_none_or(|by| *by == version.id));
    let version_of = |key: &[u8]| models::relayed_version(key).or(models::parse_key(key).map(|(id, _)| id));
    require!(
        versions.len() <= KEEP as usize
            && keys.iter().filter_map(|key| version_of(key.as_bytes())).all(|id| needed.contains_key(&id)),
        "versions were left behind: {versions:?}"
    );
    // A node that has repaired something has a session too.
    let sessions = catalog.sessions().count();
    require!(sessions <= world.clients.len() + world.nodes.len(), "{sessions} sessions are open");
    Ok(())
}

fn masters_agree(world: &World) -> Result<(), String> {
    let image = leader(world)?.replica().catalog().image();
    for (host, master) in world.masters.iter().filter_map(|host| Some((host, world.master(host)?))) {
        let catalog = master.replica().catalog();
        catalog.validate()?;
        require!(catalog.image().records().eq(image.records()), "{host} has another catalog than the leader");
    }
    Ok(())
}
