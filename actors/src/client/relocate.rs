//! Copies and moves replicas on request. The receiving node does the copying, as it does for a repair.

use shardwell_store::{
    Extents, Key, Object, Touch,
    catalog::Outcome,
    repair::{Copied, Job, Purpose},
};
use tokio::time::Instant;

use super::{
    Backoff, Client,
    cluster::{Peer, Peers},
    get::readable,
    write::conclude,
};
use crate::{
    Error, Result,
    error::invalid,
    masters::ask,
    protocol::{NodeRpcClient, Setback},
};

impl Client {
    /// Gives a key one more replica, on the node with this name, unless it has one there.
    pub async fn copy_to(&self, key: impl Into<Key>, node: &str) -> Result<()> {
        self.relocate(key.into(), None, node).await
    }

    /// Moves a key's replica from one named node to another. The key stays readable throughout.
    pub async fn move_to(&self, key: impl Into<Key>, from: &str, to: &str) -> Result<()> {
        if from == to {
            return Err(invalid!("a replica cannot be moved from node {from:?} to itself"));
        }
        self.relocate(key.into(), Some(from), to).await
    }

    async fn relocate(&self, key: Key, from: Option<&str>, to: &str) -> Result<()> {
        let (keys, deadline) = self.begin_keys([key.clone()])?;
        self.refresh_map(deadline).await?;
        let (mut backoff, mut setback) = (Backoff::until(deadline), None);
        for round in 0.. {
            let (found, peers) = self.locate(keys.clone(), Touch::Peek, deadline).await?;
            let parts = readable(&key, found[0].as_ref())?.parts.iter().filter(|part| part.size > 0);
            let mut pending = parts.filter_map(|part| job(&key, part, &peers, from, to)).peekable();
            let target = peers.values().find(|peer| peer.info.name == to && peer.takes_writes());
            match (pending.peek(), from) {
                (None, Some(from)) if round == 0 => {
                    return Err(invalid!("key {key:?} has no replica on node {from:?}"));
                }
                (None, _) => return Ok(()),
                (Some(_), _) if !backoff.pause().await => break,
                (Some(_), _) => {}
            }
            let target = target.ok_or_else(|| invalid!("no node called {to:?} takes writes"))?;
            for job in pending {
                match self.run_job(target, job, deadline).await {
                    Err(error @ Error::Unavailable(_)) => setback = Some(error),
                    other => other?,
                }
            }
        }
        Err(setback
            .unwrap_or_else(|| Error::Unavailable(format!("key {key:?} kept changing until the deadline"))))
    }

    /// The next lookup shows whether it had any effect.
    async fn run_job(&self, target: &Peer, mut job: Job, deadline: Instant) -> Result<()> {
        let (key, name) = (job.key.clone(), &target.info.name);
        job.key = self.namespace.enclose(job.key);
        if job.source.extents.iter().any(|extent| extent.node == target.id) {
            let source = job.source.extents[0];
            let dropped = Copied { key: job.key, source, extents: Extents::new(), purpose: job.purpose };
            return ask!(self.links.masters, deadline, add_replicas(vec![dropped.clone()].into())).map(drop);
        }
        let send = async |node: NodeRpcClient, context| node.copy(context, job).await;
        let links = self.links.node(target, &self.shared.cluster);
        match links.control.call(deadline.saturating_duration_since(Instant::now()), send).await {
            Ok(Ok(Outcome::Malformed)) => Err(invalid!("key {key:?} has as many replicas as it can")),
            Ok(Ok(Outcome::OverQuota)) => conclude(&key, Outcome::OverQuota).map(drop),
            Ok(Ok(_)) => Ok(()),
            Ok(Err(Setback::NoRoom)) => {
                Err(Error::NoSpace(format!("node {name:?} has no room for key {key:?}")))
            }
            Ok(Err(Setback::Unreachable)) => {
                Err(Error::Unavailable(format!("node {name:?} could not copy key {key:?}")))
            }
            Err(error) => Err(Error::Unavailable(target.fail(error))),
        }
    }
}

/// What one object still needs, if anything.
fn job(key: &Key, object: &Object, peers: &Peers, from: Option<&str>, to: &str) -> Option<Job> {
    let replica_on = |name: &str| {
        let named = |node| peers.get(&node).is_some_and(|peer| peer.info.name == name);
        object.replicas().position(|replica| named(replica[0].node))
    };
    let (first, purpose) = match from {
        Some(from) => (replica_on(from)?, Purpose::Move),
        None => replica_on(to).is_none().then_some((0, Purpose::Add))?,
    };
    let mut source = object.clone();
    source.extents.rotate_left(object.replicas().take(first).map(<[_]>::len).sum());
    Some(Job { key: key.clone(), source, evict: true, purpose })
}
