//! Copies and moves replicas on request. The receiving node does the copying, as it does for a repair.

use shardwell_store::{
    Key, Object, Touch,
    catalog::{Copied, Outcome, Purpose},
    repair::Job,
};
use shardwell_transport::net;
use tokio::time::Instant;

use super::{Call, keys::readable, write::commit_result};
use crate::{
    Error, Result,
    batch::requests,
    cluster::{Peer, Peers},
    deadline::Backoff,
    error::invalid,
    protocol::CopyError,
};

/// Gives a key a replica on the node `to`, in place of the one on `from` if there is such a name.
pub(super) async fn relocate(call: Call<'_>, key: Key, from: Option<&str>, to: &str) -> Result<()> {
    let mut relocation = Relocation { call, key, from, to, may_have_changed: false };
    let result = relocation.run().await;
    result.map_err(|error| if relocation.may_have_changed { error.after_change() } else { error })
}

struct Relocation<'a> {
    call: Call<'a>,
    key: Key,
    from: Option<&'a str>,
    to: &'a str,
    /// Set once a node or the leader may have heard of a job.
    may_have_changed: bool,
}

impl Relocation<'_> {
    async fn run(&mut self) -> Result<()> {
        let Self { call, from, to, .. } = *self;
        let key = self.key.clone();
        call.refresh_map(call.deadline).await?;
        self.drop_cached_replicas().await?;
        let (mut backoff, mut last_failure) = (Backoff::until(call.deadline), None);
        for round in 0.. {
            let (found, peers) = call.locate(vec![key.clone()], Touch::Peek, call.deadline).await?;
            let parts = readable(&key, found[0].as_ref())?.parts.iter().filter(|part| part.size > 0);
            let jobs: Vec<_> = parts.filter_map(|part| self.job(part, &peers)).collect();
            match (jobs.is_empty(), from) {
                (true, Some(from)) if round == 0 => {
                    return Err(invalid!("key {key:?} has no replica on node {from:?}"));
                }
                (true, _) => return Ok(()),
                (false, _) if !backoff.pause().await => break,
                (false, _) => {}
            }
            let target = peers.values().find(|peer| peer.info.name == to && peer.takes_writes());
            let target = target.ok_or_else(|| invalid!("no node called {to:?} takes writes"))?;
            for job in jobs {
                match self.run_job(target, job).await {
                    Err(error @ Error::Unavailable(_)) => last_failure = Some(error),
                    other => other?,
                }
            }
        }
        Err(last_failure
            .unwrap_or_else(|| Error::Unavailable(format!("key {key:?} kept changing until the deadline"))))
    }

    /// One of them could pass for the replica that is asked for, and then be evicted. The catalog knows which they are.
    async fn drop_cached_replicas(&self) -> Result<()> {
        let Call { deadline, .. } = self.call;
        let found = self.call.catalog.lookup(vec![self.key.clone()], Touch::Peek, deadline).await?;
        let key = self.call.catalog.namespace().add_namespace(self.key.clone());
        let parts = found.iter().flatten().flat_map(|found| &found.parts);
        let further = parts.flat_map(|part| part.replicas().skip(part.policy.replicas.into()));
        let drops = further.map(|replica| Copied::dropping(key.clone(), replica[0], Purpose::Cache));
        for drops in requests(drops, |drop| drop.key.as_bytes().len()) {
            match self.call.catalog.add_replicas(drops.into_vec(), deadline).await {
                // A cluster of version 1 has none, and refuses the command.
                Ok(_) | Err(Error::InvalidArgument(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The next lookup shows whether the job had any effect.
    async fn run_job(&mut self, target: &Peer, job: Job) -> Result<()> {
        let (call, key, name) = (self.call, &self.key, &target.info.name);
        if job.source.extents.iter().any(|extent| extent.node == target.id) {
            let dropped = Copied::dropping(job.key, job.source.extents[0], job.purpose);
            call.catalog.add_replicas(vec![dropped], call.deadline).await?;
            self.may_have_changed = true;
            return Ok(());
        }
        let limit = call.deadline.saturating_duration_since(Instant::now());
        match call.nodes.copy(target, job, limit, &mut self.may_have_changed).await {
            Ok(Ok(Outcome::Malformed)) => Err(invalid!("key {key:?} has as many replicas as it can")),
            Ok(Ok(Outcome::OverQuota)) => commit_result(key, Outcome::OverQuota).map(drop),
            Ok(Ok(_)) => Ok(()),
            Ok(Err(CopyError::NoRoom)) => {
                Err(Error::NoSpace(format!("node {name:?} has no room for key {key:?}")))
            }
            Ok(Err(CopyError::Unreachable)) => {
                Err(Error::Unavailable(format!("node {name:?} could not copy key {key:?}")))
            }
            Err(error) if net::is_forbidden(&error) => Err(Error::AccessDenied(error.to_string())),
            Err(error) => Err(Error::Unavailable(target.fail(error))),
        }
    }

    /// What one object still needs, if anything.
    fn job(&self, object: &Object, peers: &Peers) -> Option<Job> {
        let replica_on = |name: &str| {
            let named = |node| peers.get(&node).is_some_and(|peer| peer.info.name == name);
            object.replicas().position(|replica| named(replica[0].node))
        };
        let (first, purpose) = match self.from {
            Some(from) => (replica_on(from)?, Purpose::Move),
            None => replica_on(self.to).is_none().then_some((0, Purpose::Add))?,
        };
        // The node only copies bytes, and may be of a release that lacks the dtype.
        let mut source = Object { tensor: None, ..object.clone() };
        source.policy.shard = false;
        source.extents.rotate_left(object.replicas().take(first).map(<[_]>::len).sum());
        Some(Job {
            key: self.call.catalog.namespace().add_namespace(self.key.clone()),
            source,
            evict: true,
            purpose,
        })
    }
}
