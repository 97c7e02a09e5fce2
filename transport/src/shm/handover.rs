//! Passes a segment to another process, and watches for as long as it could write to it.
//!
//! After the usual handshake the client sends its writer id and a pidfd of itself; the node answers with its capacity, the memfd,
//! and the descriptor of its GPU memory if it has that.
//! A byte from the client then means that it has let go of the memory.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use rustix::{
    net::SendFlags,
    process::{PidfdFlags, getpid, pidfd_open},
};
use shardwell_store::WriterId;
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    net::{UnixListener, UnixStream},
};

use super::{
    Attachment, Guests, Sharing, Visitors,
    directory::{SocketDirectory, SocketFile},
    marks,
};
use crate::{
    Segment,
    codec::malformed,
    fork::Uninherited,
    net::{
        self, Capacity, Door, Service, Stranger, Token,
        unix::{self, check_user, receive, send},
        within,
    },
};

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// Sharing through Unix sockets. Each offer has an abstract one, which reaches as far as its network namespace, and if it can
/// one of the same name in a directory, for other containers.
#[derive(Debug)]
pub struct OsSharing {
    host: String,
    directory: SocketDirectory,
}

impl Default for OsSharing {
    fn default() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
        Self {
            host: format!("{}/{}", boot.trim(), namespace.display()),
            directory: SocketDirectory::from_environment(),
        }
    }
}

impl OsSharing {
    async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        match unix::connect(name).await {
            Err(_) if self.directory.find(name).is_ok() => self.directory.connect(name).await,
            connected => connected,
        }
    }
}

/// An offer's sockets, which share one limit on connections.
struct Sockets(Uninherited<UnixListener>, Option<SocketFile>);

impl Door for Sockets {
    type Connection = UnixStream;

    fn accept(&mut self) -> BoxFuture<'_, io::Result<(UnixStream, String)>> {
        let in_namespace = Door::accept(&mut self.0);
        let Some(file) = &mut self.1 else { return in_namespace };
        Box::pin(async {
            tokio::select! {
                accepted = in_namespace => accepted,
                accepted = Door::accept(&mut file.listener) => accepted,
            }
        })
    }
}

impl Sharing for OsSharing {
    fn host(&self) -> &str {
        &self.host
    }

    fn shares_machine(&self, host: &str) -> bool {
        let [ours, theirs] = [&self.host, host].map(|host| host.split('/').next().unwrap_or_default());
        self.host == host || (ours == theirs && !ours.is_empty())
    }

    fn find_in_directory(&self, name: &str) -> io::Result<()> {
        self.directory.find(name)
    }

    fn writers_of(&self, segment: &Segment) -> io::Result<Vec<WriterId>> {
        marks::marked_writers(segment.files()[0])
    }

    fn offer(
        &self,
        name: &str,
        segment: Arc<Segment>,
        visitors: Arc<dyn Visitors>,
        guests: Guests,
    ) -> io::Result<BoxFuture<'static, ()>> {
        let any_user = matches!(guests, Guests::AnyUser(_));
        let sockets = Sockets(unix::listen(name)?, self.directory.listen(name, any_user));
        let host = move |stream, stranger| {
            host_visit(stream, stranger, guests.clone(), segment.clone(), visitors.clone())
        };
        Ok(Box::pin(net::admit(sockets, Capacity::Half, host)))
    }

    fn attach<'a>(
        &'a self,
        name: &'a str,
        writer: WriterId,
        token: Option<&'a Token>,
    ) -> BoxFuture<'a, io::Result<Box<dyn Attachment>>> {
        Box::pin(
            async move { Ok(Box::new(Visit::begin(self.connect(name).await?, writer, token).await?) as _) },
        )
    }
}

async fn host_visit(
    mut stream: UnixStream,
    stranger: Stranger,
    guests: Guests,
    segment: Arc<Segment>,
    visitors: Arc<dyn Visitors>,
) -> io::Result<()> {
    // A mapping cannot be taken back, so a visit outlasts its token.
    let credentials = match &guests {
        Guests::AnyUser(credentials) if credentials.tokens.is_some() => credentials,
        Guests::AnyUser(credentials) | Guests::SameUser(credentials) => {
            check_user(&stream).map(|()| credentials)?
        }
    };
    let greet = async {
        net::answer_locally(&mut stream, Service::Segment, credentials).await?;
        receive(&stream).await
    };
    let (writer, mut files) = stranger.prove(within(HANDOVER_TIMEOUT, greet)).await?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it is registered.
    let process = files
        .pop()
        .map(|pidfd| unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) })
        .transpose()?;
    let mut files = segment.files();
    let marked = segment.journal().map(|_| marks::marked_for(files[0], WriterId(writer))).transpose()?;
    files[0] = marked.as_ref().map_or(files[0], AsFd::as_fd);
    visitors.mapped(WriterId(writer));
    let sent = send(&stream, segment.capacity(), &files).await;
    drop(marked);
    let released = async {
        // A closed socket proves nothing while the process lives: its mapping may remain.
        let said_so = stream.read_u8().await.is_ok();
        if !said_so && process.is_some() {
            std::future::pending::<()>().await;
        }
        said_so
    };
    let exited = async {
        match &process {
            Some(pidfd) => drop(pidfd.readable().await),
            None => std::future::pending().await,
        }
    };
    let exited = sent.is_ok() && tokio::select! { said_so = released => !said_so, () = exited => true };
    visitors.unmapped(WriterId(writer), exited);
    sent
}

struct Visit {
    segment: Option<Arc<Segment>>,
    socket: OwnedFd,
    process: u32,
}

impl Visit {
    async fn begin(mut stream: UnixStream, writer: WriterId, token: Option<&Token>) -> io::Result<Self> {
        // Anybody can take an abstract name, so the node too must show its user or the token.
        token.map_or_else(|| check_user(&stream), |_| Ok(()))?;
        within(HANDOVER_TIMEOUT, net::dial_locally(&mut stream, Service::Segment, token)).await?;
        // Built first, so that every way out of this function tells the node that nothing is mapped.
        let socket = stream.as_fd().try_clone_to_owned()?;
        let mut attachment = Self { segment: None, socket, process: std::process::id() };
        // A pidfd works from any PID namespace, as a number would not.
        // Without pidfds (before Linux 5.3) the node has to take the socket's closing for our exit.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        send(&stream, writer.0, process.as_ref().map(AsFd::as_fd).as_slice()).await?;
        let (capacity, files) = within(HANDOVER_TIMEOUT, receive(&stream)).await?;
        let mut files = files.into_iter();
        let (file, gpu) = (files.next(), files.next());
        attachment.segment =
            Some(Segment::open(file.ok_or_else(|| malformed("the node sent no segment"))?, gpu, capacity)?);
        Ok(attachment)
    }
}

impl Attachment for Visit {
    fn segment(&self) -> &Segment {
        self.segment.as_ref().expect("an attachment is only returned with its segment")
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // A forked child shares the socket, but must not speak for its parent.
        if self.process == std::process::id() {
            rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL).ok();
        }
    }
}
