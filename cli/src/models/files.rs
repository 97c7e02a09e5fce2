//! The headers of safetensors files.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use shardwell::{DType, Layout};

pub const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit for a header. It serves for an index too.
pub const MAX_JSON_BYTES: u64 = 100_000_000;

const DTYPES: [(Dtype, DType); 22] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F4, DType::F4E2M1x2),
    (Dtype::F6_E2M3, DType::F6E2M3x4),
    (Dtype::F6_E3M2, DType::F6E3M2x4),
    (Dtype::I16, DType::I16),
    (Dtype::U16, DType::U16),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::F32, DType::F32),
    (Dtype::C64, DType::C64),
    (Dtype::F64, DType::F64),
    (Dtype::I64, DType::I64),
    (Dtype::U64, DType::U64),
];

/// A header counts values of fewer than 8 bits one by one, and the store counts groups of them that fill whole bytes.
fn values_per_element(theirs: Dtype, ours: DType) -> u64 {
    8 * ours.size() / theirs.bitsize() as u64
}

/// A tensor's type and shape in a header, if the format can hold it.
pub fn to_file(dtype: DType, shape: &[u64]) -> Option<(Dtype, Vec<usize>)> {
    let (theirs, _) = DTYPES.iter().find(|(_, ours)| *ours == dtype)?;
    let mut shape: Vec<_> = shape.iter().map(|extent| *extent as usize).collect();
    if let packed @ 2.. = values_per_element(*theirs, dtype) {
        let last = shape.last_mut()?;
        *last = last.checked_mul(packed as usize)?;
    }
    Some((*theirs, shape))
}

fn from_file(name: &str, info: &TensorInfo) -> anyhow::Result<Layout> {
    let (_, dtype) = (DTYPES.iter().find(|(theirs, _)| *theirs == info.dtype))
        .with_context(|| format!("tensor {name:?} has type {:?}, which is not supported", info.dtype))?;
    let mut shape: Vec<_> = info.shape.iter().map(|extent| *extent as u64).collect();
    if let packed @ 2.. = values_per_element(info.dtype, *dtype) {
        *shape.last_mut().filter(|last| last.is_multiple_of(packed)).with_context(|| {
            format!(
                "tensor {name:?} has type {:?} and shape {:?}, so its rows are not whole bytes",
                info.dtype, info.shape
            )
        })? /= packed;
    }
    Layout::contiguous(*dtype, &shape).with_context(|| format!("tensor {name:?}"))
}

/// A file whose header is sound and matches its length.
pub struct Source {
    pub path: PathBuf,
    pub data_start: u64,
    /// In the order of their bytes, which have no gaps.
    pub tensors: Vec<(String, Layout)>,
}

pub fn read_header(path: &Path) -> anyhow::Result<Source> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    let size = file.metadata()?.len();
    ensure!(size >= 8, "it has only {size} bytes");
    file.read_exact(&mut length)?;
    ensure!(length != *b"version ", "it is a Git LFS pointer; fetch the real file with `git lfs pull`");
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_JSON_BYTES, "it is not a safetensors file: its header would have {length} bytes");
    ensure!(
        8 + length <= size,
        "it is cut short: it has {size} bytes, and its header alone needs {}",
        8 + length
    );
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header).context("its header is malformed")?;
    let needed = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(size >= needed, "it is cut short: it has {size} of {needed} bytes");
    ensure!(size == needed, "it has {} bytes after its last tensor", size - needed);

    let mut tensors = Vec::new();
    for name in header.offset_keys() {
        let info = header.info(&name).context("its header is malformed")?;
        let layout = from_file(&name, info)?;
        tensors.push((name, layout));
    }
    Ok(Source { path: path.into(), data_start: 8 + length, tensors })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn damaged_headers_describe_exactly_their_file_or_are_refused() {
        let header = br#"{"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[],"data_offsets":[8,9]}}"#;
        let (file, rng) = (tempfile::NamedTempFile::new().unwrap(), &mut fastrand::Rng::with_seed(0));
        let accepted = (0..3000).filter(|_| {
            let mut header = header.to_vec();
            let pieces =
                ["", "0", "9", "-", ",", "[", "\"", "18446744073709551615", "4294967296,4294967296,"];
            let at = rng.usize(..header.len());
            header.splice(at..at + rng.usize(..2), rng.choice(pieces).unwrap().bytes());
            fs::write(&file, [&(header.len() as u64).to_le_bytes()[..], &header, &[0; 9]].concat()).unwrap();
            let bytes =
                |source: Source| source.tensors.iter().map(|(_, layout)| layout.data_len()).sum::<u64>();
            read_header(file.path()).is_ok_and(|source| (bytes(source) == 9).then_some(true).unwrap())
        });
        assert!((1..3000).contains(&accepted.count()));
    }
}
