//! The path between GPU regions on one host: the receiver maps the sender's region, and copies from it.

use std::{
    collections::BTreeMap,
    sync::{Once, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use shardwell_tensor::StridedCopy;
use tokio::time::Instant;

use super::{
    Core, Direction, Path,
    exposure::Use,
    leg::{Run, as_copy},
    messages::{Answer, Ask, FetchLeg, Mapping, Serial},
    peer::Peer,
    portions::Portion,
    regions::Uses,
    request::{Outcome, Terms, conclude, refusal},
    unexpected,
};
use crate::{
    Access, Place, ReadOnly, TransferError, Writable, cuda,
    engine::in_real_time,
    plan::{Copies, Step},
    tcp::MAX_SPANS,
};

/// The most payload in one request.
pub(super) const MAX_BYTES: u64 = 256 << 20;

/// By a leg's position, the export that its receiver has mapped.
pub(super) type Sources = BTreeMap<usize, Serial>;

/// Has the receiver map the source of each leg between GPUs. A leg for which that fails is left out.
pub(super) async fn prepare(terms: &Terms, peer: &Peer, legs: &[usize]) -> Result<Sources, TransferError> {
    let on_gpus = |position: &usize| {
        let leg = &terms.legs[*position];
        Some((*position, leg.local.gpu().filter(|_| leg.remote.is_on_gpu)?))
    };
    let (legs, mut sources) = (Vec::from_iter(legs.iter().filter_map(on_gpus)), Sources::new());
    for legs in legs.chunks(MAX_SPANS) {
        let mapped = match terms.direction {
            Direction::Read => map_here(terms, peer, legs).await?,
            Direction::Write => map_there(terms, peer, legs).await?,
        };
        for ((position, _), serial) in legs.iter().zip(mapped) {
            static WARNING: Once = Once::new();
            match serial {
                Ok(serial) => drop(sources.insert(*position, serial)),
                Err(cause) => WARNING.call_once(|| {
                    tracing::warn!(
                        "GPU memory cannot be shared with a peer, so it goes through the host: {cause}"
                    );
                }),
            }
        }
    }
    Ok(sources)
}

type Mapped = Result<Vec<Result<Serial, String>>, TransferError>;

fn verdict(serial: Serial, mapping: Mapping) -> Result<Serial, String> {
    match mapping {
        Mapping::Ready => Ok(serial),
        Mapping::Impossible(cause) => Err(cause),
        Mapping::Missing => Err("it was released while it was being mapped".into()),
    }
}

async fn map_here(terms: &Terms, peer: &Peer, legs: &[(usize, u32)]) -> Mapped {
    let (core, region) = (&terms.core, |position: usize| terms.legs[position].remote.generation);
    let ask = Ask::Serials(legs.iter().map(|(position, _)| region(*position)).collect());
    let mut serials = match peer.call(core, true, &ask).await? {
        Answer::Serials(serials) if serials.len() == legs.len() => serials,
        other => return Err(refusal(peer, other)),
    };
    for (&(position, ordinal), result) in legs.iter().zip(&mut serials) {
        let Ok(mut serial) = *result else { continue };
        if core.imports.mapping(serial, ordinal) == Mapping::Missing {
            let mut connection = peer.connect(core, true).await?;
            connection.channel.send(&Ask::Export(region(position))).await?;
            match peer.take(connection.channel.receive().await?) {
                Answer::Done => serial = core.imports.receive(connection.channel.socket()?, ordinal).await?,
                other => return Err(refusal(peer, other)),
            }
            peer.give_back(connection);
        }
        *result = verdict(serial, core.imports.mapping(serial, ordinal));
    }
    Ok(serials)
}

async fn map_there(terms: &Terms, peer: &Peer, legs: &[(usize, u32)]) -> Mapped {
    let (core, mut exports) = (&terms.core, Vec::new());
    for leg in legs.iter().map(|(position, _)| &terms.legs[*position]) {
        let export = leg.local.export(|| core.next_serial());
        if leg.local.is_released() {
            return Err(leg.local.stale());
        }
        exports.push((export, leg));
    }
    let wanted = exports
        .iter()
        .filter_map(|(export, leg)| Some((export.as_ref().ok()?.serial, leg.remote.generation)));
    let ask = Ask::Mappings(wanted.collect());
    let mut mappings = match peer.call(core, true, &ask).await? {
        Answer::Mappings(mappings) => mappings.into_iter(),
        other => return Err(refusal(peer, other)),
    };
    let mut serials = Vec::new();
    for (export, leg) in exports {
        let export = match export {
            Ok(export) => export,
            Err(cause) => {
                serials.push(Err(cause));
                continue;
            }
        };
        let mut mapping = mappings.next().ok_or_else(unexpected)?;
        if mapping == Mapping::Missing {
            let (uses, mut connection) = (Uses::of([&leg.local])?, peer.connect(core, true).await?);
            let channel = &mut connection.channel;
            let share = async {
                channel.send(&Ask::Import(leg.remote.generation)).await?;
                match peer.take(channel.receive().await?) {
                    Answer::Done => export.send(channel.socket()?).await?,
                    other => return Err(refusal(peer, other)),
                }
                Ok(channel.receive().await?)
            };
            mapping = uses.guard(terms.deadline, share).await?;
            peer.give_back(connection);
        }
        serials.push(verdict(export.serial, mapping));
    }
    Ok(serials)
}

pub(super) async fn copy(
    terms: &Terms,
    peer: &Peer,
    sources: &Sources,
    uses: &Uses,
    portion: &Portion,
) -> Result<Outcome, TransferError> {
    let leg = |(position, runs, copies): (usize, &[Run], _)| {
        let leg = &terms.legs[position];
        let target = if terms.direction == Direction::Read { &leg.local.descriptor } else { &leg.remote };
        let runs = Bytes::copy_from_slice(bytemuck::cast_slice(runs));
        FetchLeg { source: sources[&position], region: target.generation, runs, copies }
    };
    let legs = Vec::from_iter(portion.copies(&terms.legs).map(leg));
    let answer = match terms.direction {
        Direction::Read => fetch::<Writable>(&terms.core, uses, legs, terms.deadline)?,
        Direction::Write => {
            let mut connection = peer.connect(&terms.core, true).await?;
            terms.may_have_written.store(true, Relaxed);
            connection.channel.send(&Ask::Fetch { until: peer.clock.before(terms.deadline), legs }).await?;
            let answer = peer.take(connection.channel.receive().await?);
            peer.give_back(connection);
            answer
        }
    };
    conclude(terms, peer, answer, Path::Gpu, portion)
}

/// Copies from imports into regions. The regions are the copies' memory side if `A` fills that, and else their object side.
pub(super) fn fetch<A: Access>(
    core: &Core,
    uses: &Uses,
    legs: Vec<FetchLeg>,
    deadline: Instant,
) -> Result<Answer, TransferError> {
    let (mut by_gpu, mut imports, mut len) = (BTreeMap::<u32, (Vec<_>, Vec<_>)>::new(), Vec::new(), 0u64);
    for FetchLeg { source, region, runs, mut copies } in legs {
        let Use { region, .. } = uses.get(region)?;
        let ordinal = region.gpu().ok_or(TransferError::OutOfBounds)?;
        let Some(import) = core.imports.get(source, ordinal) else { return Ok(Answer::Stale) };
        let (source, target) = (import.range().map_err(TransferError::Device)?, region.range());
        let (object, memory) = if A::FILLS_MEMORY { (source, target) } else { (target, source) };
        let mut admit = |object_end: u64, memory_end: u64, bytes: u64| {
            len = len.saturating_add(bytes);
            let is_inside =
                object_end <= object.end - object.start && memory_end <= memory.end - memory.start;
            if is_inside && bytes > 0 && len <= MAX_BYTES { Ok(()) } else { Err(TransferError::OutOfBounds) }
        };
        let (pages, steps) = by_gpu.entry(ordinal).or_default();
        pages.reserve(runs.len() / size_of::<Run>());
        for run @ [theirs, ours, len] in
            runs.chunks_exact(size_of::<Run>()).map(bytemuck::pod_read_unaligned::<Run>)
        {
            if len > cuda::LONGEST_PAGE {
                copies.push(as_copy(&run));
                continue;
            }
            admit(theirs.saturating_add(len), ours.saturating_add(len), len)?;
            let (object, memory) = (object.start + theirs, memory.start + ours);
            pages.push(if A::FILLS_MEMORY { [object, memory, len] } else { [memory, object, len] });
        }
        for copy in copies {
            let bounds = copy.memory_bounds().filter(|_| copy.ascends()).ok_or(TransferError::OutOfBounds)?;
            admit(copy.object_end(), bounds.end, copy.len())?;
            let copy = StridedCopy {
                object: object.start + copy.object,
                memory: memory.start + copy.memory,
                ..copy
            };
            steps.push(Step { copy, place: Place::Host });
        }
        imports.push(import);
    }
    for (ordinal, (pages, steps)) in by_gpu {
        // SAFETY: each copy lies within a region that is in use and an import that is held, both as this GPU sees them.
        unsafe {
            cuda::copy_pages(ordinal, &pages, in_real_time(deadline))?;
            if !steps.is_empty() {
                cuda::copy_within_gpus::<A>(ordinal, 0, &Copies::of(&steps), in_real_time(deadline))?;
            }
        }
    }
    Ok(if imports.iter().any(|import| import.is_revoked()) { Answer::Stale } else { Answer::Done })
}

/// For a peer's write.
pub(super) fn fetch_for_peer(
    core: &Core,
    legs: Vec<FetchLeg>,
    deadline: Instant,
) -> Result<Answer, TransferError> {
    match core.regions.admit(legs.iter().map(|leg| leg.region), true) {
        None => Ok(Answer::Stale),
        Some(_) if Instant::now() >= deadline => Ok(Answer::Late),
        Some(uses) => match fetch::<ReadOnly>(core, &uses, legs, deadline) {
            Err(TransferError::Device(cause)) => Ok(Answer::Failed(cause)),
            outcome => outcome,
        },
    }
}
