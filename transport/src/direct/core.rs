//! An endpoint together with its peers, and the calls to them that move no payload.

use std::{
    collections::BTreeMap,
    ops::{Deref, Range},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    Descriptor, Settings, State,
    messages::{Answer, Ask},
    peer::Peer,
    unexpected,
};
use crate::TransferError;

/// Connections that are idle from one sweep to the next are closed.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
type Peers = BTreeMap<(Arc<str>, Option<u64>), Arc<Peer>>;

pub struct Core {
    state: State,
    peers: Mutex<Peers>,
}

impl Deref for Core {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl Core {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { state: State::new(settings), peers: Mutex::default() })
    }

    /// Releases every region, and takes no more.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let regions = {
            let mut table = self.regions.0.write();
            table.is_closed = true;
            std::mem::take(&mut table.by_generation)
        };
        let released = join_all(Vec::from_iter(regions.values().map(|region| region.release())));
        self.peers.lock().clear();
        self.imports.clear();
        async { drop(released.await) }
    }

    pub async fn ping(&self, address: &str, deadline: Instant) -> Result<(), TransferError> {
        self.call(address, &Ask::Ping, deadline).await.map(drop)
    }

    /// The regions of a peer that lists them, each with its address in that process.
    pub async fn list(
        &self,
        address: &str,
        deadline: Instant,
    ) -> Result<Vec<(u64, Descriptor)>, TransferError> {
        let Answer::Listing(mut regions) = self.call(address, &Ask::List, deadline).await? else {
            return Err(unexpected());
        };
        // The way that reached it may be the only one.
        let address = Arc::<str>::from(address);
        regions.iter_mut().for_each(|(_, descriptor)| descriptor.address = address.clone());
        Ok(regions)
    }

    /// Asks a peer's [`Responder`]. The question may arrive twice.
    pub async fn ask(
        &self,
        address: &str,
        question: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>, TransferError> {
        match self.call(address, &Ask::Question(question.into()), deadline).await? {
            Answer::Reply(reply) => Ok(reply),
            _ => Err(unexpected()),
        }
    }

    /// What these ranges of one peer's regions hold now.
    pub async fn digests(
        &self,
        ranges: &[(&Descriptor, Range<u64>)],
        deadline: Instant,
    ) -> Result<Vec<u64>, TransferError> {
        let Some((first, _)) = ranges.first() else { return Ok(Vec::new()) };
        let peer = self.peer(first.address.clone(), Some(first.endpoint));
        let named =
            ranges.iter().map(|(region, range)| [region.generation, range.start, range.end - range.start]);
        let ask = Ask::Digest(named.collect());
        let call = async { peer.call(self, peer.greet(self).await?, &ask).await };
        match timeout_at(deadline, call).await.map_err(|_| TransferError::Deadline)?? {
            Answer::Digests(digests) if digests.len() == ranges.len() => Ok(digests),
            Answer::Stale => {
                Err(TransferError::Stale(format!("the peer at {:?} has released a region", first.address)))
            }
            _ => Err(unexpected()),
        }
    }

    async fn call(&self, address: &str, ask: &Ask<'_>, deadline: Instant) -> Result<Answer, TransferError> {
        let peer = self.peer(address.into(), None);
        timeout_at(deadline, peer.call(self, false, ask)).await.map_err(|_| TransferError::Deadline)?
    }

    /// Without an id it is whichever endpoint listens there.
    pub(super) fn peer(&self, address: Arc<str>, id: Option<u64>) -> Arc<Peer> {
        self.peers
            .lock()
            .entry((address.clone(), id))
            .or_insert_with(|| Arc::new(Peer::new(address, id)))
            .clone()
    }

    pub(super) async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            self.peers.lock().retain(|_, peer| peer.sweep() || Arc::strong_count(peer) > 1);
        }
    }
}
