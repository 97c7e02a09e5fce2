use std::sync::Arc;

use shardwell_store::{
    Namespace,
    catalog::{Account, Outcome},
    limits::MAX_NAMESPACES,
    sizing::Curve,
};
use tarpc::context::Context;

use super::Backend;
use crate::{
    monitor::{ModelActivity, Sample},
    protocol::{AdminRpc, Answer, MasterError},
};

#[derive(Clone)]
pub(super) struct AdminService(pub Arc<Backend>);

impl AdminRpc for AdminService {
    async fn remove_master(self, _: Context, address: String) -> Answer<()> {
        Ok(self.0.replica.dismiss(&address).await?)
    }

    async fn namespaces(self, _: Context) -> Answer<Vec<(Namespace, Account, Option<u64>)>> {
        self.0.read(|catalog| Ok(catalog.namespaces())).await
    }

    async fn set_quota(self, _: Context, namespace: Namespace, quota: Option<u64>) -> Answer<()> {
        match self.0.proposer.set_quota(namespace, quota).await? {
            Outcome::Done => Ok(()),
            _ => Err(MasterError::LimitReached(format!(
                "{MAX_NAMESPACES} namespaces have quotas, which is the limit"
            ))),
        }
    }

    async fn history(self, _: Context) -> Answer<Vec<Sample>> {
        self.0.replica.check_lease().await?;
        Ok(self.0.activity.lock().history.iter().cloned().collect())
    }

    async fn engines(self, _: Context) -> Answer<Vec<ModelActivity>> {
        self.0.replica.check_lease().await?;
        Ok(self.0.engines.lock().by_model(self.0.clock.now()))
    }

    async fn curves(self, _: Context) -> Answer<Vec<Curve>> {
        self.0.replica.check_lease().await?;
        Ok(self.0.sizing.curves())
    }

    async fn applied(self, _: Context) -> Answer<u64> {
        self.0.replica.barrier().await?;
        Ok(self.0.replica.state().applied)
    }

    async fn cluster_version(self, _: Context) -> Answer<u16> {
        self.0.read(|catalog| Ok(catalog.cluster_version())).await
    }
}
