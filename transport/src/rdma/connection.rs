//! The client's side of one connection.

use std::{collections::BTreeMap, io, sync::Arc};

use shardwell_store::{AllocationId, NodeId};
use shardwell_tensor::StridedCopy;
use tokio::{io::AsyncReadExt, time::Instant};

use super::{
    Answer, Ask, Hello, MAX_NICS, Nic, NicInfo, Opening, Read, Run, fabric,
    pairing::Rail,
    pull::{cut, has_long_runs, offer, pull},
    unexpected,
    verbs::QueuePair,
};
use crate::{
    Engine, Plan, ReadOnly, Target, TransferError, Writable,
    net::{self, BoxStream, Network, Service, within},
    tcp::{Piece, STALL_TIMEOUT, frames},
};

/// A node, and how to dial it.
#[derive(Clone)]
pub struct Remote {
    pub network: Arc<dyn Network>,
    pub node: NodeId,
    pub address: String,
    /// How many NICs it serves on.
    pub nics: u8,
}

impl Remote {
    async fn dial(&self) -> io::Result<(BoxStream, u16)> {
        net::dial(&*self.network, &self.address, Service::Rdma).await
    }

    /// Describes each of its NICs, unless it speaks version 1.
    pub(super) async fn list_nics(&self) -> Result<Vec<Option<NicInfo>>, TransferError> {
        let (mut stream, version) = self.dial().await?;
        if version == 1 {
            return Ok(vec![None; usize::from(self.nics).min(MAX_NICS)]);
        }
        frames::send(&mut stream, &Opening::ListNics(self.node)).await?;
        match answer(&mut stream).await? {
            Answer::NicList(nics) => Ok(nics.into_iter().take(MAX_NICS).map(Some).collect()),
            _ => Err(unexpected()),
        }
    }
}

/// Fields end in order.
pub(super) struct Connection {
    pair: QueuePair,
    stream: BoxStream,
    version: u16,
    segment: Vec<Run>,
    /// Parts of the id table, by their first slot.
    table: BTreeMap<u32, Run>,
}

fn closed() -> TransferError {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the node closed the connection").into()
}

async fn answer(stream: &mut BoxStream) -> Result<Answer, TransferError> {
    loop {
        match within(STALL_TIMEOUT, frames::receive(stream)).await? {
            Some(Answer::Working) => {}
            Some(Answer::Failed(cause)) => return Err(fabric(format_args!("at the node: {cause}"))),
            Some(answer) => return Ok(answer),
            None => return Err(closed()),
        }
    }
}

impl Connection {
    pub async fn open(remote: &Remote, nic: &Nic, rail: Rail) -> Result<Self, TransferError> {
        let (mut stream, version) = remote.dial().await?;
        let with_grh = nic.needs_grh || rail.needs_grh;
        let pair = nic.queue_pair()?;
        let hello = Hello { node: remote.node, nic: rail.theirs, endpoint: pair.endpoint() };
        match version {
            1 => frames::send(&mut stream, &hello).await?,
            _ => frames::send(&mut stream, &Opening::Connect { hello, with_grh }).await?,
        }
        let Answer::Welcome(endpoint, segment) = answer(&mut stream).await? else { return Err(unexpected()) };
        let pair = nic.connect(pair, endpoint, with_grh).await?;
        Ok(Self { pair, stream, version, segment, table: BTreeMap::new() })
    }

    /// Reads from the node into `landing`, and has the node read `offered`. A node of version 1 cannot be asked to.
    ///
    /// # Safety
    ///
    /// `landing` must stay registered, and free to be written, until this ends or is dropped.
    pub async unsafe fn probe(mut self, offered: Run, landing: Run) -> Result<(), TransferError> {
        let direct = self.segment.first().filter(|region| region.len >= landing.len).copied();
        let source = match direct {
            Some(region) => region,
            // A node gathers even for an extent that it does not have, and then says that it is not valid.
            None => {
                let spans = vec![StridedCopy::contiguous(0, 0, landing.len)];
                match self.ask(&Ask::Gather(vec![Piece { id: AllocationId(u64::MAX), spans }].into())).await?
                {
                    Answer::Moved(_, runs) => runs.first().copied().ok_or_else(unexpected)?,
                    _ => return Err(unexpected()),
                }
            }
        };
        let read = Read { from: Run { len: landing.len, ..source }, into: vec![landing] };
        // SAFETY: the caller's promise. This owns the queue pair, which therefore ends with it.
        unsafe { self.pair.post(&[read]) }.map_err(fabric)?;
        self.pair.completion().await.map_err(fabric)?;
        if direct.is_none() {
            frames::send(&mut self.stream, &Ask::Done).await?;
        }
        if self.version > 1 {
            self.ask(&Ask::Probe(offered)).await?;
        }
        Ok(())
    }

