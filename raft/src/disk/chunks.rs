//! The log as numbered files. A change is written on its caller's thread and only syncs have a thread of their own,
//! so a lone master's commit neither waits for another thread nor queues behind a sync.
//!
//! A record is a length, its complement, an encoded [`Change`] and that one's CRC-32, the numbers being four bytes,
//! little-endian. Without the complement, a damaged length could pass for a torn end and cut the log short.
//! Each file restates the identity, vote and purge, so that those before it can go.

use std::{
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use shardwell_transport::codec::{self, malformed};

use super::{Change, Flushed, Log, LogState, image::Image};
use crate::stored::{LogId, Payload};

const HEAD: usize = 8;
const SECTOR: usize = 512;
/// Far more than a full file and the largest record.
const MAX_FILE_BYTES: u64 = 256 << 20;

pub(super) struct Chunks {
    folder: PathBuf,
    chunk_bytes: u64,
    image: Image<Place>,
    oldest: u64,
    newest: Arc<Chunk>,
    /// The newest file's length. It is unknown after a failed write, so none may follow that.
    end: Option<u64>,
    syncer: Option<(mpsc::Sender<Sync>, JoinHandle<()>)>,
}

struct Chunk {
    number: u64,
    file: File,
}

struct Place {
    chunk: Arc<Chunk>,
    bytes: Range<u64>,
}

/// The file to sync, and those that can go once it is.
type Sync = (Arc<Chunk>, Range<u64>, Flushed);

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
        let mut image = Image::default();
        for number in oldest..last {
            replay(&Chunk::open(&folder, number)?, &mut image, false)?;
        }
        let newest = Chunk::open(&folder, last)?;
        let end = replay(&newest, &mut image, true)?;
        let first = image.entries.keys().next().filter(|_| oldest > 0);
        if first.is_some_and(|first| first.checked_sub(1) != image.state.purged.map(|id| id.index)) {
            return Err(malformed(format!("the log file before {} is missing", name_of(oldest))));
        }
        newest.file.set_len(end)?;

        let ((sender, syncs), place) = (mpsc::channel::<Sync>(), folder.clone());
        let sync_each =
            move || syncs.into_iter().for_each(|(chunk, spent, done)| done(sync(&place, &chunk, spent)));
        let syncer = Some((sender, thread::Builder::new().name("shardwell-sync".into()).spawn(sync_each)?));
        let mut log = Self { folder, chunk_bytes, image, oldest, newest, end: Some(end), syncer };
        // A crash may have come before the newest file had it all.
        log.restate().map(|()| log)
    }

    fn restate(&mut self) -> io::Result<()> {
        let LogState { identity, vote, purged, .. } = self.image.state;
        let changes = [identity.map(Change::Identity), vote.map(Change::Vote), purged.map(Change::Purge)];
        changes.into_iter().flatten().try_for_each(|change| self.append(change))
    }

    fn append(&mut self, change: Change) -> io::Result<()> {
        let record = encode(&change)?;
        let start = self.end.take().ok_or_else(|| io::Error::other("an earlier write to the log failed"))?;
        self.newest.file.write_all_at(&record, start)?;
        let bytes = start..*self.end.insert(start + record.len() as u64);
        self.image.apply(change, |_| Place { chunk: self.newest.clone(), bytes });
        Ok(())
    }
}

impl Log for Chunks {
    fn state(&self) -> LogState {
        self.image.state
    }

    fn write(&mut self, change: Change) -> io::Result<()> {
        if self.end.take_if(|end| *end >= self.chunk_bytes).is_some() {
            // So only the newest file can ever be torn.
            self.newest.file.sync_data()?;
            (self.newest, self.end) = (Chunk::open(&self.folder, self.newest.number + 1)?, Some(0));
            self.restate()?;
        }
        self.append(change)
    }

