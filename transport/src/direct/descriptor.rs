use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::codec;

/// The first byte of a descriptor.
const FORMAT: u8 = 1;
const MAX_BYTES: usize = 512;

/// What peers may do with a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reach {
    /// Nothing. It is only the near side of this endpoint's own transfers.
    Private,
    /// Read it.
    Read,
    /// Read and write it.
    Write,
}

/// Names one region of one endpoint, and never another.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    pub address: Arc<str>,
    /// Random for each start.
    pub endpoint: u64,
    /// An endpoint counts its regions, and never uses a number again.
    pub generation: u64,
    pub len: u64,
    pub reach: Reach,
    pub is_on_gpu: bool,
}

impl Descriptor {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = codec::encode(&(FORMAT, self)).unwrap_or_default();
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let checked =
            bytes.split_last_chunk().filter(|(body, sum)| body.len() <= MAX_BYTES && checksum(body) == **sum);
        match checked.and_then(|(body, _)| body.split_first()) {
            Some((&FORMAT, body)) => {
                codec::decode(body).map_err(|error| format!("the descriptor is damaged: {error}"))
            }
            Some((format, _)) => {
                Err(format!("the descriptor has format {format}, and this release reads {FORMAT}"))
            }
            None => Err("these bytes are not a region's descriptor".into()),
        }
    }
}

/// A damaged generation could name another region.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    (twox_hash::XxHash3_64::oneshot(bytes) as u32).to_le_bytes()
}
