use std::time::Duration;

use shardwell_store::{Medium, Namespace, NodeInfo, repair::Drain};
use shardwell_transport::net::{self, Service};
use tokio::time::Instant;

use crate::{
    Access, Env, Error, Result, Status,
    env::deadline_after,
    error::invalid,
    masters::{Masters, ask},
    monitor::Sample,
    protocol::ClusterMap,
};

const POLL: Duration = Duration::from_millis(100);

/// Looks at and changes a cluster's members, without joining it.
pub struct Admin {
    masters: Masters,
    timeout: Duration,
}

impl Admin {
    /// `masters` is a comma-separated list of addresses. `timeout` limits each search for the leader.
    pub fn new(masters: &str, timeout: Duration) -> Result<Self> {
        Self::with_access(masters, timeout, &Access::default())
    }

    /// With credentials other than the environment's.
    pub fn with_access(masters: &str, timeout: Duration, access: &Access) -> Result<Self> {
        Self::in_env(masters, timeout, Env::default().secured(access)?)
    }

    #[doc(hidden)]
    pub fn in_env(masters: &str, timeout: Duration, env: Env) -> Result<Self> {
        Ok(Self { masters: Masters::new(env.network, masters)?, timeout })
    }

    /// The cluster as its leader sees it.
    pub async fn status(&self) -> Result<Status> {
        Status::of(self.map().await?, &self.masters, deadline_after(self.timeout)).await
    }

    /// Moves a node's objects to other nodes, and returns when it has left. `node` is a name, an address or
    /// an id. The drain goes on if this call fails or is dropped. A disk that is away is given up at once.
    pub async fn drain(&self, node: &str) -> Result<()> {
        let ClusterMap { nodes, away, .. } = self.map().await?;
        let all = || {
            nodes.iter().map(|known| (known.id, &known.info)).chain(away.iter().map(|(id, info)| (*id, info)))
        };
        let named = all().filter(|(id, info)| {
            [&info.name, &info.address, &format!("{id:?}")].iter().any(|name| *name == node)
        });
        let (id, info) = match named.collect::<Vec<_>>()[..] {
            [only] => only,
            [] => return Err(invalid!("no node has the name, address or id {node:?}")),
            ref several => {
                return Err(invalid!("{} nodes are called {node:?}; give the id of one", several.len()));
            }
        };
        if away.iter().any(|(disk, _)| *disk == id) {
            return ask!(self.masters, deadline_after(self.timeout), leave(id));
        }
        // The disk goes first, so that its copies do not count as safe while the memory drains.
        let backs = |disk: &NodeInfo| {
            (disk.process, disk.medium, info.medium) == (info.process, Medium::Disk, Medium::Dram)
        };
        let ids: Vec<_> = all().filter(|(_, disk)| backs(disk)).map(|(disk, _)| disk).chain([id]).collect();
        for id in &ids {
            ask!(self.masters, deadline_after(self.timeout), drain(*id, true))?;
        }
        while let Some(report) = self.map().await?.nodes.iter().rfind(|known| ids.contains(&known.id)) {
            if report.drain == Some(Drain::Blocked) {
                let cause = "no other node can take its pinned or replicated objects; it leaves once one can";
                return Err(Error::NoSpace(format!("node {node:?} is still draining: {cause}")));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Limits the bytes in a namespace, or lifts the limit. Within it, the namespace's objects are the last to be
    /// evicted.
    pub async fn set_quota(&self, namespace: &str, bytes: Option<u64>) -> Result<()> {
        let namespace: Namespace = namespace.parse().map_err(Error::InvalidArgument)?;
        ask!(self.masters, deadline_after(self.timeout), set_quota(namespace.clone(), bytes))
    }

    /// Takes a master out of the Raft group. Its process can then be stopped.
    pub async fn remove_master(&self, address: &str) -> Result<()> {
        let (address, masters) = (address.trim().to_ascii_lowercase(), self.map().await?.master_addresses());
        if !masters.contains(&address) {
            return Err(invalid!("no master has the address {address:?}"));
        }
        ask!(self.masters, deadline_after(self.timeout), remove_master(address.clone()))
    }

    /// What clients did lately, as the leader has heard.
    #[doc(hidden)]
    pub async fn history(&self) -> Result<Vec<Sample>> {
        ask!(self.masters, deadline_after(self.timeout), history())
    }

    /// Makes a connection to one master or node, and returns how long that took.
    #[doc(hidden)]
    pub async fn reach(&self, address: &str, is_master: bool) -> std::io::Result<Duration> {
        let (began, service) = (Instant::now(), if is_master { Service::Master } else { Service::Node });
        net::dial(self.masters.network(), address, service).await.map(|_| began.elapsed())
    }

    async fn map(&self) -> Result<ClusterMap> {
        let map = ask!(self.masters, deadline_after(self.timeout), cluster_map())?;
        self.masters.learn(map.master_addresses());
        Ok(map)
    }
}
