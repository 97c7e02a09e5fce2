//! A rank's part in publishing: enlist, write, finish, and stay until the version is out.

use std::{sync::Arc, time::Duration};

use shardwell_store::{
    Pin,
    models::{self, Change, Failure, State, Summary, Terms},
};
use tokio::time::Instant;

use super::{WAVE_BYTES, manifest::Manifest, versions, waves};
use crate::{
    Error, Put, PutOptions, Result,
    client::{call::ClientCore, write::write},
    cluster::OpenTicket,
    deadline::deadline_after,
    error::invalid,
};

/// How often a rank starts again because another has. More would mean that two trainers share a name.
const MAX_RESTARTS: u32 = 3;

/// How one rank publishes. All ranks must give the same `ranks` and `keep`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PublishOptions {
    /// This rank, from 0.
    pub rank: u32,
    /// How many ranks publish.
    pub ranks: u32,
    /// How many of the model's versions stay, the new one included.
    pub keep: u32,
    /// Copies of each shard, each on a node of its own.
    pub replicas: u8,
    /// Names of nodes to try first. Without any, shards are spread over all nodes, so that readers are too.
    pub preferred_nodes: Vec<String>,
    /// How long to wait for the other ranks: to begin, and again to finish.
    pub wait: Duration,
}

impl Default for PublishOptions {
    fn default() -> Self {
        Self {
            rank: 0,
            ranks: 1,
            keep: 2,
            replicas: 1,
            preferred_nodes: Vec::new(),
            wait: Duration::from_secs(600),
        }
    }
}

/// A version that is being published. If any rank drops its draft or dies, nothing of it is left.
pub struct Draft {
    client: ClientCore,
    ticket: Arc<OpenTicket>,
    id: u64,
    terms: Terms,
    options: PublishOptions,
    shards: u32,
    /// Set while shards may be missing, so that a failed or cancelled `add` cannot be published.
    torn: bool,
    /// As this rank last heard.
    last_state: State,
}

