use std::{io, pin::pin, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    Answer, Ask, Hello, Nic, NicInfo, Nics, Opening, PROBE_BYTES, REQUEST_BYTES, Run, SIGN_OF_LIFE, fabric,
    pins::Side,
    pull::{Held, cut, pull},
    unexpected,
    verbs::QueuePair,
};
use crate::{
    Memory, Owner, Place, Plan, Segment, Target, TransferError,
    codec::malformed,
    net::{BoxStream, within},
    tcp::{self, Piece, REQUEST_TIMEOUT, STALL_TIMEOUT, frames},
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

    pub fn names(&self) -> Vec<String> {
        self.nics.iter().map(|(nic, _)| nic.to_string()).collect()
    }
}

/// Answers one connection until it closes or fails.
pub async fn serve(
    mut stream: BoxStream,
    version: u16,
    owner: &impl Owner,
    exposed: &Exposed,
) -> io::Result<()> {
    match converse(&mut stream, version, owner, exposed).await {
        Ok(()) => Ok(()),
        Err(TransferError::Fabric(cause)) => {
            within(STALL_TIMEOUT, frames::send(&mut stream, &Answer::Failed(cause))).await
        }
        Err(TransferError::Io(error)) => Err(error),
        Err(other) => Err(malformed(other)),
    }
}

/// Fields end in order: the peer must lose its way in before a buffer that it was told of is reused.
struct Served {
    pair: QueuePair,
    gathered: Option<Held>,
}

async fn converse(
    stream: &mut BoxStream,
    version: u16,
    owner: &impl Owner,
    exposed: &Exposed,
) -> Result<(), TransferError> {
    let opening = match version {
        1 => within(STALL_TIMEOUT, frames::receive(stream))
            .await?
            .map(|hello| Opening::Connect { hello, with_grh: false }),
        _ => within(STALL_TIMEOUT, frames::receive(stream)).await?,
    };
    // Another process may have had this address, and used the same ids.
    let (Hello { node, nic, endpoint }, with_grh) = match opening {
        Some(Opening::Connect { hello, with_grh }) if owner.is_incarnation(hello.node) => (hello, with_grh),
        Some(Opening::ListNics(node)) if owner.is_incarnation(node) => {
            let listing = Answer::NicList(exposed.listing.clone());
            return Ok(within(STALL_TIMEOUT, frames::send(stream, &listing)).await?);
        }
        _ => return Ok(()),
    };
    let Some((nic, regions)) = exposed.nics.get(usize::from(nic)) else { return Ok(()) };
    let pair = nic.connect(nic.queue_pair()?, endpoint, with_grh || nic.needs_grh).await?;
    let mut served = Served { pair, gathered: None };
    let mut answer = Answer::Welcome(served.pair.endpoint(), regions.clone());
    loop {
        within(STALL_TIMEOUT, frames::send(stream, &answer)).await?;
        if served.gathered.is_some() {
            let Some(Ask::Done) = within(GATHER_HOLD, frames::receive(stream)).await? else { return Ok(()) };
            served.gathered = None;
        }
        let Some(ask) = frames::receive(stream).await?.filter(|_| owner.is_incarnation(node)) else {
            return Ok(());
        };
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        answer = match ask {
            Ask::Table(id) => {
                let part = |(table, offset): (&super::Pinned, u64)| {
                    let part = table.region(nic, table.range().start + offset, Side::Remote)?;
                    Ok::<_, String>((((part.address - table.range().start) / 8) as u32, part))
                };
                Answer::Table(owner.segment().slot_in_table(id).map(part).transpose().map_err(fabric)?)
            }
            Ask::Gather(pieces) => {
                let len = checked(&pieces)?;
                let held = served.gathered.insert(Held::staging(owner.engine(), nic, len, Side::Remote)?);
                // SAFETY: the staging buffer is ours alone, has at least `len` bytes, and outlives the call.
                let buffer = unsafe {
                    Memory::from_raw(held.runs.first().ok_or_else(unexpected)?.address, len, Place::Host)
                };
                let valid = match (owner.segment().disk_store(), &held.staging) {
                    (Some(disk_store), _) => {
                        tcp::gather_from_disk(owner, disk_store, &pieces, &buffer).await?
                    }
                    (None, staging) => {
                        let plan = tcp::plan::<crate::ReadOnly>(owner.segment(), &pieces)?.packed();
                        staging
                            .iter()
                            .try_for_each(|staging| owner.engine().run_on(staging, &plan, deadline))?;
                        pieces.iter().map(|piece| owner.segment().holds(piece.id)).collect()
                    }
                };
                Answer::Moved(valid, held.runs.clone())
            }
            Ask::Write(pieces, runs) => {
                checked(&pieces)?;
                let writing = tcp::Writing::begin(owner, node, &pieces)?;
                if writing.is_some() {
                    let plan = tcp::plan(owner.segment(), &pieces)?;
                    let mut pulling =
                        pin!(pull(&mut served.pair, owner.engine(), nic, &runs, &plan, deadline));
                    loop {
                        match timeout(SIGN_OF_LIFE, &mut pulling).await {
                            Ok(pulled) => break pulled?,
                            Err(_) => within(STALL_TIMEOUT, frames::send(stream, &Answer::Working)).await?,
                        }
                    }
                }
                Answer::Moved(vec![writing.is_some(); pieces.len()], Vec::new())
            }
            Ask::Probe(run) => {
                let (mut bytes, mut plan) = ([0; PROBE_BYTES as usize], Plan::default());
                plan.push_pieces(&[Target::from(&mut bytes[..])], 0..PROBE_BYTES)?;
                pull(&mut served.pair, owner.engine(), nic, &[run], &plan, deadline).await?;
                Answer::Moved(Vec::new(), Vec::new())
            }
            Ask::Done => return Err(unexpected()),
        };
    }
}

/// Returns the length of the payload.
fn checked(pieces: &[Piece]) -> io::Result<u64> {
    tcp::check_limits(pieces, REQUEST_BYTES)
}
