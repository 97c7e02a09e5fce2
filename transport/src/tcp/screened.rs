//! Serves a caller who must see no bytes but those of its own namespaces.
//!
//! A read is gathered and checked before any of it is sent, since an extent may pass to another tenant while a slow caller
//! takes it. A write lands only in what the caller was allotted, and that is wiped first, so what it commits is its own.

use std::{io, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwell_store::{AllocationId, Extent, NodeId};
use shardwell_tensor::StridedCopy;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    Header, MAX_PAYLOAD_BYTES, Piece, STALL_TIMEOUT,
    payload::{self, Limit},
    server::{self, Writing},
};
use crate::{
    Owner, Plan, ReadOnly, Source, Target, TransferError, Writable, mapping::Mapping, net::BoxStream,
    pool::Pooled,
};

const WIPE_BYTES: u64 = 1 << 20;
/// Shorter than a client waits for the first byte.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

/// The bytes of answers that this process has gathered and not sent.
static ANSWERS: Semaphore = Semaphore::const_new(4 * MAX_PAYLOAD_BYTES as usize);

/// What one caller may reach.
pub trait Screen: Sync {
    /// Says of each range whether it lies within an extent of a value that the caller may read.
    fn may_read(&self, ranges: Vec<Extent>, deadline: Instant) -> BoxFuture<'_, Vec<bool>>;

    /// `None` unless the extent was allocated for this caller.
    fn allotment(&self, id: AllocationId) -> Option<Arc<Allotment>>;
}

/// An extent that was allocated for such a caller.
#[derive(Debug)]
pub struct Allotment {
    extent: Extent,
    /// From this offset in the segment on, the extent still has what an earlier one left.
    wiped_to: Mutex<u64>,
}

impl Allotment {
    pub fn new(extent: Extent) -> Self {
        Self { extent, wiped_to: Mutex::new(extent.offset) }
    }

    /// Whether it is exactly this extent, and has been written to its end.
    pub fn is_ready_as(&self, extent: &Extent) -> bool {
        self.extent == *extent && *self.wiped_to.lock() == extent.offset + extent.len
    }

    /// Wiping only as far as writes have come keeps a huge allocation from stalling its request.
    async fn wipe_to(
        &self,
        end: u64,
        owner: &impl Owner,
        zeros: &Mapping,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        loop {
            {
                let mut wiped_to = self.wiped_to.lock();
                let (len @ 1.., mut plan) =
                    (end.saturating_sub(*wiped_to).min(WIPE_BYTES), Plan::<Writable>::default())
                else {
                    return Ok(());
                };
                plan.push(&owner.segment().memory(), StridedCopy::contiguous(0, *wiped_to, len))?;
                owner.engine().run_on(zeros, &plan, deadline)?;
                *wiped_to += len;
            }
            tokio::task::consume_budget().await;
        }
    }
}

/// Like [`serve`](super::serve).
pub async fn serve_screened(
    mut stream: BoxStream,
    owner: &impl Owner,
    screen: &impl Screen,
) -> io::Result<()> {
    while let Some((header, payload_len, deadline)) = server::next_request(&mut stream, owner).await? {
        let answered = async {
            match header.write {
                true => write(&mut stream, owner, screen, &header, payload_len, deadline).await,
                false => read(&mut stream, owner, screen, &header, payload_len, deadline).await,
            }
        };
        server::conclude(answered).await?;
    }
    Ok(())
}

/// The least range that has all of a piece's bytes.
fn reach(node: NodeId, piece: &Piece) -> Result<Extent, TransferError> {
    let bounds = piece.spans.iter().map(StridedCopy::memory_bounds);
    let hull = bounds.reduce(|a, b| a.zip(b).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)));
    let hull = hull.flatten().ok_or(TransferError::OutOfBounds)?;
    Ok(Extent { node, id: piece.id, offset: hull.start, len: hull.end - hull.start })
}

fn bytes_of(buffer: &mut Pooled<Mapping>, len: u64) -> &mut [u8] {
    // SAFETY: the buffer is ours alone, was zeroed when made, and is borrowed with the result.
    unsafe { std::slice::from_raw_parts_mut(buffer.start() as *mut u8, len.min(buffer.len()) as usize) }
}

async fn read(
    stream: &mut BoxStream,
    owner: &impl Owner,
    screen: &impl Screen,
    Header { node, pieces, .. }: &Header<'_>,
    payload_len: u64,
    deadline: Instant,
) -> Result<(), TransferError> {
    let (began, segment) = (Instant::now(), owner.segment());
    let ranges = pieces.iter().map(|piece| reach(*node, piece)).collect::<Result<_, _>>()?;
    let allowed = screen.may_read(ranges, began + VERDICT_TIMEOUT).await;
    let room = timeout_at(began + STALL_TIMEOUT, ANSWERS.acquire_many(payload_len as u32)).await;
    let _room = room.map_err(|_| TransferError::Deadline)?;
    let mut buffer = owner.engine().pool.mapping(payload_len.max(1))?;
    let held = match segment.disk_store() {
        Some(disk_store) => {
            let target = Target::from(bytes_of(&mut buffer, payload_len));
            server::gather_from_disk(owner, disk_store, pieces, &target).await?
        }
        None => {
            owner.engine().run_on(&buffer, &server::plan::<ReadOnly>(segment, pieces)?.packed(), deadline)?;
            pieces.iter().map(|piece| segment.holds(piece.id)).collect()
        }
    };

    let (answer, is_current) = (bytes_of(&mut buffer, payload_len), owner.is_incarnation(*node));
    let (mut valid, mut start) = (Vec::with_capacity(pieces.len()), 0);
    for (position, piece) in pieces.iter().enumerate() {
        let end = start + piece.spans.iter().map(StridedCopy::len).sum::<u64>() as usize;
        let is_valid = is_current && held[position] && allowed.get(position) == Some(&true);
        if !is_valid {
            answer[start..end].fill(0);
        }
        valid.push(u8::from(is_valid));
        start = end;
    }
    let mut plan = Plan::default();
    plan.push_pieces(&[Source::from(&*answer)], 0..payload_len)?;
    payload::send(&mut **stream, owner.engine(), &[], &plan, || valid, Limit::unless_stalled(deadline)).await
}

async fn write(
    stream: &mut BoxStream,
    owner: &impl Owner,
    screen: &impl Screen,
    header: &Header<'_>,
    payload_len: u64,
    deadline: Instant,
) -> Result<(), TransferError> {
    let allotments: Option<Vec<_>> = header.pieces.iter().map(|piece| screen.allotment(piece.id)).collect();
    let Some(allotments) = allotments else { return server::refuse_write(stream, header, payload_len).await };
    let Some(_writing) = Writing::begin(owner, header.node, &header.pieces)? else {
        return server::refuse_write(stream, header, payload_len).await;
    };
    let mut zeros = owner.engine().pool.mapping(WIPE_BYTES)?;
    let longest = allotments.iter().map(|allotment| allotment.extent.len).max().unwrap_or(0);
    bytes_of(&mut zeros, longest.min(WIPE_BYTES)).fill(0);
    for (piece, allotment) in header.pieces.iter().zip(allotments) {
        let (Extent { offset, len, .. }, whole) = (reach(header.node, piece)?, allotment.extent);
        if offset + len > whole.offset + whole.len {
            return Err(TransferError::OutOfBounds);
        }
        allotment.wipe_to(offset + len, owner, &zeros, deadline).await?;
    }
    server::write(stream, owner, header, payload_len, deadline).await
}
