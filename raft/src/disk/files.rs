//! A data directory: `FORMAT`, the log's chunks in `log/`, and `snapshot`.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

use shardwell_transport::codec::malformed;
use tempfile::TempPath;

use shardwell_transport::fork::LockedFile;

use super::{Blob, Disk, Log, chunks::Chunks};

const CHUNK_BYTES: u64 = 32 << 20;
const FORMAT: &str = "shardwell master data, format 1";
const UNFINISHED_PREFIX: &str = "unfinished-";
/// A snapshot is synced as it grows, so that the log's syncs never queue behind all of it.
const SNAPSHOT_SYNC_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct FileDisk {
    directory: PathBuf,
    _lock: LockedFile,
}

impl FileDisk {
    /// Opens a data directory, creating it if need be. Only one master at a time may have it.
    pub fn open(directory: &Path) -> io::Result<Self> {
        Self::try_open(directory).map_err(|error| in_directory(directory, error))
    }

    fn try_open(directory: &Path) -> io::Result<Self> {
        // The log has every key.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory.join("log"))?;
        let lock = LockedFile::try_lock(File::open(directory)?).map_err(|error| match error {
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
        let log = Chunks::open(self.directory.join("log"), CHUNK_BYTES);
        Ok(Box::new(log.map_err(|error| in_directory(&self.directory, error))?))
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
