//! The serving side of one connection, as far as nodes and direct endpoints have it in common.

use std::{io, pin::pin, time::Duration};

use shardwell_store::NodeId;
use tokio::time::{Instant, timeout};

use super::{
    Answer, Ask, Hello, Nic, NicInfo, Nics, Opening, PROBE_BYTES, Run, SIGN_OF_LIFE,
    pins::Side,
    pull::{Held, cut, pull},
    verbs::QueuePair,
};
use crate::{
    Engine, Plan, Segment, Target, TransferError, Writable,
    codec::malformed,
    net::{BoxStream, within},
    tcp::{STALL_TIMEOUT, frames},
};

/// How long a reader has for what was gathered for it.
const GATHER_HOLD: Duration = Duration::from_secs(10);

/// A node's NICs, with its segment registered on those that take it.
#[derive(Debug, Default)]
pub struct Exposed {
    nics: Vec<(Nic, Vec<Run>)>,
    listing: Vec<NicInfo>,
}

impl Exposed {
    /// It takes a while for a large segment.
    pub fn new(nics: Nics, segment: &Segment) -> Self {
        let expose = |nic: Nic| {
            let mut regions = Vec::new();
            let register = |pinned: &std::sync::Arc<super::Pinned>| {
                cut(pinned.range(), &mut regions, |address| pinned.region(&nic, address, Side::Remote))
            };
            if let Some(Err(cause)) = segment.pinned().map(register) {
                tracing::warn!("RDMA transfers will be staged by this node, and slower: {cause}");
                // What was registered would count against the staging buffers' limit.
                segment.pinned().into_iter().for_each(|pinned| pinned.forget(&nic));
                regions.clear();
            }
            (nic, regions)
        };
        // DRAM is spread over the host's NUMA nodes, so only a GPU's memory has nearer and farther NICs.
        let gpu = segment.pinned().filter(|pinned| pinned.is_on_gpu()).map(|pinned| pinned.location());
        let distance = |nic: &Nic| gpu.map(|gpu| gpu.distance(&nic.location));
        let least = nics.usable.iter().map(distance).min().flatten();
        let listing =
            nics.usable.iter().map(|nic| NicInfo { is_far: distance(nic) > least, ..nic.info() }).collect();
        Self { nics: nics.usable.into_iter().map(expose).collect(), listing }
    }

    /// For a direct endpoint, whose readers always ask.
    pub(crate) fn without_segment(nics: &Nics) -> Self {
        let listing = nics.usable.iter().map(Nic::info).collect();
        Self { nics: nics.usable.iter().map(|nic| (nic.clone(), Vec::new())).collect(), listing }
    }

    pub fn names(&self) -> Vec<String> {
        self.nics.iter().map(|(nic, _)| nic.to_string()).collect()
    }
}

/// Fields end in order: the peer must lose its way in before a buffer that it was told of is reused.
pub(super) struct Link<'a> {
    pair: QueuePair,
    pub gathered: Option<Held>,
    stream: &'a mut BoxStream,
    pub nic: &'a Nic,
    /// Whom the peer takes this side for.
    pub node: NodeId,
}

impl<'a> Link<'a> {
    /// Answers the opening. `None` if that was all that the peer wanted, or it wanted another process.
    pub async fn accept(
        stream: &'a mut BoxStream,
        version: u16,
        exposed: &'a Exposed,
        is_incarnation: impl Fn(NodeId) -> bool,
    ) -> Result<Option<Self>, TransferError> {
        let opening = match version {
            1 => within(STALL_TIMEOUT, frames::receive(stream))
                .await?
                .map(|hello| Opening::Connect { hello, with_grh: false }),
            _ => within(STALL_TIMEOUT, frames::receive(stream)).await?,
        };
        // Another process may have had this address, and used the same ids.
        let (Hello { node, nic, endpoint }, with_grh) = match opening {
            Some(Opening::Connect { hello, with_grh }) if is_incarnation(hello.node) => (hello, with_grh),
            Some(Opening::ListNics(node)) if is_incarnation(node) => {
                within(STALL_TIMEOUT, frames::send(stream, &Answer::NicList(exposed.listing.clone())))
                    .await?;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let Some((nic, regions)) = exposed.nics.get(usize::from(nic)) else { return Ok(None) };
        let pair = nic.connect(nic.queue_pair()?, endpoint, with_grh || nic.needs_grh).await?;
        let mut link = Self { pair, gathered: None, stream, nic, node };
        link.answer(&Answer::Welcome(link.pair.endpoint(), regions.clone())).await?;
        Ok(Some(link))
    }

    /// `None` if the peer has closed the connection.
    pub async fn next(&mut self) -> io::Result<Option<Ask<'static>>> {
        frames::receive(self.stream).await
    }

    /// Returns once the peer has finished with what was gathered for it.
    pub async fn answer(&mut self, answer: &Answer) -> io::Result<()> {
        within(STALL_TIMEOUT, frames::send(self.stream, answer)).await?;
        if self.gathered.is_some() {
            let Some(Ask::Done) = within(GATHER_HOLD, self.next()).await? else {
                return Err(io::ErrorKind::UnexpectedEof.into());
            };
            self.gathered = None;
        }
        Ok(())
    }

    /// Fills a plan's memory from the peer's runs.
    pub async fn pull(
        &mut self,
        engine: &Engine,
        runs: &[Run],
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        let mut pulling = pin!(pull(&mut self.pair, engine, self.nic, runs, plan, deadline));
        loop {
            match timeout(SIGN_OF_LIFE, &mut pulling).await {
                Ok(pulled) => return pulled,
                Err(_) => within(STALL_TIMEOUT, frames::send(self.stream, &Answer::Working)).await?,
            }
        }
    }

    pub async fn probe(
        &mut self,
        engine: &Engine,
        run: Run,
        deadline: Instant,
    ) -> Result<Answer, TransferError> {
        let (mut bytes, mut plan) = ([0; PROBE_BYTES as usize], Plan::default());
        plan.push_pieces(&[Target::from(&mut bytes[..])], 0..PROBE_BYTES)?;
        pull(&mut self.pair, engine, self.nic, &[run], &plan, deadline).await?;
        Ok(Answer::Moved(Vec::new(), Vec::new()))
    }
}

/// Tells the peer if it was the fabric that ended a connection.
pub(super) async fn conclude(stream: &mut BoxStream, outcome: Result<(), TransferError>) -> io::Result<()> {
    match outcome {
        Ok(()) => Ok(()),
        Err(TransferError::Fabric(cause)) => {
            within(STALL_TIMEOUT, frames::send(stream, &Answer::Failed(cause))).await
        }
        Err(TransferError::Io(error)) => Err(error),
        Err(other) => Err(malformed(other)),
    }
}
