//! Checks released messages and records against their bytes. The crates' unit tests include this file.
//!
//! Each line of a file in `v1/` has the bytes that release 0.1.0 gave one value, in hexadecimal, and that value as `Debug`
//! prints it. The values cover every method, and the numbers in each differ, so two fields cannot change places unseen.
//! If a field is renamed, rename it there too. The bytes never change.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::codec;

/// Each value must decode as it did, and encode to the same bytes after it has passed `through`.
pub fn check<T: Deserialize<'static> + Serialize + Debug>(file: &str, through: impl Fn(T) -> T) {
    let lines =
        std::fs::read_to_string(format!("{}/../golden/{file}.txt", env!("CARGO_MANIFEST_DIR"))).unwrap();
    assert!(!lines.is_empty());
    for (hex, printed) in lines.lines().map(|line| line.split_once(' ').unwrap()) {
        let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        let bytes = &*Vec::from_iter(bytes).leak();
        let value: T = codec::decode(bytes).unwrap_or_else(|error| panic!("{printed}: {error}"));
        assert_eq!(format!("{value:?}"), printed);
        assert_eq!(codec::encode(&through(value)).unwrap(), bytes, "{printed}");
    }
}
