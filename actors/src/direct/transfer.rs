use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use shardwell_transport::direct::Job;
use tokio::{runtime::Handle, sync::watch};

use super::errors;
use crate::{Error, Result};

/// A read or a write that is under way. Poll it, [wait](Self::wait) for it, or `.await` it. Dropping it does not stop it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Transfer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    outcome: Mutex<Option<Result<()>>>,
    ended: Condvar,
    is_done: watch::Sender<bool>,
    stop: Stop,
}

/// Asks work to give up. Clones are one switch.
#[derive(Debug, Clone, Default)]
pub(super) struct Stop(watch::Sender<bool>);

/// Gives the transfer its outcome however its task ends.
struct Running(Transfer, Result<()>);

impl Transfer {
    pub(super) fn spawn<F>(runtime: &Handle, work: impl FnOnce(Stop) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let transfer = Self::with(None);
        let (mut running, work) =
            (Running(transfer.clone(), Err(Error::Closed)), work(transfer.0.stop.clone()));
        runtime.spawn(async move {
            running.1 = work.await;
            drop(running);
        });
        transfer
    }

    pub(super) fn failed(error: Error) -> Self {
        Self::with(Some(Err(error)))
    }

    fn with(outcome: Option<Result<()>>) -> Self {
        let is_done = watch::Sender::new(outcome.is_some());
        Self(Arc::new(Shared {
            outcome: outcome.into(),
            ended: Condvar::new(),
            is_done,
            stop: Stop::default(),
        }))
    }

    /// How it ended, if it has. From then on nothing of it touches either side's memory.
    pub fn poll(&self) -> Option<Result<()>> {
        self.0.outcome.lock().clone()
    }

    /// Blocks until it has ended.
    pub fn wait(&self) -> Result<()> {
        loop {
            if let Some(outcome) = self.wait_for(Duration::from_secs(3600)) {
                return outcome;
            }
        }
    }

    /// Like [`poll`](Self::poll), but it blocks for up to `limit` first.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<()>> {
        let mut outcome = self.0.outcome.lock();
        self.0.ended.wait_while_for(&mut outcome, |outcome| outcome.is_none(), limit);
        outcome.clone()
    }

    /// Makes it end soon, with [`Error::Interrupted`]. What a write has already sent may land until its timeout.
    pub fn cancel(&self) {
        self.0.stop.set();
    }
}

impl IntoFuture for Transfer {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            self.0.is_done.subscribe().wait_for(|is_done| *is_done).await.ok();
            self.poll().unwrap_or(Err(Error::Closed))
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Self(Transfer(shared), outcome) = self;
        *shared.outcome.lock() = Some(outcome.clone());
        shared.ended.notify_all();
        shared.is_done.send_replace(true);
    }
}

impl Stop {
    pub fn set(&self) {
        self.0.send_replace(true);
    }

    async fn wait(&self) {
        self.0.subscribe().wait_for(|is_set| *is_set).await.ok();
    }

    /// For work that may be dropped at any point.
    pub async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.wait() => Err(Error::Interrupted),
            outcome = work => outcome,
        }
    }

    /// A job has tasks of its own, so it is cancelled and then awaited.
    pub async fn run(&self, job: Arc<Job>) -> Result<()> {
        let mut running = std::pin::pin!(job.clone().run());
        let outcome = tokio::select! {
            biased;
            () = self.wait() => {
                job.cancel();
                running.await
            }
            outcome = &mut running => outcome,
        };
        outcome.map_err(errors::of_job)
    }
}
