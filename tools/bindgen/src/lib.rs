//! The real 0.59 panics with clang 16 and later.

pub use current::*;
