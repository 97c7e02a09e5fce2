//! A rank's part in publishing: enlist, write, finish, and stay until the version is out.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use shardwell_store::{
    Pin,
    models::{self, Attempt, Change, Entrant, Failure, State, Summary, Terms, UnixMillis},
};
use tokio::time::{Instant, sleep};

use super::{duplicates, manifest::Manifest, shards::ShardWriter, versions};
use crate::{
    Error, Put, PutOptions, Result, client::call::ClientCore, cluster::OpenTicket, deadline::deadline_after,
    error::invalid,
};

/// How often a rank starts again because another has. More would mean that two trainers share a name.
const MAX_RESTARTS: u32 = 3;
/// How long a rank stays out of a draft that is older than its process, so that another rank of a restart can replace it.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(100);
/// How long a rank that has died is given to come back.
const RETURN_GRACE: Duration = Duration::from_secs(10);

/// How one rank publishes. All ranks must give the same `ranks`, `keep` and `run`.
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
    /// A name that is new each time the trainer starts. Ranks with different names never share a version.
    pub run: Option<String>,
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
            run: None,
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
    shards: ShardWriter,
    /// Set while shards may be missing, so that a failed or cancelled `add` cannot be published.
    torn: bool,
    /// As this rank last heard.
    last_state: State,
}

/// One rank's tries at one step.
struct Entry<'a> {
    client: &'a ClientCore,
    terms: Terms,
    options: &'a PublishOptions,
    entrant: Entrant,
    restarts: u32,
    /// Whether the rank has met a draft that is older than its process.
    is_newcomer: bool,
}

pub(in crate::client) async fn publish(
    client: &ClientCore,
    model: &str,
    step: u64,
    tensors: &[Put<'_>],
    options: &PublishOptions,
) -> Result<()> {
    let mut entry = Entry::new(client, model, step, options)?;
    loop {
        let mut draft = entry.gather().await?;
        let published = async {
            draft.add(tensors).await?;
            draft.conclude().await
        };
        let result = published.await;
        if draft.last_state != State::Superseded || !entry.restart() {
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
    Entry::new(client, model, step, options)?.gather().await
}

/// Tells the other ranks, also those yet to come, that this one will not do its part.
pub(in crate::client) async fn decline(
    client: &ClientCore,
    model: &str,
    step: u64,
    options: &PublishOptions,
    cause: String,
) -> Result<()> {
    let mut entry = Entry::new(client, model, step, options)?;
    entry.entrant.attempt = Attempt::Insisting;
    let (draft, _) = entry.enter().await?;
    let failure = Failure { rank: options.rank, cause };
    versions::change(client, Change::Report { id: draft.id, failure }).await.map(drop)
}

fn unix_millis(time: SystemTime) -> UnixMillis {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as UnixMillis)
}

impl<'a> Entry<'a> {
    fn new(client: &'a ClientCore, model: &str, step: u64, options: &'a PublishOptions) -> Result<Self> {
        let model = client.connection.catalog.namespace().add_to_model(model);
        let terms = Terms { model, step, ranks: options.ranks, keep: options.keep };
        terms.check(options.rank).map_err(Error::InvalidArgument)?;
        options.run.as_deref().map_or(Ok(()), models::check_run).map_err(Error::InvalidArgument)?;
        let entrant = Entrant {
            run: options.run.clone(),
            born: unix_millis(client.connection.env.born()),
            began: unix_millis(SystemTime::now()),
            wait: options.wait.as_millis().try_into().unwrap_or(u64::MAX),
            attempt: Attempt::First,
        };
        Ok(Self { client, terms, options, entrant, restarts: 0, is_newcomer: false })
    }

    /// Returns whether the rank may start again.
    fn restart(&mut self) -> bool {
        (self.entrant.attempt, self.restarts) = (Attempt::Restarted, self.restarts + 1);
        self.restarts <= MAX_RESTARTS
    }

    /// Returns when all ranks are in one draft.
    async fn gather(&mut self) -> Result<Draft> {
        let (mut deadline, mut death) = (deadline_after(self.options.wait), None);
        loop {
            let (mut draft, summary) = self.enter().await?;
            let is_gathered = |summary: &Summary| summary.enlisted == summary.terms.ranks;
            let Err(error) = draft.wait(summary, deadline, is_gathered, death.clone()).await else {
                return Ok(draft);
            };
            // The draft may have been left by ranks that are gone, and nothing is written yet.
            let may_be_leftover = matches!(draft.last_state, State::Superseded | State::Failed(_));
            if !may_be_leftover || Instant::now() >= deadline || !self.restart() {
                return Err(error);
            }
            if let (State::Failed(cause), false) = (&draft.last_state, self.is_newcomer) {
                (deadline, death) = (deadline.min(Instant::now() + RETURN_GRACE), Some(cause.clone()));
            }
        }
    }

    async fn enter(&mut self) -> Result<(Draft, Summary)> {
        let Self { client, terms, options, entrant, is_newcomer, .. } = self;
        let (ticket, rank) = (client.connection.catalog.tickets().open(), options.rank);
        let patience = Instant::now() + RESTART_GRACE.min(options.wait / 2);
        let summary = loop {
            let enter =
                Change::Enter { terms: terms.clone(), rank, holder: ticket.ticket, entrant: entrant.clone() };
            match versions::change(client, enter).await {
                Ok(Some(summary)) => break summary,
                Ok(None) if entrant.attempt == Attempt::First => *is_newcomer = true,
                Ok(None) => return Err(Error::mismatched_answer()),
                Err(Error::Conflict(cause)) => return Err(Error::Conflict(describe(terms, &cause))),
                Err(error) => return Err(error),
            }
            match Instant::now() + ASK_AGAIN < patience {
                true => sleep(ASK_AGAIN).await,
                false => entrant.attempt = Attempt::Insisting,
            }
        };
        let placement = PutOptions {
            replicas: options.replicas,
            preferred_nodes: options.preferred_nodes.clone(),
            pin: Pin::Hard,
            spread: true,
            ..PutOptions::default()
        };
        let draft = Draft {
            client: client.clone(),
            shards: ShardWriter::new(summary.id, rank, ticket.ticket, placement),
            ticket,
            id: summary.id,
            terms: terms.clone(),
            options: options.clone(),
            torn: false,
            last_state: State::Draft,
        };
        Ok((draft, summary))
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
        if let Err(error) = self.shards.add(&self.client, tensors).await {
            return Err(self.fail(error).await);
        }
        self.torn = false;
        Ok(())
    }

    /// Waits for the other ranks, and returns when the version is visible.
    pub async fn publish(mut self) -> Result<()> {
        self.conclude().await
    }

    async fn conclude(&mut self) -> Result<()> {
        if self.torn {
            return Err(aborted(&self.terms, "an earlier write failed"));
        }
        let (id, deadline) = (self.id, deadline_after(self.options.wait));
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
        let mut duplicates = Vec::new();
        let manifest = Manifest::fetch(&self.client, self.id, Some(&mut duplicates)).await?;
        match (manifest.shards, manifest.tensors.len() as u64) {
            (found, _) if found != shards => {
                Err(Error::Unavailable("shards were lost with their node".into()))
            }
            (_, 0) => Err(invalid!("no rank gave a tensor")),
            (_, tensors) => {
                duplicates::compare(&self.client, &duplicates).await?;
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
    async fn wait(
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
