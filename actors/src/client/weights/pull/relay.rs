//! Lets readers serve readers, so that a version crosses the network once for each host and leaves its sources once.
//!
//! A reader keeps each chunk that it fetches on its own host's node, as an evictable object that ends with the version. The
//! first to claim a chunk's *root* key reads the source. On each other host, the first to claim that host's key reads a copy.
//! Everyone else waits for their host's copy. Whatever goes wrong, the reader goes to the source.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::OptionFuture;
use shardwell_store::{
    Found, Key, Medium, Object, Touch,
    catalog::{Mode, Outcome},
    models,
};
use shardwell_tensor::StridedCopy;
use shardwell_transport::Plan;
use tokio::time::{Instant, sleep};

use super::{
    in_place,
    shards::{Listings, Read},
};
use crate::{
    Error, Put, PutOptions, Result,
    client::{
        lifetime::ClientCore,
        read::read,
        weights::{
            SCRATCH_WAVE_BYTES,
            encoding::{Encoding, chunk, chunks_under},
            manifest::Shard,
            padded, versions,
        },
        write::write,
    },
    cluster::{OpenTicket, Peer, Peers, has_replicas},
};

/// A reader that needs a smaller part of a chunk takes just that from the source.
const LEAST_SHARE: u64 = 16;
const CHUNKS_AT_ONCE: usize = 512;
/// Other hosts whose copies a reader looks for, so that no root serves everyone.
const HOSTS_ASKED: usize = 4;
/// How long a reader waits without any progress. A dead reader's claims end sooner.
const PATIENCE: Duration = Duration::from_secs(15);
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(50)];

struct Chunk<'r> {
    shard: Arc<Shard>,
    range: Range<u64>,
    /// Their offsets count from the chunk's start.
    reads: Vec<Read<'r>>,
    digest: [u8; 16],
}

/// The key that a reader would store a chunk under, and the copies that it could be made from.
type Claim<'r> = (Chunk<'r>, Key, Option<Found>);

struct Relay<'c, 'r> {
    client: &'c ClientCore,
    listings: &'c Listings,
    host: &'c str,
    placement: PutOptions,
    other_hosts: Vec<String>,
    ticket: Arc<OpenTicket>,
    /// False once this host's node has refused a copy.
    has_room: bool,
    waiting: VecDeque<Chunk<'r>>,
    /// What must come from the source after all.
    direct: Vec<Read<'r>>,
}

pub(super) async fn read_from_sources(
    client: &ClientCore,
    listings: &Listings,
    reads: Vec<Read<'_>>,
) -> Result<()> {
    let is_in_place = |read: &Read<'_>| matches!(read.shard.encoding(), Some(Encoding::InPlace { .. }));
    let (in_place, stored): (Vec<_>, Vec<_>) = reads.into_iter().partition(is_in_place);
    in_place::read(client, &listings.info, &in_place).await?;
    listings.read_stored(client, &stored).await
}

pub(super) async fn read_through_host(
    client: &ClientCore,
    listings: &Listings,
    reads: Vec<Read<'_>>,
) -> Result<()> {
    let (peers, host) = (client.connection.view.peers(), client.connection.env.host());
    let nodes = peers.values().filter(|peer| peer.info.medium == Medium::Dram && peer.takes_writes());
    let (near, far): (Vec<_>, Vec<_>) = nodes.partition(|peer| peer.is_near());
    let is_far = |read: &Read<'_>| !near.is_empty() && !is_near(&read.shard, &peers, host);
    let (relayed, mut direct): (Vec<_>, Vec<_>) = reads.into_iter().partition(is_far);
    let mut waiting = into_chunks(relayed, &mut direct);
    if waiting.is_empty() {
        return read_from_sources(client, listings, direct).await;
    }
    // Readers begin at different chunks, and so become the roots of different ones.
    let turn = client.connection.env.random() as usize % waiting.len();
    waiting.rotate_left(turn);
    let preferred_nodes = near.iter().map(|peer| peer.info.name.clone()).collect();
    // Readers in different containers have one host's copy between them if they name that host after the same node.
    let shared = near.iter().filter(|peer| peer.is_in_directory).map(|peer| &*peer.info.host).min();
    let mut relay = Relay {
        client,
        listings,
        host: shared.unwrap_or(host),
        placement: PutOptions { preferred_nodes, only_preferred: true, ..PutOptions::default() },
        other_hosts: Vec::from_iter(BTreeSet::from_iter(far.iter().map(|peer| peer.info.host.clone()))),
        ticket: client.connection.catalog.tickets().open(),
        has_room: true,
        waiting,
        direct,
    };
    if let Err(error) = relay.run().await {
        versions::release_ticket(client, &relay.ticket).await;
        return Err(error);
    }
    read_from_sources(client, listings, relay.direct).await
}

fn is_near(shard: &Shard, peers: &Peers, own_host: &str) -> bool {
    match shard.encoding() {
        Some(Encoding::InPlace { host, .. }) => host == own_host,
        _ => shard.found.iter().flatten().all(|found| has_replicas(found, peers, Peer::is_near)),
    }
}

