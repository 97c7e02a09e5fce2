//! Raises the cluster version, which lets the leader log the commands of a new release.
//!
//! The leader shakes hands with every other member, learners included. The lowest protocol version that they agree on is
//! the newest whose commands all can apply. A master that does not answer holds the version back, and once the version is
//! raised, no master of an older one is admitted.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use shardwell_store::catalog::{Command, NEWEST_VERSION};
use shardwell_transport::net::{self, Network, Service};

use crate::{ProposeError, Replica};

const SURVEY_EVERY: Duration = Duration::from_secs(1);

impl Replica {
    /// Fails unless the cluster has this version, or can be raised to it now. A new cluster may not have been surveyed yet.
    pub async fn require_version(&self, needed: u16) -> Result<(), ProposeError> {
        if self.catalog().cluster_version() < needed {
            self.barrier().await?;
            Box::pin(self.raise_version(&**self.network())).await;
        }
        match self.catalog().cluster_version() {
            current if current >= needed => Ok(()),
            current => Err(ProposeError::Refused(format!(
                "this needs cluster version {needed}, and the cluster is at {current}; upgrade every master"
            ))),
        }
    }

    /// Returns once the cluster has this release's newest version.
    pub(crate) async fn raise_version_when_possible(self, network: Arc<dyn Network>) {
        while self.catalog().cluster_version() < NEWEST_VERSION {
            if self.leading_term().is_some() {
                self.raise_version(&*network).await;
            }
            tokio::time::sleep(SURVEY_EVERY).await;
        }
    }

    async fn raise_version(&self, network: &dyn Network) -> Option<()> {
        self.barrier().await.ok()?;
        let masters = self.masters();
        let others = masters.iter().filter(|master| master.id != self.id());
        let agreed = try_join_all(others.map(|master| net::dial(network, &master.address, Service::Raft)));
        let version =
            agreed.await.ok()?.into_iter().map(|(_, version)| version).min().unwrap_or(NEWEST_VERSION);
        // The lock keeps a master from being admitted between this check and the log entry.
        let _alone = self.changing_members().lock().await;
        if version > self.catalog().cluster_version() && self.masters() == masters {
            self.commit(&Command::RaiseVersion(version)).await.ok()?;
            tracing::info!(version, "every master can apply this cluster version, so it is now in force");
        }
        Some(())
    }
}
