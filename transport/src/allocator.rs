//! mimalloc, asked for alignment only where its blocks lack it.
//!
//! The `mimalloc` crate always asks. Version 3 then takes a slow path and the next larger size class for most sizes, which
//! costs a master 32 bytes for each key.

use std::alloc::{GlobalAlloc, Layout};

use libmimalloc_sys::{mi_malloc, mi_realloc, mi_zalloc};
use mimalloc::MiMalloc;

/// The process's allocator.
pub struct Allocator;

/// Every block is a whole number of words, from a start that is aligned.
fn is_aligned_anyway(layout: Layout) -> bool {
    layout.align() <= size_of::<usize>()
}

// SAFETY: all blocks are mimalloc's, whose functions take each other's blocks, and each has its layout's size and alignment.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: mimalloc takes any size, and the layout is the caller's.
        unsafe {
            if is_aligned_anyway(layout) { mi_malloc(layout.size()).cast() } else { MiMalloc.alloc(layout) }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe {
            if is_aligned_anyway(layout) {
                mi_zalloc(layout.size()).cast()
            } else {
                MiMalloc.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block of this allocator.
        unsafe {
            if is_aligned_anyway(layout) {
                mi_realloc(block.cast(), size).cast()
            } else {
                MiMalloc.realloc(block, layout, size)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_take_their_own_size_class() {
        for (size, align) in (1..400).flat_map(|size| [1, 8, 16, 64, 4096].map(|align| (size, align))) {
            let layout = Layout::from_size_align(size, align).unwrap();
            // SAFETY: no size is zero, and the one block is read within its size and freed with its last layout.
            unsafe {
                let block = Allocator.alloc_zeroed(layout);
                assert!(block.addr().is_multiple_of(align) && *block.add(size - 1) == 0);
                assert!((size, align) != (160, 8) || libmimalloc_sys::mi_usable_size(block.cast()) == 160);
                let grown = Allocator.realloc(block, layout, 3 * size);
                assert!(grown.addr().is_multiple_of(align) && *grown.add(size - 1) == 0);
                Allocator.dealloc(grown, Layout::from_size_align(3 * size, align).unwrap());
            }
        }
    }
}
