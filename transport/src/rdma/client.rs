use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::Mutex;
use shardwell_store::NodeId;
use tokio::{sync::Semaphore, time::Instant};

use super::{Nic, Nics, Rails, Remote, connection::Connection, fabric, pairing::Rail};
use crate::{
    Access, Engine, TransferError,
    net::{Allowance, Network},
    tcp::Request,
};

/// Exchanges that one pool has with its node at a time, and idle connections that it keeps on each rail.
const MAX_EXCHANGES: usize = 16;
const MAX_IDLE: usize = 4;
/// Rails that one request tries.
const ATTEMPTS: usize = 3;

/// A bounded pool of connections to one node.
pub struct Connections {
    remote: Remote,
    idle: Mutex<BTreeMap<Rail, Vec<Pooled>>>,
    permits: Semaphore,
}

struct Pooled {
    connection: Connection,
    allowance: Allowance,
    /// Since the last sweep.
    is_used: bool,
}

impl Connections {
    pub fn new(network: Arc<dyn Network>, node: NodeId, address: String, nics: u8) -> Self {
        Self {
            remote: Remote { network, node, address, nics },
            idle: Mutex::default(),
            permits: Semaphore::new(MAX_EXCHANGES),
        }
    }

    /// Closes the connections that have not been used since the last time. A node cannot tell which those are.
    pub fn close_idle(&self) {
        for idle in self.idle.lock().values_mut() {
            idle.retain_mut(|pooled| std::mem::take(&mut pooled.is_used));
        }
    }

    /// Like [`tcp::Connections::exchange`](crate::tcp::Connections::exchange), on a rail that is known to work.
    ///
    /// [`TransferError::Fabric`] means that none does. `None` means that the probes have not found one yet, and that
    /// nothing was sent. A client that `is_bound` to RDMA waits for them instead.
    pub async fn exchange<A: Access>(
        &self,
        engine: &Engine,
        nics: &Nics,
        rails: &Rails,
        is_bound: bool,
        request: &Request<'_, A>,
        deadline: Instant,
    ) -> Result<Option<Vec<bool>>, TransferError> {
        if self.remote.nics == 0 {
            return Err(fabric("the node has no RDMA device"));
        }
        let _permit = self.permits.acquire().await.map_err(io::Error::other)?;
        let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        let first = request.plan.steps().first().map(|step| step.copy.memory..step.copy.memory + 1);
        let memory =
            first.filter(|_| nics.usable.len() > 1).and_then(|first| engine.pool.pins.covering(&first));
        let home = memory.as_ref().map(|memory| memory.location());
        let distance =
            |nic: usize| home.map(|home| home.distance(&nics.usable[nic].location)).unwrap_or_default();
        let mut attempts = 1..ATTEMPTS;
        loop {
            let Some(rail) = rails.choose(nics, &self.remote, is_bound, halfway, distance).await? else {
                return Ok(None);
            };
            let began = Instant::now();
            let mut guard = OnDrop(Some(|| rails.abandon(nics, &self.remote, rail, began.elapsed())));
            let exchanged = self.exchange_on(rail, &nics.usable[rail.ours], engine, request, deadline).await;
            guard.0.take();
            let cause = match exchanged {
                Err(TransferError::Fabric(cause)) => cause,
                other => return other.map(Some),
            };
            let cause = rails.fail(nics, &self.remote, rail, &cause, began.elapsed());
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
            let (mut connection, allowance) = match pooled.take() {
                Some(pooled) => (pooled.connection, pooled.allowance),
                None => {
                    // One descriptor is the stream, and the other the completion channel.
                    let allowance = Allowance::wait_for(&*self.remote.network, 2).await;
                    (Connection::open(&self.remote, nic, rail).await?, allowance)
                }
            };
            let (outgoing, incoming) = A::by_direction(&request.plan);
            let exchanged = match A::FILLS_MEMORY {
                true => connection.read(engine, nic, &request.pieces, incoming, deadline).await,
                false => {
                    connection.write(engine, nic, &request.pieces, outgoing, request.until, deadline).await
                }
            };
            let mut idle = self.idle.lock();
            match exchanged {
                Ok(valid) => {
                    let idle = idle.entry(rail).or_default();
                    let stays = idle.len() < MAX_IDLE && allowance.may_stay();
                    idle.extend(stays.then_some(Pooled { connection, allowance, is_used: true }));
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
}

/// Runs its function when it is dropped, unless that was taken out.
struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|function| function());
    }
}
