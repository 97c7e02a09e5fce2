//! The two kinds of key that the catalog makes up: a key in a namespace, and a shard of a version. Both are stored formats.

use crate::limits::MAX_NAMESPACE_BYTES;

/// No valid UTF-8 starts like this. The name and a zero byte follow. It is a stored format.
pub(crate) const PREFIX: &[u8] = b"\xffspace";

/// The least key after all that have the prefix.
pub(crate) const PAST_PREFIX: &[u8] = b"\xffspacf";

/// No valid UTF-8 starts like this.
pub(crate) const KEY_PREFIX: &[u8] = b"\xffversion";

/// The namespace's name, empty for the default one, and the key within it.
pub fn split(key: &[u8]) -> (&[u8], &[u8]) {
    let qualified = key.strip_prefix(PREFIX).and_then(cut).filter(|(name, _)| !name.is_empty());
    qualified.unwrap_or_else(|| (namespace_of(key).unwrap_or_default(), key))
}

/// What comes before and after the first zero byte.
pub(crate) fn cut(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let zero = bytes.iter().take(MAX_NAMESPACE_BYTES + 1).position(|byte| *byte == 0)?;
    Some((&bytes[..zero], &bytes[zero + 1..]))
}

/// The version and the tensor's name, if this is the key of a shard.
pub fn parse_key(key: &[u8]) -> Option<(u64, &[u8])> {
    let (id, rest) = key.strip_prefix(KEY_PREFIX)?.split_first_chunk()?;
    Some((u64::from_be_bytes(*id), rest.get(8..).and_then(cut).unwrap_or_default().1))
}

fn namespace_of(key: &[u8]) -> Option<&[u8]> {
    Some(cut(key.strip_prefix(KEY_PREFIX)?.get(16..)?)?.0)
}