/// The reads of chunks that are hardly needed are added to `direct`.
fn into_chunks<'r>(reads: Vec<Read<'r>>, direct: &mut Vec<Read<'r>>) -> VecDeque<Chunk<'r>> {
    let mut chunks = BTreeMap::<_, Chunk<'r>>::new();
    for read in reads {
        for number in chunks_under(&read.copy) {
            let (shard, range) = (read.shard.clone(), chunk(number, read.shard.len()));
            let blank = || {
                let mut digest = [0; 16];
                blake3::Hasher::new()
                    .update(shard.key.as_bytes())
                    .update(&number.to_le_bytes())
                    .finalize_xof()
                    .fill(&mut digest);
                Chunk { shard, range: range.clone(), reads: Vec::new(), digest }
            };
            let chunk = chunks.entry((read.shard.key.clone(), number)).or_insert_with(blank);
            read.copy.clip(range.clone(), &mut |copy| {
                chunk.reads.push(Read {
                    copy: StridedCopy { object: copy.object - range.start, ..copy },
                    ..read.clone()
                });
            });
        }
    }
    let is_worth_it = |chunk: &Chunk<'_>| {
        chunk.reads.iter().map(|read| read.copy.len()).sum::<u64>() * LEAST_SHARE >= chunk.len()
    };
    let (relayed, others): (VecDeque<_>, VecDeque<_>) = chunks.into_values().partition(is_worth_it);
    direct.extend(others.into_iter().flat_map(Chunk::into_reads));
    relayed
}

impl<'r> Chunk<'r> {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Its reads, with offsets in the shard.
    fn into_reads(self) -> impl Iterator<Item = Read<'r>> {
        let shift = move |mut read: Read<'r>| {
            read.copy.object += self.range.start;
            read
        };
        self.reads.into_iter().map(shift)
    }
}

