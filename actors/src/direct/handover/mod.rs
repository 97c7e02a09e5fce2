//! Hands a prompt's KV from a prefill engine to a decode engine, while it is computed. It is not a stable interface.
//!
//! Each prefill worker keeps an *offer* for the request: a list of events, to which it adds the blocks of each step, and
//! then each layer that has been computed for them. Each decode worker follows the offers of the workers that have its heads,
//! and reads what becomes ready. At the end it asks whether each offer still stands. The prefill engine holds the blocks
//! until an offer ends, so that proves the bytes.

mod cache;
mod consumer;
mod messages;
mod offers;
mod producer;

pub use cache::{KvLayer, PagedCache};
pub use consumer::{Wanted, take};
pub use offers::{NewPart, Part};
pub use producer::Producer;
