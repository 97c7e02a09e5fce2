//! Looks at the leader's catalog all through a run: its limits must hold, and values are counted as they move.

use std::{collections::BTreeMap, fmt};

use shardwell_store::{
    Extent, Key, Medium, Namespace, NodeId, Object, Touch,
    catalog::{Catalog, NodeState},
    models,
};

use crate::plan::{NAMESPACES, Plan};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Whereabouts {
    Memory,
    Disk,
    Away,
}

#[derive(Default)]
pub struct Watcher {
    last: BTreeMap<Key, (u64, Whereabouts)>,
    demoted: u32,
    promoted: u32,
    returned: u32,
    /// The memory that is away, each with its process.
    away: BTreeMap<NodeId, u64>,
    rejoins: u32,
    /// Looks at which a quota was more than three quarters used.
    near_quota: u32,
    relayed: u32,
    /// Looks at which an object had more replicas in serving memory than its writer asked for.
    cached: u32,
    had_old_master: bool,
    /// Whether the version rose after that.
    upgraded: bool,
}

impl Watcher {
    pub fn look(&mut self, catalog: &Catalog, plan: &Plan, has_old_master: bool) -> Result<(), String> {
        if has_old_master && catalog.cluster_version() > 1 {
            return Err("the cluster version rose beyond what a master can apply".into());
        }
        self.had_old_master |= has_old_master;
        self.upgraded |= self.had_old_master && catalog.cluster_version() > 1;
        if catalog.key_count() > plan.max_keys {
            return Err(format!("there are {} keys", catalog.key_count()));
        }
        for (name, account, quota) in catalog.namespaces() {
            let Some(quota) = quota else { continue };
            if account.bytes > quota {
                return Err(format!("namespace {name} has {} bytes of {quota}", account.bytes));
            }
            self.near_quota += u32::from(account.bytes > quota / 4 * 3);
        }

        for (node, info, state) in catalog.nodes().filter(|(_, info, _)| info.medium != Medium::Disk) {
            match state {
                NodeState::Away => drop(self.away.insert(node, info.process)),
                NodeState::Serving => {
                    self.rejoins += u32::from(self.away.remove(&node) == Some(info.process))
                }
                _ => {}
            }
        }

        let keys = all_keys(catalog);
        for (key, found) in keys.iter().zip(catalog.lookup(&keys, Touch::Peek, 0, 0).flatten()) {
            let (Some(found), last) = (found, self.last.get(key).copied()) else { continue };
            let on_disk = |node| catalog.info(node).is_some_and(|info| info.medium == Medium::Disk);
            let now = match found.extents().all(|extent| on_disk(extent.node)) {
                true if found.is_away() => (last.map_or(0, |(version, _)| version), Whereabouts::Away),
                true => (found.version, Whereabouts::Disk),
                false => (found.version, Whereabouts::Memory),
            };
            match (last.filter(|(version, _)| *version == now.0).map(|(_, was)| was), now.1) {
                (Some(Whereabouts::Memory), Whereabouts::Disk) => self.demoted += 1,
                (Some(Whereabouts::Disk), Whereabouts::Memory) => self.promoted += 1,
                (Some(Whereabouts::Away), Whereabouts::Disk | Whereabouts::Memory) => self.returned += 1,
                _ => {}
            }
            self.relayed += u32::from(last.is_none() && models::relayed_version(key.as_bytes()).is_some());
            let serves =
                |replica: &&[Extent]| catalog.is_serving(replica[0].node) && !on_disk(replica[0].node);
            let is_cached =
                |part: &Object| part.replicas().filter(serves).count() > part.policy.replicas.into();
            self.cached += u32::from(found.parts.iter().any(is_cached));
            self.last.insert(key.clone(), now);
        }
        Ok(())
    }
}

pub fn all_keys(catalog: &Catalog) -> Vec<Key> {
    let keys_in = |name: &str| {
        let prefix = name.parse::<Namespace>().expect("the name is valid").add_to_prefix(&Key::default());
        Vec::from_iter(catalog.list(prefix.as_bytes(), None).map(|(key, _)| Key::from(key)))
    };
    NAMESPACES.into_iter().flat_map(keys_in).collect()
}

impl fmt::Display for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { demoted, promoted, returned, rejoins, near_quota, relayed, cached, .. } = self;
        write!(
            f,
            "{demoted} demoted, {promoted} promoted, {returned} returned, {rejoins} rejoins, {near_quota} near quota, {relayed} relayed copies, \
             {cached} cached replicas, {} upgraded",
            u8::from(self.upgraded)
        )
    }
}