pub(in crate::client) async fn publish(
    client: &ClientCore,
    model: &str,
    step: u64,
    tensors: &[Put<'_>],
    options: &PublishOptions,
) -> Result<()> {
    let mut restarts = 0..MAX_RESTARTS;
    loop {
        let mut draft = draft(client, model, step, options).await?;
        let published = async {
            draft.add(tensors).await?;
            draft.conclude().await
        };
        let result = published.await;
        if draft.last_state != State::Superseded || restarts.next().is_none() {
            return result;
        }
    }
}

pub(in crate::client) async fn draft(
    client: &ClientCore,
    model: &str,
    step: u64,
    options: &PublishOptions,
) -> Result<Draft> {
    let terms = Terms {
        model: client.connection.catalog.namespace().add_to_model(model),
        step,
        ranks: options.ranks,
        keep: options.keep,
    };
    terms.check(options.rank).map_err(Error::InvalidArgument)?;
    let (deadline, mut restarts) = (deadline_after(options.wait), 0..MAX_RESTARTS);
    loop {
        let (ticket, options) = (client.connection.catalog.tickets().open(), options.clone());
        let enlist = Change::Enlist { terms: terms.clone(), rank: options.rank, holder: ticket.ticket };
        let summary = match versions::change(client, enlist).await {
            Err(Error::Conflict(cause)) => return Err(Error::Conflict(describe(&terms, &cause))),
            other => other?.ok_or_else(|| aborted(&terms, "it vanished"))?,
        };
        let (client, terms) = (client.clone(), terms.clone());
        let mut draft = Draft {
            client,
            ticket,
            id: summary.id,
            terms,
            options,
            shards: 0,
            torn: false,
            last_state: State::Draft,
        };
        match draft.wait(summary, deadline, |summary| summary.enlisted == summary.terms.ranks).await {
            // A rank reports a failure only after all have begun, so this draft is no leftover.
            Err(error) if matches!(draft.last_state, State::Reported(_)) => return Err(error),
            // The draft may have been left by ranks that are gone, and nothing is written yet.
            Err(Error::Aborted(_)) if Instant::now() < deadline && restarts.next().is_some() => {}
            gathered => return gathered.map(|()| draft),
        }
    }
}

fn describe(terms: &Terms, cause: &str) -> String {
    format!("cannot publish step {} of model {:?}: {cause}", terms.step, terms.name())
}

fn aborted(terms: &Terms, cause: &str) -> Error {
    Error::Aborted(describe(terms, cause))
}

impl Draft {
    /// Writes tensors and shards, each a [`Put`] under the tensor's name. A failure ends the draft for all ranks.
    pub async fn add(&mut self, tensors: &[Put<'_>]) -> Result<()> {
        if std::mem::replace(&mut self.torn, true) {
            return Err(aborted(&self.terms, "an earlier write failed"));
        }
        let options = PutOptions {
            replicas: self.options.replicas,
            preferred_nodes: self.options.preferred_nodes.clone(),
            pin: Pin::Hard,
            spread: true,
            ..PutOptions::default()
        };
        for wave in waves(tensors, WAVE_BYTES, Put::element_bytes) {
            if let Err(error) = self.write(&wave, &options).await {
                return Err(self.fail(error).await);
            }
        }
        self.torn = false;
        Ok(())
    }

    /// Waits for the other ranks, and returns when the version is visible.
    pub async fn publish(mut self) -> Result<()> {
        self.conclude().await
    }

    async fn write(&mut self, tensors: &[&Put<'_>], options: &PutOptions) -> Result<()> {
        let mut puts = Vec::with_capacity(tensors.len());
        for put in tensors {
            let named = |error| invalid!("tensor {:?}: {error}", put.key);
            if put.content().map_err(named)?.tensor.is_none() || str::from_utf8(put.key.as_bytes()).is_err() {
                return Err(invalid!("{:?} must be a tensor, with a name in UTF-8", put.key));
            }
            puts.push(put.standalone_as(models::shard_key(
                self.id,
                self.options.rank,
                self.shards,
                self.client.connection.catalog.namespace(),
                put.key.as_bytes(),
            )));
            self.shards += 1;
        }
        write(self.client.begin(puts.len())?, &puts, options).await.into_iter().try_for_each(|result| {
            match result {
                // A version that lacks it is never published, so nothing is left unknown.
                Err(Error::OutcomeUnknown(cause)) => Err(Error::Unavailable(cause)),
                other => other.map(drop),
            }
        })
    }

    async fn conclude(&mut self) -> Result<()> {
        if self.torn {
            return Err(aborted(&self.terms, "an earlier write failed"));
        }
        let (id, deadline) = (self.id, deadline_after(self.options.wait));
        let mut summary =
            self.change(Change::Finish { id, rank: self.options.rank, shards: self.shards.into() }).await?;
        if summary.state == State::Draft && summary.finished == summary.terms.ranks {
            summary = match self.verify(summary.shards).await {
                Ok(publish) => self.change(publish).await?,
                Err(error) => return Err(self.fail(error).await),
            };
        }
        self.wait(summary, deadline, |_| false).await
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
        let manifest = Manifest::fetch(&self.client, self.id).await?;
        match (manifest.shards, manifest.tensors.len() as u64) {
            (found, _) if found != shards => {
                Err(Error::Unavailable("shards were lost with their node".into()))
            }
            (_, 0) => Err(invalid!("no rank gave a tensor")),
            (_, tensors) => {
                let bytes =
                    manifest.tensors.values().map(|(spec, _)| spec.size()).fold(0, u64::saturating_add);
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
            State::Published { .. } | State::Retired => Ok(()),
            State::Superseded => {
                Err(aborted(&self.terms, "another rank began it again, or with other `ranks` or `keep`"))
            }
            State::Failed(cause) => Err(aborted(&self.terms, cause)),
            State::Reported(failure) => Err(aborted(&self.terms, &failure.to_string())),
        })
    }

    /// Returns when the draft is `far_enough` or published. At the deadline it ends the draft for all ranks.
    async fn wait(
        &mut self,
        mut summary: Summary,
        deadline: Instant,
        far_enough: impl Fn(&Summary) -> bool,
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
                    let cause = format!("of {ranks} ranks, {enlisted} began and {finished} finished in time");
                    summary = self.change(Change::Fail { id: self.id, cause }).await?;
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
