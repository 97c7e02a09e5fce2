//! Transfers by bare addresses in both processes, as Mooncake's engine has them.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};
use shardwell_transport::direct::{Core, Descriptor, Direction, Exposure, Leg};
use tokio::time::Instant;

use super::{
    Endpoint, Reach, Region, Transfer, endpoint::job, errors::of_peer, plan::MAX_COPIES, transfer::Stop,
};
use crate::{Error, Result, Target, address::host_of, error::invalid};

/// Peers whose regions are remembered.
const MAX_PEERS: usize = 4096;

/// Three lists of one length.
pub struct Ranges {
    pub local: Vec<u64>,
    pub remote: Vec<u64>,
    pub sizes: Vec<u64>,
}

/// A peer's regions, by their addresses there.
type Listing = BTreeMap<u64, Descriptor>;
/// This process's regions, by their addresses.
type Registered = BTreeMap<u64, Arc<Region>>;

pub struct ByAddress {
    endpoint: Endpoint,
    shared: Arc<Shared>,
}

struct Shared {
    /// Turns an address and a size that a caller has vouched for into memory.
    borrow: Box<dyn Fn(u64, u64) -> Target<'static> + Send + Sync>,
    /// A transfer keeps those of its start, so that it fails if one is unregistered, and does not take it for a passing one.
    regions: RwLock<Arc<Registered>>,
    listings: Mutex<BTreeMap<String, Arc<Listing>>>,
}

impl ByAddress {
    pub fn new(
        endpoint: Endpoint,
        borrow: impl Fn(u64, u64) -> Target<'static> + Send + Sync + 'static,
    ) -> Self {
        let shared =
            Shared { borrow: Box::new(borrow), regions: RwLock::default(), listings: Mutex::default() };
        Self { endpoint, shared: Arc::new(shared) }
    }

    /// Fails with [`Error::Conflict`] if it overlaps a registered range.
    pub fn register(&self, address: u64, size: u64) -> Result<()> {
        if address == 0 {
            return Err(invalid!("the address is null"));
        }
        self.endpoint.open()?;
        let check = |regions: &Registered| {
            let before = regions.range(..address.saturating_add(size)).next_back();
            match before.filter(|(start, region)| **start + region.descriptor().size() > address) {
                Some((other, _)) => {
                    Err(Error::Conflict(format!("{address:#x} overlaps the range at {other:#x}")))
                }
                None => Ok(()),
            }
        };
        check(&self.shared.regions.read())?;
        // Registering with NICs is slow, so transfers go on meanwhile.
        let region = self.endpoint.expose((self.shared.borrow)(address, size), Reach::Write, ())?;
        let mut regions = self.shared.regions.write();
        check(&regions).map(|()| drop(Arc::make_mut(&mut regions).insert(address, Arc::new(region))))
    }

    pub fn unregister(&self, address: u64) -> Result<()> {
        self.endpoint.open()?;
        let region = Arc::make_mut(&mut self.shared.regions.write()).remove(&address);
        region
            .map(|region| region.release())
            .ok_or_else(|| invalid!("no registered range starts at {address:#x}"))
    }

    /// Runs `work` with the region that has an address, and the offset in it.
    pub fn with_region<T>(&self, address: u64, work: impl FnOnce(&Region, u64) -> Result<T>) -> Result<T> {
        self.endpoint.open()?;
        let regions = self.shared.regions.read();
        let (start, region) = regions
            .range(..=address)
            .next_back()
            .ok_or_else(|| invalid!("{address:#x} is not registered"))?;
        work(region, address - start)
    }

    /// The address and size of each of a peer's regions, the oldest first.
    pub fn list(&self, peer: &str) -> Result<Vec<(u64, u64)>> {
        let (peer, deadline, inner) = (with_brackets(peer)?, self.endpoint.deadline(), self.endpoint.open()?);
        let core = inner.core.clone();
        let listed =
            inner.tasks.spawn(async move { core.list(&peer, deadline).await.map_err(|e| of_peer(&peer, e)) });
        let regions = futures::executor::block_on(listed).unwrap_or(Err(Error::Closed))?;
        Ok(regions.into_iter().map(|(address, descriptor)| (address, descriptor.len)).collect())
    }

    pub fn ping(&self, peer: &str) -> Result<Transfer> {
        let (peer, deadline, inner) = (with_brackets(peer)?, self.endpoint.deadline(), self.endpoint.open()?);
        let core = inner.core.clone();
        let ping = async move { core.ping(&peer, deadline).await.map_err(|error| of_peer(&peer, error)) };
        Ok(Transfer::spawn(&inner.tasks, async move |stop| stop.or(ping).await))
    }

