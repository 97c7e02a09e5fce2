//! Checks released messages and records against their bytes. The crates' unit tests include this file.
//!
//! Each line of a file has the bytes that a release gave one value, in hexadecimal, and that value as `Debug` prints it.
//! `v1/` is from release 0.1.0, and `v2/` from 0.2.0. The values cover every method, and the numbers in each differ, so two
//! fields cannot change places unseen. If a field is renamed, rename it there too. The bytes never change.
//!
//! With `RECORD_GOLDEN` set, a check whose file does not exist writes it.

#[path = "samples.rs"]
mod samples;

use std::{fmt::Debug, fs, path::PathBuf};

use serde::{Deserialize, Serialize};

use shardwell_transport::codec;

/// Each value must decode as it did, and encode to the same bytes after it has passed `through`.
pub fn check<T: Deserialize<'static> + Serialize + Debug>(file: &str, through: impl Fn(T) -> T) {
    let path = PathBuf::from(format!("{}/../golden/{file}.txt", env!("CARGO_MANIFEST_DIR")));
    if std::env::var_os("RECORD_GOLDEN").is_some() && !path.exists() {
        fs::write(&path, String::from_iter(samples::of::<T>().iter().map(line))).unwrap();
    }
    let lines = fs::read_to_string(path).unwrap();
    assert!(!lines.is_empty());
    for (hex, printed) in lines.lines().map(|line| line.split_once(' ').unwrap()) {
        let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        let bytes = &*Vec::from_iter(bytes).leak();
        let value: T = codec::decode(bytes).unwrap_or_else(|error| panic!("{printed}: {error}"));
        assert_eq!(format!("{value:?}"), printed);
        assert_eq!(codec::encode(&through(value)).unwrap(), bytes, "{printed}");
    }
}

fn line<T: Serialize + Debug>(value: &T) -> String {
    let hex = String::from_iter(codec::encode(value).unwrap().iter().map(|byte| format!("{byte:02x}")));
    format!("{hex} {value:?}\n")
}
