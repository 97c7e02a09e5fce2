use std::time::Duration;

use shardwell_raft::SyncMode;
use shardwell_store::{
    eviction::Eviction,
    limits::{MAX_EVENT_HISTORY, MAX_TTL},
};

use crate::{
    Access, Env, Result,
    address::{advertised, host_of, is_wildcard},
    error::invalid,
    parse_addresses,
};

/// Leaves room for several heartbeats and an election.
const SHORTEST_NODE_TTL: Duration = Duration::from_secs(2);

/// How to run a master.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MasterConfig {
    /// `HOST:PORT`. Port 0 picks a free one.
    pub listen: String,
    /// The `HOST` or `HOST:PORT` at which others reach it, if not `listen`.
    pub advertise: Option<String>,
    /// Its token and TLS settings.
    pub access: Access,
    /// Every master's address, this one's included, separated by commas. `None` for a lone master.
    pub peers: Option<String>,
    /// Instead of `peers`: masters of a running cluster, which this one asks to admit it.
    pub join: Option<String>,
    /// How long `exists` keeps a key from being evicted.
    pub lease_ttl: Duration,
    /// How long a node may be silent before its replicas are restored elsewhere.
    pub node_ttl: Duration,
    /// How long its objects are kept for it after that, unless it is known to be dead.
    pub rejoin_ttl: Duration,
    /// How long the objects on a node's disk are kept for it while it is down.
    pub disk_ttl: Duration,
    /// Which keys are evicted first.
    pub eviction: Eviction,
    /// The most keys to hold. Beyond that some are evicted, as when memory is full.
    pub max_keys: u64,
    /// How long a soft pin outlasts its key's last use, unless its writer says.
    pub soft_pin_ttl: Duration,
    /// Whether a soft pin gives way to a put that would otherwise fail.
    pub soft_pins_yield: bool,
    /// How many changes a reader of events may fall behind before it has to list the keys again.
    pub event_history: u32,
    /// When the log is synced.
    pub sync: SyncMode,
    /// The least amount of log, in bytes, that is worth a snapshot.
    pub snapshot_after: u64,
    #[doc(hidden)]
    pub env: Env,
}

impl MasterConfig {
    /// A lone master with the default settings.
    pub fn new(listen: impl Into<String>) -> Self {
        Self {
            listen: listen.into(),
            advertise: None,
            access: Access::default(),
            peers: None,
            join: None,
            lease_ttl: Duration::from_secs(10),
            node_ttl: Duration::from_secs(8),
            rejoin_ttl: Duration::from_secs(30 * 60),
            disk_ttl: Duration::from_secs(24 * 3600),
            eviction: Eviction::default(),
            max_keys: 100_000_000,
            soft_pin_ttl: Duration::from_secs(30 * 60),
            soft_pins_yield: true,
            event_history: 1_000_000,
            sync: SyncMode::Auto,
            snapshot_after: 128 << 20,
            env: Env::default(),
        }
    }

    /// The masters to found a cluster with or to join, or none for a lone one.
    pub(super) fn check(&self) -> Result<Vec<String>> {
        let own = advertised(&self.listen, self.advertise.as_deref())?;
        if is_wildcard(host_of(&own)?) && (self.peers.is_some() || self.join.is_some()) {
            return Err(invalid!(
                "other masters cannot reach this one at {own}; give it an address to advertise"
            ));
        }
        if self.lease_ttl.max(self.soft_pin_ttl) > MAX_TTL
            || !(SHORTEST_NODE_TTL..=MAX_TTL).contains(&self.node_ttl)
        {
            return Err(invalid!(
                "the lease and soft pin times are limited to 24h, and the node time to between 2s and 24h"
            ));
        }
        if self.max_keys == 0 {
            return Err(invalid!("the most keys to hold must be above zero"));
        }
        if !(1..=MAX_EVENT_HISTORY).contains(&self.event_history) {
            return Err(invalid!("the history of events has between 1 and {MAX_EVENT_HISTORY} changes"));
        }
        let list = match (&self.peers, &self.join) {
            (None, None) => return Ok(Vec::new()),
            (Some(list), None) => list,
            (Some(_), Some(_)) => {
                return Err(invalid!("a master has either peers or a cluster to join, not both"));
            }
            (None, Some(list)) => {
                let others: Vec<_> =
                    parse_addresses(list)?.into_iter().filter(|other| *other != own).collect();
                return if others.is_empty() {
                    Err(invalid!("a master cannot join itself"))
                } else {
                    Ok(others)
                };
            }
        };
        let peers = parse_addresses(list)?;
        if !peers.contains(&own) {
            return Err(invalid!("the peers ({list}) must include this master's own address, {own}"));
        }
        if ![1, 3, 5].contains(&peers.len()) {
            return Err(invalid!("a cluster has 1, 3 or 5 masters, but the peers are {}", peers.len()));
        }
        Ok(if peers.len() == 1 { Vec::new() } else { peers })
    }
}
