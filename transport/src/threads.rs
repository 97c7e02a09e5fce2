use std::{num::NonZero, sync::OnceLock};

/// Threads that one large copy may use. More would only queue for the memory bus.
pub(crate) fn copy_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(16))
}
