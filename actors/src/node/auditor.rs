//! The actor that compares a node's extents with the catalog. It learns which writes were committed, and
//! gets back what dead writers and lost messages left behind.

use std::{sync::Arc, time::Duration};

use shardwell_store::{ledger::Claim, limits::MAX_REQUEST_KEYS};
use tokio::time::Instant;

use super::{Core, ERRAND_TIMEOUT};
use crate::{batch::Batch, masters::ask, supervise::Role};

const TICK: Duration = Duration::from_millis(250);
/// The pause between pages of the inventory while frees are known to be lost.
const HURRIED_TICK: Duration = Duration::from_millis(5);
/// What a tick checks while no free is known to be lost. Every node asks the one leader, all the time.
const ROUTINE_SLOTS: u32 = 128;

/// Asks for the unsettled extents to be judged without waiting for the next tick.
pub(super) struct AuditNow;

pub(super) struct Auditor {
    core: Arc<Core>,
    next_slot: u32,
    /// The list of frees under which the current pass over the inventory began.
    free_list: u64,
    hurried: bool,
}

impl Auditor {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, next_slot: 0, free_list: 0, hurried: false }
    }

    /// `None` if the leader could not be asked; the heartbeat reports that.
    async fn submit(&self, claims: Vec<Claim>) -> Option<()> {
        if claims.is_empty() {
            return Some(());
        }
        let (node, claims) = (self.core.memory.incarnation()?, Batch::from(claims));
        let verdicts =
            ask!(self.core.masters, Instant::now() + ERRAND_TIMEOUT, judge(node, claims.clone())).ok()?;
        self.core.memory.change(|ledger| {
            claims.iter().zip(verdicts).for_each(|(claim, verdict)| ledger.apply_verdict(claim.id, verdict));
        });
        Some(())
    }

    async fn audit_unsettled(&self) -> Option<()> {
        let mut from = 0;
        loop {
            let claims = self.core.memory.ledger().unsettled_claims(from, MAX_REQUEST_KEYS);
            let more = claims.get(MAX_REQUEST_KEYS - 1).map(|last| last.id.slot() + 1);
            self.submit(claims).await?;
            from = more?;
        }
    }
}

impl Role for Auditor {
    type Message = AuditNow;
    const NAME: &'static str = "node's auditor";

    async fn handle(&mut self, _: AuditNow) {
        self.core.report_damage().await;
        self.audit_unsettled().await;
    }

    async fn tick(&mut self) -> Option<Duration> {
        self.handle(AuditNow).await;
        let free_list = self.core.memory.free_list();
        if free_list != self.free_list {
            (self.free_list, self.next_slot, self.hurried) = (free_list, 0, true);
        }
        let slots = if self.hurried { MAX_REQUEST_KEYS as u32 } else { ROUTINE_SLOTS };
        let (claims, next) = self.core.memory.ledger().inventory(self.next_slot, slots);
        if self.submit(claims).await.is_none() {
            return Some(TICK);
        }
        (self.next_slot, self.hurried) = (next.unwrap_or(0), self.hurried && next.is_some());
        Some(if self.hurried { HURRIED_TICK } else { TICK })
    }
}
