//! What an operator, or another master, asks of the leader.

use serde::{Deserialize, Serialize};
use shardwell_store::{Namespace, catalog::Account, sizing::Curve};

use super::Answer;
use crate::monitor::{ModelActivity, Sample};

#[tarpc::service(derive = [Clone, Serialize, Deserialize])]
pub(crate) trait AdminRpc {
    async fn remove_master(address: String) -> Answer<()>;
    async fn namespaces() -> Answer<Vec<(Namespace, Account, Option<u64>)>>;
    async fn set_quota(namespace: Namespace, quota: Option<u64>) -> Answer<()>;
    async fn history() -> Answer<Vec<Sample>>;
    async fn engines() -> Answer<Vec<ModelActivity>>;
    /// The last log entry that any answer may have rested on.
    async fn applied() -> Answer<u64>;
    /// The newest version whose commands may be logged.
    async fn cluster_version() -> Answer<u16>;
    async fn curves() -> Answer<Vec<Curve>>;
}
