//! `shardwell import` and `export`: versions of models as safetensors files.

mod checkpoint;
mod export;
mod files;
mod import;
pub mod pieces;

pub use export::export;
pub use import::import;
