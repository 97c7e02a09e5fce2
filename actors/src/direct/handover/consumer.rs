//! A decode worker's side.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use serde::de::DeserializeOwned;
use shardwell_transport::{
    codec,
    direct::{Core, Direction},
};
use tokio::time::Instant;

use super::{
    PagedCache,
    messages::{Description, Event, HOLD, LayerPlace, News, Question, VERSION},
};
use crate::{
    Error, Result,
    deadline::deadline_after,
    direct::{Descriptor, Endpoint, Plan, Transfer, endpoint::job, errors::of_peer, transfer::Stop},
};

/// A prefill worker that does not answer within this is given up.
const SILENCE: Duration = HOLD.saturating_add(Duration::from_secs(4));
/// A read has that long, and the time that it takes at so many bytes a second.
const SLOWEST_READ: u64 = 64 << 20;
const MAX_WORKERS: usize = 4096;

/// What one decode worker needs of a request.
pub struct Wanted {
    /// The prefill engine's address.
    pub address: String,
    pub name: String,
    /// Covers the weights and the tokens.
    pub digest: Vec<u8>,
    /// The blocks to fill, with -1 for those to leave out. Without any, this only lets the prefill engine free its own.
    pub tables: Vec<Vec<i64>>,
    /// This worker among all of its engine's.
    pub reader: u32,
    pub readers: u32,
    /// Whether the prefill engine has answered the request, so that there is nothing to wait for.
    pub is_due: bool,
    /// How long the prefill engine may go without computing anything of the request.
    pub patience: Duration,
}

struct Handover {
    core: Arc<Core>,
    cache: Option<Arc<PagedCache>>,
    wanted: Wanted,
    stop: Stop,
}

/// A prefill worker, and what is read from it.
struct Source {
    address: String,
    regions: Vec<Descriptor>,
    layers: Vec<LayerPlace>,
    /// By a layer's position there: its position here, and the heads.
    shares: BTreeMap<usize, (usize, Range<u64>)>,
}

/// Starts to fill the blocks. It succeeds only if every one of them has the request's KV.
pub fn take(endpoint: &Endpoint, cache: Option<Arc<PagedCache>>, wanted: Wanted) -> Transfer {
    let start = |inner: &crate::direct::endpoint::Inner| {
        let core = inner.core.clone();
        Transfer::spawn(&inner.tasks, |stop| Arc::new(Handover { core, cache, wanted, stop }).run())
    };
    endpoint.open().map_or_else(Transfer::failed, start)
}

impl Handover {
    async fn run(self: Arc<Self>) -> Result<()> {
        let workers: Vec<String> = self.stop.or(self.ask(&self.wanted.address, Question::Workers)).await?;
        if !(1..=MAX_WORKERS).contains(&workers.len()) {
            return Err(Error::Unavailable("the prefill engine has not started yet".into()));
        }
        let outcome = self.read_from(&workers).await;
        // Each worker holds its blocks until every reader has said so, which nobody here needs to wait for.
        let told = outcome.as_ref().map_or(&[][..], Vec::as_slice);
        for address in workers.into_iter().filter(|address| !told.contains(address)) {
            let handover = self.clone();
            tokio::spawn(async move { handover.finish(&address, 0).await });
        }
        outcome.map(drop)
    }

    /// Returns the workers that it has read from.
    async fn read_from(&self, workers: &[String]) -> Result<Vec<String>> {
        let wants_any = self.wanted.tables.iter().flatten().any(|block| *block >= 0);
        let Some(cache) = self.cache.as_deref().filter(|_| wants_any) else { return Ok(Vec::new()) };
        let described =
            try_join_all(Vec::from_iter(workers.iter().map(|address| self.ask(address, Question::Describe))));
        let sources = self.choose(cache, workers, self.stop.or(described).await?)?;
        let follow = async |source| self.follow(cache, source).await.inspect_err(|_| self.stop.set());
        let mut following = Vec::new();
        for source in &sources {
            following.push(follow(source));
        }
        let failures = join_all(following).await.into_iter().filter_map(Result::err);
        match failures.min_by_key(|error| *error == Error::Interrupted) {
            Some(error) => Err(error),
            None => Ok(sources.into_iter().map(|source| source.address).collect()),
        }
    }

    fn choose(
        &self,
        cache: &PagedCache,
        workers: &[String],
        descriptions: Vec<Description>,
    ) -> Result<Vec<Source>> {
        let (mut sources, mut holders) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (address, Description { regions, layers }) in workers.iter().zip(descriptions) {
            for (position, layer) in layers.iter().enumerate() {
                holders.entry(layer.identity).or_default().push((sources.len(), position, layer.heads()));
            }
            let regions = regions.iter().map(|bytes| Descriptor::from_bytes(bytes)).collect::<Result<_>>()?;
            sources.push(Source { address: address.clone(), regions, layers, shares: BTreeMap::new() });
        }
        for (ours, layer) in cache.description.layers.iter().enumerate() {
            let (mut heads, holders) = (layer.heads(), holders.get(&layer.identity));
            while !heads.is_empty() {
                let able = Vec::from_iter(
                    holders.into_iter().flatten().filter(|(.., held)| held.contains(&heads.start)),
                );
                if able.is_empty() {
                    return Err(Error::Incompatible(format!(
                        "the prefill engine has no layer like layer {ours}; the engines' models, KV dtypes, attention \
                         backends and block sizes must be the same"
                    )));
                }
                // Readers spread over the workers that have the same heads.
                let (source, theirs, held) = able[self.wanted.reader as usize % able.len()];
                let end = held.end.min(heads.end);
                sources[*source].shares.insert(*theirs, (ours, heads.start..end));
                heads.start = end;
            }
        }
        sources.retain(|source| !source.shares.is_empty());
        Ok(sources)
    }