    fn read(&self, range: Range<u64>) -> Box<dyn Iterator<Item = io::Result<(LogId, Payload)>> + '_> {
        Box::new(self.image.entries.range(range).map(|(_, (_, Place { chunk, bytes }))| {
            let mut record = vec![0; (bytes.end - bytes.start) as usize];
            chunk.file.read_exact_at(&mut record, bytes.start)?;
            match decode(&record) {
                Some(Change::Append(id, payload)) => Ok((id, payload)),
                _ => Err(chunk.damaged(bytes.start)),
            }
        }))
    }

    fn flush(&mut self, sync: bool, done: Flushed) -> io::Result<()> {
        let Some((syncer, _)) = self.syncer.as_ref().filter(|_| sync) else {
            done(Ok(()));
            return Ok(());
        };
        let needed =
            self.image.entries.values().next().map_or(&self.newest, |(_, place)| &place.chunk).number;
        let spent = std::mem::replace(&mut self.oldest, needed)..needed;
        syncer
            .send((self.newest.clone(), spent, done))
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
        File::open(folder)?.sync_all()?;
        Ok(Arc::new(Self { number, file }))
    }

    fn damaged(&self, offset: u64) -> io::Error {
        malformed(format!("the log file {} is damaged after byte {offset}", name_of(self.number)))
    }
}

fn name_of(number: u64) -> String {
    format!("{number:020}.wal")
}

fn sync(folder: &Path, chunk: &Chunk, mut spent: Range<u64>) -> io::Result<()> {
    chunk.file.sync_data()?;
    // One at a time, so that no power cut leaves a gap.
    spent.try_for_each(|number| {
        fs::remove_file(folder.join(name_of(number))).and(File::open(folder)?.sync_all())
    })
}

/// Returns where its last whole record ends.
fn replay(chunk: &Arc<Chunk>, image: &mut Image<Place>, may_be_torn: bool) -> io::Result<u64> {
    if chunk.file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(chunk.damaged(MAX_FILE_BYTES));
    }
    let (mut bytes, mut start) = (Vec::new(), 0);
    (&chunk.file).read_to_end(&mut bytes)?;
    while start < bytes.len() {
        let end = start + record_len(&bytes[start..]).unwrap_or(HEAD);
        let Some(change) = bytes.get(start..end).and_then(decode) else {
            // A power cut can leave zeros in place of the last sectors.
            let written = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
            let is_torn = written <= start || written.next_multiple_of(SECTOR).min(bytes.len()) < end;
            return if may_be_torn && is_torn { Ok(start as u64) } else { Err(chunk.damaged(start as u64)) };
        };
        image.apply(change, |_| Place { chunk: chunk.clone(), bytes: start as u64..end as u64 });
        start = end;
    }
    Ok(start as u64)
}

fn encode(change: &Change) -> io::Result<Vec<u8>> {
    let size = if let Change::Append(_, payload) = change { payload.weight() } else { 64 };
    let mut record = Vec::with_capacity(size as usize);
    record.resize(HEAD, 0);
    codec::encode_into(&mut record, change)?;
    let len = (record.len() - HEAD) as u32;
    record[..HEAD].copy_from_slice([len, !len].map(u32::to_le_bytes).as_flattened());
    record.extend(crc32fast::hash(&record[HEAD..]).to_le_bytes());
    Ok(record)
}

fn record_len(bytes: &[u8]) -> Option<usize> {
    let head = u64::from_le_bytes(*bytes.first_chunk()?);
    (head as u32 == !(head >> 32) as u32).then_some(HEAD + head as u32 as usize + 4)
}

fn decode(record: &[u8]) -> Option<Change> {
    let (body, checksum) = record.get(HEAD..)?.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| codec::decode(body).ok())?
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
            let mut log = Chunks::open(folder.path().into(), 1000)?;
            (0..3).try_for_each(|index| log.write(entry(1, index, 1000)))?;
            harm(folder.path())?;
            Chunks::open(folder.path().into(), 1000).map(|log| log.image.entries.len())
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
