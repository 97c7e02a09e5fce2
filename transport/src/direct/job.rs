//! Runs one transfer: picks each leg's path, and shares the requests among tasks.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    Core, Direction, Leg, blocking,
    mapped::{self, Sources},
    peer::{Peer, is_broken},
    portions::{Cursor, MAX_COPIES, Portion},
    regions::Uses,
    request::{Outcome, Terms},
    streamed,
};
use crate::{After, Fence, Place, ReadOnly, TransferError, Writable, cuda, engine::in_real_time, rdma};

/// The payload of one request is within these, if the transfer has as much.
const STREAMED_BYTES: [u64; 2] = [1 << 20, 8 << 20];
const MAPPED_BYTES: [u64; 2] = [64 << 20, mapped::MAX_BYTES];
/// A GPU has no more streams for copies.
const MAPPED_LANES: usize = 4;
/// How often a wait for the GPU looks whether the transfer is still wanted.
const FENCE_SLICE: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Failure {
    pub error: TransferError,
    /// The address of the peer, unless the transfer failed before any was called.
    pub peer: Option<Arc<str>>,
    /// Whether any of a write may have landed.
    pub may_have_written: bool,
}

/// The caller has checked that each leg allows the direction.
pub struct Job {
    terms: Terms,
    after: Vec<Earlier>,
    cancelled: CancellationToken,
    has_failed: CancellationToken,
    failure: Mutex<Option<(TransferError, Option<Arc<str>>)>>,
}

/// Work on one of this side's GPUs that a transfer follows.
enum Earlier {
    Device(u32),
    Fence(Arc<Fence>),
}

/// The legs that take one path to one peer.
struct Route {
    peer: Arc<Peer>,
    is_local: bool,
    /// Only for the path between GPUs.
    sources: Option<Sources>,
    cursor: Mutex<Cursor>,
}

impl Job {
    /// It follows `fences`, and the work that each local region named when it was exposed.
    pub fn new(
        core: Arc<Core>,
        legs: Arc<Vec<Leg>>,
        direction: Direction,
        fences: Vec<Arc<Fence>>,
        deadline: Instant,
    ) -> Result<Arc<Self>, TransferError> {
        let mut after = Vec::from_iter(fences.into_iter().map(Earlier::Fence));
        for place in BTreeSet::from_iter(legs.iter().map(|leg| leg.local.place)) {
            match place {
                Place::Host | Place::Cuda { after: After::NOTHING, .. } => {}
                Place::Cuda { ordinal, after: After::Device } => after.push(Earlier::Device(ordinal)),
                Place::Cuda { ordinal, after: After::Stream(stream) } => {
                    let _uses = Uses::of(legs.iter().map(|leg| &leg.local))?;
                    // SAFETY: a stream stays valid for as long as the memory that names it is in use.
                    let fence = unsafe { Fence::record(ordinal, stream, in_real_time(deadline)) }?;
                    after.push(Earlier::Fence(Arc::new(fence)));
                }
            }
        }
        Ok(Arc::new(Self {
            terms: Terms { core, legs, direction, deadline, may_have_written: false.into() },
            after,
            cancelled: CancellationToken::new(),
            has_failed: CancellationToken::new(),
            failure: Mutex::default(),
        }))
    }

    /// Makes it end soon. What a write has sent may then still land until its deadline.
    pub fn cancel(&self) {
        self.cancelled.cancel();
    }

    /// When this returns, nothing of the transfer touches either side any more.
    pub async fn run(self: Arc<Self>) -> Result<(), Failure> {
        match self.unless_ended(self.wait_for_gpus()).await {
            Ok(()) => {
                let mut by_peer = BTreeMap::<_, Vec<_>>::new();
                for (position, Leg { remote, .. }) in
                    self.terms.legs.iter().enumerate().filter(|(_, leg)| leg.bytes() > 0)
                {
                    by_peer.entry((remote.address.clone(), remote.endpoint)).or_default().push(position);
                }
                let serve =
                    |((address, id), legs)| self.run_peer(self.terms.core.peer(address, Some(id)), legs);
                join_all(Vec::from_iter(by_peer.into_iter().map(serve))).await;
            }
            Err(error) => self.fail(error, None),
        }
        let may_have_written = self.terms.may_have_written.load(Relaxed);
        self.failure
            .lock()
            .take()
            .map_or(Ok(()), |(error, peer)| Err(Failure { error, peer, may_have_written }))
    }

    async fn wait_for_gpus(&self) -> Result<(), TransferError> {
        for earlier in &self.after {
            match earlier {
                &Earlier::Device(ordinal) => {
                    // SAFETY: no stream is named.
                    blocking(move || unsafe {
                        cuda::wait(ordinal, After::Device, std::time::Instant::now())
                    })
                    .await??;
                }
                Earlier::Fence(fence) => {
                    let mut waited = fence.wait(std::time::Instant::now());
                    while let (Err(TransferError::Deadline), fence) = (&waited, fence.clone()) {
                        waited =
                            blocking(move || fence.wait(std::time::Instant::now() + FENCE_SLICE)).await?;
                    }
                    waited?;
                }
            }
        }
        Ok(())
    }

