//! One request whose payload goes through a pipe, RDMA or TCP.

use std::sync::atomic::Ordering::Relaxed;

use shardwell_store::AllocationId;
use shardwell_tensor::StridedCopy;

use super::{
    Path,
    leg::as_copy,
    messages::{Answer, Ask},
    peer::{Peer, is_broken},
    portions::Portion,
    regions::Uses,
    request::{Outcome, Terms, conclude},
};
use crate::{Access, TransferError, plan::Step, tcp::Request};

pub(super) async fn copy<A: Access>(
    terms: &Terms,
    peer: &Peer,
    is_local: bool,
    uses: &Uses,
    portion: &Portion,
) -> Result<Outcome, TransferError> {
    let (core, mut request) = (&terms.core, Request::<A>::new());
    for (position, runs, strided) in portion.copies(&terms.legs) {
        let leg = &terms.legs[position];
        let memory = uses.get(leg.local.descriptor.generation)?.memory::<A>();
        for copy in runs.iter().map(as_copy).chain(strided) {
            let copy = StridedCopy { memory: memory.start + copy.memory, ..copy };
            request.push(position, AllocationId(leg.remote.generation), Step { copy, place: memory.place });
        }
    }
    if let Some(connections) = peer.rdma.get().filter(|_| !is_local) {
        // Answers over RDMA do not tell the time.
        peer.greet(core).await?;
        request.until = Some(peer.clock.before(terms.deadline));
        terms.may_have_written.fetch_or(!A::FILLS_MEMORY, Relaxed);
        let (nics, is_bound) = (&core.settings.nics, core.settings.is_bound_to_rdma);
        match Box::pin(connections.exchange(
            &core.engine,
            nics,
            &peer.rails,
            is_bound,
            &request,
            terms.deadline,
        ))
        .await
        {
            Ok(Some(valid)) => {
                let answer = if valid.contains(&false) { Answer::Stale } else { Answer::Done };
                return conclude(terms, peer, answer, Path::Rdma, portion);
            }
            // No rail has answered its probe yet, which is not a failure.
            Ok(None) => {}
            Err(TransferError::Fabric(cause)) if !is_bound => {
                if peer.rails.give_up() {
                    tracing::warn!("using TCP for {:?} for a while: RDMA failed {cause}", peer.address);
                }
            }
            Err(error) => {
                // An RDMA connection is closed without a word if another endpoint has the address.
                if is_broken(&error) {
                    peer.call(core, false, &Ask::Ping).await?;
                }
                return Err(error);
            }
        }
    }
    let mut connection = peer.connect(core, is_local).await?;
    let (channel, (outgoing, incoming)) = (&mut connection.channel, A::by_direction(&request.plan));
    let (until, pieces) = (peer.clock.before(terms.deadline), (&request.pieces).into());
    let answer = if A::FILLS_MEMORY {
        channel.send(&Ask::Read { until, pieces }).await?;
        let answer = peer.take(channel.receive().await?);
        if matches!(answer, Answer::Done) {
            channel.receive_payload(&core.engine, incoming, terms.deadline).await?;
            if is_local {
                channel.send(&()).await?;
            }
        }
        answer
    } else {
        terms.may_have_written.store(true, Relaxed);
        let ask = Ask::Write { until, pieces };
        match channel.send_with_payload(&core.engine, &ask, outgoing, terms.deadline).await? {
            Some(reply) => peer.take(reply),
            None => peer.take(channel.receive().await?),
        }
    };
    peer.give_back(connection);
    conclude(terms, peer, answer, if is_local { Path::Host } else { Path::Tcp }, portion)
}
