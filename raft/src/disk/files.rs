//! A data directory: `FORMAT`, the log's chunks in `log/`, and `snapshot`.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use raft_log::{RaftLog, api::raft_log_writer::RaftLogWriter, codeq};
use serde::{Serialize, de::DeserializeOwned};
use shardwell_store::limits::MAX_FRAME_BYTES;
use shardwell_transport::codec::{self, malformed};
use tempfile::TempPath;

use super::{Blob, Change, Disk, Flushed, Log, LogState};
use crate::stored::{LogId, Payload, Vote};

const FORMAT: &str = "shardwell master data, format 1";
const UNFINISHED_PREFIX: &str = "unfinished-";
/// A snapshot is synced as it grows, so that the log's syncs never queue behind all of it.
const SNAPSHOT_SYNC_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct FileDisk {
    directory: PathBuf,
    _lock: File,
}

impl FileDisk {
    /// Opens a data directory, creating it if need be. Only one master at a time may have it.
    pub fn open(directory: &Path) -> io::Result<Self> {
        Self::try_open(directory).map_err(|error| in_directory(directory, error))
    }

    fn try_open(directory: &Path) -> io::Result<Self> {
        // The log has every key.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory.join("log"))?;
        let lock = File::open(directory)?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => {
                io::Error::new(io::ErrorKind::ResourceBusy, "another master is using it")
            }
            fs::TryLockError::Error(error) => error,
        })?;
        let disk = Self { directory: directory.into(), _lock: lock };
        match fs::read(directory.join("FORMAT")) {
            Ok(found) if found.trim_ascii() == FORMAT.as_bytes() => {}
            Ok(found) => {
                let found = String::from_utf8_lossy(&found[..found.len().min(80)]);
                return Err(malformed(format!(
                    "it holds {:?}, and this release reads {FORMAT:?}",
                    found.trim()
                )));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut marker = disk.unfinished("FORMAT")?;
                marker.append(format!("{FORMAT}\n").as_bytes())?;
                marker.publish()?;
            }
            Err(error) => return Err(error),
        }
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(UNFINISHED_PREFIX.as_bytes()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(disk)
    }

    fn unfinished(&self, name: &str) -> io::Result<FileBlob> {
        let (file, path) =
            tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(&self.directory)?.into_parts();
        Ok(FileBlob { file, size: 0, unpublished: Some((path, self.directory.join(name))) })
    }
}

fn in_directory(directory: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("data directory {}: {error}", directory.display()))
}

impl Disk for FileDisk {
    fn open_log(&self) -> io::Result<Box<dyn Log>> {
        let folder = self.directory.join("log");
        let mut config =
            raft_log::Config::new(folder.to_str().ok_or_else(|| malformed("its path is not UTF-8"))?);
        // The log store groups its own syncs.
        config.wal.flush_batch_wait = Some(Duration::ZERO);
        config.wal.read_buffer_size = Some(1 << 20);
        config.wal.chunk_max_size = Some(16 << 20);
        config.log_cache_capacity = Some(16 << 20);
        let log =
            RaftLog::<Wal>::open(Arc::new(config)).map_err(|error| in_directory(&self.directory, error))?;
        Ok(Box::new(FileLog(log)))
    }

    fn snapshot(&self) -> io::Result<Option<Box<dyn Blob>>> {
        match File::open(self.directory.join("snapshot")) {
            Ok(file) => {
                Ok(Some(Box::new(FileBlob { size: file.metadata()?.len(), file, unpublished: None })))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(in_directory(&self.directory, error)),
        }
    }

    fn new_snapshot(&self) -> io::Result<Box<dyn Blob>> {
        Ok(Box::new(self.unfinished("snapshot")?))
    }

    fn blocks(&self) -> bool {
        true
    }
}

struct FileBlob {
    file: File,
    size: u64,
    /// Where it is, and where publishing moves it.
    unpublished: Option<(TempPath, PathBuf)>,
}

impl Blob for FileBlob {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        let before = self.size;
        self.size += bytes.len() as u64;
        if before / SNAPSHOT_SYNC_BYTES == self.size / SNAPSHOT_SYNC_BYTES {
            Ok(())
        } else {
            self.file.sync_data()
        }
    }

