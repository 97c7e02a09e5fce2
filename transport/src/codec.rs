//! The one encoding for the wire and the disk: bincode with variable-length integers.

use std::io;

use bincode::Options;
use serde::{Deserialize, Serialize};

pub fn encode<T: Serialize + ?Sized>(value: &T) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(256);
    encode_into(&mut bytes, value)?;
    Ok(bytes)
}

pub fn encode_into<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) -> io::Result<()> {
    bincode::options().serialize_into(bytes, value).map_err(malformed)
}

/// A length inside `bytes` is never trusted beyond the bytes that are there.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    bincode::options().deserialize(bytes).map_err(malformed)
}

/// Decodes a value from the start of `bytes`, and ignores the rest.
pub fn decode_prefix<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    bincode::options().allow_trailing_bytes().deserialize(bytes).map_err(malformed)
}

/// Decodes `count` values that were encoded one after another.
pub fn decode_each<'a, T: Deserialize<'a>>(
    bytes: &'a [u8],
    count: u32,
) -> impl Iterator<Item = io::Result<T>> {
    let mut deserializer = bincode::Deserializer::from_slice(bytes, bincode::options());
    (0..count).map(move |_| T::deserialize(&mut deserializer).map_err(malformed))
}

pub fn malformed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
