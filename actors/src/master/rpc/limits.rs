use shardwell_store::{Key, limits::REQUEST_BYTES_TARGET};

use crate::protocol::{Answer, MasterError};

/// What one command may weigh, so that a few of them always fit in a frame between masters.
const MAX_COMMAND_BYTES: usize = 4 * REQUEST_BYTES_TARGET;

/// Checks a request, given the size of each of its items.
pub(super) fn check_request(sizes: impl Iterator<Item = usize>) -> Answer<()> {
    match sizes.sum() {
        ..=MAX_COMMAND_BYTES => Ok(()),
        bytes => Err(MasterError::Invalid(format!(
            "a request has {bytes} bytes; the limit is {MAX_COMMAND_BYTES}"
        ))),
    }
}

pub(super) fn check_keys(keys: &[Key]) -> Answer<()> {
    check_request(keys.iter().map(|key| key.as_bytes().len()))
}
