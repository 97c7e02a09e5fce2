//! A rank's part in one draft: write, finish, and stay until the version is out.

use std::sync::Arc;

use shardwell_store::{
    Pin,
    models::{Change, Failure, Needs, State, Summary, Terms, Which},
};
use tokio::time::Instant;

use super::{
    PublishOptions,
    delta::{self, DeltaWriter},
    duplicates,
    items::{Item, items},
    shards::ShardWriter,
};
use crate::{
    Error, Put, PutOptions, Result,
    client::{
        lifetime::ClientCore,
        weights::{loans::Loan, manifest::Listing, versions},
    },
    cluster::OpenTicket,
    deadline::deadline_after,
    direct::Region,
    error::invalid,
};

/// A version that is being published. If any rank drops its draft or dies, nothing of it is left.
pub struct Draft {
    client: ClientCore,
    ticket: Arc<OpenTicket>,
    pub(super) id: u64,
    terms: Terms,
    options: PublishOptions,
    shards: ShardWriter,
    /// Set while shards may be missing, so that a failed or cancelled `add` cannot be published.
    torn: bool,
    /// As this rank last heard.
    pub(super) last_state: State,
}

pub(super) fn describe(terms: &Terms, cause: &str) -> String {
    format!("cannot publish step {} of model {:?}: {cause}", terms.step, terms.name())
}

fn aborted(terms: &Terms, cause: &str) -> Error {
    Error::Aborted(describe(terms, cause))
}

impl Draft {
    pub(super) fn new(
        client: &ClientCore,
        ticket: Arc<OpenTicket>,
        id: u64,
        terms: &Terms,
        options: &PublishOptions,
    ) -> Self {
        let placement = PutOptions {
            replicas: options.replicas,
            preferred_nodes: options.preferred_nodes.clone(),
            pin: Pin::Hard,
            spread: true,
            ..PutOptions::default()
        };
        Self {
            client: client.clone(),
            shards: ShardWriter::new(client.clone(), id, options.rank, ticket.ticket, placement),
            ticket,
            id,
            terms: terms.clone(),
            options: options.clone(),
            torn: false,
            last_state: State::Draft,
        }
    }

    /// Goes on over another caller's sockets.
    pub(in crate::client) fn move_to(&mut self, client: &ClientCore) {
        (self.client, self.shards.client) = (client.clone(), client.clone());
    }

    /// Comes before the first write. A cluster that is not upgraded yet gets whole tensors in the place of deltas.
    pub(super) async fn prepare(&mut self, is_in_place: bool) -> Result<()> {
        let PublishOptions { rank, replicas, delta, .. } = self.options;
        let old = self.client.weights().baselines.lock().remove(&(self.terms.model.clone(), rank));
        let prepare = async {
            let needs = Needs { is_in_place, ..Needs::default() };
            let rely = Change::Rely { id: self.id, rank, needs };
            let may_rely = (delta || is_in_place) && versions::change(&self.client, rely).await?.is_some();
            if is_in_place && !may_rely {
                return Err(Error::Incompatible(
                    "publishing in place needs all masters to be upgraded".into(),
                ));
            }
            let Some(old) = old.filter(|old| may_rely && delta && old.replicas == replicas) else {
                return Ok((may_rely && delta).then_some(None));
            };
            // The ticket keeps the base, and so its own bases, until this version does.
            let (model, which) = (self.terms.model.clone(), Which::Step(old.step));
            let base =
                versions::change(&self.client, Change::Open { model, which, holder: self.ticket.ticket })
                    .await?;
            Ok(Some(base.filter(|base| base.id == old.id).map(|base| (old, base))))
        };
        match prepare.await {
            Ok(old) => {
                let new = delta::blank(self.id, self.terms.step, replicas);
                self.shards.delta = old.map(|old| DeltaWriter::new(new, old));
                Ok(())
            }
            Err(error) => Err(self.fail(error.before_publication()).await),
        }
    }

