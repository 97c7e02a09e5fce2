//! Answers readers of the catalog's events. A master keeps nothing for a reader, so a slow one costs it nothing.

use std::time::Duration;

use shardwell_store::{
    catalog::{Command, Cursor, EventPage, Interest},
    limits::MAX_REQUEST_KEYS,
};
use tokio::time::{Instant, sleep};

use super::Backend;
use crate::{
    master::proposer::SyncReason,
    protocol::{Answer, BEAT_HOLD, MasterError},
};

/// A reader that keeps up is answered at most this often, however many commits there are.
const PACE: Duration = Duration::from_millis(10);

pub(super) async fn next_page(
    backend: &Backend,
    interest: &Interest,
    cursor: Option<&Cursor>,
    wait: Duration,
    nonce: u32,
) -> Answer<EventPage> {
    let state = || backend.replica.catalog().feed_state();
    let limit = backend.event_history;
    if state().is_none_or(|(_, kept)| kept != limit) {
        backend.proposer.commit(Command::KeepEvents { nonce, limit }).await?;
    }
    if let Some(Cursor { last: seen, listed: None }) = cursor {
        let behind = || state().map_or(u64::MAX, |(last, _)| last.abs_diff(*seen));
        let end = Instant::now() + wait.min(BEAT_HOLD);
        while behind() < (MAX_REQUEST_KEYS as u64 / 4).min(u64::from(limit / 4)).max(1)
            && Instant::now() < end
        {
            sleep(PACE).await;
            if behind() > 0 {
                break;
            }
        }
    }
    let page = backend.read(|catalog| Ok(catalog.events(interest, cursor))).await?;
    let page = page.ok_or_else(|| MasterError::internal("the feed of events has not started".into()))?;
    if cursor != Some(&page.cursor) {
        backend.proposer.wait_for_sync(SyncReason::Events).await?;
    }
    Ok(page)
}
