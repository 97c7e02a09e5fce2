//! Hands requests the rails to one node that are known to work, and has the others probed in the background.

use std::{
    fmt, io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};

use super::{
    Nic, NicInfo, Nics, Remote, fabric,
    health::{Backoff, HEDGE_AFTER, Health},
    pairing::{Rail, candidates},
    prober::Probes,
    topology::Distance,
};
use crate::TransferError;

/// How long the first requests to a node wait for a rail before they take TCP.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// Only requests start probes, so a verdict may be out of date after this long without a request.
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// A failure that took this long to show has stalled its caller.
const STALL: Duration = Duration::from_millis(250);
const MAX_PROBES_PER_NODE: usize = 32;

/// What is known of the rails to one node.
#[derive(Debug, Default)]
pub struct Rails(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// `None` until the node has listed its NICs.
    health: Option<Health>,
    listing: Backoff,
    theirs: Vec<Option<NicInfo>>,
    is_probing: bool,
    /// The prober's count of stalls, when the rails were last put in doubt.
    stalls: u64,
    asked_at: Option<Instant>,
    /// Until then, requests wait for probes.
    wait_until: Option<Instant>,
    /// Why the likeliest rail failed in the latest round, or the latest request.
    failure: Option<Failure>,
    is_given_up: bool,
}

#[derive(Debug, Clone)]
struct Failure {
    cause: String,
    /// Otherwise the node did not answer over TCP, which says nothing about RDMA.
    is_of_fabric: bool,
    is_of_request: bool,
}

/// What probing the rails to a node has found.
#[derive(Debug)]
pub struct Survey {
    /// Our NIC and the node's, for each rail that would be used.
    pub rails: Vec<(String, String)>,
    /// Our NICs, and then the node's, that have no rail.
    pub unpaired: (Vec<String>, Vec<String>),
    /// Why a rail failed.
    pub failure: Option<String>,
}

impl Rails {
    /// Notes that a request has fallen back to TCP, and says whether that is news.
    pub fn give_up(&self) -> bool {
        !std::mem::replace(&mut self.0.state.lock().is_given_up, true)
    }

    /// Probes a node as a client would, until each NIC has a rail or has tried them all.
    pub async fn survey(nics: &Nics, remote: &Remote) -> io::Result<Survey> {
        let rails = Self::default();
        rails.0.state.lock().asked_at = Some(Instant::now());
        rails.start_probing(&mut rails.0.state.lock(), nics, remote, false)?;
        loop {
            let changed = rails.0.changed.notified();
            if let Some(state) = Some(rails.0.state.lock()).filter(|state| state.is_settled()) {
                return Ok(state.survey(&nics.usable));
            }
            changed.await;
        }
    }

    /// A rail that works, or why there is none. `None` means that nothing is known yet, and is never the answer if the
    /// client `is_bound` to RDMA. Such a client waits for each probe that might still give it a rail, and
    /// any other until `patience` at most.
    pub(super) async fn choose(
        &self,
        nics: &Nics,
        remote: &Remote,
        is_bound: bool,
        patience: Instant,
        distance: impl Fn(usize) -> Distance,
    ) -> Result<Option<Rail>, TransferError> {
        loop {
            let (changed, now) = (self.0.changed.notified(), Instant::now());
            let wait_until = {
                let state = &mut *self.0.state.lock();
                state.note_request(nics, is_bound, now);
                if !state.is_probing && state.has_work(is_bound, now) {
                    self.start_probing(state, nics, remote, is_bound).map_err(fabric)?;
                }
                let has_rail = !state.in_use().is_empty();
                let is_pending = if has_rail || !is_bound { !state.is_settled() } else { state.is_probing };
                let may_wait = is_bound || !nics.prober.has_kept_waiting.load(Relaxed);
                match state
                    .wait_until
                    .min(Some(patience))
                    .filter(|until| now < *until && is_pending && may_wait)
                {
                    Some(until) => Some(until),
                    None if has_rail => {
                        return Ok(state.health.as_mut().and_then(|health| health.choose(&distance)));
                    }
                    None if is_bound && !state.is_settled() => None,
                    None => {
                        let unexplained = || is_bound.then(|| fabric("no rail works"));
                        return state.why_none(is_bound).or_else(unexplained).map_or(Ok(None), Err);
                    }
                }
            };
            match wait_until {
                Some(until) => {
                    timeout_at(until, changed).await.ok();
                    nics.prober.has_kept_waiting.fetch_or(Instant::now() >= until, Relaxed);
                }
                None => changed.await,
            }
        }
    }

