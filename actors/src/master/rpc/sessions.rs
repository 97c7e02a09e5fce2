//! Which tenant each session belongs to. It is not replicated: a new leader gives a session to the first tenant that shows
//! its id, which only its owner has been told.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::SessionId;
use shardwell_transport::net::Grant;

/// Set in the nonce, and so in the id, of the sessions of callers that are not trusted, and of no others.
const OF_A_TENANT: u32 = 1 << 31;
const FEWEST_SWEPT: usize = 1024;

pub(super) fn session_nonce(grant: &Grant, nonce: u32) -> u32 {
    if grant.is_trusted() { nonce & !OF_A_TENANT } else { nonce | OF_A_TENANT }
}

#[derive(Default)]
pub(in crate::master) struct SessionOwners(Mutex<Table>);

#[derive(Default)]
struct Table {
    owners: BTreeMap<SessionId, Arc<Grant>>,
    /// How many the last sweep left.
    kept: usize,
}

impl SessionOwners {
    pub(super) fn knows(&self, session: SessionId) -> bool {
        self.0.lock().owners.contains_key(&session)
    }

    /// Takes a tenant's session that has no owner yet, and says whether it is this tenant's.
    pub(super) fn claim(&self, session: SessionId, grant: &Arc<Grant>, replica: &Replica) -> bool {
        let Table { owners, kept } = &mut *self.0.lock();
        if owners.len() >= FEWEST_SWEPT.max(2 * *kept) {
            let catalog = replica.catalog();
            owners.retain(|session, _| catalog.has_session(*session));
            *kept = owners.len();
        }
        session.0 as u32 & OF_A_TENANT != 0
            && owners.entry(session).or_insert_with(|| grant.clone()).name == grant.name
    }
}
