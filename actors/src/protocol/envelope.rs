//! Carries a master's three services over one connection.

use serde::{Deserialize, Serialize};
use tarpc::RequestName;

use super::Answer;

/// Each service's requests, under the name of its variant in [`MasterRequest`].
pub(crate) mod requests {
    pub(crate) use crate::protocol::{
        admin::AdminRpcRequest as Admin, client::ClientRpcRequest as Client,
        node::NodeControlRpcRequest as Node,
    };
}

/// Likewise for [`MasterResponse`].
pub(crate) mod responses {
    pub(crate) use crate::protocol::{
        admin::AdminRpcResponse as Admin, client::ClientRpcResponse as Client,
        node::NodeControlRpcResponse as Node,
    };
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum MasterRequest {
    Client(requests::Client),
    Node(requests::Node),
    Admin(requests::Admin),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MasterResponse {
    Client(responses::Client),
    Node(responses::Node),
    Admin(responses::Admin),
}

impl RequestName for MasterRequest {
    fn name(&self) -> &str {
        match self {
            Self::Client(request) => request.name(),
            Self::Node(request) => request.name(),
            Self::Admin(request) => request.name(),
        }
    }
}

/// A message whose answer has the type `T`. The code that sends and repeats it does not depend on `T`, and so is
/// compiled once.
pub(crate) struct Request<T> {
    pub message: MasterRequest,
    /// Gives `None` for the response to another method.
    pub answer: fn(MasterResponse) -> Option<Answer<T>>,
}

/// Makes a [`Request`] from a service, a method and its arguments: `request!(Node::Leave { node })`.
macro_rules! request {
    ($service:ident::$method:ident $arguments:tt) => {{
        use $crate::protocol::{MasterRequest, MasterResponse, requests, responses};
        $crate::protocol::Request {
            message: MasterRequest::$service(requests::$service::$method $arguments),
            answer: |response| match response {
                MasterResponse::$service(responses::$service::$method(answer)) => Some(answer),
                _ => None,
            },
        }
    }};
}
pub(crate) use request;
