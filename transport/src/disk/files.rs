//! A disk tier as three files in a directory.

use std::{
    fs::{DirBuilder, File, OpenOptions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use rustix::{
    fs::{self, FallocateFlags, OFlags},
    io::Errno,
};
use shardwell_store::{DISK_PAGE, limits::MAX_OBJECT_BYTES, size::format_size};

use super::{Area, Volume, label};
use crate::fork::LockedFile;

#[derive(Debug)]
pub struct Files {
    label: LockedFile,
    pages: File,
    checksums: File,
    capacity: u64,
}

impl Files {
    /// Opens or creates them, and sets the space aside. A file system with less room gives a smaller tier. Without
    /// a `size`, one that exists keeps its own, and a new one gets `default_size`.
    pub fn open(directory: &Path, size: Option<u64>, default_size: u64) -> io::Result<Self> {
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot use {directory:?} as a disk tier: {error}"))
        };
        Self::open_in(directory, size, default_size).map_err(explain)
    }

    fn open_in(directory: &Path, size: Option<u64>, default_size: u64) -> io::Result<Self> {
        if size.is_some_and(|size| !(DISK_PAGE..=MAX_OBJECT_BYTES).contains(&size)) {
            let limits = format!("its size must be between {DISK_PAGE} and {MAX_OBJECT_BYTES} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, limits));
        }
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let open = |name: &str| {
            let path = directory.join(format!("shardwell.{name}"));
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
        };
        let label = LockedFile::try_lock(open("label")?).map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(io::ErrorKind::ResourceBusy, "another node is using it")
            }
            TryLockError::Error(error) => error,
        })?;
        let mut files = Self { label, pages: open("pages")?, checksums: open("checksums")?, capacity: 0 };
        // Before anything is resized, since a later release may have written it.
        label::read(&files)?;

        let (old, space) = (files.pages.metadata()?, fs::fstatvfs(&files.pages)?);
        let wanted = size.or(Some(old.len()).filter(|len| *len >= DISK_PAGE && files.is_whole(*len)));
        let wanted = wanted.unwrap_or(default_size).min(MAX_OBJECT_BYTES);
        // The checksums and other programs need some of what is free.
        let room =
            (old.blocks() * 512).saturating_add(space.f_bavail.saturating_mul(space.f_frsize) / 20 * 19);
        files.capacity = wanted.min(room) / DISK_PAGE * DISK_PAGE;
        if files.capacity == 0 {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "its file system is full"));
        }
        if room < wanted {
            tracing::warn!(
                "{directory:?} has room for only {} of {}",
                format_size(room),
                format_size(wanted)
            );
        }
        for (file, len) in [(&files.pages, files.capacity), (&files.checksums, checksums_len(files.capacity))]
        {
            match fs::fallocate(file, FallocateFlags::empty(), 0, len) {
                // Then it stays sparse, and a write that finds no room fails.
                Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSPC | Errno::DQUOT) => file.set_len(len)?,
                Err(error) => return Err(error.into()),
            }
        }
        File::open(directory)?.sync_all()?;
        // The page cache would only hold a second copy of what is promoted. Not every file system can bypass it.
        fs::fcntl_setfl(&files.pages, OFlags::DIRECT).ok();
        Ok(files)
    }

    fn is_whole(&self, capacity: u64) -> bool {
        self.checksums.metadata().is_ok_and(|checksums| checksums.len() == checksums_len(capacity))
    }

    fn file(&self, area: Area) -> &File {
        match area {
            Area::Label => &self.label,
            Area::Pages => &self.pages,
            Area::Checksums => &self.checksums,
        }
    }
}

fn checksums_len(capacity: u64) -> u64 {
    capacity / DISK_PAGE * 8
}

impl Volume for Files {
    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn read(&self, area: Area, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file(area).read_exact_at(bytes, offset)
    }

    fn write(&self, area: Area, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(area).write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        [&self.pages, &self.checksums, &*self.label].into_iter().try_for_each(File::sync_data)
    }
}
