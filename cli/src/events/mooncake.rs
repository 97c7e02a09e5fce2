//! The catalog's events in the format of Mooncake's master, which Dynamo reads.

use std::time::SystemTime;

use serde::Serialize;
use shardwell::{Event, EventKind, Location};

use super::zmtp;

const BATCH: usize = 64;

/// What one subscriber is sent.
pub struct Publication {
    backend_id: String,
    /// Of the last message.
    sequence: u64,
    /// Of the last announcement.
    event_id: u64,
}

/// Mooncake knows one medium for a key, so a change of it is a removal and then a store.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Announcement<'e> {
    is_stored: bool,
    medium: &'static str,
    tenant: &'e str,
    key: &'e str,
}

/// The fields of type `()` are nil. Mooncake's master does not know them either.
#[derive(Serialize)]
struct Fields<'a> {
    event_id: u64,
    timestamp: u64,
    event_type: &'static str,
    r#type: &'static str,
    object_key: &'a str,
    tenant_id: &'a str,
    backend_id: &'a str,
    medium: &'static str,
    seq_hashes: Vec<u64>,
    block_hashes: Vec<u64>,
    base_block_idx: Option<u8>,
    /// The catalog has only a digest of a group's name.
    group_id: (),
    model_name: (),
    block_size: (),
    additional_salt: (),
    lora_name: (),
    dp_rank: (),
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_hash: Option<()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_block_hash: Option<()>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<()>,
}

impl Publication {
    pub fn new(backend_id: String) -> Self {
        Self { backend_id, sequence: 0, event_id: 0 }
    }

    /// The ZeroMQ messages for one poll's events.
    pub fn messages<'a>(
        &'a mut self,
        events: &'a [Event],
    ) -> impl Iterator<Item = Result<Vec<u8>, rmp_serde::encode::Error>> + 'a {
        // A gap makes a subscriber forget its index. An empty message shows the gap even if no key is left.
        let resets = self.sequence > 0 && events.first().is_some_and(|event| event.kind == EventKind::Reset);
        self.sequence += u64::from(resets);
        let announcements: Vec<_> = events.iter().flat_map(announcements).collect();
        let batches: Vec<_> =
            resets.then(Vec::new).into_iter().chain(announcements.chunks(BATCH).map(Vec::from)).collect();
        batches.into_iter().map(|batch| self.message(&batch))
    }

    fn message(&mut self, batch: &[Announcement<'_>]) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let fields = |(event_id, &Announcement { is_stored, medium, tenant, key })| Fields {
            event_id,
            timestamp,
            event_type: if is_stored { "stored" } else { "removed" },
            r#type: if is_stored { "BlockStored" } else { "BlockRemoved" },
            object_key: key,
            tenant_id: tenant,
            backend_id: &self.backend_id,
            medium,
            seq_hashes: Vec::from_iter(number_in(key)),
            block_hashes: Vec::from_iter(number_in(key)),
            base_block_idx: is_stored.then_some(0),
            group_id: (),
            model_name: (),
            block_size: (),
            additional_salt: (),
            lora_name: (),
            dp_rank: (),
            parent_hash: is_stored.then_some(()),
            parent_block_hash: is_stored.then_some(()),
            token_ids: is_stored.then_some(()),
        };
        let events: Vec<_> = (self.event_id + 1..).zip(batch).map(fields).collect();
        let payload = rmp_serde::to_vec_named(&(timestamp, events, 0))?;
        (self.sequence, self.event_id) = (self.sequence + 1, self.event_id + batch.len() as u64);
        Ok(zmtp::message(&[b"", &self.sequence.to_be_bytes(), &payload]))
    }
}

/// None for a key that is not UTF-8, which msgpack has no string for.
fn announcements(event: &Event) -> impl Iterator<Item = Announcement<'_>> {
    let (before, now) = (medium(&event.previous), medium(&event.locations));
    let is_elsewhere = !event.previous.is_empty() && before != now;
    let (is_removed, is_stored) = match event.kind {
        EventKind::Stored => (is_elsewhere, true),
        EventKind::Moved => (is_elsewhere, is_elsewhere),
        EventKind::Removed => (true, false),
        _ => (false, false),
    };
    let changes = [is_removed.then_some((false, before)), is_stored.then_some((true, now))];
    changes.into_iter().flatten().filter_map(|(is_stored, medium)| {
        let key = str::from_utf8(event.key.as_bytes()).ok()?;
        Some(Announcement { is_stored, medium, tenant: &event.namespace, key })
    })
}

fn medium(locations: &[Location]) -> &'static str {
    let is_on_disk = !locations.is_empty() && locations.iter().all(|location| location.tier == "disk");
    if is_on_disk { "disk" } else { "cpu" }
}

/// The key's value, if all of it is a decimal or `0x` number.
fn number_in(key: &str) -> Option<u64> {
    let (digits, radix) =
        key.strip_prefix("0x").or(key.strip_prefix("0X")).map_or((key, 10), |hex| (hex, 16));
    u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}
