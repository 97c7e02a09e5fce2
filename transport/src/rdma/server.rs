//! A node's answers.

use std::io;

use tokio::time::Instant;

use super::{
    Answer, Ask, Exposed, REQUEST_BYTES, fabric,
    link::{Link, conclude},
    pins::Side,
    pull::Held,
    unexpected,
};
use crate::{
    Memory, Owner, Place, TransferError,
    net::BoxStream,
    tcp::{self, REQUEST_TIMEOUT},
};

/// Answers one connection until it closes or fails.
pub async fn serve(
    mut stream: BoxStream,
    version: u16,
    owner: &impl Owner,
    exposed: &Exposed,
) -> io::Result<()> {
    let outcome = converse(&mut stream, version, owner, exposed).await;
    conclude(&mut stream, outcome).await
}

async fn converse(
    stream: &mut BoxStream,
    version: u16,
    owner: &impl Owner,
    exposed: &Exposed,
) -> Result<(), TransferError> {
    owner.await_join().await;
    let accepted = Link::accept(stream, version, exposed, |node| owner.is_incarnation(node)).await?;
    let Some(mut link) = accepted else { return Ok(()) };
    let (nic, node) = (link.nic, link.node);
    while let Some(ask) = link.next().await? {
        owner.await_join().await;
        if !owner.is_incarnation(node) {
            break;
        }
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let answer = match ask {
            Ask::Table(id) => {
                let part = |(table, offset): (&super::Pinned, u64)| {
                    let part = table.region(nic, table.range().start + offset, Side::Remote)?;
                    Ok::<_, String>((((part.address - table.range().start) / 8) as u32, part))
                };
                Answer::Table(owner.segment().slot_in_table(id).map(part).transpose().map_err(fabric)?)
            }
            Ask::Gather(pieces) => {
                let len = tcp::check_limits(&pieces, REQUEST_BYTES)?;
                let held = link.gathered.insert(Held::staging(owner.engine(), nic, len, Side::Remote)?);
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
                tcp::check_limits(&pieces, REQUEST_BYTES)?;
                let writing = tcp::Writing::begin(owner, node, &pieces)?;
                if writing.is_some() {
                    link.pull(owner.engine(), &runs, &tcp::plan(owner.segment(), &pieces)?, deadline).await?;
                }
                Answer::Moved(vec![writing.is_some(); pieces.len()], Vec::new())
            }
            Ask::Probe(run) => link.probe(owner.engine(), run, deadline).await?,
            Ask::Done | Ask::WriteUntil(..) => return Err(unexpected()),
        };
        link.answer(&answer).await?;
    }
    Ok(())
}
