use std::{io, time::Duration};

use shardwell_store::{Medium, Namespace, NodeInfo, WriterId, repair::Drain};
use shardwell_transport::{
    net::{self, Service},
    rdma::Remote,
};
use tokio::time::Instant;

use crate::{
    Access, Env, Error, Result, Status,
    cluster::LeaderClient,
    deadline::deadline_after,
    error::invalid,
    monitor::{Curve, ModelActivity, Sample},
    protocol::{ClusterMap, Request, request},
};

const POLL: Duration = Duration::from_millis(100);

/// Looks at and changes a cluster's members, without joining it.
pub struct Admin {
    leader: LeaderClient,
    env: Env,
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
        Ok(Self { leader: LeaderClient::new(env.network.clone(), masters)?, env, timeout })
    }

    /// The cluster as its leader sees it.
    pub async fn status(&self) -> Result<Status> {
        Status::of(self.map().await?, &self.leader, deadline_after(self.timeout)).await
    }

    /// Moves a node's objects to other nodes, and returns when it has left. `node` is a name, an address or
    /// an id. The drain goes on if this call fails or is dropped. A node or disk that is away is given up at once.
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
        if away.iter().any(|(absent, _)| *absent == id) {
            return self.change(request!(Node::Leave { node: id })).await;
        }
        // The disk goes first, so that its copies do not count as safe while the memory drains.
        let backs = |disk: &NodeInfo| {
            (disk.process, disk.medium, info.medium) == (info.process, Medium::Disk, Medium::Dram)
        };
        let ids: Vec<_> = all().filter(|(_, disk)| backs(disk)).map(|(disk, _)| disk).chain([id]).collect();
        for (position, node) in ids.iter().copied().enumerate() {
            let asked = self.change(request!(Node::Drain { node, cache: true })).await;
            asked.map_err(|error| if position > 0 { error.after_change() } else { error })?;
        }
        while let Some(report) =
            self.map().await.map_err(Error::after_change)?.nodes.iter().rfind(|known| ids.contains(&known.id))
        {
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
        self.change(request!(Admin::SetQuota { namespace, quota: bytes })).await
    }

    /// Takes a master out of the Raft group. Its process can then be stopped.
    pub async fn remove_master(&self, address: &str) -> Result<()> {
        let (address, masters) = (address.trim().to_ascii_lowercase(), self.map().await?.master_addresses());
        if !masters.contains(&address) {
            return Err(invalid!("no master has the address {address:?}"));
        }
        self.change(request!(Admin::RemoveMaster { address })).await
    }

    /// What clients did lately, as the leader has heard.
    #[doc(hidden)]
    pub async fn history(&self) -> Result<Vec<Sample>> {
        self.call(request!(Admin::History {})).await
    }

    /// What the running engines have counted, by model. A leader of protocol version 1 knows of none.
    #[doc(hidden)]
    pub async fn models(&self) -> Result<Vec<ModelActivity>> {
        match self.call(request!(Admin::Engines {})).await {
            Err(Error::Incompatible(_)) => Ok(Vec::new()),
            models => models,
        }
    }

    /// Each namespace's hit ratio at other capacities. A leader of protocol version 1 predicts none.
    #[doc(hidden)]
    pub async fn curves(&self) -> Result<Vec<Curve>> {
        match self.call(request!(Admin::Curves {})).await {
            Err(Error::Incompatible(_)) => Ok(Vec::new()),
            curves => curves,
        }
    }

    /// The newest version whose commands the masters may log. It rises once all of them run a release that has it.
    #[doc(hidden)]
    pub async fn cluster_version(&self) -> Result<u16> {
        match self.call(request!(Admin::ClusterVersion {})).await {
            // Only a leader of protocol version 1 answers the one question and not the other.
            Err(Error::Incompatible(_)) => self.map().await.map(|_| 1),
            version => version,
        }
    }

    /// Makes a connection to one master or node, and returns how long that took and its protocol version.
    #[doc(hidden)]
    pub async fn reach(&self, address: &str, is_master: bool) -> io::Result<(Duration, u16)> {
        let (began, service) = (Instant::now(), if is_master { Service::Master } else { Service::Node });
        net::dial(self.leader.network(), address, service)
            .await
            .map(|(_, version)| (began.elapsed(), version))
    }

    /// The nodes that lend memory, for probing the RDMA rails to them. A disk has the NICs of the memory that it backs.
    #[doc(hidden)]
    pub async fn rdma_remotes(&self) -> Result<Vec<Remote>> {
        let nodes = self.map().await?.nodes.into_iter();
        let remotes = nodes.filter(|node| node.info.medium != Medium::Disk).map(|node| Remote {
            network: self.env.network.clone(),
            node: node.id,
            address: node.info.address,
            nics: node.info.nics,
        });
        Ok(remotes.collect())
    }

    /// Maps the memory of each node on this machine for a moment, and returns how that went, by the node's name.
    #[doc(hidden)]
    pub async fn map_nodes_on_this_machine(&self) -> Result<Vec<(String, io::Result<()>)>> {
        let Some(sharing) = &self.env.sharing else { return Ok(Vec::new()) };
        let map = async |host: &str, socket: &str| {
            if host != sharing.host() {
                sharing.find_in_directory(socket).map_err(|error| {
                    io::Error::new(error.kind(), format!("it is in another network namespace, and {error}"))
                })?;
            }
            let token = self.env.network.credentials().token();
            sharing.attach(socket, WriterId(self.env.random()), token.as_ref()).await.map(drop)
        };
        let mut outcomes = Vec::new();
        for node in self.map().await?.nodes {
            let NodeInfo { name, host, socket, .. } = node.info;
            if let Some(socket) = socket.filter(|_| sharing.shares_machine(&host)) {
                outcomes.push((name, map(&host, &socket).await));
            }
        }
        Ok(outcomes)
    }

    async fn map(&self) -> Result<ClusterMap> {
        let map = self.call(request!(Client::ClusterMap {})).await?;
        self.leader.learn(map.master_addresses());
        Ok(map)
    }

    async fn call<T: Send>(&self, request: Request<T>) -> Result<T> {
        self.leader.call(request, deadline_after(self.timeout)).await
    }

    async fn change(&self, request: Request<()>) -> Result<()> {
        self.leader.change(request, deadline_after(self.timeout)).await
    }
}