    /// Records that a request failed on a rail after `took`. Returns the cause with the names of both NICs.
    pub(super) fn fail(
        &self,
        nics: &Nics,
        remote: &Remote,
        rail: Rail,
        cause: &str,
        took: Duration,
    ) -> String {
        let (state, stalled) = (&mut *self.0.state.lock(), took >= STALL);
        let cause = state.describe(&nics.usable, remote, rail, cause);
        state.catch_up(nics);
        if state.health.as_mut().is_some_and(|health| health.fail(rail, stalled, Instant::now())) {
            tracing::warn!("RDMA failed {cause}");
            nics.prober.stalls.fetch_add(stalled.into(), Relaxed);
        }
        state.failure = Some(Failure { cause: cause.clone(), is_of_fabric: true, is_of_request: true });
        cause
    }

    /// Records that a call ended while its request was still on a rail. A call with little time ends before the verbs
    /// can report a dead rail, and so would every later one.
    pub(super) fn abandon(&self, nics: &Nics, remote: &Remote, rail: Rail, took: Duration) {
        match took >= STALL {
            true => drop(self.fail(nics, remote, rail, "a request had not ended when its call did", took)),
            false => self.0.state.lock().health.iter_mut().for_each(Health::doubt),
        }
    }

    fn start_probing(
        &self,
        state: &mut State,
        nics: &Nics,
        remote: &Remote,
        is_bound: bool,
    ) -> io::Result<()> {
        let (shared, remote) = (self.0.clone(), remote.clone());
        nics.prober
            .spawn(&nics.usable, async move |probes| shared.probe(&probes, &remote, is_bound).await)?;
        state.is_probing = true;
        Ok(())
    }
}

impl Shared {
    /// Probes rails for as long as any is due.
    async fn probe(&self, probes: &Probes, remote: &Remote, is_bound: bool) {
        if self.state.lock().health.is_none() {
            let listed = {
                let _permit = probes.permits.acquire().await;
                remote.list_nics().await
            };
            self.state.lock().take_listing(listed, &probes.nics, remote, is_bound);
        }
        let (mut running, mut has_failed) = (FuturesUnordered::new(), false);
        loop {
            let may_start = {
                let mut state = self.state.lock();
                let is_due = state.due(Instant::now()).is_some();
                state.is_probing = is_due || !running.is_empty();
                self.changed.notify_waiters();
                if !state.is_probing {
                    return;
                }
                is_due && running.len() < MAX_PROBES_PER_NODE
            };
            tokio::select! {
                permit = probes.permits.acquire(), if may_start => {
                    let begun = self.state.lock().begin_probe();
                    running.extend(begun.map(|rail| async move {
                        let _permit = permit;
                        (rail, probes.probe(remote, rail).await)
                    }));
                }
                Some((rail, probed)) = running.next() => {
                    let state = &mut *self.state.lock();
                    state.end_probe(rail, probed.is_ok());
                    if let Err(error) = probed {
                        let cause = state.describe(&probes.nics, remote, rail, &error);
                        let is_of_fabric = matches!(error, TransferError::Fabric(_));
                        tracing::debug!("an RDMA probe failed {cause}");
                        let is_explained = state.failure.as_ref().is_some_and(|failure| failure.is_of_fabric);
                        if !(std::mem::replace(&mut has_failed, true) && is_explained) {
                            state.failure = Some(Failure { cause, is_of_fabric, is_of_request: false });
                        }
                    }
                }
                () = sleep(HEDGE_AFTER / 4), if !may_start => {}
            }
        }
    }
}

impl State {
    fn in_use(&self) -> &[Rail] {
        self.health.as_ref().map_or(&[], Health::in_use)
    }

    fn is_settled(&self) -> bool {
        self.health.as_ref().map_or(self.failure.is_some(), Health::is_settled)
    }

    fn has_work(&self, is_bound: bool, now: Instant) -> bool {
        if self.health.is_some() { self.due(now).is_some() } else { self.listing.is_over(is_bound, now) }
    }

