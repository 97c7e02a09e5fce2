//! Keeps a caller that is not [trusted](Grant::is_trusted) to what is its own.
//!
//! Its writers and groups are renamed, so that it cannot name another's. A session, a version or an extent that is not its own
//! is replaced by one that never exists. The method then answers as it does for any that has ended, and a retry of a change
//! that was made still gets its first answer.

use std::{borrow::Borrow, collections::BTreeSet, sync::Arc};

use shardwell_store::{
    GroupId, Key, NodeId, SessionId, Touch,
    catalog::Put,
    models::{self, Change},
    namespace::split,
};
use shardwell_transport::net::{Grant, Service};

use super::Backend;
use crate::{
    batch::Batch,
    protocol::{
        Answer, ClientBeat, Located, LookupOptions, MasterResponse, NodeReport, Pulse,
        requests::Client as Request, responses, responses::Client as Response,
    },
};

const NO_SESSION: SessionId = SessionId(0);
const NO_VERSION: u64 = 0;
const NO_NODE: NodeId = NodeId(0);

/// One caller.
pub(super) struct Tenant<'a> {
    pub backend: &'a Arc<Backend>,
    pub grant: &'a Arc<Grant>,
}

impl Tenant<'_> {
    /// For a request that is [authorised](super::authorise). The error is its answer.
    pub async fn confine(&self, request: &mut Request) -> Result<(), Response> {
        let grant = self.grant;
        match request {
            Request::Heartbeat { beat, .. } => {
                self.confine_beat(beat).await.map_err(|error| Response::Heartbeat(Err(error)))?;
            }
            Request::CloseSession { beat } => {
                self.confine_beat(beat).await.map_err(|error| Response::CloseSession(Err(error)))?;
            }
            Request::ReportEngine { reporter, .. } => *reporter = grant.own_writer(*reporter),
            Request::Lookup { options: LookupOptions { touch, .. }, .. } | Request::Exists { touch, .. } => {
                match touch {
                    Touch::Peek => {}
                    Touch::Read(writer)
                    | Touch::Lease(writer)
                    | Touch::Ask(writer)
                    | Touch::Renew(writer) => *writer = grant.own_writer(*writer),
                    Touch::Hold(ticket, _) => *ticket = grant.own_ticket(*ticket),
                }
            }
            Request::Release { leases } => {
                *leases =
                    leases.iter().map(|(ticket, version)| (grant.own_ticket(*ticket), *version)).collect();
            }
            Request::Reserve { holder, .. } => *holder = grant.own_ticket(*holder),
            Request::Unreserve { keys } => {
                *keys = keys.iter().map(|(ticket, key)| (grant.own_ticket(*ticket), key.clone())).collect();
            }
            Request::Put { request, puts } => {
                let failed = |error| Response::Put(Err(error));
                self.confine_session(&mut request.session).await.map_err(failed)?;
                *puts = self.confine_puts(puts.to_vec()).await.map_err(failed)?.into();
            }
            Request::Remove { request, .. } => {
                self.confine_session(&mut request.session)
                    .await
                    .map_err(|error| Response::Remove(Err(error)))?;
            }
            Request::ChangeModel { change } => {
                self.confine_change(change).await.map_err(|error| Response::ChangeModel(Err(error)))?;
            }
            Request::Shards { version, .. } => {
                self.confine_version(version).await.map_err(|error| Response::Shards(Err(error)))?;
            }
            // These name nothing but namespaces.
            Request::Locate {}
            | Request::ClusterMap {}
            | Request::Confirm { .. }
            | Request::OpenSession { .. }
            | Request::EngineKinds { .. }
            | Request::List { .. }
            | Request::AddReplicas { .. }
            | Request::Versions { .. }
            | Request::Events { .. } => {}
        }
        Ok(())
    }

    /// Takes what is others' out of an answer. `leased` has the keys of a lookup that takes leases.
    pub fn conclude(&self, response: &mut MasterResponse, leased: Option<Batch<Key>>) {
        match response {
            MasterResponse::Client(Response::OpenSession(Ok(session))) => {
                self.backend.session_owners.claim(*session, self.grant, &self.backend.replica);
            }
            MasterResponse::Client(
                Response::ClusterMap(Ok(map)) | Response::Heartbeat(Ok(Pulse { map: Some(map), .. })),
            ) => self.hide_closed_doors(&mut map.nodes),
            MasterResponse::Client(Response::Heartbeat(Ok(Pulse { changes: Some(changes), .. }))) => {
                self.hide_closed_doors(&mut changes.joined);
            }
            MasterResponse::Client(Response::Lookup(Ok(Located { found, .. }))) => {
                for (key, found) in leased.iter().flat_map(|keys| keys.iter()).zip(found) {
                    let namespace = split(key.as_bytes()).0;
                    found
                        .iter()
                        .for_each(|found| self.backend.leases.lock().note_namespace(found, namespace));
                }
            }
            MasterResponse::Client(Response::List(Ok(page))) => self.skip_foreign(&mut page.after),
            MasterResponse::Client(Response::Events(Ok(page))) => self.skip_foreign(&mut page.cursor.listed),
            MasterResponse::Client(Response::Versions(Ok((_, summaries)))) => {
                summaries.retain(|summary| self.covers_model(&summary.terms.model));
            }
            MasterResponse::Admin(responses::Admin::Namespaces(Ok(namespaces))) => {
                namespaces.retain(|(namespace, ..)| self.grant.covers(namespace.borrow()));
            }
            MasterResponse::Admin(responses::Admin::Curves(Ok(curves))) => {
                curves.retain(|curve| self.grant.covers(curve.namespace.borrow()));
            }
            _ => {}
        }
    }

    /// A listing of the default namespace passes over the shards of every version, and may pause at another's.
    fn skip_foreign(&self, position: &mut Option<Key>) {
        let is_foreign =
            |key: &mut Key| !key.as_bytes().is_empty() && !self.grant.covers(split(key.as_bytes()).0);
        if let Some(foreign) = position.take_if(is_foreign) {
            let next = models::parse_key(foreign.as_bytes()).and_then(|(id, _)| id.checked_add(1));
            *position = next.map(|id| models::key_prefix(id).into());
        }
    }

    /// The nodes refuse these paths themselves. Without them in its map, a client goes straight to one that is open.
    fn hide_closed_doors(&self, nodes: &mut [NodeReport]) {
        for node in nodes {
            node.info.socket.take_if(|_| !self.grant.may_use(Service::Segment));
            node.info.nics *= u8::from(self.grant.may_use(Service::Rdma));
        }
    }

    async fn confine_beat(&self, beat: &mut ClientBeat) -> Answer<()> {
        beat.writer = self.grant.own_writer(beat.writer);
        self.confine_session(&mut beat.session).await
    }

    async fn confine_session(&self, session: &mut SessionId) -> Answer<()> {
        let (id, Backend { session_owners, replica, .. }) = (*session, &**self.backend);
        let exists =
            session_owners.knows(id) || self.backend.read(|catalog| Ok(catalog.has_session(id))).await?;
        if !(exists && session_owners.claim(id, self.grant, replica)) {
            *session = NO_SESSION;
        }
        Ok(())
    }

    async fn confine_puts(&self, mut puts: Vec<Put>) -> Answer<Vec<Put>> {
        let version_of = |key: &Key| {
            models::relayed_version(key.as_bytes()).or(models::parse_key(key.as_bytes()).map(|(id, _)| id))
        };
        let versions =
            self.own_versions(puts.iter().filter_map(|put| version_of(&put.key)).collect()).await?;
        let extents = puts.iter().flat_map(|put| put.object.extents.iter().copied()).collect();
        let doubted = self.backend.vouchers.doubt(&self.backend.replica, &self.grant.name, extents).await?;
        for Put { key, object, .. } in &mut puts {
            if version_of(key).is_some_and(|id| !versions.contains(&id)) {
                let nowhere = models::key_prefix(NO_VERSION);
                *key = [&nowhere, &key.as_bytes()[nowhere.len()..]].concat().into();
            }
            for extent in
                object.extents.iter_mut().filter(|extent| doubted.contains(&(extent.node, extent.id)))
            {
                extent.node = NO_NODE;
            }
            object.policy.group = object.policy.group.and_then(|group| own_group(key, group));
        }
        Ok(puts)
    }

    async fn confine_change(&self, change: &mut Change) -> Answer<()> {
        match change {
            Change::Enlist { holder, .. } | Change::Enter { holder, .. } | Change::Open { holder, .. } => {
                *holder = self.grant.own_ticket(*holder);
            }
            Change::Finish { id, .. }
            | Change::Publish { id, .. }
            | Change::Fail { id, .. }
            | Change::Report { id, .. }
            | Change::Rely { id, .. }
            | Change::Lose(id) => self.confine_version(id).await?,
            Change::Retire(ids) => {
                let own = self.own_versions(ids.iter().copied().collect()).await?;
                ids.retain(|id| own.contains(id));
            }
            Change::Tidy => {}
        }
        Ok(())
    }

    async fn confine_version(&self, id: &mut u64) -> Answer<()> {
        *id = self.own_versions([*id].into()).await?.pop_first().unwrap_or(NO_VERSION);
        Ok(())
    }

    /// One that does not exist yet is nobody's, or a tenant could guess the next.
    async fn own_versions(&self, ids: BTreeSet<u64>) -> Answer<BTreeSet<u64>> {
        if ids.is_empty() || !self.grant.is_limited() {
            return Ok(ids);
        }
        self.backend
            .read(|catalog| {
                let is_own =
                    |id: &u64| catalog.models().terms(*id).is_some_and(|of| self.covers_model(&of.model));
                Ok(ids.iter().copied().filter(is_own).collect())
            })
            .await
    }

    fn covers_model(&self, model: &str) -> bool {
        self.grant
            .namespaces
            .as_ref()
            .is_none_or(|own| own.iter().any(|namespace| namespace.has_model(model)))
    }
}

/// The keys of a group are pinned and evicted together, so none may reach into another namespace.
fn own_group(key: &Key, group: GroupId) -> Option<GroupId> {
    let mut hasher = blake3::Hasher::new_derive_key("shardwell tenant's group 1");
    hasher.update(&group.to_le_bytes()).update(split(key.as_bytes()).0);
    GroupId::named(hasher.finalize().as_bytes())
}
