//! Lists, removes and waits for versions.

use std::time::Duration;

use serde::Serialize;
use shardwell_store::models::{Change, State, Summary};
use tokio::time::{Instant, timeout_at};

use crate::{
    Error, Result,
    client::{Call, lifetime::ClientCore},
    cluster::OpenTicket,
};

/// One published version of a model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VersionInfo {
    /// The model's name.
    pub model: String,
    /// The training step.
    pub step: u64,
    /// How many tensors it has.
    pub tensors: u64,
    /// Bytes in them, counting each element once.
    pub bytes: u64,
}

impl VersionInfo {
    /// With its place in the order of publication.
    pub(super) fn of(summary: &Summary) -> Option<(u64, Self)> {
        let State::Published { order, tensors, bytes } = summary.state else { return None };
        Some((order, Self { model: summary.terms.name().into(), step: summary.terms.step, tensors, bytes }))
    }
}

pub(in crate::client) async fn list(call: Call<'_>, model: Option<&str>) -> Result<Vec<VersionInfo>> {
    let (_, summaries) = call.catalog.versions(model, None, call.deadline).await?;
    let mut versions: Vec<_> = summaries.iter().filter_map(VersionInfo::of).collect();
    versions.sort_by(|(a_order, a), (b_order, b)| (&a.model, a_order).cmp(&(&b.model, b_order)));
    Ok(versions.into_iter().map(|(_, version)| version).collect())
}

pub(in crate::client) async fn remove(client: &ClientCore, model: &str, step: Option<u64>) -> Result<u64> {
    let call = client.begin(0)?;
    let (_, mut doomed) = call.catalog.versions(Some(model), None, call.deadline).await?;
    doomed.retain(|summary| {
        summary.state.order().is_some() && step.is_none_or(|step| step == summary.terms.step)
    });
    let retire = Change::Retire(doomed.iter().map(|summary| summary.id).collect());
    call.catalog.change_model(retire, call.deadline).await?;
    client.weights().forget(&call.catalog.namespace().add_to_model(model), step).await;
    Ok(doomed.iter().filter_map(VersionInfo::of).count() as u64)
}

pub(super) async fn change(client: &ClientCore, change: Change) -> Result<Option<Summary>> {
    let call = client.begin(0)?;
    call.catalog.change_model(change, call.deadline).await
}

/// Waits until `ready` makes something of a model's versions. `None` if the deadline comes first.
pub(super) async fn watch<T>(
    client: &ClientCore,
    model: &str,
    deadline: Instant,
    mut ready: impl FnMut(Vec<Summary>) -> Option<T>,
) -> Result<Option<T>> {
    let mut seen = None;
    loop {
        let call = client.begin(0)?;
        match timeout_at(deadline, call.catalog.versions(Some(model), seen, call.deadline)).await {
            Err(_) => return Ok(None),
            Ok(Err(Error::Unavailable(_))) => {}
            Ok(answer) => {
                let (revision, summaries) = answer?;
                if let Some(result) = ready(summaries) {
                    return Ok(Some(result));
                }
                seen = Some(revision);
            }
        }
    }
}

/// Lets go of what a ticket holds. If the leader cannot be told at once, it learns from a heartbeat.
pub(super) async fn release_ticket(client: &ClientCore, ticket: &OpenTicket) {
    let deadline = Instant::now() + client.timeout.min(Duration::from_secs(2));
    client.connection.catalog.unreserve(vec![(ticket.ticket, None)], deadline).await.ok();
}
