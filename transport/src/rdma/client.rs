use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{AllocationId, NodeId};
use tokio::{io::AsyncReadExt, sync::Semaphore, time::Instant};

use super::{
    Answer, Ask, Hello, Nic, Nics, Rails, Run, fabric,
    pull::{cut, has_long_runs, offer, pull},
    rails::Rail,
    unexpected,
    verbs::QueuePair,
};
use crate::{
    Access, Engine, Plan, ReadOnly, Target, TransferError, Writable,
    net::{self, BoxStream, Network, Service, within},
    tcp::{Piece, Request, STALL_TIMEOUT, frames},
};

/// Exchanges that one pool has with its node at a time, and idle connections that it keeps on each rail.
const MAX_EXCHANGES: usize = 16;
const MAX_IDLE: usize = 4;
/// Rails that one request tries.
const ATTEMPTS: usize = 3;

/// A bounded pool of connections to one node.
pub struct Connections {
    network: Arc<dyn Network>,
    node: NodeId,
    address: String,
    their_nics: u8,
    idle: Mutex<BTreeMap<Rail, Vec<Connection>>>,
    permits: Semaphore,
}

struct Connection {
    pair: QueuePair,
    stream: BoxStream,
    segment: Vec<Run>,
    /// Parts of the id table, by their first slot.
    table: BTreeMap<u32, Run>,
}

impl Connections {
    pub fn new(network: Arc<dyn Network>, node: NodeId, address: String, their_nics: u8) -> Self {
        Self {
            network,
            node,
            address,
            their_nics,
            idle: Mutex::default(),
            permits: Semaphore::new(MAX_EXCHANGES),
        }
    }

    /// Like [`tcp::Connections::exchange`](crate::tcp::Connections::exchange). A rail that fails is followed by
    /// another during the first half of the time; [`TransferError::Fabric`] means that none worked.
    pub async fn exchange<A: Access>(
        &self,
        engine: &Engine,
        nics: &Nics,
        rails: &Rails,
        request: &Request<'_, A>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let _permit = self.permits.acquire().await.map_err(io::Error::other)?;
        let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        let first = request.plan.steps().first().map(|step| step.copy.memory..step.copy.memory + 1);
        let home = first
            .filter(|_| nics.usable.len() > 1)
            .and_then(|first| engine.pool.pins.covering(&first)?.numa_node());
        let near: Vec<_> = nics.usable.iter().map(|nic| home.is_some() && nic.numa_node == home).collect();
        let mut attempts = 1..ATTEMPTS.min(near.len() * usize::from(self.their_nics)).max(2);
        loop {
            let rail =
                rails.choose(&near, self.their_nics).ok_or_else(|| fabric("the node has no RDMA device"))?;
            let nic = &nics.usable[rail.0];
            let cause = match self.exchange_on(rail, nic, engine, request, deadline).await {
                Err(TransferError::Fabric(cause)) => {
                    format!("from {nic} to NIC {} of {}: {cause}", rail.1, self.address)
                }
                other => return other,
            };
            if rails.fail(rail) {
                tracing::warn!("RDMA failed {cause}");
            }
            if attempts.next().is_none() || Instant::now() >= halfway {
                return Err(fabric(cause));
            }
        }
    }

    async fn exchange_on<A: Access>(
        &self,
        rail: Rail,
        nic: &Nic,
        engine: &Engine,
        request: &Request<'_, A>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let mut pooled = self.idle.lock().get_mut(&rail).and_then(Vec::pop);
        loop {
            let reused = pooled.is_some();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                None => self.connect(rail, nic).await?,
            };
            let (outgoing, incoming) = A::by_direction(&request.plan);
            let exchanged = match A::FILLS_MEMORY {
                true => connection.read(engine, nic, &request.pieces, incoming, deadline).await,
                false => connection.write(engine, nic, &request.pieces, outgoing, deadline).await,
            };
            let mut idle = self.idle.lock();
            match exchanged {
                Ok(valid) => {
                    let idle = idle.entry(rail).or_default();
                    idle.extend((idle.len() < MAX_IDLE).then_some(connection));
                    return Ok(valid);
                }
                // A stream that broke while it was idle says nothing about the node.
                Err(TransferError::Io(error)) if reused && error.kind() != io::ErrorKind::TimedOut => {}
                Err(error) => {
                    idle.remove(&rail);
                    return Err(error);
                }
            }
        }
    }

    async fn connect(&self, rail: Rail, nic: &Nic) -> Result<Connection, TransferError> {
        let (mut stream, _) = net::dial(&*self.network, &self.address, Service::Rdma).await?;
        let mut pair = QueuePair::new(nic.device.clone(), nic).map_err(fabric)?;
        frames::send(&mut stream, &Hello { node: self.node, nic: rail.1, endpoint: pair.endpoint() }).await?;
        let Answer::Welcome(endpoint, segment) = answer(&mut stream).await? else { return Err(unexpected()) };
        pair.connect(nic, nic.traffic_class, &endpoint).map_err(fabric)?;
        Ok(Connection { pair, stream, segment, table: BTreeMap::new() })
    }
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
    async fn ask(&mut self, ask: &Ask<'_>) -> Result<Answer, TransferError> {
        within(STALL_TIMEOUT, frames::send(&mut self.stream, ask)).await?;
        answer(&mut self.stream).await
    }

    async fn write(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        pieces: &[Piece],
        plan: &Plan<'_, ReadOnly>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let offered = offer(engine, nic, plan, deadline)?;
        match self.ask(&Ask::Write(pieces.into(), offered.runs.clone())).await? {
            Answer::Moved(valid, _) if valid.len() == pieces.len() => Ok(valid),
            _ => Err(unexpected()),
        }
    }

    async fn read(
        &mut self,
        engine: &Engine,
        nic: &Nic,
        pieces: &[Piece],
        plan: &Plan<'_, Writable>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        if let Some(runs) = self.locate(pieces) {
            // The stream shows a dead node at once, and the queue pair only after all its retries.
            tokio::select! {
                biased;
                _ = self.stream.read_u8() => return Err(closed()),
                pulled = pull(&mut self.pair, engine, nic, &runs, plan, deadline) => pulled?,
            }
            return self.validate(engine, nic, pieces, deadline).await;
        }
        let Answer::Moved(valid, runs) = self.ask(&Ask::Gather(pieces.into())).await? else {
            return Err(unexpected());
        };
        pull(&mut self.pair, engine, nic, &runs, plan, deadline).await?;
        within(STALL_TIMEOUT, frames::send(&mut self.stream, &Ask::Done)).await?;
        if valid.len() == pieces.len() { Ok(valid) } else { Err(unexpected()) }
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
