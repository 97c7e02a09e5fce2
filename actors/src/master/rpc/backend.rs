use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{
    Millis,
    catalog::{Catalog, EvictionInFlight},
    leases::LeaseTable,
};

use super::{seats::Seats, sessions::SessionOwners, vouching::Vouchers};
use crate::{
    master::{
        activity::Activity, admission::Admission, clock::Clock, engines::Engines, evictor::EvictorHandle,
        leader::LeaderHandle, proposer::Proposer, sizing::Sizing,
    },
    protocol::Answer,
};

/// The parts of a master that its services call.
pub(in crate::master) struct Backend {
    pub address: String,
    pub replica: Replica,
    pub proposer: Arc<Proposer>,
    pub leader: LeaderHandle,
    pub evictor: EvictorHandle,
    pub admission: Admission,
    /// Locked after the catalog, where both are needed.
    pub leases: Arc<Mutex<LeaseTable>>,
    pub activity: Arc<Mutex<Activity>>,
    pub engines: Mutex<Engines>,
    pub sizing: Arc<Sizing>,
    pub seats: Seats,
    pub session_owners: SessionOwners,
    pub vouchers: Vouchers,
    pub clock: Clock,
    pub lease_ttl: Millis,
    /// False if eviction is off.
    pub evicts: bool,
    pub event_history: u32,
}

impl Backend {
    /// Reads linearizably.
    pub async fn read<T>(&self, query: impl Fn(&Catalog) -> Result<T, EvictionInFlight>) -> Answer<T> {
        loop {
            self.replica.barrier().await?;
            if let Ok(answer) = query(&self.replica.catalog()) {
                return Ok(answer);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
