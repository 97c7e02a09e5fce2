use std::{io, ops::Range, time::Duration};

use futures::TryFutureExt;
use shardwell_store::{AllocationId, NodeId};
use shardwell_tensor::MAX_DIMS;
use tokio::{
    io::AsyncReadExt,
    time::{Instant, timeout_at},
};

use super::{
    Header, MAX_PAYLOAD_BYTES, MAX_SPANS, Piece, STALL_TIMEOUT, frames,
    payload::{self, Limit},
};
use crate::{
    Owner, Plan, Segment, Source, Target, TransferError,
    codec::malformed,
    disk::{self, DiskStore},
    net::{self, BoxStream, within},
};

/// Bounds how long a slow sender can keep extents from being freed.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Answers one stream's requests until it closes or sends something malformed.
pub async fn serve(mut stream: BoxStream, owner: &impl Owner) -> io::Result<()> {
    while let Some((header, payload_len, deadline)) = next_request(&mut stream, owner).await? {
        let answered = async {
            match header.write {
                true => write(&mut stream, owner, &header, payload_len, deadline).await,
                false => match owner.segment().disk_store() {
                    Some(disk_store) => read_disk(&mut stream, owner, disk_store, &header, payload_len).await,
                    None => read(&mut stream, owner, &header, deadline).await,
                },
            }
        };
        conclude(answered).await?;
    }
    Ok(())
}

/// With the length of its payload, and its deadline.
pub(super) async fn next_request(
    stream: &mut BoxStream,
    owner: &impl Owner,
) -> io::Result<Option<(Header<'static>, u64, Instant)>> {
    let Some(header) = frames::receive::<Header<'static>>(stream).await? else { return Ok(None) };
    let payload_len = check_limits(&header.pieces, MAX_PAYLOAD_BYTES)?;
    owner.await_join().await;
    Ok(Some((header, payload_len, Instant::now() + REQUEST_TIMEOUT)))
}

pub(super) async fn conclude(answering: impl Future<Output = Result<(), TransferError>>) -> io::Result<()> {
    within(
        REQUEST_TIMEOUT,
        answering.map_err(|error| match error {
            TransferError::Io(error) => error,
            other => malformed(other),
        }),
    )
    .await
}

/// Returns the length of the payload.
pub(crate) fn check_limits(pieces: &[Piece], max_len: u64) -> io::Result<u64> {
    let spans = || pieces.iter().flat_map(|piece| &piece.spans);
    let len = spans().map(|span| span.len()).fold(0, u64::saturating_add);
    let sane = spans().all(|span| span.dims.len() <= MAX_DIMS && !span.is_empty());
    if !sane || len > max_len || pieces.len().max(spans().count()) > MAX_SPANS {
        return Err(malformed("a data request exceeds the limits on its size"));
    }
    Ok(len)
}

pub(crate) fn plan<'a, A>(segment: &'a Segment, pieces: &[Piece]) -> Result<Plan<'a, A>, TransferError> {
    let (memory, mut plan) = (segment.memory(), Plan::default());
    for span in pieces.iter().flat_map(|piece| &piece.spans) {
        plan.push(&memory, span.packed(0))?;
    }
    Ok(plan)
}

async fn read(
    stream: &mut BoxStream,
    owner: &impl Owner,
    header: &Header<'_>,
    deadline: Instant,
) -> Result<(), TransferError> {
    let segment = owner.segment();
    let valid = |piece: &Piece| u8::from(segment.holds(piece.id) && owner.is_incarnation(header.node));
    let validate = || header.pieces.iter().map(valid).collect();
    let (plan, limit) = (plan(segment, &header.pieces)?, Limit::unless_stalled(deadline));
    payload::send(&mut **stream, owner.engine(), &[], &plan, validate, limit).await
}

