//! Byte streams between processes. The actors reach the network only through [`Network`], so that a
//! simulator can stand in for it.

mod activity;
mod credentials;
mod descriptors;
mod followed;
mod grant;
mod handshake;
mod in_process;
mod lobby;
mod network;
mod os;
mod polling;
mod refusal;
mod resolver;
pub mod rpc;
mod service;
mod stream;
#[cfg(test)]
mod tests;
mod tls;
pub(crate) mod unix;
mod wrapper;

use std::io;

pub use credentials::{Credentials, Identity, Token};
pub use descriptors::Allowance;
pub use followed::{Followed, in_file, read_setting};
use futures::future::BoxFuture;
pub use grant::{Grant, Role};
pub use handshake::{Agreement, dial};
pub(crate) use handshake::{answer_locally, dial_locally};
pub use in_process::InProcess;
pub use lobby::{Capacity, Door, Stranger, admit, refused_connections};
pub use network::{Guarded, Listener, Network};
pub use os::{OsNetwork, bind};
pub use polling::allow_polling;
pub(crate) use polling::eagerly;
pub(crate) use refusal::denied;
pub use refusal::{is_denied, is_forbidden, is_incompatible};
pub use resolver::Resolver;
pub use service::Service;
pub(crate) use stream::send;
pub use stream::{BoxStream, Stream, within};
pub use tls::{Certificate, Tls};

impl<'l> Door for Box<dyn Listener + 'l> {
    type Connection = BoxStream;

    fn accept(&mut self) -> BoxFuture<'_, io::Result<(BoxStream, String)>> {
        Box::pin(async {
            let stream = Listener::accept(&mut **self).await?;
            let peer = stream.peer();
            Ok((stream, peer))
        })
    }
}

/// Runs `handle` for each connection that has the credentials and asks for one of `services`, until this future
/// is dropped.
pub async fn serve<F>(
    listener: Box<dyn Listener>,
    credentials: Credentials,
    services: &'static [Service],
    handle: impl Fn(Agreement, BoxStream) -> F + Clone + Send + 'static,
) where
    F: Future<Output = io::Result<()>> + Send,
{
    let greet = move |stream, stranger: Stranger| {
        let (credentials, handle) = (credentials.clone(), handle.clone());
        async move {
            let activity = stranger.activity.clone();
            let (agreement, stream) =
                stranger.prove(handshake::answer(stream, services, &credentials)).await?;
            // Masters are few, and an RDMA connection is busiest while its stream is quiet.
            let stays = matches!(agreement.service, Service::Raft | Service::Rdma);
            let (caller, stream) =
                (agreement.caller.clone(), if stays { stream } else { activity.watch(stream) });
            credentials.until_revoked(&caller, handle(agreement, stream)).await
        }
    };
    let capacity = if services.contains(&Service::Master) { Capacity::Most } else { Capacity::Half };
    admit(listener, capacity, greet).await;
}
