use std::{io, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::{AllocationId, NodeId};
use shardwell_tensor::StridedCopy;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Header, MAX_PAYLOAD_BYTES, MAX_SPANS, Piece, frames,
    payload::{self, Limit},
};
use crate::{
    Access, Engine, Placed, Plan, TransferError,
    net::{self, Allowance, BoxStream, Network, Service},
    plan::Step,
};

/// Streams that one pool keeps to its node, at most.
const MAX_STREAMS: usize = 8;

/// One exchange with a node.
#[derive(Debug)]
pub struct Request<'a, A> {
    /// For each piece, the position of its transfer in the list given to [`requests`].
    pub transfers: Vec<usize>,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) plan: Plan<'a, A>,
    /// For a direct endpoint: the time on its clock after which nothing of a write may land.
    pub(crate) until: Option<u64>,
}

/// Groups transfers into requests of about `bytes` each. A plan's object offsets are segment offsets, and
/// all lie in the extent with the given id.
pub fn requests<'p, 'a: 'p, A: 'p>(
    transfers: impl Iterator<Item = (AllocationId, &'p Placed<'p, 'a, A>)>,
    bytes: u64,
) -> Vec<Request<'a, A>> {
    let (mut requests, mut room) = (Vec::<Request<'a, A>>::new(), 0);
    for (transfer, (id, placed)) in transfers.enumerate() {
        let (plan, shift) = placed.unshifted();
        for Step { copy, place } in plan.steps() {
            let mut done = 0;
            while done < copy.len() {
                // Half the limit, because one slice can add two spans for each dimension.
                if room == 0
                    || requests.last().is_none_or(|request| request.plan.steps().len() >= MAX_SPANS / 2)
                {
                    requests.push(Request::new());
                    room = bytes.clamp(1, MAX_PAYLOAD_BYTES);
                }
                let (last, len) = (requests.len() - 1, room.min(copy.len() - done));
                copy.slice(done..done + len, &mut |mut copy| {
                    copy.object += shift;
                    requests[last].push(transfer, id, Step { copy, place: *place })
                });
                (done, room) = (done + len, room - len);
            }
        }
    }
    requests
}

impl<A> Request<'_, A> {
    pub(crate) fn new() -> Self {
        Self { transfers: Vec::new(), pieces: Vec::new(), plan: Plan::default(), until: None }
    }

    pub fn payload_len(&self) -> u64 {
        self.plan.len()
    }

    pub(crate) fn push(&mut self, transfer: usize, id: AllocationId, step: Step) {
        if self.transfers.last() != Some(&transfer) {
            self.transfers.push(transfer);
            self.pieces.push(Piece { id, spans: Vec::new() });
        }
        let span: StridedCopy = step.copy.mirrored().packed(0);
        let last = self.pieces.len() - 1;
        let spans = &mut self.pieces[last].spans;
        match spans.last_mut() {
            Some(last)
                if last.dims.is_empty() && span.dims.is_empty() && last.memory + last.run == span.memory =>
            {
                last.run += span.run;
            }
            _ => spans.push(span),
        }
        self.plan.push_step(step);
    }
}

/// A bounded pool of data streams to one node.
pub struct Connections {
    network: Arc<dyn Network>,
    node: NodeId,
    address: String,
    idle: Mutex<Vec<Pooled>>,
    permits: Semaphore,
}

struct Pooled {
    stream: BoxStream,
    allowance: Allowance,
    /// Whether it has been used since idle streams were last closed.
    is_used: bool,
}

impl Connections {
    pub fn new(network: Arc<dyn Network>, node: NodeId, address: String) -> Self {
        Self { network, node, address, idle: Mutex::default(), permits: Semaphore::new(MAX_STREAMS) }
    }

    /// Closes the streams that have not been used since the last time.
    pub fn close_idle(&self) {
        self.idle.lock().retain_mut(|pooled| std::mem::take(&mut pooled.is_used));
    }

    async fn dial(&self) -> io::Result<Pooled> {
        let allowance = Allowance::wait(&*self.network).await;
        let (stream, _) = net::dial(&*self.network, &self.address, Service::Data).await?;
        Ok(Pooled { stream, allowance, is_used: true })
    }

    /// Moves a request's bytes, and says for each piece whether its extent was valid. If the future is
    /// dropped, the stream is closed and the memory is not touched again.
    pub async fn exchange<A: Access>(
        &self,
        engine: &Engine,
        request: &Request<'_, A>,
        deadline: Instant,
    ) -> Result<Vec<bool>, TransferError> {
        let _permit = self.permits.acquire().await.map_err(io::Error::other)?;
        let header = Header { node: self.node, write: !A::FILLS_MEMORY, pieces: (&request.pieces).into() };
        let (frame, limit) = (frames::encode(&header)?, Limit::unless_stalled(deadline));

        let mut pooled = self.idle.lock().pop();
        loop {
            let reused = pooled.is_some();
            let Pooled { mut stream, allowance, .. } = match pooled.take() {
                Some(pooled) => pooled,
                None => Box::pin(self.dial()).await?,
            };
            let mut valid = vec![0; request.pieces.len()];
            let (outgoing, incoming) = A::by_direction(&request.plan);
            let exchanged = async {
                payload::send(&mut *stream, engine, &frame, outgoing, Vec::new, limit).await?;
                payload::receive(&mut *stream, engine, incoming, &mut valid, limit).await
            };
            let is_small = request.payload_len() <= payload::SMALL_PAYLOAD;
            match if is_small { net::eagerly(exchanged).await } else { exchanged.await } {
                Ok(()) => {
                    if allowance.may_stay() {
                        self.idle.lock().push(Pooled { stream, allowance, is_used: true });
                    }
                    return Ok(valid.into_iter().map(|byte| byte == 1).collect());
                }
                // A stream that broke while it was idle says nothing about the node.
                Err(TransferError::Io(error)) if reused && error.kind() != io::ErrorKind::TimedOut => {}
                Err(error) => {
                    self.idle.lock().clear();
                    return Err(error);
                }
            }
        }
    }
}
