//! What a power cut may leave of a log file opens, and the same harm to synced records does not.

use std::{fs, io, path::PathBuf};

use tempfile::TempDir;

use super::{
    Change, Disk, FileDisk, Log,
    records::{self, SECTOR},
};
use crate::stored::{LogId, Payload, Proposal, Vote};

const PAGE: usize = 4096;

fn entry(index: u64, bytes: usize) -> Change {
    Change::Append(LogId { term: 1, leader: 1, index }, Payload::Proposal(Proposal(vec![7; bytes].into())))
}

struct Written {
    folder: TempDir,
    log: Box<dyn Log>,
    /// The file's length after each entry.
    ends: Vec<usize>,
}

fn file_in(folder: &TempDir) -> PathBuf {
    folder.path().join(format!("log/{:020}.wal", 0))
}

impl Written {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mut log = FileDisk::open(folder.path()).unwrap().open_log().unwrap();
        log.write(Change::Identity(1)).unwrap();
        Self { folder, log, ends: Vec::new() }
    }

    fn append(&mut self, bytes: usize) {
        self.log.write(entry(self.ends.len() as u64, bytes)).unwrap();
        self.ends.push(self.bytes().len());
    }

    /// Returns how much is synced.
    fn sync(&mut self) -> usize {
        let (done, synced) = std::sync::mpsc::channel();
        self.log.flush(true, Box::new(move |result| done.send(result).unwrap())).unwrap();
        synced.recv().unwrap().unwrap();
        self.bytes().len()
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(file_in(&self.folder)).unwrap()
    }
}

/// How many entries a master finds in this file. Its next start must find them and one that it has added.
fn entries_in(bytes: &[u8]) -> io::Result<usize> {
    let folder = TempDir::new()?;
    let disk = FileDisk::open(folder.path())?;
    fs::write(file_in(&folder), bytes)?;
    let count = |log: &dyn Log| log.read(0..u64::MAX).map(Result::unwrap).count();
    let mut log = disk.open_log().inspect_err(|_| assert_eq!(fs::read(file_in(&folder)).unwrap(), bytes))?;
    let found = count(&*log);
    log.write(entry(found as u64, 10)).unwrap();
    assert_eq!(count(&*disk.open_log().unwrap()), found + 1);
    Ok(found)
}

fn without(bytes: &[u8], start: usize, len: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.iter_mut().skip(start).take(len).for_each(|byte| *byte = 0);
    bytes
}

/// As release 0.1.0 writes them, without marks.
fn unmarked(changes: &[Change]) -> Vec<u8> {
    let record = |change| {
        let bytes = records::encode(change).unwrap();
        bytes[..records::decode(&bytes).unwrap().1].to_vec()
    };
    changes.iter().flat_map(record).collect()
}

#[test]
fn unsynced_sectors_may_reach_the_disk_in_any_order() {
    for seed in 0..60 {
        let (mut rng, mut written) = (fastrand::Rng::with_seed(seed), Written::new());
        let size = |rng: &mut fastrand::Rng| rng.usize(..[100, 1000, 20_000][seed as usize % 3]);
        (0..rng.usize(..4)).for_each(|_| written.append(size(&mut rng)));
        let synced = written.sync();
        (0..rng.usize(1..12)).for_each(|_| written.append(size(&mut rng)));

        let (whole, unit) = (written.bytes(), if rng.bool() { SECTOR } else { PAGE });
        let mut torn = whole.clone();
        let pages = (synced / unit * unit..whole.len()).step_by(unit);
        for start in Vec::from_iter(pages.filter(|_| rng.u8(..3) == 0)) {
            // The disk has this page as it was after any of the writes to it, or before all of them.
            let lengths =
                written.ends.iter().copied().filter(|end| (start.max(synced)..start + unit).contains(end));
            let from = rng.choice(Vec::from_iter(lengths.chain([start.max(synced)]))).unwrap();
            torn = without(&torn, from, start + unit - from);
        }
        torn.truncate(if rng.bool() { whole.len() } else { rng.usize(synced..=whole.len()) });
        let intact = torn.iter().zip(&whole).take_while(|(torn, whole)| torn == whole).count();
        let expected = written.ends.iter().filter(|end| **end <= intact).count();
        assert_eq!(entries_in(&torn).unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn a_zeroed_sector_among_synced_records_is_damage() {
    let mut written = Written::new();
    for bytes in [100, 3000, 40, 40, 9000] {
        written.append(bytes);
        written.sync();
    }
    let before_the_mark = written.bytes();
    written.log.flush(false, Box::new(drop)).unwrap();
    let marked = written.bytes();
    for start in (0..written.ends[4] / SECTOR).map(|sector| sector * SECTOR) {
        let refusal = entries_in(&without(&marked, start, SECTOR)).unwrap_err();
        assert!(refusal.to_string().contains("is damaged after byte"), "{refusal}");
    }
    // Until its mark is written, nothing says that the last sync has ended.
    assert_eq!(entries_in(&without(&before_the_mark, PAGE, PAGE)).unwrap(), 4);
}

#[test]
fn a_changed_bit_is_damage_even_in_the_last_record() {
    let mut written = Written::new();
    written.sync();
    written.append(700);
    for position in 0..written.ends[0] {
        let mut bytes = written.bytes();
        bytes[position] ^= 1 << (position % 8);
        assert!(entries_in(&bytes).is_err(), "a flip in byte {position} went unnoticed");
    }
}

#[test]
fn without_marks_only_the_last_record_may_be_torn() {
    let mut written = Written::new();
    written.sync();
    written.log.flush(false, Box::new(drop)).unwrap();
    let vote = Change::Vote(Vote { term: 2, candidate: 1, committed: false });
    // The old release began the log, or took it over from this one.
    for earlier in [Vec::new(), written.bytes()] {
        let old = [earlier, unmarked(&[Change::Identity(1), entry(0, 10), entry(1, 37_000)])].concat();
        assert_eq!(entries_in(&old).unwrap(), 2);
        let holed = without(&old, PAGE, PAGE);
        assert_eq!(entries_in(&holed).unwrap(), 1);
        for later in [entry(2, 10), vote.clone()] {
            assert!(entries_in(&[holed.clone(), unmarked(&[later])].concat()).is_err());
        }
    }
}
