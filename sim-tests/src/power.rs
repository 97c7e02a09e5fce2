//! Cuts a lone master's power while answers wait for its log to be synced.
//!
//! Such a master answers most requests before it syncs, so the cut takes those changes back. The episode first stalls the
//! syncs for seconds, and meanwhile provokes each kind of answer that must wait. The catalog that comes back must then
//! agree with all that nodes and publishers have acted on.

use std::{collections::BTreeMap, time::Duration};

use shardwell_store::{Medium, NodeId, Touch, catalog::Catalog, models};

use crate::{checks, failure::Failure, watcher::all_keys, world::World};

/// Longer than it takes the master to sync what it has answered.
const SYNC_MARGIN: Duration = Duration::from_millis(100);

pub fn cut(world: &mut World) -> Result<(), Failure> {
    let warm_up = Duration::from_millis(world.random.u64(1000..3000));
    world.run_for(warm_up)?;
    let (master, maybe_synced) = (world.masters[0].clone(), world.record.now());
    world.run_for(SYNC_MARGIN)?;
    let disk = world.stage.disks.borrow()[&master].clone();
    disk.stall_syncs();
    let (stalled, waits_before, mut before) = (world.record.now(), sync_waits(world)?, incarnations(world));

    world.run_for(Duration::from_secs(1))?;
    let (restarted, silenced) = (world.nodes[0].clone(), world.nodes[1].clone());
    before.remove(&restarted);
    world.sim.bounce(restarted.as_str());
    world.sim.partition(silenced.as_str(), master.as_str());
    world.run_for(world.plan.node_ttl + Duration::from_millis(500))?;
    world.sim.repair(silenced.as_str(), master.as_str());
    world.sim.bounce(world.clients[world.clients.len() - 1].as_str());
    world.run_for(Duration::from_secs(4))?;

    let waiting = sync_waits(world)?.into_iter().zip(waits_before).filter(|(now, before)| now != before);
    let waiting: Vec<_> = waiting.map(|((reason, _), _)| reason).collect();
    world.record.fault(format!("PowerCut({})", waiting.join(", ")));
    let (after, newest_version) =
        (incarnations(world), newest_written_version(&checks::leader(world)?.replica().catalog()));
    world.sim.crash(master.as_str());
    // Later sectors may be there, but without the first nothing that waited for a sync comes back.
    let dropped = disk.tear(|sector| sector > 0 && world.random.bool())?;
    world.record.count("changes torn off", dropped);
    world.record.roll_back(maybe_synced, stalled);
    world.sim.bounce(master.as_str());
    world.run_until_at_once(|world| world.leader().is_some())?;

    let leader = checks::leader(world)?;
    check_nodes(world, &leader.replica().catalog(), &before, &after)?;
    if newest_version > Some(leader.replica().catalog().models().revision()) {
        return Err("shards were written under a version's id that the power cut took back".into());
    }
    drop(leader);
    checks::settle(world)
}

fn sync_waits(world: &World) -> Result<Vec<(&'static str, u64)>, String> {
    Ok(checks::leader(world)?.figures().sync_waits)
}

fn incarnations(world: &World) -> BTreeMap<String, NodeId> {
    world.nodes.iter().filter_map(|host| Some((host.clone(), world.node(host)?.incarnation()?))).collect()
}

fn newest_written_version(catalog: &Catalog) -> Option<u64> {
    let shards =
        all_keys(catalog).into_iter().filter(|key| models::relayed_version(key.as_bytes()).is_none());
    shards.filter_map(|key| Some(models::parse_key(key.as_bytes())?.0)).max()
}

/// `before` and `after` are the incarnations when the syncs stalled, and when the power went.
fn check_nodes(
    world: &World,
    catalog: &Catalog,
    before: &BTreeMap<String, NodeId>,
    after: &BTreeMap<String, NodeId>,
) -> Result<(), String> {
    if let Some((host, _)) = after.iter().find(|(_, id)| !catalog.is_member(**id)) {
        return Err(format!("{host} ran under an id that the power cut took back"));
    }
    if let Some((host, _)) =
        before.iter().find(|(host, id)| catalog.is_member(**id) && after.get(*host) != Some(id))
    {
        return Err(format!("{host} dropped its data for an expiry that the power cut took back"));
    }
    let keys = all_keys(catalog);
    for found in catalog.lookup(&keys, Touch::Peek, 0, 0).flatten().flatten() {
        for extent in found.extents() {
            let info = catalog.info(extent.node).filter(|info| info.medium == Medium::Dram);
            let node = info
                .and_then(|info| world.node(&info.name))
                .filter(|node| node.incarnation() == Some(extent.node));
            if node.is_some_and(|node| !node.holds(extent.id)) {
                return Err(format!(
                    "a key refers to extent {:?}, which was freed before the power cut",
                    extent.id
                ));
            }
        }
    }
    Ok(())
}
