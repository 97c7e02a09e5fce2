//! Versions of models.

use std::{any::Any, collections::BTreeMap, sync::Arc, time::Duration};

use shardwell_store::models::Which;
use shardwell_tensor::Selection;

use super::Client;
use crate::{
    Result, Target,
    client::{
        Draft, Publication, PublishOptions, Pull, Put, Tensor, Version, VersionInfo,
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

    /// Like [`publish`](Self::publish), but readers take the tensors from where they are. Only those with gaps, or to be
    /// converted, are copied. Once a tensor changes, pulls that touch it fail with [`Error::Stale`](crate::Error::Stale).
    ///
    /// The version ends when this rank publishes the model again, removes the version, or closes. `owner` is dropped once
    /// nothing reads the memory any more.
    pub async fn publish_in_place(
        &self,
        model: &str,
        step: u64,
        tensors: Vec<Put<'static>>,
        owner: impl Any + Send + Sync,
        options: &PublishOptions,
    ) -> Result<()> {
        publish::publish_in_place(&self.core, model, step, tensors, Arc::new(owner), options).await
    }

    /// The first half of [`publish`](Self::publish). It returns once the tensors may change.
    ///
    /// Each tensor is copied to one of `rooms` that is on its device, or if it is on the host, to at most `host_bytes` of new
    /// memory. Those that find no room are written to the store, for which all ranks must have begun.
    pub async fn start_publish<'r>(
        &self,
        model: &str,
        step: u64,
        tensors: &[Put<'_>],
        options: &PublishOptions,
        rooms: Vec<Target<'r>>,
        host_bytes: u64,
    ) -> Result<Publication<'r>> {
        publish::start(&self.core, (model, step), tensors, options, (rooms, host_bytes)).await
    }

    /// The second half. It returns when the version is visible.
    pub async fn finish_publish(&self, publication: Publication<'_>) -> Result<()> {
        publication.finish(&self.core).await
    }

    /// By GPU, a size of room in which [`start_publish`](Self::start_publish) can place all of its tensors.
    pub fn snapshot_sizes(tensors: &[Put<'_>]) -> Result<BTreeMap<u32, u64>> {
        publish::snapshot_sizes(tensors)
    }

    /// Like [`publish`](Self::publish), for tensors that come bit by bit. It returns when all ranks have begun.
    pub async fn draft(&self, model: &str, step: u64, options: &PublishOptions) -> Result<Draft> {
        publish::draft(&self.core, model, step, options).await
    }

    /// Lets a draft go on in another call of [`Blocking::run`](crate::Blocking::run), whose sockets may differ.
    #[doc(hidden)]
    pub fn resume(&self, draft: &mut Draft) {
        draft.move_to(&self.core);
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
        versions::remove(&self.core, model, step).await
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
