//! Who may call each of a master's methods. A new method does not compile until it is named here.

use std::{borrow::Borrow, io};

use shardwell_store::{Key, models::Change, namespace::split};
use shardwell_transport::net::{Grant, Role};

use crate::protocol::{
    MasterRequest,
    requests::{Admin, Client, Node},
};

/// What passes here from a caller that is not [trusted](Grant::is_trusted) is also [confined](super::tenants). A method that
/// is open to all must have others' namespaces taken out of its answer there.
pub(super) fn authorise(grant: &Grant, request: &MasterRequest) -> io::Result<()> {
    match request {
        MasterRequest::Client(request) => match request {
            Client::Locate {}
            | Client::ClusterMap {}
            | Client::OpenSession { .. }
            | Client::Heartbeat { .. }
            | Client::CloseSession { .. }
            | Client::ReportEngine { kind: None, .. }
            | Client::Confirm { .. }
            | Client::Release { .. }
            | Client::Unreserve { .. }
            | Client::Shards { .. }
            | Client::Versions { model: None, .. } => Ok(()),
            Client::ReportEngine { kind: Some((namespace, _)), .. }
            | Client::EngineKinds { namespace, .. } => grant.require_namespace(namespace.borrow()),
            Client::Versions { model: Some(model), .. } => on_model(grant, Role::Read, model),
            Client::Lookup { keys, .. } | Client::Exists { keys, .. } => on_keys(grant, Role::Read, &**keys),
            Client::List { prefix, .. } => on_prefix(grant, prefix),
            Client::Events { interest, .. } => match &interest.namespace {
                Some(namespace) => on_prefix(grant, &namespace.add_to_prefix(&interest.prefix)),
                None => grant.require_all_namespaces(),
            },

            Client::Put { puts, .. } => on_keys(grant, Role::Write, puts.iter().map(|put| &put.key)),
            Client::Remove { keys, .. } => on_keys(grant, Role::Write, &**keys),
            Client::Reserve { keys, .. } => on_keys(grant, Role::Write, keys.iter().map(|(key, _)| key)),
            Client::AddReplicas { copies } => {
                // Nodes make replicas. A client only drops them.
                if copies.iter().any(|copy| !copy.extents.is_empty()) {
                    grant.require_all_namespaces()?;
                }
                on_keys(grant, Role::Write, copies.iter().map(|copy| &copy.key))
            }
            Client::ChangeModel { change } => match change {
                Change::Open { model, .. } => on_model(grant, Role::Read, model),
                Change::Enlist { terms, .. } | Change::Enter { terms, .. } => {
                    on_model(grant, Role::Write, &terms.model)
                }
                Change::Finish { .. }
                | Change::Publish { .. }
                | Change::Fail { .. }
                | Change::Report { .. }
                | Change::Rely { .. }
                | Change::Retire(_)
                | Change::Lose(_)
                | Change::Tidy => grant.require(Role::Write),
            },
        },
        MasterRequest::Node(
            Node::Join { .. }
            | Node::Heartbeat { .. }
            | Node::AuditExtents { .. }
            | Node::MakeRoom { .. }
            | Node::TakeRepairs { .. }
            | Node::Drain { .. }
            | Node::Unsaved { .. }
            | Node::Leave { .. }
            | Node::Floor { .. }
            | Node::Resume { .. }
            | Node::Extents { .. }
            | Node::ReportDamage { .. }
            | Node::MarkDiskOffline { .. }
            | Node::Rejoin { .. }
            | Node::Readable { .. },
        ) => grant.require(Role::Node),
        MasterRequest::Admin(request) => match request {
            Admin::Namespaces {} | Admin::Curves {} | Admin::Applied {} | Admin::ClusterVersion {} => Ok(()),
            Admin::History {} | Admin::Engines {} => grant.require_all_namespaces(),
            Admin::RemoveMaster { .. } | Admin::SetQuota { .. } => grant.require(Role::Admin),
        },
    }
}

fn on_keys<'k>(grant: &Grant, role: Role, keys: impl IntoIterator<Item = &'k Key>) -> io::Result<()> {
    grant.require(role)?;
    match grant.is_limited() {
        true => keys.into_iter().try_for_each(|key| grant.require_namespace(split(key.as_bytes()).0)),
        false => Ok(()),
    }
}

fn on_prefix(grant: &Grant, prefix: &Key) -> io::Result<()> {
    match split(prefix.as_bytes()) {
        // Half of a namespace's own prefix would match the keys of several.
        ([], [_, ..]) if prefix.check().is_err() => grant.require_all_namespaces(),
        (namespace, _) => grant.require_namespace(namespace),
    }
}

fn on_model(grant: &Grant, role: Role, model: &str) -> io::Result<()> {
    grant.require(role)?;
    match model.split_once('\0') {
        Some((namespace, _)) => grant.require_namespace(namespace.as_bytes()),
        None => grant.require_all_namespaces(),
    }
}
