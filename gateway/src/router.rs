//! The first look at a request. Calls go straight to the relay; only the rest pay for a framework.

use std::{net::SocketAddr, sync::Arc};

use http::Request;
use postern_proto::{Code, Result, path, tunnel};
use postern_support::{Body, Response, full, respond};

use crate::{
    agents, api,
    gateway::Gateway,
    peer::{Entrance, Peer},
    relay::{self, Route},
};

pub struct Router {
    pub gateway: Arc<Gateway>,
    api: axum::Router,
}

impl Router {
    pub fn new(gateway: &Arc<Gateway>) -> Arc<Router> {
        Arc::new(Router { gateway: gateway.clone(), api: api::router(gateway.clone()) })
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>, socket: SocketAddr, entrance: Entrance) -> Response {
        let peer = Peer::of(&self.gateway, &request, socket, entrance);
        respond(self.route(request, peer).await)
    }

    pub async fn route(self: &Arc<Self>, request: Request<Body>, peer: Peer) -> Result<Response> {
        let gateway = &self.gateway;
        let uri = request.uri().clone();
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        if !peer.is_admin {
            let by_host =
                peer.host_name().filter(|_| peer.agent.is_none()).and_then(|host| gateway.services.by_host(host));
            let route = match (by_host, path::split_relay(target)) {
                (Some(service), _) => Some((Route::Host(service), target)),
                (None, Some((name, rest))) => Some((Route::Path(name), rest)),
                (None, None) => None,
            };
            if let Some((route, target)) = route {
                return relay::call(gateway, route, target, request, &peer).await;
            }
        }
        match uri.path() {
            "/healthz" => Ok(Response::new(full("ok\n"))),
            "/readyz" if gateway.server.stopping.is_cancelled() => {
                Err(Code::Overloaded.because("the gateway is stopping"))
            }
            // A full disk is left out: that gateway still relays and drains, which is how it recovers.
            "/readyz" => gateway.broker.resolve("").map(|_| Response::new(full("ok\n"))),
            tunnel::PATH if peer.agent.is_none() => Box::pin(agents::accept(self, request, peer)).await,
            path if path.starts_with("/v1/") => Box::pin(api::handle(gateway, self.api.clone(), request, peer)).await,
            _ if peer.is_admin => {
                Err(Code::NotFound.because("the admin listener serves /v1/…; calls go to the main listener"))
            }
            _ => {
                Err(Code::NotFound
                    .because("there is nothing here; services are at /r/{service}/… and the API at /v1/…"))
            }
        }
    }
}
