//! Notices which accepted connections are idle, so that a crowded listener can close them.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use super::{
    BoxStream, Stream,
    wrapper::{Wrapped, Wrapper},
};

/// Sweeps that a connection outlasts after an answer, and after a request that has none yet. Heartbeats come more often.
const ANSWERED: u8 = 4;
const ASKED: u8 = 60;
const UNWATCHED: u8 = u8::MAX;

/// How many more sweeps a connection outlasts.
#[derive(Clone)]
pub(super) struct Activity(Arc<AtomicU8>);

impl Activity {
    pub fn unwatched() -> Self {
        Self(Arc::new(AtomicU8::new(UNWATCHED)))
    }

    pub fn watch(self, stream: BoxStream) -> BoxStream {
        self.0.store(ANSWERED, Relaxed);
        Box::new(Wrapped(Watched { stream, activity: self }))
    }

    /// Counts one sweep, and returns whether the connection is idle.
    pub fn sweep(&self) -> bool {
        let count_down = |left: u8| left.checked_sub(1).filter(|_| left != UNWATCHED);
        self.0.fetch_update(Relaxed, Relaxed, count_down) == Err(0)
    }
}

struct Watched {
    stream: BoxStream,
    activity: Activity,
}

impl Wrapper for Watched {
    type Inner = dyn Stream;

    fn inner(&self) -> &Self::Inner {
        &*self.stream
    }

    fn inner_mut(&mut self) -> &mut Self::Inner {
        &mut *self.stream
    }

    fn note_read(&self) {
        self.activity.0.store(ASKED, Relaxed);
    }

    fn note_write(&self) {
        self.activity.0.store(ANSWERED, Relaxed);
    }
}