    /// Writes tensors and shards, each a [`Put`] under the tensor's name. A failure ends the draft for all ranks.
    pub async fn add(&mut self, tensors: &[Put<'_>]) -> Result<()> {
        self.add_items(items(tensors, self.options.delta).as_deref().map_err(Error::clone)).await
    }

    pub(super) async fn add_items(&mut self, items: Result<&[Item<'_>]>) -> Result<()> {
        if std::mem::replace(&mut self.torn, true) {
            return Err(aborted(&self.terms, "an earlier write failed"));
        }
        if let Err(error) = async { Box::pin(self.shards.add(items?)).await }.await {
            return Err(self.fail(error).await);
        }
        self.torn = false;
        Ok(())
    }

    /// Ends the draft for all ranks, and tells them why.
    pub async fn abandon(mut self, cause: String) {
        self.fail(Error::Aborted(cause)).await;
    }

    /// Waits for the other ranks, and returns when the version is visible.
    pub async fn publish(mut self) -> Result<()> {
        self.conclude(&mut Vec::new()).await
    }

    /// A success takes the `regions` of the shards that are in place, and ends the rank's earlier version that was.
    pub(super) async fn conclude(&mut self, regions: &mut Vec<Region>) -> Result<()> {
        self.finish().await?;
        let (weights, Terms { model, step, .. }, rank) =
            (self.client.weights(), &self.terms, self.options.rank);
        if let Some(delta) = self.shards.delta.take() {
            weights.baselines.lock().insert((model.clone(), rank), delta.new);
        }
        let loan = Loan { step: *step, ticket: self.ticket.clone(), regions: std::mem::take(regions) };
        if let Some(earlier) =
            weights.loans.replace(model, rank, Some(loan).filter(|loan| !loan.regions.is_empty()))
        {
            earlier.release().await;
            versions::release_ticket(&self.client, &earlier.ticket).await;
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        if self.torn {
            return Err(aborted(&self.terms, "an earlier write failed"));
        }
        let (id, deadline) = (self.id, deadline_after(self.options.wait));
        if let Some(needs) = self.shards.delta.as_ref().map(|delta| delta.needs.clone())
            && let Err(error) =
                versions::change(&self.client, Change::Rely { id, rank: self.options.rank, needs }).await
        {
            return Err(self.fail(error.before_publication()).await);
        }
        let mut summary =
            self.change(Change::Finish { id, rank: self.options.rank, shards: self.shards.written }).await?;
        if summary.state == State::Draft && summary.finished == summary.terms.ranks {
            summary = match self.verify(summary.shards).await {
                Ok(publish) => self.change(publish).await?,
                Err(error) => return Err(self.fail(error).await),
            };
        }
        self.wait(summary, deadline, |_| false, None).await
    }

    /// Once this rank has finished, another may publish the version without it hearing.
    async fn change(&self, change: Change) -> Result<Summary> {
        match versions::change(&self.client, change).await {
            Err(Error::Unavailable(cause) | Error::OutcomeUnknown(cause)) => Err(self.unknown(&cause)),
            other => other?.ok_or_else(|| self.unknown("this rank was silent for too long")),
        }
    }

    fn unknown(&self, cause: &str) -> Error {
        let Terms { model, step, .. } = &self.terms;
        Error::OutcomeUnknown(format!("step {step} of model {model:?} may or may not be published: {cause}"))
    }

    async fn verify(&self, shards: u64) -> Result<Change> {
        let listing = Listing::fetch(&self.client, self.id).await?;
        let manifest = listing.manifest()?;
        match (listing.count, manifest.len() as u64) {
            (found, _) if found != shards => {
                Err(Error::Unavailable("shards were lost with their node".into()))
            }
            (_, 0) => Err(invalid!("no rank gave a tensor")),
            (_, tensors) => {
                duplicates::compare(&self.client, &listing).await?;
                let bytes = manifest.values().map(|(spec, _)| spec.size()).fold(0, u64::saturating_add);
                Ok(Change::Publish { id: self.id, tensors, bytes })
            }
        }
    }

    /// Ends the draft for all ranks. Returns `error`, or the earlier cause that it follows from.
    async fn fail(&mut self, error: Error) -> Error {
        let failure = Failure { rank: self.options.rank, cause: error.to_string() };
        // The catalog shortens a long cause.
        let is_own = |first: &Failure| first.rank == failure.rank && failure.cause.starts_with(&first.cause);
        match versions::change(&self.client, Change::Report { id: self.id, failure: failure.clone() }).await {
            Ok(Some(Summary { state: State::Reported(first), .. })) if is_own(&first) => error,
            Ok(Some(summary)) => self
                .outcome(&summary)
                .and_then(Result::err)
                .unwrap_or_else(|| self.unknown(&failure.to_string())),
            Ok(None) => aborted(&self.terms, "this rank was silent for too long"),
            Err(_) => error,
        }
    }

    /// `None` while it is still a draft.
    fn outcome(&mut self, summary: &Summary) -> Option<Result<()>> {
        self.last_state = summary.state.clone();
        Some(match &summary.state {
            State::Draft => return None,
            State::Published { .. } | State::Retired | State::Lost { .. } => Ok(()),
            State::Superseded => {
                Err(aborted(&self.terms, "another rank began it again, or with other `ranks` or `keep`"))
            }
            State::Failed(cause) => Err(aborted(&self.terms, cause)),
            State::Reported(failure) => Err(aborted(&self.terms, &failure.to_string())),
        })
    }

    /// Returns when the draft is `far_enough` or published. At the deadline it ends the draft for all ranks. If a
    /// rank's `death` is the reason, ranks that come later are told too.
    pub(super) async fn wait(
        &mut self,
        mut summary: Summary,
        deadline: Instant,
        far_enough: impl Fn(&Summary) -> bool,
        death: Option<String>,
    ) -> Result<()> {
        let settled = |summary: &Summary| summary.state != State::Draft || far_enough(summary);
        if !settled(&summary) {
            let ready = |summaries: Vec<Summary>| {
                let Some(newer) = summaries.into_iter().find(|newer| newer.id == summary.id) else {
                    return Some(false);
                };
                summary = newer;
                settled(&summary).then_some(true)
            };
            match versions::watch(&self.client, self.terms.name(), deadline, ready).await? {
                Some(true) => {}
                Some(false) => return Err(self.unknown("this rank was silent for too long")),
                None => {
                    let Summary { enlisted, finished, terms: Terms { ranks, .. }, .. } = summary;
                    let (id, rank) = (self.id, self.options.rank);
                    let late = format!("of {ranks} ranks, {enlisted} began and {finished} finished in time");
                    let end = death.map_or(Change::Fail { id, cause: late }, |cause| Change::Report {
                        id,
                        failure: Failure { rank, cause: format!("it gave up, since {cause}") },
                    });
                    summary = self.change(end).await?;
                }
            }
        }
        let outcome = self.outcome(&summary).unwrap_or(Ok(()));
        if outcome.is_err() {
            versions::release_ticket(&self.client, &self.ticket).await;
        }
        outcome
    }
}
