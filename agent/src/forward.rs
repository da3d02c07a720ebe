//! A local port that leads to another site's TCP service.

use std::sync::Arc;

use http::{Method, StatusCode};
use postern_proto::{
    Code, Name, Problem, Result, Size, Span, headers,
    tunnel::{
        head::{self, Opening},
        splice,
    },
};
use postern_support::{
    BoxIo, full, read_body,
    relay::{self, Exchange},
};
use tokio::net::TcpListener;

use crate::Site;

const CONNECT_WAIT: Span = Span::secs(30);

pub fn listen(site: &Arc<Site>, listener: TcpListener, service: Name) -> std::io::Result<()> {
    tracing::info!(address = %listener.local_addr()?, %service, "forwarding");
    let shared = site.clone();
    site.server.listen(listener, None, move |connection, peer| {
        let (site, service) = (shared.clone(), service.clone());
        async move {
            let ranges = &site.config.forward_from;
            if !ranges.is_empty() && !ranges.iter().any(|range| range.contains(&peer.ip())) {
                tracing::debug!(%peer, %service, "refused a connection from outside --forward-from");
            } else if let Err(problem) = forward(&site, &service, connection).await {
                tracing::warn!(%service, "cannot forward a connection: {problem}");
            }
        }
    });
    Ok(())
}

async fn forward(site: &Site, service: &Name, connection: BoxIo) -> Result<()> {
    let (mut opening, target) = (Opening::api(), format!("/r/{}/", service.in_path()));
    head::put_request(&mut opening, &Method::GET, &target, relay::upgrade_to(headers::TCP_UPGRADE).iter());
    let mut exchange =
        Exchange::open(&site.tunnel().await?, &opening, full(""), true).map_err(|(problem, _)| problem)?;
    let response = exchange.head(CONNECT_WAIT).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let body =
            read_body(exchange.into_response(response, None, ())?.into_body(), Size(64 << 10), |_| Ok(())).await?;
        return Err(
            Problem::from_json(&body).unwrap_or_else(|| Code::InvalidRequest.because("it is not a TCP service"))
        );
    }
    let (sender, receiver) = exchange.into_stream();
    // How a connection ends is its two ends' business.
    let _ = splice(connection, sender, receiver).await;
    Ok(())
}