    async fn run_peer(self: &Arc<Self>, peer: Arc<Peer>, legs: Vec<usize>) {
        let routes = match self.unless_ended(self.routes(&peer, legs)).await {
            Ok(routes) => routes,
            Err(error) => return self.fail(error, Some(&peer)),
        };
        let mut lanes = routes.into_iter().flat_map(|(route, lanes)| std::iter::repeat_n(route, lanes));
        let (first, mut others) = (lanes.next(), JoinSet::new());
        lanes.for_each(|route| drop(others.spawn(self.clone().run_lane(route))));
        if let Some(route) = first {
            self.clone().run_lane(route).await;
        }
        while let Some(ended) = others.join_next().await {
            ended.unwrap_or_else(|panic| self.fail(io::Error::other(panic).into(), None));
        }
    }

    /// Each with its number of lanes.
    async fn routes(
        &self,
        peer: &Arc<Peer>,
        legs: Vec<usize>,
    ) -> Result<Vec<(Arc<Route>, usize)>, TransferError> {
        let is_local = peer.greet(&self.terms.core).await?;
        let sources = match is_local {
            true => mapped::prepare(&self.terms, peer, &legs).await?,
            false => Sources::default(),
        };
        let (mapped, streamed): (Vec<_>, Vec<_>) =
            legs.into_iter().partition(|leg| sources.contains_key(leg));
        let route = |legs: Vec<usize>, sources, lanes: usize, [least, most]: [u64; 2]| {
            let bytes = legs.iter().map(|leg| self.terms.legs[*leg].bytes()).fold(0, u64::saturating_add);
            let copies: usize = legs.iter().map(|leg| self.terms.legs[*leg].copies()).sum();
            let portion = bytes.div_ceil(lanes as u64).clamp(least, most);
            let cursor = Mutex::new(Cursor::new(legs, portion));
            let route = Route { peer: peer.clone(), is_local, sources, cursor };
            (Arc::new(route), lanes.min(copies.div_ceil(MAX_COPIES).max(bytes.div_ceil(portion) as usize)))
        };
        let (lanes, sizes) = match peer.rdma.get().filter(|_| !is_local) {
            Some(_) => {
                let lanes =
                    self.terms.core.settings.lanes.max(2 * self.terms.core.settings.nics.usable.len());
                (lanes, [STREAMED_BYTES[0], rdma::REQUEST_BYTES])
            }
            None => (self.terms.core.settings.lanes, STREAMED_BYTES),
        };
        Ok(vec![
            route(mapped, Some(sources), MAPPED_LANES, MAPPED_BYTES),
            route(streamed, None, lanes, sizes),
        ])
    }

    /// After a failure no request is begun, but those under way are finished, so that none lands later.
    async fn run_lane(self: Arc<Self>, route: Arc<Route>) {
        while !self.has_failed.is_cancelled() {
            let Some(portion) = route.cursor.lock().next(&self.terms.legs) else { return };
            let moved = tokio::select! {
                biased;
                () = self.cancelled.cancelled() => Err(interrupted()),
                moved = self.move_portion(&route, &portion) => moved,
            };
            moved.unwrap_or_else(|error| self.fail(error, Some(&route.peer)));
        }
    }

    async fn move_portion(&self, route: &Route, portion: &Portion) -> Result<(), TransferError> {
        let uses = Uses::of(Vec::from_iter(portion.legs().map(|leg| &self.terms.legs[leg].local)))?;
        let Route { peer, is_local, sources, .. } = route;
        let attempts = async {
            let _permit = peer.permits.acquire().await;
            let mut has_broken = false;
            loop {
                let outcome = match (sources, self.terms.direction) {
                    (Some(sources), _) => mapped::copy(&self.terms, peer, sources, &uses, portion).await,
                    (None, Direction::Read) => {
                        streamed::copy::<Writable>(&self.terms, peer, *is_local, &uses, portion).await
                    }
                    (None, Direction::Write) => {
                        streamed::copy::<ReadOnly>(&self.terms, peer, *is_local, &uses, portion).await
                    }
                };
                match outcome {
                    Ok(Outcome::Moved) => return Ok(()),
                    // Its answer has corrected our reading of its clock.
                    Ok(Outcome::Late) => {}
                    Err(error) if is_broken(&error) && !std::mem::replace(&mut has_broken, true) => {
                        peer.drop_connections();
                    }
                    Err(error) if self.terms.may_have_written.load(Relaxed) && may_still_land(&error) => {
                        self.fail(error, Some(peer));
                        sleep_until(self.terms.deadline).await;
                        return Ok(());
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        uses.guard(self.terms.deadline, attempts).await
    }

    /// For work that touches no memory.
    async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, TransferError>>,
    ) -> Result<T, TransferError> {
        tokio::select! {
            biased;
            () = self.cancelled.cancelled() => Err(interrupted()),
            () = self.has_failed.cancelled() => Err(interrupted()),
            outcome = timeout_at(self.terms.deadline, work) => outcome.map_err(|_| TransferError::Deadline)?,
        }
    }

    fn fail(&self, error: TransferError, peer: Option<&Peer>) {
        self.failure.lock().get_or_insert((error, peer.map(|peer| peer.address.clone())));
        self.has_failed.cancel();
    }
}

fn interrupted() -> TransferError {
    io::Error::new(io::ErrorKind::Interrupted, "the transfer was cancelled").into()
}

/// Whether a peer may be alive, and still have a request that this side has given up.
fn may_still_land(error: &TransferError) -> bool {
    matches!(error, TransferError::Io(cause) if !is_broken(error) && cause.kind() != io::ErrorKind::ConnectionRefused)
}
