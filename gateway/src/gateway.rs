use std::sync::Arc;

use bytes::Bytes;
use http::Uri;
use postern_broker::{Broker, channels::Channels};
use postern_proto::{Result, Size, Timestamp, api::Limits};
use postern_support::{Body, read_body, server::Server};

use crate::{
    agents::Agents,
    auth::Auth,
    calls::Waiters,
    config::Config,
    events::Events,
    limits::{BodyBudget, Reservation},
    services::Services,
};

/// What all the parts of a running gateway share.
pub struct Gateway {
    pub config: Config,
    pub limits: Limits,
    /// Where callers and agents reach the main listener.
    pub public_url: Uri,
    pub started_at: Timestamp,
    pub broker: Broker,
    pub channels: Channels,
    pub auth: Auth,
    pub services: Services,
    pub agents: Agents,
    pub waiters: Arc<Waiters>,
    pub events: Events,
    pub bodies: BodyBudget,
    /// Its `stopping` starts the drain, and its `tasks` are the work that a drain waits for.
    pub server: Server,
}

impl Gateway {
    /// Reads a whole body. It counts against the memory for bodies until the reservation is dropped.
    pub async fn gather(&self, body: Body, limit: Size) -> Result<(Bytes, Reservation<'_>)> {
        let mut reservation = self.bodies.reserve();
        Ok((read_body(body, limit, |bytes| reservation.grow(bytes)).await?, reservation))
    }

    /// The public URL with no slash at the end.
    pub fn base_url(&self) -> String {
        self.public_url.to_string().trim_end_matches('/').to_owned()
    }
}