    fn due(&self, now: Instant) -> Option<Rail> {
        self.health.as_ref()?.due(self.asked_at?, now)
    }

    fn note_request(&mut self, nics: &Nics, is_bound: bool, now: Instant) {
        self.catch_up(nics);
        let was_idle = |before: Instant| is_bound && now >= before + IDLE_AFTER && self.in_use().is_empty();
        if self.asked_at.is_none_or(was_idle) {
            self.wait_until = Some(now + FIRST_WAIT);
        }
        self.asked_at = Some(now);
    }

    fn catch_up(&mut self, nics: &Nics) {
        let stalls = nics.prober.stalls.load(Relaxed);
        if std::mem::replace(&mut self.stalls, stalls) != stalls {
            self.health.iter_mut().for_each(Health::doubt);
        }
    }

    fn take_listing(
        &mut self,
        listed: Result<Vec<Option<NicInfo>>, TransferError>,
        ours: &[Nic],
        remote: &Remote,
        is_bound: bool,
    ) {
        let (cause, is_of_fabric) = match listed {
            Ok(theirs) => {
                let rails = candidates(&Vec::from_iter(ours.iter().map(Nic::info)), &theirs);
                let is_hopeless = rails.is_empty();
                (self.health, self.theirs, self.failure) = (Some(Health::new(rails, is_bound)), theirs, None);
                if !is_hopeless {
                    return;
                }
                ("one side has only InfiniBand, and the other only RoCE".into(), true)
            }
            Err(error) => {
                self.listing.fail(1, Instant::now());
                (error.to_string(), false)
            }
        };
        self.failure = Some(Failure {
            cause: format!("to {}: {cause}", remote.address),
            is_of_fabric,
            is_of_request: false,
        });
    }

    fn begin_probe(&mut self) -> Option<Rail> {
        let now = Instant::now();
        let rail = self.due(now)?;
        self.health.as_mut()?.begin_probe(rail, now);
        Some(rail)
    }

    fn end_probe(&mut self, rail: Rail, works: bool) {
        let now = Instant::now();
        self.health.iter_mut().for_each(|health| health.end_probe(rail, works, now));
        if works {
            // The probes of the other NICs get a moment to end too, or the first request would use this NIC alone.
            self.wait_until = self.wait_until.min(Some(now + HEDGE_AFTER));
            self.failure.take_if(|failure| failure.is_of_request);
            self.is_given_up = false;
        }
    }

    fn why_none(&self, is_bound: bool) -> Option<TransferError> {
        let failure = self.failure.clone().filter(|failure| failure.is_of_request || self.is_settled())?;
        match failure.is_of_fabric {
            true => Some(TransferError::Fabric(failure.cause)),
            false => is_bound.then(|| io::Error::other(format!("RDMA {}", failure.cause)).into()),
        }
    }

    fn their_name(&self, nic: usize) -> String {
        match self.theirs.get(nic) {
            Some(Some(NicInfo { device, port, .. })) => format!("{}:{port}", device.escape_debug()),
            _ => format!("NIC {nic}"),
        }
    }

    fn describe(&self, ours: &[Nic], remote: &Remote, rail: Rail, cause: impl fmt::Display) -> String {
        format!(
            "from {} to {} of {}: {cause}",
            ours[rail.ours],
            self.their_name(rail.theirs.into()),
            remote.address
        )
    }

    fn survey(&self, ours: &[Nic]) -> Survey {
        let mut rails = self.in_use().to_vec();
        rails.sort();
        let our_rest = (0..ours.len()).filter(|nic| rails.iter().all(|rail| rail.ours != *nic));
        let is_wanted = |nic: &usize| self.theirs[*nic].as_ref().is_none_or(|nic| !nic.is_far);
        let their_rest = (0..self.theirs.len())
            .filter(is_wanted)
            .filter(|nic| rails.iter().all(|rail| usize::from(rail.theirs) != *nic));
        Survey {
            rails: rails
                .iter()
                .map(|rail| (ours[rail.ours].to_string(), self.their_name(rail.theirs.into())))
                .collect(),
            unpaired: (
                our_rest.map(|nic| ours[nic].to_string()).collect(),
                their_rest.map(|nic| self.their_name(nic)).collect(),
            ),
            failure: self.failure.as_ref().map(|failure| failure.cause.clone()),
        }
    }
}
