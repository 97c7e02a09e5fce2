//! Limits on what a caller or a peer may send. Each is checked before memory is set aside for it.

/// Bytes in a key.
pub const MAX_KEY_BYTES: usize = 512 << 10;
/// Items in one call of a client.
pub const MAX_BATCH: usize = 1 << 20;
/// Keys in one request to a master or a node. Clients split larger batches.
pub const MAX_REQUEST_KEYS: usize = 4096;
/// The size at which a client or master closes a request or reply and starts another.
pub const REQUEST_BYTES_TARGET: usize = 4 << 20;
/// Bytes in one control frame.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
/// Bytes in one object, and in one node's memory.
pub const MAX_OBJECT_BYTES: u64 = 1 << 46;
/// Copies of one object.
pub const MAX_REPLICAS: u8 = 16;
/// Shards under one key.
pub const MAX_SHARDS: usize = 4096;
/// Extents that one node gives one object.
pub const MAX_ALLOCATION_EXTENTS: usize = 4096;
/// Extents under one key, over all its shards and replicas.
pub const MAX_KEY_EXTENTS: usize = 1 << 18;
/// Live extents on one node.
pub const MAX_SLOTS: u32 = 1 << 28;
/// Changes that one client may have in flight.
pub const MAX_REQUEST_SLOTS: usize = 256;
/// Bytes in a model's name, and in a node's name, address, host or failure domain.
pub const MAX_NAME_BYTES: usize = 1024;
/// Keys in one group.
pub const MAX_GROUP_KEYS: usize = 1 << 16;
/// Keys with a staged write in progress, in the whole cluster.
pub const MAX_RESERVATIONS: usize = 1 << 20;
/// Staged writes of one key at a time.
pub const MAX_STAGERS: usize = 1024;
/// Extents under explicit leases, in the whole cluster.
pub const MAX_HELD_EXTENTS: usize = 1 << 22;
/// How long a lease or a soft pin can be asked to last.
pub const MAX_TTL: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
/// Ranks that publish one version, and readers that have it open.
pub const MAX_RANKS: usize = 1 << 16;
/// Versions of all models.
pub const MAX_VERSIONS: usize = 1 << 14;
/// Bytes in a namespace's name.
pub const MAX_NAMESPACE_BYTES: usize = 255;
/// Namespaces with a quota, and others that a status lists.
pub const MAX_NAMESPACES: usize = 1 << 14;
/// Changes that a master keeps for readers of events.
pub const MAX_EVENT_HISTORY: u32 = 1 << 26;
