//! Waking a sleeping core can take longer than a whole trip to a master. So a thread that expects a message at
//! once looks for it for a moment before it sleeps.

use std::{
    cell::Cell,
    pin::pin,
    time::{Duration, Instant},
};

use futures::future::{Either, select};

use crate::threads::copy_threads;

/// A large host can spare a core for longer, and a trip that must wake its idle master takes longer there.
const WINDOW_PER_CORE: Duration = Duration::from_micros(125);
/// If a yield takes this long, another thread needs the core, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(50);

thread_local! {
    static ALLOWED: Cell<bool> = const { Cell::new(false) };
    /// Until then no other task on this thread begins to poll.
    static TAKEN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Says whether this thread may poll, and returns what held before. It helps only a runtime's one thread, since in
/// any other a sleeping sibling watches the sockets.
pub fn allow_polling(allowed: bool) -> bool {
    ALLOWED.replace(allowed)
}

/// Awaits what is likely to be ready very soon.
pub(crate) async fn eagerly<T>(work: impl Future<Output = T>) -> T {
    match select(pin!(work), pin!(stay_awake())).await {
        Either::Left((result, _)) => result,
        Either::Right(((), work)) => work.await,
    }
}

struct Turn(Option<Instant>);

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.set(self.0);
    }
}

async fn stay_awake() {
    let Some(start) = ALLOWED.get().then(Instant::now).filter(|now| TAKEN.get() < Some(*now)) else { return };
    TAKEN.set(Some(start + REST));
    let mut turn = Turn(None);
    while start.elapsed() < WINDOW_PER_CORE * copy_threads() as u32 {
        // The runtime runs its other tasks, and checks its sockets without waiting.
        tokio::task::yield_now().await;
        let offered = Instant::now();
        std::thread::yield_now();
        turn.0 = (offered.elapsed() > CROWDED).then(|| Instant::now() + REST);
    }
}
