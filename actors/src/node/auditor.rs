//! The actor that compares a node's extents with the catalog. It learns which writes were committed, and
//! gets back what dead writers and lost messages left behind.

use std::{sync::Arc, time::Duration};

use shardwell_store::{ledger::Claim, limits::MAX_REQUEST_KEYS};

use super::{REQUEST_TIMEOUT, disk::report_damage, messages::AuditNow, state::NodeState};
use crate::{batch::Batch, cluster::LocalNode, deadline::deadline_after, protocol::request, supervise::Role};

const TICK: Duration = Duration::from_millis(250);
/// The pause between pages of the inventory while frees are known to be lost.
const HURRIED_TICK: Duration = Duration::from_millis(5);
/// What a tick checks while no free is known to be lost. Every node asks the one leader, all the time.
const ROUTINE_SLOTS: u32 = 128;

pub(super) struct Auditor {
    state: Arc<NodeState>,
    next_slot: u32,
    /// The list of frees under which the current pass over the inventory began.
    free_list: u64,
    hurried: bool,
}

impl Auditor {
    pub fn new(state: Arc<NodeState>) -> Self {
        Self { state, next_slot: 0, free_list: 0, hurried: false }
    }

    /// `None` if the leader could not be asked; the heartbeat reports that.
    async fn submit(&self, claims: Vec<Claim>) -> Option<()> {
        if claims.is_empty() {
            return Some(());
        }
        let (node, claims) = (self.state.storage.incarnation()?, Batch::from(claims));
        let audit = request!(Node::AuditExtents { node, claims: claims.clone() });
        let verdicts = self.state.leader.call(audit, deadline_after(REQUEST_TIMEOUT)).await.ok()?;
        self.state.storage.change(|ledger| {
            claims.iter().zip(verdicts).for_each(|(claim, verdict)| ledger.apply_verdict(claim.id, verdict));
        });
        Some(())
    }

    async fn audit_unsettled(&self) -> Option<()> {
        let mut from = 0;
        loop {
            let claims = self.state.storage.ledger().unsettled_claims(from, MAX_REQUEST_KEYS);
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
        report_damage(&self.state).await;
        self.audit_unsettled().await;
    }

    async fn tick(&mut self) -> Option<Duration> {
        self.handle(AuditNow).await;
        let free_list = self.state.storage.free_list();
        if free_list != self.free_list {
            (self.free_list, self.next_slot, self.hurried) = (free_list, 0, true);
        }
        let slots = if self.hurried { MAX_REQUEST_KEYS as u32 } else { ROUTINE_SLOTS };
        let (claims, next) = self.state.storage.ledger().inventory(self.next_slot, slots);
        let pause = TICK * self.state.leader.slowdown().into();
        if self.submit(claims).await.is_none() {
            return Some(pause);
        }
        (self.next_slot, self.hurried) = (next.unwrap_or(0), self.hurried && next.is_some());
        Some(if self.hurried { HURRIED_TICK } else { pause })
    }
}