/// The answer is gathered whole, since no byte may be trusted before its page is.
async fn read_disk(
    stream: &mut BoxStream,
    owner: &impl Owner,
    disk_store: &DiskStore,
    header: &Header<'_>,
    payload_len: u64,
) -> Result<(), TransferError> {
    // By then the client has given up.
    let deadline = Instant::now() + STALL_TIMEOUT;
    let room = timeout_at(deadline, disk_store.answers.acquire_many(payload_len as u32)).await;
    let _room = room.map_err(|_| TransferError::Deadline)?;
    let mut answer = owner.engine().buffer(payload_len)?;
    let valid = gather_from_disk(owner, disk_store, &header.pieces, &Target::from(&mut *answer)).await?;
    let valid = valid.into_iter().map(|valid| u8::from(valid && owner.is_incarnation(header.node))).collect();
    let mut plan = Plan::default();
    plan.push_pieces(&[Source::from(&*answer)], 0..payload_len)?;
    let limit = Limit::unless_stalled(Instant::now() + REQUEST_TIMEOUT);
    payload::send(&mut **stream, owner.engine(), &[], &plan, || valid, limit).await
}

/// Fills `memory` with the pieces' payload, and says of each whether it is valid.
pub(crate) async fn gather_from_disk(
    owner: &impl Owner,
    disk_store: &DiskStore,
    pieces: &[Piece],
    memory: &Target<'_>,
) -> Result<Vec<bool>, TransferError> {
    let (mut plans, mut filled) = (Vec::new(), 0);
    for piece in pieces {
        let mut plan = Plan::default();
        for span in &piece.spans {
            // The disk takes the place of an object, whose runs ascend.
            let ascends = span.dims.iter().all(|dim| dim.count < 2 || dim.memory_stride >= 0)
                && span.reversed().ascends();
            span.memory_bounds().filter(|_| ascends).ok_or(TransferError::OutOfBounds)?;
            plan.push(memory, span.packed(filled).reversed())?;
            filled += span.len();
        }
        plans.push((piece.id, plan));
    }
    let transfers: Vec<_> = plans.iter().map(|(id, plan)| (*id, plan)).collect();
    disk::read(disk_store, owner, &transfers, Instant::now() + STALL_TIMEOUT).await
}

pub(super) async fn write(
    stream: &mut BoxStream,
    owner: &impl Owner,
    header: &Header<'_>,
    payload_len: u64,
    deadline: Instant,
) -> Result<(), TransferError> {
    let Some(writing) = Writing::begin(owner, header.node, &header.pieces)? else {
        return refuse_write(stream, header, payload_len).await;
    };
    let (plan, limit) = (plan(owner.segment(), &header.pieces)?, Limit::unless_stalled(deadline));
    payload::receive(&mut **stream, owner.engine(), &plan, &mut [], limit).await?;
    drop(writing);
    Ok(net::send(stream, &vec![1; header.pieces.len()]).await?)
}

pub(super) async fn refuse_write(
    stream: &mut BoxStream,
    header: &Header<'_>,
    payload_len: u64,
) -> Result<(), TransferError> {
    tokio::io::copy(&mut (&mut *stream).take(payload_len), &mut tokio::io::sink()).await?;
    Ok(net::send(stream, &vec![0; header.pieces.len()]).await?)
}

/// Holds extents in place however the transfer into them ends.
pub(crate) struct Writing<'a, O: Owner> {
    owner: &'a O,
    ids: Vec<AllocationId>,
}

impl<'a, O: Owner> Writing<'a, O> {
    /// `None` if any of them takes no more bytes.
    pub fn begin(owner: &'a O, node: NodeId, pieces: &[Piece]) -> Result<Option<Self>, TransferError> {
        let ids: Vec<_> = pieces.iter().map(|piece| piece.id).collect();
        let Some(ranges) = owner.is_incarnation(node).then(|| owner.begin_writes(&ids)).flatten() else {
            return Ok(None);
        };
        let writing = Self { owner, ids };
        let inside = |(piece, extent): (&Piece, &Range<u64>)| {
            let mut bounds = piece.spans.iter().map(|span| span.memory_bounds());
            bounds.all(|bounds| {
                bounds.is_some_and(|bounds| extent.start <= bounds.start && bounds.end <= extent.end)
            })
        };
        if pieces.iter().zip(&ranges).all(inside) {
            Ok(Some(writing))
        } else {
            Err(TransferError::OutOfBounds)
        }
    }
}

impl<O: Owner> Drop for Writing<'_, O> {
    fn drop(&mut self) {
        self.owner.end_writes(&self.ids);
    }
}
