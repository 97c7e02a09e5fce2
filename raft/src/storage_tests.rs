//! openraft's own suite on both disks, and what happens to damaged files.

use std::{fs, io, path::Path, sync::Arc};

use bytes::Bytes;
use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use shardwell_store::catalog::{Catalog, Command, Freed};
use tempfile::TempDir;

use crate::{
    Types,
    disk::{Change, Disk, FileDisk, Log, MemoryDisk},
    log_store::LogStore,
    machine::Machine,
    snapshot,
    stored::{LogId, Payload, Proposal},
};

struct Stores {
    on_files: bool,
}

impl StoreBuilder<Types, LogStore, Machine, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let folder = TempDir::new().unwrap();
        let disk: Arc<dyn Disk> = if self.on_files {
            Arc::new(FileDisk::open(folder.path()).unwrap())
        } else {
            Arc::new(MemoryDisk::default())
        };
        let (log, syncer) = LogStore::new(disk.open_log().unwrap());
        tokio::spawn(syncer);
        Ok((folder, log, Machine::open(disk, 0, Box::new(drop)).await.unwrap()))
    }
}

#[tokio::test]
async fn openraft_accepts_the_file_disk() {
    Suite::test_all(Stores { on_files: true }).await.unwrap();
}

#[tokio::test]
async fn openraft_accepts_the_memory_disk() {
    Suite::test_all(Stores { on_files: false }).await.unwrap();
}

fn entry(index: u64) -> (LogId, Payload) {
    (LogId { term: 1, leader: 1, index }, Payload::Proposal(Proposal(Bytes::from(vec![index as u8 + 1; 9]))))
}

fn append(log: &mut dyn Log, index: u64, sync: bool) {
    let ((id, payload), (done, flushed)) = (entry(index), std::sync::mpsc::channel());
    log.write(Change::Append(id, payload)).unwrap();
    log.flush(sync, Box::new(move |result| done.send(result).unwrap())).unwrap();
    flushed.recv().unwrap().unwrap();
}

/// How many entries a disk holds, all of which must be intact.
fn count_entries(disk: &dyn Disk) -> io::Result<u64> {
    let entries = disk.open_log()?.read(0..u64::MAX).collect::<io::Result<Vec<_>>>()?;
    assert_eq!(entries, (0..entries.len() as u64).map(entry).collect::<Vec<_>>());
    Ok(entries.len() as u64)
}

/// Writes three entries. Returns the log's one file, and its length after each.
fn write_log(folder: &Path) -> (std::path::PathBuf, Vec<usize>) {
    let mut log = FileDisk::open(folder).unwrap().open_log().unwrap();
    let mut files = fs::read_dir(folder.join("log")).unwrap().map(|file| file.unwrap().path());
    let file = files.find(|path| path.extension().is_some_and(|extension| extension == "wal")).unwrap();
    let write = |index| {
        append(&mut *log, index, true);
        fs::read(&file).unwrap().len()
    };
    let ends = (0..3).map(write).collect();
    (file, ends)
}

/// Opens a data directory whose log file holds `bytes`.
fn reopen(file: &Path, bytes: &[u8]) -> io::Result<u64> {
    let folder = TempDir::new()?;
    let disk = FileDisk::open(folder.path())?;
    fs::write(folder.path().join("log").join(file.file_name().unwrap()), bytes)?;
    count_entries(&disk)
}

#[test]
fn a_torn_log_keeps_every_whole_entry() {
    let folder = TempDir::new().unwrap();
    let (file, ends) = write_log(folder.path());
    let bytes = fs::read(&file).unwrap();
    for cut in ends[0]..=ends[2] {
        let whole = ends.iter().filter(|end| **end <= cut).count() as u64;
        assert_eq!(reopen(&file, &bytes[..cut]).unwrap(), whole, "cut at {cut}");
    }
    // A power cut can also leave the file longer than what reached it.
    assert_eq!(reopen(&file, &[&bytes[..], &[0; 100]].concat()).unwrap(), 3);
}

#[test]
fn damage_inside_the_log_is_refused_and_never_taken_for_a_torn_end() {
    let folder = TempDir::new().unwrap();
    let (file, ends) = write_log(folder.path());
    for position in 0..ends[1] {
        let mut bytes = fs::read(&file).unwrap();
        bytes[position] ^= 1 << (position % 8);
        assert!(reopen(&file, &bytes).is_err(), "a flip in byte {position} went unnoticed");
    }
}

#[test]
fn a_snapshot_with_any_byte_changed_or_missing_is_refused() {
    let (mut catalog, disk) = (Catalog::new(0), MemoryDisk::default());
    catalog.apply(Command::OpenSession { nonce: 5 }, &mut Freed::new());
    let mut blob = disk.new_snapshot().unwrap();
    snapshot::write(&mut *blob, &Default::default(), &catalog.image()).unwrap();
    let mut bytes = vec![0; blob.size() as usize];
    blob.read_at(0, &mut bytes).unwrap();
    let load = |bytes: &[u8]| {
        let mut blob = disk.new_snapshot().unwrap();
        blob.append(bytes).unwrap();
        snapshot::read(&*blob, 0).map(|(_, catalog)| catalog.sessions().count())
    };
    assert_eq!(load(&bytes).unwrap(), 1);
    for position in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[position] ^= 1 << (position % 8);
        assert!(load(&damaged).is_err() && load(&bytes[..position]).is_err(), "byte {position}");
    }
}

#[test]
fn a_data_directory_of_another_format_is_refused_untouched() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("FORMAT"), "shardwell master data, format 7\n").unwrap();
    let refusal = FileDisk::open(folder.path()).unwrap_err().to_string();
    assert!(refusal.contains("format 7") && refusal.contains("format 1"), "{refusal}");
    assert!(fs::read_to_string(folder.path().join("FORMAT")).unwrap().contains("format 7"));
}

#[test]
fn the_memory_disk_loses_only_what_was_not_synced() {
    let disk = MemoryDisk::default();
    let mut log = disk.open_log().unwrap();
    (0..4).for_each(|index| append(&mut *log, index, index < 2));
    assert_eq!(count_entries(&disk).unwrap(), 4);
    disk.cut_power(1);
    assert_eq!(count_entries(&disk).unwrap(), 3);
    disk.cut_power(0);
    assert_eq!(count_entries(&disk).unwrap(), 2);
}
