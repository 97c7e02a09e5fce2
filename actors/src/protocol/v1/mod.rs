//! Protocol version 1, which released clients, nodes and masters speak. Nothing here may change its bytes.
//!
//! A master thaws each request into the newest version, answers it as any other, and freezes the response. A process
//! that dials a master of version 1 does the reverse.

mod dtypes;
mod messages;
pub(crate) mod types;

pub(crate) use messages::{Request, Response};
