//! How a rank comes together with the others in one draft.

use std::time::{Duration, SystemTime};

use shardwell_store::models::{self, Attempt, Change, Entrant, Failure, State, Summary, Terms, UnixMillis};
use tokio::time::{Instant, sleep};

use super::{
    PublishOptions,
    draft::{Draft, describe},
};
use crate::{
    Error, Result,
    client::{lifetime::ClientCore, weights::versions},
    deadline::deadline_after,
};

/// How often a rank starts again because another has. More would mean that two trainers share a name.
const MAX_RESTARTS: u32 = 3;
/// How long a rank stays out of a draft that is older than its process, so that another rank of a restart can replace it.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(100);
/// How long a rank that has died is given to come back.
const RETURN_GRACE: Duration = Duration::from_secs(10);

/// One rank's tries at one step.
pub(super) struct Entry<'a> {
    client: &'a ClientCore,
    terms: Terms,
    options: &'a PublishOptions,
    entrant: Entrant,
    restarts: u32,
    /// Whether the rank has met a draft that is older than its process.
    is_newcomer: bool,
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
    pub fn new(client: &'a ClientCore, model: &str, step: u64, options: &'a PublishOptions) -> Result<Self> {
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
    pub fn restart(&mut self) -> bool {
        (self.entrant.attempt, self.restarts) = (Attempt::Restarted, self.restarts + 1);
        self.restarts <= MAX_RESTARTS
    }

    /// Returns when all ranks are in one draft.
    pub async fn gather(&mut self) -> Result<Draft> {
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
        let draft = Draft::new(client, ticket, summary.id, terms, options);
        Ok((draft, summary))
    }
}