    async fn ask(&mut self, ask: &Ask<'_>) -> Result<Answer, TransferError> {
        within(STALL_TIMEOUT, frames::send(&mut self.stream, ask)).await?;
        answer(&mut self.stream).await
    }

    pub async fn write(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        pieces: &[Piece],
        plan: &Plan<'_, ReadOnly>,
        until: Option<u64>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let offered = offer(engine, nic, plan, deadline)?;
        let ask = match until {
            Some(until) => Ask::WriteUntil(until, pieces.into(), offered.runs.clone()),
            None => Ask::Write(pieces.into(), offered.runs.clone()),
        };
        match self.ask(&ask).await? {
            Answer::Moved(valid, _) if valid.len() == pieces.len() => Ok(valid),
            _ => Err(unexpected()),
        }
    }

    pub async fn read(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        pieces: &[Piece],
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        if let Some(runs) = self.locate(pieces) {
            self.pull(engine, nic, &runs, plan, deadline).await?;
            return self.validate(engine, nic, pieces, deadline).await;
        }
        let Answer::Moved(valid, runs) = self.ask(&Ask::Gather(pieces.into())).await? else {
            return Err(unexpected());
        };
        if valid.contains(&true) {
            self.pull(engine, nic, &runs, plan, deadline).await?;
        }
        within(STALL_TIMEOUT, frames::send(&mut self.stream, &Ask::Done)).await?;
        if valid.len() == pieces.len() { Ok(valid) } else { Err(unexpected()) }
    }

    async fn pull(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        runs: &[Run],
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<(), TransferError> {
        // The stream shows a dead node at once, and the queue pair only after all its retries.
        tokio::select! {
            biased;
            _ = self.stream.read_u8() => Err(closed()),
            pulled = pull(&mut self.pair, engine, nic, runs, plan, deadline) => pulled,
        }
    }

    /// Where the pieces lie, if they are best read without the node.
    fn locate(&self, pieces: &[Piece]) -> Option<Vec<Run>> {
        let (spans, mut runs) = (|| pieces.iter().flat_map(|piece| &piece.spans), Vec::new());
        let first =
            self.segment.first().filter(|_| has_long_runs(spans().map(|span| (span.len(), span.run))))?;
        let region_at = |address: u64| {
            let region =
                self.segment.get(address.checked_sub(first.address)?.checked_div(first.len)? as usize)?;
            (region.address..region.address.checked_add(region.len)?).contains(&address).then_some(*region)
        };
        let mut inside = true;
        for span in spans() {
            span.for_each_run(&mut |_, offset| {
                let start = first.address.saturating_add(offset);
                let range = start..start.saturating_add(span.run);
                inside &= cut(range, &mut runs, |address| region_at(address).ok_or(())).is_ok();
            });
        }
        inside.then_some(runs)
    }

    /// Reads each extent's slot. The payload's reads must have completed.
    async fn validate(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        pieces: &[Piece],
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let (mut slots, mut runs) = (Vec::with_capacity(pieces.len()), Vec::<Run>::new());
        for piece in pieces {
            if self.slot_of(piece.id).is_none() {
                let Answer::Table(part) = self.ask(&Ask::Table(piece.id)).await? else {
                    return Err(unexpected());
                };
                self.table.extend(part);
            }
            slots.push(self.slot_of(piece.id));
        }
        // Neighbours in a batch are often neighbours in the table.
        for slot in slots.iter().flatten() {
            cut(slot.address..slot.address + 8, &mut runs, |_| Ok::<_, TransferError>(*slot))?;
        }
        let (mut ids, mut plan) = (vec![0; 8 * slots.iter().flatten().count()], Plan::default());
        let len = ids.len() as u64;
        plan.push_pieces(&[Target::from(&mut ids[..])], 0..len)?;
        pull(&mut self.pair, engine, nic, &runs, &plan, deadline).await?;
        let mut ids = ids.as_chunks().0.iter().map(|id| AllocationId(u64::from_le_bytes(*id)));
        Ok(pieces
            .iter()
            .zip(slots)
            .map(|(piece, slot)| slot.is_some() && ids.next() == Some(piece.id))
            .collect())
    }

    fn slot_of(&self, id: AllocationId) -> Option<Run> {
        let (first, part) = self.table.range(..=id.slot()).next_back()?;
        let offset = u64::from(id.slot() - first) * 8;
        let end = part.address.checked_add(offset + 8).filter(|_| offset + 8 <= part.len)?;
        Some(Run { address: end - 8, len: 8, key: part.key })
    }
}
