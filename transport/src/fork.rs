//! Keeps a forked child from holding on to what is its parent's: locks, sockets and counts.

use std::{
    fs::File,
    ops::{Deref, DerefMut},
    os::fd::{AsRawFd, IntoRawFd},
    sync::{
        Once,
        atomic::{
            AtomicI32, AtomicPtr, AtomicU64,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

/// Higher descriptors are inherited as usual.
const MAX_DESCRIPTORS: usize = 1 << 20;

/// A bit for each descriptor. A child may only use what needs no lock, since another thread may have held any at the fork.
static UNINHERITED: [AtomicU64; MAX_DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; _];
static PLACEHOLDER: AtomicI32 = AtomicI32::new(-1);

/// A file or socket that a forked child does not get. In the child its descriptor leads to `/dev/null`.
#[derive(Debug)]
pub struct Uninherited<T: AsRawFd>(T);

impl<T: AsRawFd> Uninherited<T> {
    pub fn new(file: T) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            PLACEHOLDER.store(File::open("/dev/null").map_or(-1, IntoRawFd::into_raw_fd), Release);
            // SAFETY: the handler uses only atomics and `dup3`, which are safe in the child of a threaded process.
            unsafe { libc::pthread_atfork(None, None, Some(replace_descriptors)) };
        });
        if let Some((word, bit)) = bit_of(&file) {
            word.fetch_or(bit, AcqRel);
        }
        Self(file)
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if let Some((word, bit)) = bit_of(&self.0) {
            word.fetch_and(!bit, AcqRel);
        }
    }
}

impl<T: AsRawFd> AsRawFd for Uninherited<T> {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.0.as_raw_fd()
    }
}

impl<T: AsRawFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Uninherited<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

fn bit_of(file: &impl AsRawFd) -> Option<(&'static AtomicU64, u64)> {
    let descriptor = usize::try_from(file.as_raw_fd()).ok()?;
    Some((UNINHERITED.get(descriptor / 64)?, 1 << (descriptor % 64)))
}

extern "C" fn replace_descriptors() {
    for (position, word) in UNINHERITED.iter().enumerate().filter(|(_, word)| word.load(Acquire) != 0) {
        let bits = word.swap(0, AcqRel);
        for descriptor in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| position * 64 + bit) {
            // SAFETY: the descriptor is open, since its bit is cleared before it is closed. It stays open, so its owner
            // can still close it without hitting another file.
            unsafe { libc::dup3(PLACEHOLDER.load(Acquire), descriptor as i32, libc::O_CLOEXEC) };
        }
    }
}

/// A file that this process has locked.
#[derive(Debug)]
pub struct LockedFile {
    file: Uninherited<File>,
    process: u32,
}

impl LockedFile {
    pub fn try_lock(file: File) -> Result<Self, std::fs::TryLockError> {
        let file = Uninherited::new(file);
        file.try_lock().map(|()| Self { file, process: std::process::id() })
    }
}

impl Deref for LockedFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // A child that has only just been forked still shares the lock.
        if self.process == std::process::id() {
            self.file.unlock().ok();
        }
    }
}

/// A global that a forked child makes anew.
pub(crate) struct PerProcess<T> {
    make: fn() -> T,
    current: AtomicPtr<(u32, T)>,
}

impl<T: Sync + 'static> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { make, current: AtomicPtr::new(std::ptr::null_mut()) }
    }

    pub fn get(&self) -> &'static T {
        loop {
            let current = self.current.load(Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            match unsafe { current.as_ref() } {
                Some((process, value)) if *process == std::process::id() => return value,
                _ => {}
            }
            // The loser of a race leaks its own, once.
            let fresh = Box::into_raw(Box::new((std::process::id(), (self.make)())));
            self.current.compare_exchange(current, fresh, AcqRel, Acquire).ok();
        }
    }
}