    async fn follow(&self, cache: &PagedCache, source: &Source) -> Result<()> {
        let Wanted { name, digest, tables, is_due, patience, .. } = &self.wanted;
        let gone = || Error::Stale("the prefill engine does not have the request any more".into());
        let table_of =
            |ours: usize| tables.get(cache.description.layers[ours].table).map_or(&[][..], Vec::as_slice);
        // For each layer there, the blocks here that are still to be filled.
        let mut unfilled = BTreeMap::from_iter(
            source.shares.iter().map(|(theirs, (ours, _))| (*theirs, table_of(*ours).to_vec())),
        );
        let (mut parts, mut seen, mut known_serial, mut last_news) = (Vec::new(), 0, None, Instant::now());
        loop {
            let asked = self.ask(&source.address, Question::Follow { name: name.clone(), seen });
            let events = match self.stop.or(asked).await? {
                News::NotYet if !is_due && known_serial.is_none() => Vec::new(),
                News::Events { serial, .. } if *known_serial.get_or_insert(serial) != serial => {
                    return Err(gone());
                }
                News::Events { digest: theirs, events, .. } if theirs == *digest => events,
                News::Events { .. } => {
                    let cause = "the prefill engine has other weights, other settings or another prompt";
                    return Err(Error::Incompatible(cause.into()));
                }
                News::NotYet | News::Ended => return Err(gone()),
            };
            if events.is_empty() && last_news.elapsed() >= *patience {
                return Err(Error::Unavailable(format!(
                    "the prefill engine computed nothing for {patience:?}"
                )));
            }
            let (mut plan, mut is_complete, has_news) = (Plan::default(), false, !events.is_empty());
            for event in events {
                seen += 1;
                match event {
                    Event::Part { tables } => parts.push(tables),
                    Event::Ready { part, layers } => {
                        let part = parts.get(part).ok_or_else(malformed)?;
                        for layer in layers {
                            if let Some(unfilled) = unfilled.get_mut(&layer) {
                                source.plan(&mut plan, cache, layer, part, unfilled)?;
                            }
                        }
                    }
                    Event::Complete => is_complete = true,
                }
            }
            if let bytes @ 1.. = plan.size() {
                let deadline = deadline_after(SILENCE + Duration::from_secs(bytes / SLOWEST_READ));
                self.stop.run(job(&self.core, plan.legs, Direction::Read, Vec::new(), deadline)?).await?;
            }
            last_news = if has_news { Instant::now() } else { last_news };
            match known_serial.filter(|_| unfilled.values().flatten().all(|block| *block < 0)) {
                Some(serial) => {
                    return self
                        .stop
                        .or(self.finish(&source.address, serial))
                        .await?
                        .then_some(())
                        .ok_or_else(gone);
                }
                None if is_complete => {
                    return Err(Error::Incomplete("the prefill engine lacks some blocks".into()));
                }
                None => {}
            }
        }
    }

    async fn finish(&self, address: &str, serial: u64) -> Result<bool> {
        let Wanted { ref name, reader, readers, .. } = self.wanted;
        self.ask(address, Question::Finish { name: name.clone(), serial, reader, readers }).await
    }

    async fn ask<T: DeserializeOwned>(&self, address: &str, question: Question) -> Result<T> {
        let question = codec::encode(&(VERSION, question))?;
        let reply = self
            .core
            .ask(address, &question, deadline_after(SILENCE))
            .await
            .map_err(|e| of_peer(address, e))?;
        let answer: Result<T, String> = codec::decode(&reply).map_err(|_| malformed())?;
        answer.map_err(|cause| Error::Incompatible(format!("the prefill engine refused: {cause:?}")))
    }
}

fn malformed() -> Error {
    Error::Incompatible("the prefill engine's answer does not match the question".into())
}

impl Source {
    /// Adds the copies of one layer of a part, and takes its blocks out of `unfilled`.
    fn plan(
        &self,
        plan: &mut Plan,
        cache: &PagedCache,
        layer: usize,
        part: &[(usize, Vec<i64>)],
        unfilled: &mut [i64],
    ) -> Result<()> {
        let ((ours, heads), theirs) = (&self.shares[&layer], &self.layers[layer]);
        let (ours, (first, blocks)) =
            (&cache.description.layers[*ours], part.get(theirs.table).ok_or_else(malformed)?);
        let offered = unfilled
            .iter_mut()
            .skip(*first)
            .zip(blocks)
            .filter(|(ours, theirs)| **ours >= 0 && **theirs >= 0);
        let pairs = Vec::from_iter(
            offered.map(|(ours, theirs)| (std::mem::replace(ours, -1) as u64, *theirs as u64)),
        );
        let runs = pairs.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b);
        let spans = runs.map(|run| ours.span(theirs, heads, run[0], run.len() as u64));
        plan.add_all(
            &cache.regions[ours.region],
            self.regions.get(theirs.region).ok_or_else(malformed)?,
            spans,
        )
        .map(drop)
    }
}