    /// The time limit grows by a nanosecond for each byte.
    pub fn submit(&self, peer: &str, direction: Direction, ranges: Ranges) -> Result<Transfer> {
        let (Ranges { local, remote, sizes }, peer, inner) =
            (&ranges, with_brackets(peer)?, self.endpoint.open()?);
        if local.len() != sizes.len() || remote.len() != sizes.len() || sizes.len() > MAX_COPIES {
            return Err(invalid!(
                "the lists of addresses and sizes must have one length, of at most {MAX_COPIES}"
            ));
        }
        let extra = std::time::Duration::from_nanos(sizes.iter().copied().fold(0, u64::saturating_add));
        let deadline = self.endpoint.with_timeout(self.endpoint.timeout().saturating_add(extra)).deadline();
        let (shared, core, regions) =
            (self.shared.clone(), inner.core.clone(), self.shared.regions.read().clone());
        let run =
            async move |stop| shared.run(&core, &peer, direction, (&ranges, &regions), deadline, &stop).await;
        Ok(Transfer::spawn(&inner.tasks, run))
    }
}

impl Shared {
    async fn run(
        &self,
        core: &Arc<Core>,
        peer: &str,
        direction: Direction,
        ranges: (&Ranges, &Registered),
        deadline: Instant,
        stop: &Stop,
    ) -> Result<()> {
        let attempt = async |listing: &Listing| {
            let mut passing = Vec::new();
            let legs = self.legs(core, listing, ranges, &mut passing)?;
            stop.run(job(core, Arc::new(legs), direction, Vec::new(), deadline)?).await
        };
        let known = self.listings.lock().get(peer).cloned();
        if let Some(listing) = known {
            match attempt(&listing).await {
                // The peer may have registered or restarted since.
                Err(Error::Stale(_) | Error::InvalidArgument(_)) => {}
                outcome => return outcome,
            }
        }
        let listed =
            stop.or(async { core.list(peer, deadline).await.map_err(|error| of_peer(peer, error)) }).await?;
        let listing = Arc::new(Listing::from_iter(listed));
        {
            let mut listings = self.listings.lock();
            if listings.len() >= MAX_PEERS {
                listings.clear();
            }
            listings.insert(peer.into(), listing.clone());
        }
        attempt(&listing).await
    }

    /// A local range that is not registered becomes one of the `passing` regions.
    fn legs(
        &self,
        core: &Arc<Core>,
        listing: &Listing,
        (ranges, regions): (&Ranges, &Registered),
        passing: &mut Vec<Region>,
    ) -> Result<Vec<Leg>> {
        let (mut legs, mut positions) = (Vec::<Leg>::new(), BTreeMap::new());
        // The leg of the last range, and where its regions lie.
        let mut last = (0, 0..0, 0..0);
        for ((&(mut ours), &(mut theirs)), &(mut left)) in
            ranges.local.iter().zip(&ranges.remote).zip(&ranges.sizes)
        {
            while left > 0 {
                if !(last.1.contains(&ours) && last.2.contains(&theirs)) {
                    let found = listing
                        .range(..=theirs)
                        .next_back()
                        .filter(|(start, region)| theirs - **start < region.len);
                    let (start, remote) =
                        found.ok_or_else(|| invalid!("the peer has not registered {theirs:#x}"))?;
                    let registered = regions
                        .range(..=ours)
                        .next_back()
                        .map(|(_, region)| region.exposure())
                        .transpose()?;
                    let local = match registered.filter(|region| region.range().contains(&ours)) {
                        Some(region) => region.clone(),
                        None => self.expose_in_passing(core, ours, left, passing)?,
                    };
                    let position = *positions
                        .entry((local.descriptor.generation, remote.generation))
                        .or_insert_with(|| {
                            legs.push(Leg::new(local.clone(), remote.clone()));
                            legs.len() - 1
                        });
                    last = (position, local.range(), *start..start.saturating_add(remote.len));
                }
                let (position, local, remote) = &last;
                let len = left.min(local.end - ours).min(remote.end.saturating_sub(theirs).max(1));
                legs[*position]
                    .push_run(ours - local.start, theirs - remote.start, len)
                    .map_err(Error::InvalidArgument)?;
                (ours, theirs, left) = (ours + len, theirs.saturating_add(len), left - len);
            }
        }
        Ok(legs)
    }

    fn expose_in_passing(
        &self,
        core: &Arc<Core>,
        address: u64,
        size: u64,
        passing: &mut Vec<Region>,
    ) -> Result<Arc<Exposure>> {
        if address == 0 {
            return Err(invalid!("a local address is null"));
        }
        let exposure = core.expose((self.borrow)(address, size), Reach::Private, Box::new(()));
        let exposure = exposure.map_err(Error::InvalidArgument)?;
        passing.push(Region::new(core.clone(), exposure.clone()));
        Ok(exposure)
    }
}

/// Engines join an IPv6 address and a port with or without brackets.
fn with_brackets(peer: &str) -> Result<String> {
    let host = host_of(peer)?;
    Ok(if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]{}", &peer[host.len()..])
    } else {
        peer.into()
    })
}
