use shardwell_transport::net::{BoxStream, rpc::Caller};
use tarpc::{
    client::{Channel, RpcError},
    context::Context,
};

use crate::protocol::{MasterRequest, MasterResponse, v1};

/// A connection to a master, in the protocol version that the two sides agreed on.
#[derive(Clone)]
pub(super) enum MasterChannel {
    Newest(Channel<MasterRequest, MasterResponse>),
    V1(Channel<v1::Request, v1::Response>),
}

impl Caller for MasterChannel {
    fn start(stream: BoxStream, version: u16) -> Self {
        match version {
            1 => Self::V1(Channel::start(stream, version)),
            _ => Self::Newest(Channel::start(stream, version)),
        }
    }
}

impl MasterChannel {
    /// `None` if the master speaks version 1, and that lacks the method.
    pub async fn call(
        self,
        context: Context,
        request: MasterRequest,
    ) -> Result<Option<MasterResponse>, RpcError> {
        match self {
            Self::Newest(channel) => channel.call(context, request).await.map(Some),
            Self::V1(channel) => {
                let Some(request) = v1::Request::freeze(request) else {
                    // The master may have been upgraded since. Only a call finds out that this connection has ended.
                    return Box::pin(channel.call(context, v1::Request::Locate {})).await.map(|_| None);
                };
                Ok(Some(Box::pin(channel.call(context, request)).await?.thaw()))
            }
        }
    }
}
