//! The same-host path: a node hands its memfd over a Unix socket, and the client copies with the CPU.

mod copier;
mod directory;
mod handover;
mod marks;
mod runs;

use std::{io, sync::Arc};

pub(crate) use copier::HostCopier;
use futures::future::BoxFuture;
pub use handover::OsSharing;
use shardwell_store::WriterId;

use crate::{
    Segment,
    net::{Credentials, Token},
};

/// Who may map a segment.
#[derive(Debug, Clone)]
pub enum Guests {
    /// Processes of this user, with a token if there are any.
    SameUser(Credentials),
    /// The credentials must have a token.
    AnyUser(Credentials),
}

/// How processes on one host come to share a segment. A simulator can stand in for it.
pub trait Sharing: Send + Sync {
    /// Equal for processes that can share memory without a directory in common.
    fn host(&self) -> &str;

    /// Whether a process with that `host` runs under this kernel, in whatever container.
    fn shares_machine(&self, host: &str) -> bool {
        self.host() == host
    }

    /// Whether an offer shows in the directory that this machine's containers share. The error says why not.
    fn find_in_directory(&self, _name: &str) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }

    /// The writers that have a memory file mapped, from this process's offer or an earlier one's. It may name a few more.
    fn writers_of(&self, segment: &Segment) -> io::Result<Vec<WriterId>>;

    /// Hands a segment out under `name` for as long as the returned future runs.
    fn offer(
        &self,
        name: &str,
        segment: Arc<Segment>,
        visitors: Arc<dyn Visitors>,
        guests: Guests,
    ) -> io::Result<BoxFuture<'static, ()>>;

    fn attach<'a>(
        &'a self,
        name: &'a str,
        writer: WriterId,
        token: Option<&'a Token>,
    ) -> BoxFuture<'a, io::Result<Box<dyn Attachment>>>;
}

/// Another process's segment, mapped here. The node reuses this writer's extents only once it is dropped.
pub trait Attachment: Send + Sync {
    fn segment(&self) -> &Segment;
}

/// The node's record of who has its segment mapped.
pub trait Visitors: Send + Sync {
    fn mapped(&self, writer: WriterId);

    /// The writer can no longer reach the memory, because it said so or because it `exited`.
    fn unmapped(&self, writer: WriterId, exited: bool);
}
