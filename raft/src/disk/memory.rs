use std::{collections::BTreeMap, io, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{Blob, Change, Disk, Flushed, Log, LogState};
use crate::stored::{LogId, Payload};

/// Storage for an embedded master, whose data ends with its process anyway, and for simulations.
#[derive(Debug, Clone, Default)]
pub struct MemoryDisk {
    contents: Arc<Mutex<Contents>>,
    sync_time: Duration,
}

#[derive(Debug, Default)]
struct Contents {
    synced: Image,
    /// Changes that a power cut would lose, of which the first `flushed` have reached the operating system.
    unsynced: Vec<Change>,
    flushed: usize,
    /// Changes that were ever synced.
    synced_count: usize,
    snapshot: Option<Arc<Vec<u8>>>,
}

#[derive(Debug, Clone, Default)]
struct Image {
    state: LogState,
    entries: BTreeMap<u64, (LogId, Payload)>,
}

impl MemoryDisk {
    /// A disk on which each sync takes this long on tokio's clock.
    pub fn with_sync_time(sync_time: Duration) -> Self {
        Self { sync_time, ..Self::default() }
    }

    /// Loses all but the first `kept` of the changes that were not synced. The log must not be open.
    pub fn cut_power(&self, kept: usize) {
        let mut contents = self.contents.lock();
        contents.flushed = contents.flushed.min(kept);
    }
}

impl Disk for MemoryDisk {
    fn open_log(&self) -> io::Result<Box<dyn Log>> {
        let contents = &mut *self.contents.lock();
        contents.unsynced.truncate(contents.flushed);
        let mut image = contents.synced.clone();
        contents.unsynced.iter().cloned().for_each(|change| image.apply(change));
        Ok(Box::new(MemoryLog { disk: self.clone(), image }))
    }

    fn snapshot(&self) -> io::Result<Option<Box<dyn Blob>>> {
        Ok(self
            .contents
            .lock()
            .snapshot
            .clone()
            .map(|bytes| Box::new(MemoryBlob { draft_of: None, bytes }) as _))
    }

    fn new_snapshot(&self) -> io::Result<Box<dyn Blob>> {
        Ok(Box::new(MemoryBlob { draft_of: Some(self.clone()), bytes: Arc::default() }))
    }

    fn blocks(&self) -> bool {
        false
    }
}

impl Image {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Identity(identity) => self.state.identity = Some(identity),
            Change::Vote(vote) => self.state.vote = Some(vote),
            Change::Append(id, payload) => drop(self.entries.insert(id.index, (id, payload))),
            Change::Truncate(index) => drop(self.entries.split_off(&index)),
            Change::Purge(id) => {
                self.entries = self.entries.split_off(&(id.index + 1));
                self.state.purged = self.state.purged.max(Some(id));
            }
        }
        self.state.last = self.entries.last_key_value().map(|(_, (id, _))| *id).or(self.state.purged);
    }
}

struct MemoryLog {
    disk: MemoryDisk,
    image: Image,
}

impl Log for MemoryLog {
    fn state(&self) -> LogState {
        self.image.state
    }

    fn write(&mut self, change: Change) -> io::Result<()> {
        self.disk.contents.lock().unsynced.push(change.clone());
        self.image.apply(change);
        Ok(())
    }

    fn read(&self, range: Range<u64>) -> Box<dyn Iterator<Item = io::Result<(LogId, Payload)>> + '_> {
        Box::new(self.image.entries.range(range).map(|(_, entry)| Ok(entry.clone())))
    }

    fn flush(&mut self, sync: bool, done: Flushed) -> io::Result<()> {
        let through = {
            let contents = &mut *self.disk.contents.lock();
            contents.flushed = contents.unsynced.len();
            contents.synced_count + contents.flushed
        };
        let (contents, sync_time) = (self.disk.contents.clone(), self.disk.sync_time);
        let finish = move || {
            if sync {
                let contents = &mut *contents.lock();
                let count = through.saturating_sub(contents.synced_count);
                contents.unsynced.drain(..count).for_each(|change| contents.synced.apply(change));
                (contents.flushed, contents.synced_count) =
                    (contents.flushed - count, contents.synced_count + count);
            }
            done(Ok(()));
        };
        if sync && !sync_time.is_zero() {
            tokio::spawn(async move {
                tokio::time::sleep(sync_time).await;
                finish();
            });
        } else {
            finish();
        }
        Ok(())
    }
}

struct MemoryBlob {
    draft_of: Option<MemoryDisk>,
    bytes: Arc<Vec<u8>>,
}

impl Blob for MemoryBlob {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.bytes.get(offset as usize..).unwrap_or_default(), bytes)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        Arc::make_mut(&mut self.bytes).extend_from_slice(bytes);
        Ok(())
    }

    fn is_draft(&self) -> bool {
        self.draft_of.is_some()
    }

    fn publish(&mut self) -> io::Result<()> {
        if let Some(disk) = self.draft_of.take() {
            disk.contents.lock().snapshot = Some(self.bytes.clone());
        }
        Ok(())
    }
}
