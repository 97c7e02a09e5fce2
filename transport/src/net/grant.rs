//! What the holder of a token may do.

use std::{borrow::Borrow, collections::BTreeSet, fmt, io, str::FromStr};

use shardwell_store::{Namespace, Ticket, WriterId};

use super::{Service, refusal::forbidden};

/// Each role may do all that those before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Read,
    Write,
    Node,
    Admin,
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named = |role: &Self| role.to_string().eq_ignore_ascii_case(text.trim());
        let named = [Self::Read, Self::Write, Self::Node, Self::Admin].into_iter().find(is_named);
        named.ok_or_else(|| "a role is read, write, node or admin".into())
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Node => "node",
            Self::Admin => "admin",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    /// The tenant. Tokens with one name share their sessions and tickets, so one can take another's place.
    pub name: String,
    pub role: Role,
    /// `None` for all.
    pub namespaces: Option<BTreeSet<Namespace>>,
}

impl Grant {
    /// For a server's own token, and for anyone where there is no token.
    pub const EVERYTHING: Self = Self { name: String::new(), role: Role::Admin, namespaces: None };

    pub fn is_limited(&self) -> bool {
        self.namespaces.is_some()
    }

    /// Whether it may change any byte in the store. Servers take such a caller's word on ids and extents.
    pub fn is_trusted(&self) -> bool {
        self.role >= Role::Write && !self.is_limited()
    }

    /// `namespace` is empty for the default one.
    pub fn covers(&self, namespace: &[u8]) -> bool {
        self.namespaces.as_ref().is_none_or(|namespaces| namespaces.contains(namespace))
    }

    pub fn may_use(&self, service: Service) -> bool {
        match service {
            // These judge each request.
            Service::Master | Service::Node | Service::Data => true,
            Service::Raft => self.role == Role::Admin,
            // A queue pair can read all that its node has registered, and write none of it.
            Service::Rdma => !self.is_limited(),
            // A mapping is writable, and an endpoint's regions have no namespace.
            Service::Segment | Service::Direct => self.is_trusted(),
        }
    }

    /// What servers call a writer of a caller that is not trusted, so that it cannot name another tenant's.
    pub fn own_writer(&self, writer: WriterId) -> WriterId {
        let (mut hasher, mut id) = (blake3::Hasher::new_derive_key("shardwell tenant's writer 1"), [0; 8]);
        hasher.update(&writer.0.to_le_bytes()).update(self.name.as_bytes()).finalize_xof().fill(&mut id);
        WriterId(u64::from_le_bytes(id))
    }

    pub fn own_ticket(&self, ticket: Ticket) -> Ticket {
        Ticket { writer: self.own_writer(ticket.writer), ..ticket }
    }

    pub fn require(&self, role: Role) -> io::Result<()> {
        match self.role >= role {
            true => Ok(()),
            false => Err(self.refuse(format_args!("has the role {}, and this needs {role}", self.role))),
        }
    }

    pub fn require_namespace(&self, namespace: &[u8]) -> io::Result<()> {
        match self.covers(namespace) {
            true => Ok(()),
            false => {
                let name =
                    if namespace.is_empty() { "default".into() } else { String::from_utf8_lossy(namespace) };
                Err(self.refuse(format_args!("may not use the namespace {name:?}")))
            }
        }
    }

    /// For a name as people type it. Only a grant of all namespaces passes one that is not valid.
    pub fn require_named(&self, name: &str) -> io::Result<()> {
        match name.parse::<Namespace>() {
            Ok(namespace) => self.require_namespace(namespace.borrow()),
            Err(_) => self.require_all_namespaces(),
        }
    }

    pub fn require_all_namespaces(&self) -> io::Result<()> {
        match self.is_limited() {
            true => Err(self.refuse("is limited to namespaces, and this concerns all of them")),
            false => Ok(()),
        }
    }

    pub fn refuse(&self, cause: impl fmt::Display) -> io::Error {
        forbidden(format!("the token of {:?} {cause}", self.name))
    }
}