    fn is_draft(&self) -> bool {
        self.unpublished.is_some()
    }

    fn publish(&mut self) -> io::Result<()> {
        let Some((path, target)) = self.unpublished.take() else { return Ok(()) };
        self.file.sync_all()?;
        path.persist(&target)?;
        target.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }
}

struct FileLog(RaftLog<Wal>);

impl Log for FileLog {
    fn state(&self) -> LogState {
        let state = self.0.log_state();
        LogState {
            identity: state.user_data.as_ref().map(|identity| identity.0),
            vote: state.vote().map(|vote| vote.0),
            purged: state.purged().map(|id| id.0),
            last: state.last().map(|id| id.0),
        }
    }

    fn write(&mut self, change: Change) -> io::Result<()> {
        match change {
            Change::Identity(identity) => self.0.save_user_data(Some(Framed(identity))),
            Change::Vote(vote) => self.0.save_vote(Framed(vote)),
            Change::Append(id, payload) => self.0.append([(Framed(id), Framed(payload))]),
            Change::Truncate(index) => self.0.truncate(index),
            Change::Purge(id) => self.0.purge(Framed(id)),
        }
        .map(drop)
    }

    fn read(&self, range: Range<u64>) -> Box<dyn Iterator<Item = io::Result<(LogId, Payload)>> + '_> {
        Box::new(
            self.0.read(range.start, range.end).map(|entry| entry.map(|(id, payload)| (id.0, payload.0))),
        )
    }

    fn flush(&mut self, sync: bool, done: Flushed) -> io::Result<()> {
        self.0.flush(sync, Some(Callback(done)))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct Wal;

impl raft_log::Types for Wal {
    type LogId = Framed<LogId>;
    type LogPayload = Framed<Payload>;
    type Vote = Framed<Vote>;
    type Callback = Callback;
    type UserData = Framed<u64>;

    fn log_index(id: &Self::LogId) -> u64 {
        id.0.index
    }

    fn payload_size(payload: &Self::LogPayload) -> u64 {
        payload.0.weight()
    }
}

struct Callback(Flushed);

impl raft_log::Callback for Callback {
    fn send(self, result: io::Result<()>) {
        (self.0)(result);
    }
}

/// A value in the log: its length, the length's complement, and its encoding.
///
/// raft-log takes a record that runs past the end of the file for a torn write, and drops it. Without the
/// complement, a damaged length in the middle of the file would look the same and silently cut the log short.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Framed<T>(T);

impl<T: Serialize> codeq::Encode for Framed<T> {
    fn encode<W: Write>(&self, mut writer: W) -> io::Result<usize> {
        let bytes = codec::encode(&self.0)?;
        let len = bytes.len() as u32;
        writer.write_all(&(u64::from(!len) << 32 | u64::from(len)).to_le_bytes())?;
        writer.write_all(&bytes)?;
        Ok(8 + bytes.len())
    }
}

impl<T: DeserializeOwned> codeq::Decode for Framed<T> {
    fn decode<R: Read>(mut reader: R) -> io::Result<Self> {
        let mut head = [0; 8];
        reader.read_exact(&mut head)?;
        let head = u64::from_le_bytes(head);
        let (len, complement) = (head as u32, (head >> 32) as u32);
        if len != !complement || len as usize > 2 * MAX_FRAME_BYTES {
            return Err(malformed("a log record has a damaged length"));
        }
        let mut bytes = vec![0; len as usize];
        reader.read_exact(&mut bytes)?;
        codec::decode(&bytes).map(Self)
    }
}
