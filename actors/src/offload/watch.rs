//! Tells an engine when the chunks of its prompts enter the store, change tiers and leave, so that it can tell routers.
//!
//! An event only says that a chunk is worth looking up again. So events may be late, repeated or lost in a reset.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use shardwell_store::{Found, Key, Medium, Object, Touch, limits::MAX_REQUEST_KEYS};

use super::{HashedPrompt, KvNames, connection::Connection, counts::Operation};
use crate::{Client, Error, EventKind, EventOptions, Events, Result, cluster::Peers};

/// Beyond this many, the chunks that were added first count as gone.
const MAX_WATCHED: usize = 1 << 16;
const POLL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Where a whole chunk lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Residence {
    Memory,
    /// Some of it is only there.
    Disk,
}

/// What has become of a watched chunk. One that is `now` nowhere is no longer watched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChunkChange {
    pub id: u64,
    pub before: Option<Residence>,
    pub now: Option<Residence>,
}

/// Its thread ends when it is dropped.
pub struct ChunkWatch(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    next_id: u64,
    chunks: BTreeMap<u64, Chunk>,
    ids: HashMap<Key, u64>,
    /// Those to look up.
    doubted: BTreeSet<u64>,
    /// At most one for each chunk. A prompt's chunks have rising ids, so parents come first.
    changes: BTreeMap<u64, ChunkChange>,
}

struct Chunk {
    keys: Vec<Key>,
    residence: Option<Residence>,
}

impl ChunkWatch {
    pub(super) fn start(connection: Arc<Connection>) -> Result<Self> {
        let table = Arc::<Mutex<Table>>::default();
        let weak = Arc::downgrade(&table);
        std::thread::Builder::new()
            .name("shardwell-watch".into())
            .spawn(move || follow(&connection, &weak))?;
        Ok(Self(table))
    }

    /// Watches a prompt's chunks. It gives an id for each, unless that one is watched already.
    pub fn add(&self, stages: &[KvNames], prompt: &HashedPrompt) -> Result<Vec<Option<u64>>> {
        let mut chunks = vec![Vec::new(); prompt.hashes.len()];
        for stage in stages {
            let (keys, lasting) = (stage.keys(prompt)?, stage.lasting_stacks());
            for (chunk, keys) in chunks.iter_mut().zip(keys.chunks(stage.stacks().max(1))) {
                chunk.extend(lasting.iter().map(|stack| keys[*stack].clone()));
            }
        }
        let table = &mut *self.0.lock();
        Ok(chunks.into_iter().map(|keys| table.add(keys)).collect())
    }

    /// The changes since the last call.
    pub fn take(&self) -> Vec<ChunkChange> {
        std::mem::take(&mut self.0.lock().changes).into_values().collect()
    }

    /// Makes every chunk count as gone.
    pub fn clear(&self) {
        let table = &mut *self.0.lock();
        while let Some((&id, _)) = table.chunks.first_key_value() {
            table.forget(id);
        }
    }
}

impl Table {
    fn add(&mut self, keys: Vec<Key>) -> Option<u64> {
        keys.first().filter(|key| !self.ids.contains_key(*key))?;
        if let Some((&oldest, _)) = self.chunks.first_key_value().filter(|_| self.chunks.len() >= MAX_WATCHED)
        {
            self.forget(oldest);
        }
        self.next_id += 1;
        self.ids.extend(keys.iter().map(|key| (key.clone(), self.next_id)));
        self.chunks.insert(self.next_id, Chunk { keys, residence: None });
        self.doubted.insert(self.next_id);
        Some(self.next_id)
    }

    fn forget(&mut self, id: u64) {
        let Some(Chunk { keys, residence }) = self.chunks.remove(&id) else { return };
        keys.iter().for_each(|key| _ = self.ids.remove(key));
        self.doubted.remove(&id);
        self.report(id, residence, None);
    }

    /// A chunk that was never stored stays watched, since its save may still be running.
    fn settle(&mut self, id: u64, now: Option<Residence>) {
        self.doubted.remove(&id);
        match self.chunks.get_mut(&id).filter(|chunk| chunk.residence != now) {
            Some(_) if now.is_none() => self.forget(id),
            Some(chunk) => {
                let before = std::mem::replace(&mut chunk.residence, now);
                self.report(id, before, now);
            }
            None => {}
        }
    }

    fn report(&mut self, id: u64, before: Option<Residence>, now: Option<Residence>) {
        self.changes.entry(id).or_insert(ChunkChange { id, before, now }).now = now;
    }
}

fn follow(connection: &Connection, table: &Weak<Mutex<Table>>) {
    let (mut events, mut has_warned) = (None, false);
    while let Some(table) = table.upgrade() {
        let store = connection.admit(Operation::Lookup);
        match store
            .and_then(|store| store.run(async |client| step(connection, client, &table, &mut events).await))
        {
            Ok(()) => continue,
            Err(Error::Unavailable(_) | Error::Closed) => {}
            Err(_) if has_warned => {}
            Err(error) => {
                tracing::warn!("routers hear nothing of the store's chunks: {error}");
                has_warned = true;
            }
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

async fn step(
    connection: &Connection,
    client: &Client,
    table: &Mutex<Table>,
    events: &mut Option<Events>,
) -> Result<()> {
    let events = match events {
        Some(events) => events,
        None => events.insert(client.events(EventOptions {
            prefix: "kv/".into(),
            list: false,
            ..Default::default()
        })?),
    };
    let wait = if table.lock().doubted.is_empty() { POLL } else { Duration::ZERO };
    let heard = client.poll_events(events, wait).await?;
    let (ids, keys): (Vec<_>, Vec<_>) = {
        let Table { chunks, ids, doubted, .. } = &mut *table.lock();
        if heard.iter().any(|event| event.kind == EventKind::Reset) {
            doubted.extend(chunks.keys());
        }
        doubted.extend(heard.iter().filter_map(|event| ids.get(&event.key)));
        doubted.iter().take(MAX_REQUEST_KEYS).map(|id| (*id, chunks[id].keys.clone())).unzip()
    };
    if ids.is_empty() {
        return Ok(());
    }
    let call = client.begin_within(client.timeout())?;
    let oldest = connection.oldest_version(call).await?;
    let (found, peers) = call.locate(keys.concat(), Touch::Peek, call.deadline).await?;
    let mut residences =
        found.iter().map(|found| residence(found.as_ref().filter(|found| found.version >= oldest)?, &peers));
    let table = &mut *table.lock();
    for (id, keys) in ids.into_iter().zip(keys) {
        let own: Vec<_> = residences.by_ref().take(keys.len()).collect();
        table.settle(id, own.iter().max().copied().flatten().filter(|_| !own.contains(&None)));
    }
    Ok(())
}

fn residence(found: &Found, peers: &Peers) -> Option<Residence> {
    let is_in_memory = |part: &Object| {
        part.extents
            .iter()
            .any(|extent| peers.get(&extent.node).is_some_and(|peer| peer.info.medium != Medium::Disk))
    };
    found
        .is_complete()
        .then(|| if found.parts.iter().all(is_in_memory) { Residence::Memory } else { Residence::Disk })
}
