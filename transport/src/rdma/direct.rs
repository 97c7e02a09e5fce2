//! A direct endpoint's answers.

use std::io;

use tokio::time::Instant;

use super::{
    Answer, Ask, REQUEST_BYTES,
    link::{Link, conclude},
    pull::offer,
    unexpected,
};
use crate::{
    Plan, ReadOnly, Source, TransferError, Writable,
    direct::{State, Uses},
    net::BoxStream,
    tcp::{self, REQUEST_TIMEOUT},
};

/// Answers one connection until it closes or fails.
pub(crate) async fn serve_direct(mut stream: BoxStream, version: u16, state: &State) -> io::Result<()> {
    let outcome = converse(&mut stream, version, state).await;
    conclude(&mut stream, outcome).await
}

async fn converse(stream: &mut BoxStream, version: u16, state: &State) -> Result<(), TransferError> {
    // It outlives the link, so that a release returns only when the peer's way in is closed.
    let mut uses: Option<Uses> = None;
    let accepted = Link::accept(stream, version, &state.exposed, |node| node.0 == state.id).await?;
    let Some(mut link) = accepted else { return Ok(()) };
    let engine = &state.engine;
    while let Some(ask) = link.next().await? {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        match ask {
            Ask::Gather(pieces) => {
                let len = tcp::check_limits(&pieces, REQUEST_BYTES)?;
                uses = state.regions.admit(pieces.iter().map(|piece| piece.id.0), false);
                // A probe reads what it is refused, so that must be something, and nothing of an earlier payload.
                let (zeros, mut plan) =
                    (vec![0; if uses.is_some() { 0 } else { len as usize }], Plan::default());
                match &uses {
                    Some(uses) => plan = uses.plan::<ReadOnly>(&pieces)?,
                    None => plan.push_pieces(&[Source::from(&zeros[..])], 0..len)?,
                }
                let runs = link.gathered.insert(offer(engine, link.nic, &plan, deadline)?).runs.clone();
                let answer = Answer::Moved(vec![uses.is_some(); pieces.len()], runs);
                let answered = async { Ok(link.answer(&answer).await?) };
                match &uses {
                    Some(uses) => uses.guard(deadline, answered).await?,
                    None => answered.await?,
                }
            }
            Ask::WriteUntil(until, pieces, runs) => {
                tcp::check_limits(&pieces, REQUEST_BYTES)?;
                uses = state.regions.admit(pieces.iter().map(|piece| piece.id.0), true);
                if let Some(uses) = &uses {
                    let (plan, deadline) = (uses.plan::<Writable>(&pieces)?, state.clock.instant(until));
                    uses.guard(deadline, link.pull(engine, &runs, &plan, deadline)).await?;
                }
                link.answer(&Answer::Moved(vec![uses.take().is_some(); pieces.len()], Vec::new())).await?;
            }
            Ask::Probe(run) => {
                let answer = link.probe(engine, run, deadline).await?;
                link.answer(&answer).await?;
            }
            Ask::Table(_) | Ask::Write(..) | Ask::Done => return Err(unexpected()),
        }
        uses.take();
    }
    Ok(())
}
