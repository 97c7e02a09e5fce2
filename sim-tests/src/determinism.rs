//! Takes over the two C library calls through which libraries would still reach the real world: randomness
//! (election timeouts, hash keys, trace ids) and the clock (tarpc's deadlines).
#![allow(unsafe_code)]

use std::{cell::Cell, time::Duration};

use libc::{c_int, c_uint, c_void, clockid_t, timespec};

thread_local! {
    /// The generator's state and the time, while this thread simulates.
    static SIMULATED: Cell<Option<(u64, Duration)>> = const { Cell::new(None) };
}

/// Leaves room for code that subtracts from the present.
const START: Duration = Duration::from_secs(1_000_000);

/// It must come before anything on this thread has asked for randomness, which libraries cache.
pub fn begin(seed: u64) {
    SIMULATED.set(Some((seed, START)));
}

pub fn advance_to(elapsed: Duration) {
    SIMULATED.set(SIMULATED.get().map(|(state, _)| (state, START + elapsed)));
}

pub fn end() {
    SIMULATED.set(None);
}

pub fn elapsed() -> Duration {
    SIMULATED.get().map_or(Duration::ZERO, |(_, now)| now - START)
}

/// # Safety
///
/// As for the C function: `buffer` must have room for `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, len: usize, flags: c_uint) -> isize {
    let Some((state, now)) = SIMULATED.get().filter(|_| len > 0) else {
        // SAFETY: the caller's arguments go to the system call that it meant.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, len, flags) } as isize;
    };
    let mut random = fastrand::Rng::with_seed(state);
    for index in 0..len {
        // SAFETY: the caller's promise.
        unsafe { buffer.cast::<u8>().add(index).write(random.u8(..)) };
    }
    SIMULATED.set(Some((random.get_seed(), now)));
    len as isize
}

/// # Safety
///
/// As for the C function: `time` must be writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let Some((_, now)) = SIMULATED.get() else {
        // SAFETY: the caller's arguments go to the system call that it meant.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    };
    // SAFETY: the caller's promise.
    unsafe { time.write(timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() }) };
    0
}
