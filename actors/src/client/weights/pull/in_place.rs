//! Reads shards that lie in their publisher's memory.
//!
//! Nothing stops a trainer from changing that memory. So after each read the publisher digests the chunks that were touched, and
//! the bytes count only if those are still as they were published.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use shardwell_transport::{
    Alias, Plan, Writable,
    direct::{MAX_DIGESTED_BYTES, MAX_DIGESTS},
};

use super::shards::Read;
use crate::{
    Error, Result,
    batch::cut,
    client::{
        lifetime::ClientCore,
        weights::{
            CHUNK_BYTES, PART_BYTES, SCRATCH_WAVE_BYTES, VersionInfo,
            encoding::{Encoding, chunk, chunks_under},
            manifest::Shard,
            padded, waves,
        },
    },
    direct::{self, Descriptor, Endpoint, Landing, Span, Transfer},
};

const SECOND_LOOK: Duration = Duration::from_secs(2);

/// A wave on its way into a landing.
struct Arriving<'w, 'r> {
    reads: &'w [Read<'r>],
    transfer: Transfer,
    /// From the landing to the targets.
    onward: Plan<'r, Writable>,
}

pub(super) async fn read(client: &ClientCore, info: &VersionInfo, reads: &[Read<'_>]) -> Result<()> {
    if reads.is_empty() {
        return Ok(());
    }
    let mut by_device = BTreeMap::<_, Vec<_>>::new();
    for read in reads {
        let parts = by_device.entry(read.memory.gpu()).or_default();
        for start in (0..read.copy.len()).step_by(PART_BYTES as usize) {
            read.copy.slice(start..start + PART_BYTES, &mut |copy| parts.push(Read { copy, ..read.clone() }));
        }
    }
    let loans = &client.weights().loans;
    let endpoint = loans.endpoint().await?.with_timeout(client.timeout);
    for (gpu, reads) in by_device {
        let result = read_for_device(client, &endpoint, gpu, &reads).await;
        loans.count_traffic(&client.connection.counters);
        result.map_err(|error| explain(info, error))?;
    }
    Ok(())
}

/// The next wave arrives while one is checked and copied on.
async fn read_for_device(
    client: &ClientCore,
    endpoint: &Endpoint,
    gpu: Option<u32>,
    reads: &[Read<'_>],
) -> Result<()> {
    let size = |read: &Read<'_>| padded(read.copy.len());
    let waves = Vec::from_iter(waves(reads, SCRATCH_WAVE_BYTES, size));
    let largest = waves.iter().map(|wave| wave.iter().map(size).sum()).max().unwrap_or(0);
    let landings =
        waves.iter().take(2).map(|_| endpoint.landing(gpu, largest)).collect::<Result<Vec<_>>>()?;
    let mut starts = waves
        .iter()
        .zip(landings.iter().cycle())
        .map(|(wave, to)| Ok::<_, Error>((start(endpoint, wave, to)?, to)));
    let mut next = starts.next().transpose()?;
    while let Some((Arriving { reads, transfer, onward }, landing)) = next.take() {
        if let Err(error) = transfer.await {
            // A region that is released under a transfer looks like a broken connection.
            let cause = check(&endpoint.with_timeout(SECOND_LOOK), reads).await.err();
            return Err(cause.filter(|cause| matches!(cause, Error::Stale(_))).unwrap_or(error));
        }
        next = starts.next().transpose()?;
        check(endpoint, reads).await?;
        endpoint.unload(landing, &onward, client.begin(0)?.deadline)?;
    }
    Ok(())
}

fn start<'w, 'r>(endpoint: &Endpoint, reads: &'w [Read<'r>], landing: &Landing) -> Result<Arriving<'w, 'r>> {
    let (mut plan, mut onward, mut position) = (direct::Plan::default(), Plan::default(), 0);
    for Read { shard, copy, memory } in reads {
        plan.add(&landing.region, &loan_of(shard)?.0, Span::of(copy.mirrored().packed(position).reversed()))?;
        onward.push(memory, copy.packed(position))?;
        position += padded(copy.len());
    }
    Ok(Arriving { reads, transfer: endpoint.read(&plan), onward })
}

async fn check(endpoint: &Endpoint, reads: &[Read<'_>]) -> Result<()> {
    let mut touched = BTreeMap::<_, BTreeMap<_, (&Arc<Shard>, Descriptor, Range<u64>, u64)>>::new();
    for Read { shard, copy, .. } in reads {
        let (descriptor, digests) = loan_of(shard)?;
        for number in chunks_under(copy) {
            let digest = *digests.get(number as usize).ok_or_else(Error::mismatched_answer)?;
            let entry = (shard, descriptor.clone(), chunk(number, shard.len()), digest);
            touched.entry(descriptor.endpoint()).or_default().insert((&shard.key, number), entry);
        }
    }
    let requests = touched.into_values().flat_map(|chunks| {
        cut(chunks.into_values(), MAX_DIGESTED_BYTES - CHUNK_BYTES, MAX_DIGESTS, |(_, _, range, _)| {
            range.end - range.start
        })
    });
    let checks = Vec::from_iter(requests).into_iter().map(async |chunks| {
        let ranges = Vec::from_iter(
            chunks.iter().map(|(_, descriptor, range, _)| (descriptor.clone(), range.clone())),
        );
        let now = endpoint.digests(ranges).await?;
        match chunks.iter().zip(now).find(|((.., published), now)| published != now) {
            Some(((shard, ..), _)) => Err(Error::Stale(format!("tensor {:?} has changed since", shard.name))),
            None => Ok(()),
        }
    });
    futures::future::try_join_all(Vec::from_iter(checks)).await.map(drop)
}

fn loan_of(shard: &Shard) -> Result<(Descriptor, &[u64])> {
    let Some(Encoding::InPlace { descriptor, digests, .. }) = shard.encoding() else {
        return Err(Error::mismatched_answer());
    };
    Ok((Descriptor::from_bytes(descriptor)?, digests))
}

fn explain(info: &VersionInfo, error: Error) -> Error {
    let subject = format!("step {} of model {:?} is in its publisher's memory", info.step, info.model);
    match error {
        Error::Stale(cause) => Error::Stale(format!("{subject}, and {cause}")),
        Error::Unavailable(cause) => Error::Unavailable(format!(
            "{subject}, so that must be alive, and have a `listen` address that this host reaches: {cause}"
        )),
        other => other,
    }
}
