//! Results as tuples, which `shardwell._reports` gives names to.

use shardwell::{Origin, Pin, Stat, TensorInfo};

use crate::buffer::Buffer;

/// `(buffer, dtype, shape, full shape, library)`
pub type TensorReport = (Option<Buffer>, &'static str, Vec<u64>, Vec<u64>, &'static str);

pub fn tensor(info: TensorInfo, buffer: Option<Buffer>) -> TensorReport {
    (buffer, info.dtype.name(), info.region.shape, info.full_shape, library(info.origin))
}

fn library(origin: Origin) -> &'static str {
    match origin {
        Origin::Torch => "torch",
        Origin::NumPy => "numpy",
        _ => "",
    }
}

/// `(dtype, full shape, offset, shape, [(kind, rank, size, dim), ...])`
type ShardReport = (&'static str, Vec<u64>, Vec<u64>, Vec<u64>, Vec<(&'static str, u32, u32, Option<i32>)>);
/// `(size, pin, replicas, shard, tiers)`
type PartReport = (u64, Option<&'static str>, Vec<Vec<String>>, Option<ShardReport>, Vec<&'static str>);
/// `(version, complete, parts, address)`
pub type StatReport = (u64, bool, Vec<PartReport>, u64);

pub fn stat(stat: Stat) -> StatReport {
    let address = stat.address();
    let parts = stat.parts.into_iter().map(|part| {
        let pin = match part.pin {
            Pin::None => None,
            Pin::Soft => Some("soft"),
            Pin::Hard => Some("hard"),
        };
        let shard = part.tensor.map(|meta| {
            let axes =
                meta.axes.iter().map(|axis| (axis.kind.name(), axis.rank, axis.size, axis.dim)).collect();
            (meta.dtype.name(), meta.shape, meta.region.offset, meta.region.shape, axes)
        });
        (part.size, pin, part.replicas, shard, part.tiers)
    });
    (stat.version, stat.complete, parts.collect(), address)
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
