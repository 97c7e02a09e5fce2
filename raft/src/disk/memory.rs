use std::{convert::identity, io, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwell_transport::codec::malformed;

use super::{
    Blob, Change, Disk, Flushed, Log, LogState,
    image::Image,
    records::{self, Reader, SECTOR},
};
use crate::stored::{LogId, Payload};

/// Storage for an embedded master, whose data ends with its process anyway, and for simulations.
#[derive(Debug, Clone, Default)]
pub struct MemoryDisk {
    contents: Arc<Mutex<Contents>>,
}

#[derive(Debug, Default)]
struct Contents {
    synced: Image<Payload>,
    /// Changes that a power cut would lose, of which the first `flushed` have reached the operating system.
    unsynced: Vec<Change>,
    flushed: usize,
    /// Changes that were ever synced.
    synced_count: usize,
    snapshot: Option<Arc<Vec<u8>>>,
    /// Whether syncs hang, until the power is cut.
    is_stalled: bool,
    sync_time: Duration,
}

impl MemoryDisk {
    /// A disk on which each sync takes this long on tokio's clock.
    pub fn with_sync_time(sync_time: Duration) -> Self {
        Self { contents: Arc::new(Mutex::new(Contents { sync_time, ..Contents::default() })) }
    }

    pub fn set_sync_time(&self, sync_time: Duration) {
        self.contents.lock().sync_time = sync_time;
    }

    /// Loses all but the first `kept` of the changes that were not synced. The log must not be open.
    pub fn cut_power(&self, kept: usize) {
        let mut contents = self.contents.lock();
        contents.flushed = contents.flushed.min(kept);
        contents.is_stalled = false;
    }

    /// Cuts the power as on a log file, of whose unsynced sectors those that `is_written` picks have reached the disk.
    /// Returns how many changes were dropped, and fails where opening that file would.
    pub fn tear(&self, mut is_written: impl FnMut(usize) -> bool) -> io::Result<usize> {
        let mut file = records::encode(&records::mark(0))?;
        let (synced, flushed) = (file.len(), self.contents.lock().flushed);
        for change in &self.contents.lock().unsynced[..flushed] {
            file.extend(records::encode(change)?);
        }
        for (number, sector) in file.chunks_mut(SECTOR).enumerate().filter(|(number, _)| !is_written(*number))
        {
            sector[if number == 0 { synced } else { 0 }..].fill(0);
        }
        let (mut reader, mut kept) = (Reader::default(), 0);
        let end = reader.replay(&file, |_, _| kept += 1);
        if end < file.len() && !reader.is_torn(&file, end) {
            return Err(malformed(format!("a torn log was taken for one that is damaged after byte {end}")));
        }
        self.cut_power(kept);
        Ok(flushed - kept)
    }

    /// No sync ends from now until the power is cut. It needs a sync time above zero.
    pub fn stall_syncs(&self) {
        self.contents.lock().is_stalled = true;
    }
}

impl Disk for MemoryDisk {
    fn open_log(&self) -> io::Result<Box<dyn Log>> {
        let contents = &mut *self.contents.lock();
        contents.unsynced.truncate(contents.flushed);
        let mut image = contents.synced.clone();
        contents.unsynced.iter().cloned().for_each(|change| image.apply(change, identity));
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

struct MemoryLog {
    disk: MemoryDisk,
    image: Image<Payload>,
}

impl Log for MemoryLog {
    fn state(&self) -> LogState {
        self.image.state
    }

    fn write(&mut self, change: Change) -> io::Result<()> {
        self.disk.contents.lock().unsynced.push(change.clone());
        self.image.apply(change, identity);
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
        let (contents, sync_time) = (self.disk.contents.clone(), self.disk.contents.lock().sync_time);
        let finish = move || {
            if sync {
                let contents = &mut *contents.lock();
                let count = through.saturating_sub(contents.synced_count);
                contents.unsynced.drain(..count).for_each(|change| contents.synced.apply(change, identity));
                (contents.flushed, contents.synced_count) =
                    (contents.flushed - count, contents.synced_count + count);
            }
            done(Ok(()));
        };
        if sync && !sync_time.is_zero() {
            let contents = self.disk.contents.clone();
            tokio::spawn(async move {
                tokio::time::sleep(sync_time).await;
                if contents.lock().is_stalled {
                    return std::future::pending().await;
                }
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
