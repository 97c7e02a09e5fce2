//! Shards that are not simply their elements: deltas, and those that stay in their publisher's memory. It is a stored format.
//!
//! Such a shard is an object that is no tensor, so a reader of an earlier release refuses it. Its key has a header in front of
//! the tensor's name.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardwell_tensor::{TensorMeta, changes::Tiles};
use shardwell_transport::codec;

use super::CHUNK_BYTES;
use crate::{Error, Result};

/// No name in UTF-8 starts like this.
const MARK: u8 = 0xff;
const FORMAT: u8 = 1;
/// Bytes in each entry of a delta's index: the length of one tile.
pub(super) const INDEX_ENTRY: u64 = 4;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Encoding {
    /// The object begins with the `stripe` of the shard's bytes. Unless that is all of them, an index and the tiles of the
    /// changes since `base` follow. The stripe moves on with each step, so a few steps together have every byte.
    Delta { digest: u64, stripe: Range<u64>, base: Option<Edition> },
    /// The object is empty, and the bytes are a region of the publisher's. Each chunk has a digest.
    InPlace { descriptor: Vec<u8>, host: String, digests: Vec<u64> },
}

/// A shard as one version has it. The digest tells it from that of a cluster which was wiped, and used the same ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Edition {
    pub version: u64,
    pub digest: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Header {
    pub meta: TensorMeta,
    /// Ranks that give the same elements each have deltas of their own.
    pub rank: u32,
    pub encoding: Encoding,
}

impl Header {
    /// What takes the place of a tensor's name in the key.
    pub fn with_name(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = vec![MARK, FORMAT];
        codec::encode_into(&mut bytes, &(self, name))?;
        Ok(bytes)
    }

    /// The inverse of [`with_name`](Self::with_name), for an object of this size. A plain name has no header.
    pub fn parse(bytes: &[u8], size: u64) -> Result<(Option<Self>, String)> {
        match bytes {
            [MARK, FORMAT, rest @ ..] => {
                let parsed =
                    codec::decode::<(Self, String)>(rest).ok().filter(|(header, _)| header.fits(size));
                let (header, name) = parsed.ok_or_else(Error::mismatched_answer)?;
                Ok((Some(header), name))
            }
            [MARK, ..] => Err(Error::Incompatible(
                "the version was published by a later release; upgrade this one".into(),
            )),
            name => Ok((None, String::from_utf8_lossy(name).into())),
        }
    }

    fn fits(&self, size: u64) -> bool {
        let len = self.meta.data_len();
        self.meta.validate(len).is_ok()
            && match &self.encoding {
                Encoding::Delta { stripe, base: None, .. } => *stripe == (0..len) && size == len,
                Encoding::Delta { stripe, .. } => {
                    let index = INDEX_ENTRY * Tiles::of(&self.meta).count();
                    stripe.start < stripe.end
                        && stripe.end <= len
                        && stripe.end - stripe.start + index <= size
                }
                Encoding::InPlace { digests, .. } => {
                    size == 0 && digests.len() as u64 == len.div_ceil(CHUNK_BYTES)
                }
            }
    }
}

impl Encoding {
    /// Equal if two shards of one kind have the same elements.
    pub fn digests(&self) -> &[u64] {
        match self {
            Self::Delta { digest, .. } => std::slice::from_ref(digest),
            Self::InPlace { digests, .. } => digests,
        }
    }
}

/// The numbers of the chunks that a copy touches.
pub(super) fn chunks_under(copy: &shardwell_tensor::StridedCopy) -> Range<u64> {
    copy.object / CHUNK_BYTES..copy.object_end().div_ceil(CHUNK_BYTES)
}

/// The bytes of one chunk of so many.
pub(super) fn chunk(number: u64, len: u64) -> Range<u64> {
    number * CHUNK_BYTES..len.min((number + 1) * CHUNK_BYTES)
}

#[cfg(test)]
mod tests {
    use shardwell_tensor::DType;

    use super::*;

    #[test]
    fn released_headers_keep_their_bytes() {
        crate::golden::check::<Header>("v2/weight-headers", std::convert::identity);
    }

    #[test]
    fn the_format_stays_and_a_header_must_fit_its_object() {
        let meta = TensorMeta::describe(DType::BF16, &[5], &[], Some(&[9]), Some(&[4])).unwrap();
        let delta =
            Encoding::Delta { digest: 7, stripe: 2..6, base: Some(Edition { version: 8, digest: 9 }) };
        let in_place = Encoding::InPlace { descriptor: vec![11], host: "h".into(), digests: vec![13] };
        for (encoding, size, stored) in
            [(delta, 8, &[0, 7, 2, 6, 1, 8, 9][..]), (in_place, 0, &[1, 1, 11, 1, b'h', 1, 13])]
        {
            let header = Header { meta: meta.clone(), rank: 3, encoding };
            let bytes = [&[0xff, 1, 12, 1, 9, 1, 4, 1, 5, 0, 0, 0, 3], stored, &[1, b'w']].concat();
            assert_eq!(header.with_name("w").unwrap(), bytes);
            assert_eq!(Header::parse(&bytes, size).unwrap(), (Some(header), "w".into()));
            assert!(Header::parse(&bytes, 7).is_err() && Header::parse(&bytes[..9], size).is_err());
        }
    }
}
