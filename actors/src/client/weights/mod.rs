//! Versions of models: all ranks publish a training step together, and any reader pulls its own slices of it.

mod manifest;
mod publish;
mod pull;

use std::time::Duration;

pub use manifest::TensorSpec;
pub use publish::{Draft, PublishOptions};
pub use pull::{Pull, Version};
use serde::Serialize;
use shardwell_store::models::{Change, State, Summary};
use tokio::time::{Instant, timeout_at};

use super::{Client, tickets::OpenTicket};
use crate::{Error, Result, masters::ask};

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
    fn of(summary: &Summary) -> Option<(u64, Self)> {
        let State::Published { order, tensors, bytes } = summary.state else { return None };
        Some((order, Self { model: summary.terms.name().into(), step: summary.terms.step, tensors, bytes }))
    }
}

impl Client {
    /// The published versions of every model or of one: by model, and then in the order of publication.
    pub async fn versions(&self, model: Option<&str>) -> Result<Vec<VersionInfo>> {
        let mut versions: Vec<_> =
            self.summaries(model, None).await?.1.iter().filter_map(VersionInfo::of).collect();
        versions.sort_by(|(a_order, a), (b_order, b)| (&a.model, a_order).cmp(&(&b.model, b_order)));
        Ok(versions.into_iter().map(|(_, version)| version).collect())
    }

    /// Removes one step of a model or all of them, and returns how many. Readers that have one open go on.
    pub async fn remove_versions(&self, model: &str, step: Option<u64>) -> Result<u64> {
        let (_, mut doomed) = self.summaries(Some(model), None).await?;
        doomed.retain(|summary| {
            VersionInfo::of(summary).is_some_and(|(_, info)| step.is_none_or(|step| step == info.step))
        });
        let retire = Change::Retire(doomed.iter().map(|summary| summary.id).collect());
        match self.change_model(retire).await {
            Err(Error::Unavailable(cause)) => {
                Err(Error::OutcomeUnknown(format!("they may or may not be removed: {cause}")))
            }
            other => other.map(|_| doomed.len() as u64),
        }
    }

    /// With a revision that was `seen`, the leader waits a moment for a newer one.
    async fn summaries(&self, model: Option<&str>, seen: Option<u64>) -> Result<(u64, Vec<Summary>)> {
        let namespace = &self.namespace;
        let model = model.map(|model| namespace.enclose_model(model));
        let (revision, mut summaries) =
            ask!(self.links.masters, self.begin(0)?, versions(model.clone(), seen))?;
        summaries.retain(|summary| namespace.has_model(&summary.terms.model));
        Ok((revision, summaries))
    }

    async fn change_model(&self, change: Change) -> Result<Option<Summary>> {
        ask!(self.links.masters, self.begin(0)?, change_model(change.clone()))?.map_err(Error::Conflict)
    }

    /// Waits until `ready` makes something of a model's versions. `None` if the deadline comes first.
    async fn watch<T>(
        &self,
        model: &str,
        deadline: Instant,
        mut ready: impl FnMut(Vec<Summary>) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut seen = None;
        loop {
            match timeout_at(deadline, self.summaries(Some(model), seen)).await {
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

    /// If the leader cannot be told at once, it learns from a heartbeat.
    async fn release_ticket(&self, ticket: &OpenTicket) {
        let deadline = Instant::now() + self.shared.timeout.min(Duration::from_secs(2));
        ask!(self.links.masters, deadline, unreserve(vec![(ticket.ticket, None)].into())).ok();
    }
}

/// Payload that one read or write of a version takes on, so that each part of a large model gets a timeout.
const WAVE_BYTES: u64 = 2 << 30;

/// Cuts items into consecutive groups, each of which closes once it has `limit` bytes.
fn waves<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<Vec<&T>> {
    crate::batch::cut(items, limit, 1 << 16, |item| size(item))
}
