//! The log as numbered files. A change is written on its caller's thread and only syncs have a thread of their own,
//! so a lone master's commit neither waits for another thread nor queues behind a sync.
//!
//! Each file restates the identity, vote and purge, so that those before it can go.

use std::{
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use shardwell_transport::codec::malformed;

use super::{
    Change, Flushed, Log, LogState,
    image::Image,
    records::{self, Reader},
    tail::Tail,
};
use crate::stored::{LogId, Payload};

/// Far more than a full file and the largest record.
const MAX_FILE_BYTES: u64 = 256 << 20;

pub(super) struct Chunks {
    folder: PathBuf,
    chunk_bytes: u64,
    image: Image<Place>,
    tail: Tail,
    oldest: u64,
    newest: Arc<Chunk>,
    /// The newest file's length. It is unknown after a failed write, so none may follow that.
    end: Option<u64>,
    /// How much of the newest file its last mark calls synced.
    marked: u64,
    syncer: Option<(SyncQueue, JoinHandle<()>)>,
}

struct Chunk {
    number: u64,
    file: File,
    /// The bytes that this process has synced.
    synced: AtomicU64,
}

struct Place {
    chunk: Arc<Chunk>,
    bytes: Range<u64>,
}

type SyncQueue = mpsc::Sender<(Sync, Flushed)>;

struct Sync {
    chunk: Arc<Chunk>,
    len: u64,
    /// The files that can go once this one is synced.
    spent: Range<u64>,
}

impl Chunks {
    pub fn open(folder: PathBuf, chunk_bytes: u64) -> io::Result<Self> {
        let mut numbers = Vec::<u64>::new();
        for entry in fs::read_dir(&folder)? {
            let name = entry?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.strip_suffix(".wal")?.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        if let Some(pair) = numbers.windows(2).find(|pair| pair[1] - pair[0] != 1) {
            return Err(malformed(format!("the log file after {} is missing", name_of(pair[0]))));
        }
        let (oldest, last) = (numbers.first().copied().unwrap_or(0), numbers.last().copied().unwrap_or(0));
        let (mut reader, mut image) = (Reader::default(), Image::default());
        for number in oldest..last {
            replay(&Chunk::open(&folder, number)?, &mut reader, &mut image, false)?;
        }
        let newest = Chunk::open(&folder, last)?;
        let end = replay(&newest, &mut reader, &mut image, true)?;
        let first = image.entries.keys().next().filter(|_| oldest > 0);
        if first.is_some_and(|first| first.checked_sub(1) != image.state.purged.map(|id| id.index)) {
            return Err(malformed(format!("the log file before {} is missing", name_of(oldest))));
        }

        let ((sender, syncs), place) = (mpsc::channel::<(Sync, Flushed)>(), folder.clone());
        let sync_each = move || syncs.into_iter().for_each(|(job, done)| done(sync(&place, job)));
        let syncer = Some((sender, thread::Builder::new().name("shardwell-sync".into()).spawn(sync_each)?));
        let tail = Tail::default();
        let mut log =
            Self { folder, chunk_bytes, image, tail, oldest, newest, end: Some(end), marked: 0, syncer };
        // A crash may have come before the newest file had it all.
        log.restate().map(|()| log)
    }

    fn restate(&mut self) -> io::Result<()> {
        let LogState { identity, vote, purged, .. } = self.image.state;
        let changes = [identity.map(Change::Identity), vote.map(Change::Vote), purged.map(Change::Purge)];
        changes.into_iter().flatten().try_for_each(|change| self.append(change))
    }

    fn end(&self) -> io::Result<u64> {
        self.end.ok_or_else(|| io::Error::other("an earlier write to the log failed"))
    }

    /// Records what has been synced since the last call, with a mark or by beginning the next file.
    fn note_syncs(&mut self) -> io::Result<()> {
        let (end, synced) = (self.end()?, self.newest.synced.load(Relaxed));
        // Only the newest file may ever be torn. A sync on this thread stalls Raft, so a full file first waits for a moment
        // at which it needs none.
        if end >= if synced == end { self.chunk_bytes } else { self.chunk_bytes * 3 / 2 } {
            self.end = None;
            if synced < end {
                self.newest.sync(&self.folder, end)?;
            }
            self.newest = Chunk::open(&self.folder, self.newest.number + 1)?;
            (self.end, self.marked) = (Some(0), 0);
            self.restate()
        } else if std::mem::replace(&mut self.marked, synced) < synced {
            self.append(records::mark(synced))
        } else {
            Ok(())
        }
    }

    fn append(&mut self, change: Change) -> io::Result<()> {
        let (record, start) = (records::encode(&change)?, self.end()?);
        self.end = None;
        self.newest.file.write_all_at(&record, start)?;
        let bytes = start..*self.end.insert(start + record.len() as u64);
        if let Change::Append(id, payload) = &change {
            self.tail.push(*id, payload.clone());
        }
        self.image.apply(change, |_| Place { chunk: self.newest.clone(), bytes });
        Ok(())
    }
}

impl Log for Chunks {
    fn state(&self) -> LogState {
        self.image.state
    }

    fn write(&mut self, change: Change) -> io::Result<()> {
        self.note_syncs()?;
        self.append(change)
    }

    fn read(&self, range: Range<u64>) -> Box<dyn Iterator<Item = io::Result<(LogId, Payload)>> + '_> {
        Box::new(self.image.entries.range(range).map(|(_, (id, Place { chunk, bytes }))| {
            if let Some(entry) = self.tail.get(*id) {
                return Ok(entry.clone());
            }
            let mut record = vec![0; (bytes.end - bytes.start) as usize];
            chunk.file.read_exact_at(&mut record, bytes.start)?;
            match records::decode(&record) {
                Some((Change::Append(id, payload), _)) => Ok((id, payload)),
                _ => Err(chunk.damaged(bytes.start)),
            }
        }))
    }

    fn flush(&mut self, sync: bool, done: Flushed) -> io::Result<()> {
        self.note_syncs()?;
        let Some((syncer, _)) = self.syncer.as_ref().filter(|_| sync) else {
            done(Ok(()));
            return Ok(());
        };
        let needed =
            self.image.entries.values().next().map_or(&self.newest, |(_, place)| &place.chunk).number;
        let spent = std::mem::replace(&mut self.oldest, needed)..needed;
        syncer
            .send((Sync { chunk: self.newest.clone(), len: self.end()?, spent }, done))
            .map_err(|_| io::Error::other("the log's syncs have stopped"))
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.syncer.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}

impl Chunk {
    fn open(folder: &Path, number: u64) -> io::Result<Arc<Self>> {
        let path = folder.join(name_of(number));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        Ok(Arc::new(Self { number, file, synced: 0.into() }))
    }

    /// `len` is the file's length before the call.
    fn sync(&self, folder: &Path, len: u64) -> io::Result<()> {
        self.file.sync_data()?;
        if self.synced.load(Relaxed) == 0 {
            File::open(folder)?.sync_all()?;
        }
        self.synced.fetch_max(len, Relaxed);
        Ok(())
    }

    fn damaged(&self, offset: u64) -> io::Error {
        malformed(format!("the log file {} is damaged after byte {offset}", name_of(self.number)))
    }
}

fn name_of(number: u64) -> String {
    format!("{number:020}.wal")
}

fn sync(folder: &Path, Sync { chunk, len, mut spent }: Sync) -> io::Result<()> {
    chunk.sync(folder, len)?;
    // One at a time, so that no power cut leaves a gap.
    spent.try_for_each(|number| {
        fs::remove_file(folder.join(name_of(number))).and(File::open(folder)?.sync_all())
    })
}

/// Cuts off a torn end, and returns the length that is left.
fn replay(
    chunk: &Arc<Chunk>,
    reader: &mut Reader,
    image: &mut Image<Place>,
    may_be_torn: bool,
) -> io::Result<u64> {
    if chunk.file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(chunk.damaged(MAX_FILE_BYTES));
    }
    let mut file = Vec::new();
    (&chunk.file).read_to_end(&mut file)?;
    let end =
        reader.replay(&file, |change, bytes| image.apply(change, |_| Place { chunk: chunk.clone(), bytes }));
    if end < file.len() {
        if !(may_be_torn && reader.is_torn(&file, end)) {
            return Err(chunk.damaged(end as u64));
        }
        let (name, bytes) = (name_of(chunk.number), file.len() - end);
        tracing::warn!(
            "the log file {name} ends in {bytes} bytes that were not written whole; dropping them"
        );
        chunk.file.set_len(end as u64)?;
        // Otherwise a second power cut could bring dropped records back among the new ones.
        chunk.file.sync_all()?;
    }
    Ok(end as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        disk::{Disk, MemoryDisk},
        stored::{Proposal, Vote},
    };

    fn contents(log: &dyn Log) -> (String, Vec<(LogId, Payload)>) {
        (format!("{:?}", log.state()), log.read(0..u64::MAX).map(Result::unwrap).collect())
    }

    fn entry(term: u64, index: u64, bytes: usize) -> Change {
        Change::Append(LogId { term, leader: 1, index }, Payload::Proposal(Proposal(vec![7; bytes].into())))
    }

    #[test]
    fn it_matches_the_memory_log_through_new_files_purges_and_restarts() {
        for seed in 0..4 {
            let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
            let open = || Chunks::open(folder.path().into(), 600).unwrap();
            let (mut log, mut model) = (open(), MemoryDisk::default().open_log().unwrap());
            for term in 0..300 {
                let after = |id: Option<LogId>| id.map_or(0, |id| id.index + 1);
                let (first, next) = (after(model.state().purged), after(model.state().last));
                let change = match rng.u8(..20) {
                    0 => Change::Identity(term),
                    1 => Change::Vote(Vote { term, candidate: 1, committed: true }),
                    2 => Change::Truncate(rng.u64(first..=next)),
                    3 => Change::Purge(LogId { term, leader: 1, index: rng.u64(first..next + 2) }),
                    _ => entry(term, next, rng.usize(..200)),
                };
                log.write(change.clone()).and(model.write(change)).unwrap();
                log.flush(rng.u8(..10) == 0, Box::new(Result::unwrap)).unwrap();
                if rng.u8(..20) == 0 {
                    drop(log);
                    log = open();
                }
                assert_eq!(contents(&log), contents(&*model), "seed {seed}");
            }
            assert!(log.oldest > 0);
        }
    }

    #[test]
    fn zeroed_last_sectors_are_a_torn_end_and_a_missing_or_short_file_is_damage() {
        let reopened = |harm: fn(&Path) -> io::Result<()>| {
            let folder = tempfile::tempdir()?;
            let mut log = Chunks::open(folder.path().into(), 600)?;
            (0..3).try_for_each(|index| log.write(entry(1, index, 1000)))?;
            harm(folder.path())?;
            Chunks::open(folder.path().into(), 600).map(|log| log.image.entries.len())
        };
        fn file(folder: &Path, number: u64) -> File {
            File::options().write(true).open(folder.join(name_of(number))).unwrap()
        }
        assert_eq!(reopened(|folder| file(folder, 2).write_all_at(&[0; 600], 512)).unwrap(), 2);
        assert!(reopened(|folder| file(folder, 2).write_all_at(&[0; 100], 512)).is_err());
        assert!(reopened(|folder| file(folder, 1).set_len(512)).is_err());
        assert!(reopened(|folder| fs::remove_file(folder.join(name_of(0)))).is_err());
        assert!(reopened(|folder| fs::remove_file(folder.join(name_of(1)))).is_err());
    }
}
