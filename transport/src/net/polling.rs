//! Waking a sleeping core can take longer than a whole trip to a master. So a thread that does nothing but quick trips, one
//! after another, looks for each answer for a moment before it sleeps. Any other thread sleeps at once.

use std::{
    cell::Cell,
    pin::pin,
    time::{Duration, Instant},
};

use futures::future::{Either, select};

/// The longest that a thread polls, and that a quick wait takes.
pub(super) const WINDOW: Duration = Duration::from_micros(400);
/// A thread that pauses for longer between two waits has other work.
const GAP: Duration = Duration::from_micros(100);
/// The quick waits in a row from which a thread polls. No single call makes that many.
const STREAK: u32 = 8;
/// If a yield takes this long, another thread needs the core, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(50);

thread_local! {
    static ALLOWED: Cell<bool> = const { Cell::new(false) };
    /// Until then no other task on this thread begins to poll.
    static TAKEN: Cell<Option<Instant>> = const { Cell::new(None) };
    /// How many quick waits there were in a row, and when the last one ended.
    static QUICK: Cell<Option<(u32, Instant)>> = const { Cell::new(None) };
}

/// Says whether this thread may poll, and returns what held before. It helps only a runtime's one thread, since in
/// any other a sleeping sibling watches the sockets.
pub fn allow_polling(allowed: bool) -> bool {
    ALLOWED.replace(allowed)
}

/// Awaits what is likely to be ready very soon.
pub(crate) async fn eagerly<T>(work: impl Future<Output = T>) -> T {
    let Some(began) = ALLOWED.get().then(Instant::now) else { return work.await };
    let streak = QUICK.get().filter(|(_, ended)| began - *ended < GAP).map_or(0, |(streak, _)| streak);
    let result = match select(pin!(work), pin!(stay_awake(began, streak))).await {
        Either::Left((result, _)) => result,
        Either::Right(((), work)) => work.await,
    };
    let ended = Instant::now();
    QUICK.set((ended - began < WINDOW).then_some((STREAK.min(streak + 1), ended)));
    result
}

struct Turn(Option<Instant>);

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.set(self.0);
    }
}

async fn stay_awake(start: Instant, streak: u32) {
    if streak < STREAK || TAKEN.get() >= Some(start) {
        return;
    }
    TAKEN.set(Some(start + REST));
    let mut turn = Turn(None);
    while start.elapsed() < WINDOW {
        // The runtime runs its other tasks, and checks its sockets without waiting.
        tokio::task::yield_now().await;
        let offered = Instant::now();
        std::thread::yield_now();
        turn.0 = (offered.elapsed() > CROWDED).then(|| Instant::now() + REST);
    }
}
