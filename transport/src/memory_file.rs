//! The file in which a node's memory outlasts its process.

use std::{
    fs::{DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::fs::{self, MemfdFlags, OFlags};
use shardwell_store::size::format_size;

use crate::{fork::LockedFile, journal::Header, pages::HUGE_PAGE};

/// A process that was killed keeps its lock until the kernel has unmapped its memory.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// It is never truncated, since other processes may have it mapped. One that cannot be used is replaced.
#[derive(Debug, Clone)]
pub struct MemoryFile(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    file: OwnedFd,
    has_huge_pages: bool,
    /// With the lock on its directory.
    path: Option<(PathBuf, LockedFile)>,
}

impl MemoryFile {
    /// Opens the directory's file, or makes an empty one. It blocks.
    pub fn open(directory: &Path, capacity: u64) -> io::Result<Self> {
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot keep the memory in {directory:?}: {error}"))
        };
        Self::open_in(directory, capacity).map_err(explain)
    }

    /// One that lasts as long as its clones, for a simulator.
    pub fn unnamed() -> io::Result<Self> {
        let file = fs::memfd_create("shardwell", MemfdFlags::CLOEXEC)?;
        Ok(Self(Arc::new(Inner { file, has_huge_pages: false, path: None })))
    }

    fn open_in(directory: &Path, capacity: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let system = fs::statfs(directory)?;
        let has_huge_pages = match (system.f_type, system.f_bsize as u64) {
            (libc::TMPFS_MAGIC, _) => false,
            (libc::HUGETLBFS_MAGIC, HUGE_PAGE) => true,
            (libc::HUGETLBFS_MAGIC, _) => return Err(io::Error::other("its huge pages must have 2 MiB")),
            // After a power cut a file on a disk would be there, with some of its pages old.
            _ => return Err(io::Error::other("it must be on tmpfs or hugetlbfs, such as /dev/shm")),
        };
        let lock = lock(&directory.join("shardwell.lock"))?;
        let path = directory.join("shardwell.memory");
        let mut file = OwnedFd::from(open_own(&path)?);
        match Header::read(&file)?.filter(|header| header.has_joined) {
            Some(Header { capacity: found, .. }) if found != capacity => {
                let (found, asked) = (format_size(found), format_size(capacity));
                return Err(io::Error::other(format!(
                    "it has the objects of a node with {found} of memory, and not {asked}; start that node and drain \
                     it, or remove {path:?} and lose them"
                )));
            }
            Some(_) => {}
            None => {
                std::fs::remove_file(&path)?;
                file = open_own(&path)?.into();
            }
        }
        Ok(Self(Arc::new(Inner { file, has_huge_pages, path: Some((path, lock)) })))
    }

    /// Gives the memory back to the host, once nobody has it mapped.
    pub fn remove(&self) {
        if let Some((path, _)) = &self.0.path
            && let Err(error) = std::fs::remove_file(path)
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(?path, %error, "cannot remove the node's memory");
        }
    }

    pub(crate) fn file(&self) -> &OwnedFd {
        &self.0.file
    }

    /// Whether its pages come from the host's pool, and not from its free memory.
    pub(crate) fn has_huge_pages(&self) -> bool {
        self.0.has_huge_pages
    }
}

/// Anybody can leave a file or a link in /dev/shm, and would then share what is stored in it.
fn open_own(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    let file = options.custom_flags(OFlags::NOFOLLOW.bits() as i32).open(path)?;
    match file.metadata()?.uid() {
        owner if owner == rustix::process::geteuid().as_raw() => Ok(file),
        owner => {
            Err(io::Error::new(ErrorKind::PermissionDenied, format!("{path:?} belongs to user {owner}")))
        }
    }
}

fn lock(path: &Path) -> io::Result<LockedFile> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match LockedFile::try_lock(open_own(path)?) {
            Ok(lock) => return Ok(lock),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(RETRY_PAUSE),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(ErrorKind::ResourceBusy, "another node is using it"));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
