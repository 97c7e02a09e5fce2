//! A master: a Raft replica of the catalog, the services in front of it, and the leader's two actors.

mod activity;
mod admission;
mod clock;
mod config;
mod engines;
mod evictor;
mod leader;
mod proposer;
mod rpc;
mod server;
mod sizing;
#[cfg(test)]
mod tests;

pub use config::MasterConfig;
pub use server::Master;
