//! Who asks a guarded route. The master's own client may read everything, so those routes get it only through here.

use std::sync::Arc;

use axum::{extract::FromRequestParts, http::request::Parts};
use shardwell::{Client, Error};
use shardwell_transport::net::Grant;

use super::context::{Answer, Context, Failure};

pub struct Viewer {
    pub context: Arc<Context>,
    pub grant: Arc<Grant>,
}

impl FromRequestParts<Arc<Context>> for Viewer {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, context: &Arc<Context>) -> Answer<Self> {
        let grant =
            request.extensions.remove().ok_or_else(|| Error::System("the route has no guard".into()))?;
        Ok(Self { context: context.clone(), grant })
    }
}

impl Viewer {
    pub fn may_see(&self, namespace: &str) -> bool {
        self.grant.require_named(namespace).is_ok()
    }

    /// For reading one namespace.
    pub async fn client(&self, namespace: &str) -> Answer<Client> {
        self.grant.require_named(namespace).map_err(Failure::Forbidden)?;
        Ok(self.context.client().await?.in_namespace(namespace)?)
    }
}
