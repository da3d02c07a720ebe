//! A port on the gateway that leads straight to a TCP service, for the address ranges that it names.

use std::{net::IpAddr, sync::Arc};

use http::{Method, StatusCode};
use postern_proto::{
    Code, Name, Result, headers,
    tunnel::{
        head::{self, Opening},
        splice,
    },
};
use postern_support::{BoxIo, full, relay};
use tokio::net::TcpListener;

use super::{live, replay::Replayable};
use crate::{config::TcpPort, gateway::Gateway, limits::Limiter};

struct Port {
    gateway: Arc<Gateway>,
    service: Name,
    limiter: Limiter,
}

pub fn listen_tcp(gateway: &Arc<Gateway>, listener: TcpListener, port: &TcpPort) -> anyhow::Result<()> {
    tracing::info!(address = %listener.local_addr()?, service = %port.service, "serving a TCP port");
    let limiter = Limiter::new(&port.allow_from, None, None)?;
    let port = Arc::new(Port { gateway: gateway.clone(), service: port.service.clone(), limiter });
    gateway.server.listen(listener, None, move |connection, peer| {
        let port = port.clone();
        async move {
            if let Err(problem) = port.relay(connection, peer.ip()).await {
                tracing::debug!(%peer, service = %port.service, "a TCP connection ended: {problem}");
            }
        }
    });
    Ok(())
}

impl Port {
    async fn relay(&self, connection: BoxIo, address: IpAddr) -> Result<()> {
        self.limiter.check_address(address, "port")?;
        let offline = || Code::ServiceOffline.because("the service is offline");
        let service = self.gateway.services.get(&self.service).ok_or_else(offline)?;
        let setup = service.setup.load_full();
        let _slot = setup.limiter.admit(address, "service")?;
        let mut opening = Opening::call(&self.service);
        head::put_request(&mut opening, &Method::GET, "/", relay::upgrade_to(headers::TCP_UPGRADE).iter());
        let sent = live::send(&service, &opening, Replayable::new(full("")), true, setup.settings.timeout).await?;
        let (exchange, _) =
            sent.ok().filter(|(_, head)| head.status() == StatusCode::SWITCHING_PROTOCOLS).ok_or_else(offline)?;
        let (sender, receiver) = exchange.into_stream();
        splice(connection, sender, receiver).await
    }
}
