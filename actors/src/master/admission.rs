//! Makes room for a commit under its namespace's quota and the cap on keys. The catalog has the last word.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use shardwell_raft::Replica;
use shardwell_store::{
    catalog::{Demand, Put},
    eviction::{Need, Scope},
    placement::headroom,
};
use tokio::time::{sleep, timeout};

use super::evictor::EvictorHandle;
use crate::protocol::Room;

/// Longer than eviction waits for a lease, and shorter than a client's first attempt.
const PATIENCE: Duration = Duration::from_millis(1500);

pub(super) struct Admission {
    replica: Replica,
    evictor: EvictorHandle,
    pub max_keys: u64,
    /// What commits that are on their way through the log will add.
    promised: Mutex<BTreeMap<Scope, u64>>,
    /// Held while evicting, so that commits which wait together do not each evict for all.
    turn: tokio::sync::Mutex<()>,
}

/// Keeps room for a commit until it is dropped.
pub(super) struct Admitted<'a> {
    admission: &'a Admission,
    demands: Vec<Demand>,
}

impl Admission {
    pub fn new(replica: Replica, evictor: EvictorHandle, max_keys: u64) -> Self {
        Self { replica, evictor, max_keys, promised: Mutex::default(), turn: Default::default() }
    }

    /// Evicts until the puts fit. If that fails, the catalog refuses those that do not.
    pub async fn admit(&self, puts: &[Put]) -> Option<Admitted<'_>> {
        let promise = |anyway| self.promise(self.replica.catalog().demands(puts, self.max_keys), anyway);
        if let Ok(admitted) = promise(false) {
            return Some(admitted);
        }
        let evict = async {
            self.replica.barrier().await.ok()?;
            let _turn = self.turn.lock().await;
            loop {
                let (scope, need) = match promise(false) {
                    Ok(admitted) => return Some(admitted),
                    Err(lack) => lack,
                };
                // What other commits add may be evictable once they are through.
                let was_idle = self.is_idle(&scope);
                match self.evictor.make_room(scope, need).await.ok()?.0 {
                    Room::Made(()) => {}
                    Room::Impossible { .. } if was_idle => return None,
                    Room::Later | Room::Impossible { .. } => sleep(Duration::from_millis(2)).await,
                }
            }
        };
        timeout(PATIENCE, Box::pin(evict)).await.ok().flatten().or_else(|| promise(true).ok())
    }

    /// Promises what is demanded, unless a scope lacks room for it and `anyway` is false.
    fn promise(&self, demands: Vec<Demand>, anyway: bool) -> Result<Admitted<'_>, (Scope, Need)> {
        let mut promised = self.promised.lock();
        for Demand { scope, limit, used, smallest, total } in demands.iter().filter(|_| !anyway) {
            let taken = used.saturating_add(promised.get(scope).copied().unwrap_or(0));
            let lack = |amount: &u64| taken.saturating_add(*amount.min(limit)).saturating_sub(*limit);
            if lack(total) > 0 {
                let need = Need {
                    required: lack(smallest).max(1),
                    wanted: lack(total) + headroom(*limit),
                    disk: None,
                };
                return Err((scope.clone(), need));
            }
        }
        demands.iter().for_each(|demand| *promised.entry(demand.scope.clone()).or_default() += demand.total);
        Ok(Admitted { admission: self, demands })
    }

    fn is_idle(&self, scope: &Scope) -> bool {
        !self.promised.lock().contains_key(scope)
    }
}

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        let mut promised = self.admission.promised.lock();
        for Demand { scope, total, .. } in &self.demands {
            promised.entry(scope.clone()).and_modify(|promised| *promised -= total);
        }
        promised.retain(|_, promised| *promised > 0);
    }
}
