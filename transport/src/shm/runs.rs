//! The inner loops of a host copy.
//!
//! The two sides may overlap: a node that repairs from a stale extent of its own may have been given that very memory to fill.
//! Such a copy fails its validation afterwards.

use shardwell_tensor::{Dim, StridedCopy};

use crate::Access;

/// Shorter runs gain nothing from bypassing the cache, since their edges are partial lines.
const SHORTEST_STREAMED_RUN: u64 = 1024;
/// The processor's own prefetching finds its feet in longer runs.
const LONGEST_PREFETCHED_RUN: u64 = 16 << 10;
/// A transposition goes in squares of this many elements a side, so that both sides stay in the cache.
const TILE: u64 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    /// Past the cache, which also spares reading the destination first. The thread must call [`finish`].
    Streaming,
}

/// # Safety
///
/// As for `HostCopier::run`.
pub(super) unsafe fn copy<A: Access>(base: u64, copy: &StridedCopy, stores: Stores) {
    macro_rules! each_run {
        ($move_run:expr) => {
            walk(copy, |object, memory| {
                let (from, to) =
                    if A::FILLS_MEMORY { (base + object, memory) } else { (memory, base + object) };
                // SAFETY: the caller's promise covers every run of the copy.
                unsafe { $move_run(from as *const u8, to as *mut u8, copy.run as usize) }
            })
        };
    }
    match copy.run {
        1 => each_run!(move_fixed::<1>),
        2 => each_run!(move_fixed::<2>),
        4 => each_run!(move_fixed::<4>),
        8 => each_run!(move_fixed::<8>),
        SHORTEST_STREAMED_RUN.. if stores == Stores::Streaming && streaming::available() => {
            let ahead = prefetch_distance::<A>(copy);
            each_run!(|from, to, len| streaming::move_run(from, to, len, ahead))
        }
        _ => each_run!(std::ptr::copy::<u8>),
    }
}

/// From a run's source to that of the second after it. The processor does not foresee the jump between short
/// runs, and a column of a matrix is copied half as fast again with the hint.
fn prefetch_distance<A: Access>(copy: &StridedCopy) -> isize {
    let columns = copy.dims.last().filter(|_| copy.run <= LONGEST_PREFETCHED_RUN);
    let stride =
        |dim: &Dim| if A::FILLS_MEMORY { dim.object_stride as isize } else { dim.memory_stride as isize };
    columns.map_or(0, stride).wrapping_mul(2)
}

/// Makes this thread's streaming stores visible to others.
pub(super) fn finish(stores: Stores) {
    if stores == Stores::Streaming {
        streaming::fence();
    }
}

/// Visits every run once, in whatever order suits the cache.
#[inline(always)]
fn walk(copy: &StridedCopy, mut visit: impl FnMut(u64, u64)) {
    const ONCE: Dim = Dim { count: 1, object_stride: 0, memory_stride: 0 };
    let (rows, columns) = match copy.dims[..] {
        [] => return visit(copy.object, copy.memory),
        [columns] => (ONCE, columns),
        [.., rows, columns] => (rows, columns),
    };
    let transposed =
        rows.count > 1 && rows.memory_stride.unsigned_abs() < columns.memory_stride.unsigned_abs();
    let (height, width) = if transposed { (TILE, TILE) } else { (1, columns.count) };
    copy.for_each_outer(copy.dims.len().saturating_sub(2), &mut |object, memory| {
        for top in (0..rows.count).step_by(height as usize) {
            for left in (0..columns.count).step_by(width as usize) {
                for row in top..rows.count.min(top + height) {
                    let (object, memory) = rows.advance(object, memory, row);
                    for column in left..columns.count.min(left + width) {
                        let (object, memory) = columns.advance(object, memory, column);
                        visit(object, memory);
                    }
                }
            }
        }
    });
}

/// # Safety
///
/// As for `ptr::copy` of `N` bytes.
#[inline(always)]
unsafe fn move_fixed<const N: usize>(from: *const u8, to: *mut u8, _len: usize) {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from(from, N) }
}

#[cfg(target_arch = "x86_64")]
mod streaming {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    const LINE: usize = 64;

    pub fn available() -> bool {
        is_x86_feature_detected!("avx")
    }

    /// # Safety
    ///
    /// As for `ptr::copy`; `len` is at least a cache line, and the CPU has AVX. Any
    /// `ahead` will do, since a prefetch never faults.
    #[target_feature(enable = "avx")]
    pub unsafe fn move_run(from: *const u8, to: *mut u8, len: usize, ahead: isize) {
        let head = to.addr().next_multiple_of(LINE) - to.addr();
        let tail = head + (len - head) / LINE * LINE;
        // SAFETY: the head, the lines and the tail together are exactly the `len` bytes, and the lines are
        // aligned at the destination.
        unsafe {
            to.copy_from(from, head);
            for at in (head..tail).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(from.add(at).wrapping_offset(ahead).cast());
                let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            }
            to.add(tail).copy_from(from.add(tail), len - tail);
        }
    }

    pub fn fence() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod streaming {
    /// # Safety
    ///
    /// As for `ptr::copy`.
    pub unsafe fn move_run(from: *const u8, to: *mut u8, len: usize, _ahead: isize) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from(from, len) }
    }

    pub fn available() -> bool {
        false
    }

    pub fn fence() {}
}
