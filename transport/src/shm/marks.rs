//! Tells a node which writers still map a memory file from the time of its predecessors.
//!
//! Each writer is given an open file description of its own, with a lock on a byte that names the writer. The kernel keeps
//! that lock for as long as a descriptor or a mapping refers to the description, whichever process took it.

use std::{
    fs::OpenOptions,
    io,
    ops::RangeInclusive,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use shardwell_store::WriterId;

/// The file for one writer to map.
pub(super) fn marked_for(file: BorrowedFd<'_>, writer: WriterId) -> io::Result<OwnedFd> {
    let own =
        OpenOptions::new().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let byte = (writer.0 >> 1) as i64;
    control(own.as_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, byte..=byte).map(|_| own.into())
}

/// An offset has one bit fewer than a writer's id, so each mark counts for two ids.
pub(super) fn marked_writers(file: BorrowedFd<'_>) -> io::Result<Vec<WriterId>> {
    let (mut writers, mut unsearched) = (Vec::new(), vec![0..=i64::MAX]);
    while let Some(range) = unsearched.pop() {
        let found = control(file, libc::F_OFD_GETLK, libc::F_WRLCK, range.clone())?;
        if found.l_type == libc::F_UNLCK as i16 {
            continue;
        }
        let byte = found.l_start;
        // The lock on the very last byte is reported as reaching to the end.
        if !range.contains(&byte) || (found.l_len != 1 && byte != i64::MAX) {
            return Err(io::Error::other("another program has locked the node's memory file"));
        }
        writers.extend([0, 1].map(|lowest| WriterId((byte as u64) << 1 | lowest)));
        unsearched.extend((byte > *range.start()).then(|| *range.start()..=byte - 1));
        unsearched.extend((byte < *range.end()).then(|| byte + 1..=*range.end()));
    }
    Ok(writers)
}

fn control(
    file: BorrowedFd<'_>,
    command: i32,
    kind: i32,
    bytes: RangeInclusive<i64>,
) -> io::Result<libc::flock> {
    let (l_start, l_len) =
        (*bytes.start(), if *bytes.end() == i64::MAX { 0 } else { bytes.end() - bytes.start() + 1 });
    let mut lock =
        libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands take a pointer to a `flock`, which is valid for the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::ProtFlags;

    use super::*;
    use crate::{MemoryFile, mapping::Mapping};

    #[test]
    fn a_writer_is_marked_for_as_long_as_it_has_a_mapping() {
        let memory = MemoryFile::unnamed().unwrap();
        let file = memory.file().as_fd();
        let map = |id| {
            Mapping::shared(marked_for(file, WriterId(id)).unwrap().as_fd(), 0, 4096, ProtFlags::READ)
                .unwrap()
        };
        let marked = || {
            let mut halves = Vec::from_iter(marked_writers(file).unwrap().iter().map(|writer| writer.0 >> 1));
            halves.sort_unstable();
            halves.dedup();
            halves
        };
        let mut mappings = Vec::from([u64::MAX, 0, 10, 12, 12, 1 << 40].map(map));
        assert_eq!(marked(), [0, 5, 6, 1 << 39, u64::MAX >> 1]);
        mappings.truncate(4);
        mappings.swap_remove(0);
        // Another test's child process may hold the mappings between its fork and its exec.
        while marked() != [0, 5, 6] {
            assert!(marked().starts_with(&[0, 5, 6]));
        }
    }
}
