//! Says which node of which cluster a disk is: `SHWLDISK`, the format's version, the node's id and a checksum
//! of those, each in eight little-endian bytes.

use std::io;

use shardwell_store::NodeId;
use twox_hash::XxHash3_64;

use super::{Area, Volume};

const MAGIC: [u8; 8] = *b"SHWLDISK";
const FORMAT: u64 = 1;

fn checksum(words: &[[u8; 8]; 4]) -> [u8; 8] {
    XxHash3_64::oneshot(words[..3].as_flattened()).to_le_bytes()
}

/// `None` if the disk is new or its label is damaged, which both make it empty.
pub(super) fn read(volume: &dyn Volume) -> io::Result<Option<NodeId>> {
    let mut words = [[0; 8]; 4];
    match volume.read(Area::Label, 0, words.as_flattened_mut()) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    }
    match (words[0] == MAGIC && words[3] == checksum(&words), u64::from_le_bytes(words[1])) {
        (true, FORMAT) => Ok(Some(NodeId(u64::from_le_bytes(words[2])))),
        (true, other) => {
            Err(io::Error::other(format!("it has format {other}, and this release knows {FORMAT}")))
        }
        (false, _) => Ok(None),
    }
}

pub(super) fn write(volume: &dyn Volume, node: NodeId) -> io::Result<()> {
    let mut words = [MAGIC, FORMAT.to_le_bytes(), node.0.to_le_bytes(), [0; 8]];
    words[3] = checksum(&words);
    volume.write(Area::Label, 0, words.as_flattened())?;
    volume.sync()
}