impl<'r> Relay<'_, 'r> {
    async fn run(&mut self) -> Result<()> {
        let (mut progressed, patience) = (Instant::now(), self.patience());
        while !self.waiting.is_empty() && progressed.elapsed() < patience {
            let before = self.waiting.len();
            let pass = std::mem::take(&mut self.waiting);
            for batch in
                crate::batch::cut(pass, SCRATCH_WAVE_BYTES, CHUNKS_AT_ONCE, |chunk| padded(chunk.len()))
            {
                self.advance(batch).await?;
            }
            match self.waiting.len() < before {
                true => progressed = Instant::now(),
                false => sleep((progressed.elapsed() / 4).clamp(PAUSES[0], PAUSES[1])).await,
            }
        }
        self.direct.extend(self.waiting.drain(..).flat_map(Chunk::into_reads));
        Ok(())
    }

    /// Fills what it can of the chunks' targets. The other chunks wait, or are left to the source.
    async fn advance(&mut self, chunks: Vec<Chunk<'r>>) -> Result<()> {
        let (call, first) = (
            self.client.begin_within(0, self.patience())?,
            self.client.connection.env.random() as u32 as usize,
        );
        let others = self.other_hosts.iter().cycle().skip(first % self.other_hosts.len().max(1));
        let others = others.take(HOSTS_ASKED.min(self.other_hosts.len())).map(|host| Some(&**host));
        let hosts = Vec::from_iter([None, Some(self.host)].into_iter().chain(others));
        let keys =
            Vec::from_iter(chunks.iter().flat_map(|chunk| hosts.iter().map(|host| self.key(chunk, *host))));
        let locate = self
            .listings
            .may_relay
            .load(Relaxed)
            .then(|| call.locate(keys.clone(), Touch::Peek, call.deadline));
        let Some(Ok((found, peers))) = OptionFuture::from(locate).await else {
            self.listings.may_relay.store(false, Relaxed);
            self.direct.extend(chunks.into_iter().flat_map(Chunk::into_reads));
            return Ok(());
        };
        let (mut at_hand, mut claims) = (Vec::new(), Vec::new());
        for ((chunk, found), keys) in
            chunks.into_iter().zip(found.chunks(hosts.len())).zip(keys.chunks(hosts.len()))
        {
            let copies = merge(found, chunk.len());
            let is_being_made =
                |found: &Option<Found>| found.as_ref().map(|found| found.is_staged() && !found.is_away());
            let is_here = copies.as_ref().is_some_and(|copies| has_replicas(copies, &peers, Peer::is_near));
            match [&found[0], &found[1]].map(is_being_made) {
                _ if is_here => at_hand.push((chunk, [copies])),
                [Some(true), _] | [_, Some(true)] => self.waiting.push_back(chunk),
                // This host's copy has moved to a disk, or off a node that was drained.
                [_, Some(false)] => at_hand.push((chunk, [copies])),
                _ if !self.has_room => self.direct.extend(chunk.into_reads()),
                [None, None] if copies.is_none() => claims.push((chunk, keys[0].clone(), None)),
                [_, None] => claims.push((chunk, keys[1].clone(), copies)),
            }
        }
        let won = self.claim(claims).await?;
        self.fetch(won).await?;
        let gets = at_hand.iter().flat_map(|(chunk, copies)| chunk.reads.iter().map(|read| read.get(copies)));
        let mut gots = read(self.client.begin(0)?, &Vec::from_iter(gets)).await.into_iter();
        for (chunk, _) in at_hand {
            if gots.by_ref().take(chunk.reads.len()).filter(Result::is_err).count() > 0 {
                self.direct.extend(chunk.into_reads());
            }
        }
        Ok(())
    }

    /// Returns the claims that this reader has won.
    async fn claim(&mut self, claims: Vec<Claim<'r>>) -> Result<Vec<Claim<'r>>> {
        let (call, mut won) = (self.client.begin_within(0, self.patience())?, Vec::new());
        let keys = claims.iter().map(|(chunk, key, _)| (key.clone(), chunk.len())).collect();
        let answers = call.catalog.reserve(self.ticket.ticket, keys, Mode::Defer, call.deadline).await;
        for (claim, answer) in claims.into_iter().zip(answers) {
            match answer.map(|reserved| reserved.outcome) {
                Ok(Outcome::Done) => won.push(claim),
                Ok(Outcome::Exists) => self.waiting.push_back(claim.0),
                _ => {
                    self.listings.may_relay.store(false, Relaxed);
                    self.direct.extend(claim.0.into_reads());
                }
            }
        }
        Ok(won)
    }

    /// Brings whole chunks to this host, stores them there, and fills their targets.
    async fn fetch(&mut self, claims: Vec<Claim<'r>>) -> Result<()> {
        if claims.is_empty() {
            return Ok(());
        }
        let (client, engine) = (self.client, self.client.connection.mover.engine());
        let mut scratch = engine.scratch(None, claims.iter().map(|(chunk, ..)| padded(chunk.len())).sum())?;
        let next =
            |end: &mut u64, (chunk, ..): &Claim<'_>| Some(std::mem::replace(end, *end + padded(chunk.len())));
        let offsets = Vec::from_iter(claims.iter().scan(0, next));
        {
            let memory = &scratch.target();
            let whole = |position: usize, start: u64| {
                let (chunk, offset) = (&claims[position].0, offsets[position]);
                Read {
                    shard: chunk.shard.clone(),
                    copy: StridedCopy::contiguous(start, offset, chunk.len()),
                    memory,
                }
            };
            let (copied, mut from_source): (Vec<_>, Vec<_>) =
                (0..claims.len()).partition(|at| claims[*at].2.is_some());
            let reads =
                Vec::from_iter(copied.iter().map(|at| (whole(*at, 0), std::slice::from_ref(&claims[*at].2))));
            let gets = Vec::from_iter(reads.iter().map(|(read, copies)| read.get(copies).counted(false)));
            let gots = read(client.begin_within(0, self.patience())?, &gets).await;
            from_source.extend(copied.iter().zip(gots).filter_map(|(at, got)| got.is_err().then_some(*at)));
            let reads = from_source.into_iter().map(|at| whole(at, claims[at].0.range.start));
            read_from_sources(client, self.listings, reads.collect()).await?;
        }
        let (mut puts, mut onward) = (Vec::new(), Plan::default());
        for ((chunk, key, _), offset) in claims.iter().zip(offsets) {
            puts.push(Put::bytes(key.clone(), &scratch.bytes()[offset as usize..][..chunk.len() as usize]));
            for Read { copy, memory, .. } in &chunk.reads {
                onward.push(memory, StridedCopy { object: offset + copy.object, ..copy.clone() })?;
            }
        }
        let stored = write(client.begin_within(0, self.patience())?, &puts, &self.placement).await;
        if !stored.iter().all(|stored| *stored == Ok::<_, Error>(true)) {
            self.has_room = false;
            versions::release_ticket(client, &self.ticket).await;
        }
        Ok(engine.drain(&scratch, &onward, client.begin(0)?.deadline)?)
    }

    fn patience(&self) -> Duration {
        PATIENCE.min(self.client.timeout / 2)
    }

    /// Without a host it is the root's.
    fn key(&self, chunk: &Chunk<'_>, host: Option<&str>) -> Key {
        let name =
            [&chunk.digest[..], &[host.is_some().into()], host.unwrap_or_default().as_bytes()].concat();
        models::relay_key(chunk.shard.version, self.client.connection.catalog.namespace(), &name)
    }
}

/// The committed copies of a chunk, as replicas of one object.
fn merge(found: &[Option<Found>], len: u64) -> Option<Found> {
    let copies = found.iter().flatten().filter(|found| !found.is_staged());
    let mut objects =
        copies.flat_map(|found| &found.parts).filter(|object| object.size == len && object.tensor.is_none());
    let mut merged: Object = objects.next()?.clone();
    objects.for_each(|other| merged.add_replicas_of(other));
    Some(Found { version: 1, parts: [merged].into() })
}
