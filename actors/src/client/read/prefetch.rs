//! The actor that has objects brought nearer before they are asked for: what a KV lookup found on disks into memory, and hot
//! objects to this host.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use shardwell_store::{Found, Key, repair::PROMOTION_SHARE};
use tokio::time::Instant;

use super::{
    heat::Heat,
    promote::{Promotion, WAVE_BYTES, WAVES_AT_ONCE, disk_bytes, plan_promotion, promote},
};
use crate::{
    Result,
    batch::cut,
    data::Connection,
    supervise::{Mailbox, Role, Supervised},
};

/// Prefixes that wait for their turn. Further ones are left to their loads.
const MAX_QUEUED: usize = 64;
const MAX_OBJECTS: usize = 1 << 14;
/// By then the load has come, or never will.
const USEFUL_FOR: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(in crate::client) struct Prefetcher {
    mailbox: Mailbox<Prefix>,
    pub(super) heat: Arc<Heat>,
}

struct Prefix {
    promotions: Vec<Promotion>,
    useful_until: Instant,
}

struct Promoter(Connection);

impl Prefetcher {
    /// It runs on the current runtime until the second result is dropped.
    pub async fn start(connection: &Connection) -> Result<(Self, Supervised)> {
        let (mailbox, connection) = (Mailbox::new(MAX_QUEUED), connection.reconnected());
        let actor = mailbox.supervise(move || Promoter(connection.clone())).await?;
        Ok((Self { mailbox, heat: Arc::default() }, actor))
    }

    /// Takes values in the order in which they will be read, and does not wait. It leaves out what would fill more than
    /// a share of a node's memory, since the end of a long prefix would push its start out again.
    pub fn offer<'f>(&self, connection: &Connection, values: impl Iterator<Item = (&'f Key, &'f Found)>) {
        if !connection.view.has_disks() {
            return;
        }
        let (peers, mut taken) = (connection.view.peers(), BTreeMap::<_, u64>::new());
        let fits = |promotion: &Promotion| {
            let bytes = taken.entry(promotion.0).or_default();
            *bytes += disk_bytes(promotion);
            peers.get(&promotion.0).is_some_and(|peer| *bytes <= peer.info.capacity / PROMOTION_SHARE)
        };
        let objects = values.flat_map(|(key, found)| found.parts.iter().map(move |object| (key, object)));
        let planned = objects.filter_map(|(key, object)| plan_promotion(connection, key, object, &peers));
        self.queue(planned.filter(fits).take(MAX_OBJECTS).collect());
    }

    pub(super) fn queue(&self, mut promotions: Vec<Promotion>) {
        promotions.truncate(MAX_OBJECTS);
        if !promotions.is_empty() {
            self.mailbox.offer(Prefix { promotions, useful_until: Instant::now() + USEFUL_FOR });
        }
    }
}

impl Role for Promoter {
    type Message = Prefix;
    const NAME: &'static str = "client's prefetcher";

    async fn handle(&mut self, Prefix { promotions, useful_until }: Prefix) {
        let connection = &self.0;
        let ask = |wave| async move {
            if Instant::now() < useful_until {
                promote(connection, wave, Instant::now() + USEFUL_FOR).await;
            }
        };
        let waves = cut(promotions, WAVE_BYTES, usize::MAX, disk_bytes);
        stream::iter(waves).for_each_concurrent(WAVES_AT_ONCE, ask).await;
    }
}
