//! Versions of models.

use std::time::Duration;

use shardwell_store::models::Which;
use shardwell_tensor::Selection;

use super::Client;
use crate::{
    Result,
    client::{
        Draft, PublishOptions, Pull, Put, Tensor, Version, VersionInfo,
        weights::{publish, pull, versions},
    },
};

impl Client {
    /// Publishes this rank's tensors and shards, each a [`Put`] under the tensor's name, as part of one step of
    /// a model. It returns when all ranks have done so and the version is visible, whole.
    pub async fn publish(
        &self,
        model: &str,
        step: u64,
        tensors: &[Put<'_>],
        options: &PublishOptions,
    ) -> Result<()> {
        publish::publish(&self.core, model, step, tensors, options).await
    }

    /// Like [`publish`](Self::publish), for tensors that come bit by bit. It returns when all ranks have begun.
    pub async fn draft(&self, model: &str, step: u64, options: &PublishOptions) -> Result<Draft> {
        publish::draft(&self.core, model, step, options).await
    }

    /// Takes the place of [`publish`](Self::publish) on a rank that cannot do its part, so that the others stop waiting.
    #[doc(hidden)]
    pub async fn decline(
        &self,
        model: &str,
        step: u64,
        options: &PublishOptions,
        cause: String,
    ) -> Result<()> {
        publish::decline(&self.core, model, step, options, cause).await
    }

    /// The published versions of every model or of one: by model, and then in the order of publication.
    pub async fn versions(&self, model: Option<&str>) -> Result<Vec<VersionInfo>> {
        versions::list(self.core.begin(0)?, model).await
    }

    /// Removes one step of a model or all of them, and returns how many. Readers that have one open go on.
    pub async fn remove_versions(&self, model: &str, step: Option<u64>) -> Result<u64> {
        versions::remove(self.core.begin(0)?, model, step).await
    }

    /// Opens a version of a model. If there is none yet, it waits for at most `wait` until one is published.
    pub async fn open_version(&self, model: &str, which: Which, wait: Duration) -> Result<Version> {
        pull::open_version(&self.core, model, which, wait).await
    }

    /// Fills every target, and moves only the bytes that they need. All items are checked before any byte
    /// moves; after any later failure the targets' contents are undefined. Of targets that share memory, the last counts.
    pub async fn pull(&self, version: &Version, pulls: &[Pull<'_>]) -> Result<()> {
        pull::pull(&self.core, version, pulls).await
    }

    /// Reads part or all of one of a version's tensors into new memory.
    pub async fn pull_tensor(&self, version: &Version, name: &str, selection: Selection) -> Result<Tensor> {
        pull::pull_tensor(&self.core, version, name, selection).await
    }

    /// Lets a version go now. Dropping it does the same, a moment later.
    pub async fn release_version(&self, version: &Version) {
        pull::release_version(&self.core, version).await;
    }
}
