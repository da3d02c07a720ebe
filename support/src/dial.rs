//! Reaching a server: directly or through a proxy, with or without TLS.

use std::{net::IpAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::Uri;
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::{Intercept, Matcher},
};
use rustls::ClientConfig;
use socket2::SockRef;
use tokio::{net::TcpStream, time::timeout};
use tower_service::Service;

use crate::{BoxIo, Socket, describe, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// An `http://` or `https://` URL. `ws://` and `wss://` mean the same.
pub fn parse_url(text: &str) -> Result<Uri> {
    let text = text.trim();
    let url: Uri = text
        .strip_prefix("ws")
        .map_or_else(|| text.into(), |rest| format!("http{rest}"))
        .parse()
        .context("it is not a URL")?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "it must start with https:// or http://");
    let authority = url.authority().map_or("", |authority| authority.as_str());
    ensure!(!authority.contains('@'), "it must not hold a user name or password");
    ensure!(url.port().is_some() || url.host() == Some(authority), "its port is not valid");
    Ok(url)
}

pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
    host.parse().map_or(host == "localhost", |address: IpAddr| address.is_loopback())
}

pub fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}

/// The way to one server.
#[derive(Clone)]
pub struct Dialer {
    url: Uri,
    proxy: Option<Intercept>,
    tls: Option<Arc<ClientConfig>>,
}

impl Dialer {
    /// Never uses a proxy.
    pub fn direct(url: Uri, ca: Option<&Path>) -> Result<Dialer> {
        let tls = (url.scheme_str() == Some("https")).then(|| tls::client_config(ca)).transpose()?.map(Arc::new);
        Ok(Dialer { url, proxy: None, tls })
    }

    /// Uses `proxy` if given (`none` for none), and otherwise follows `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.
    pub fn new(url: Uri, ca: Option<&Path>, proxy: Option<&str>) -> Result<Dialer> {
        let variable = |name: &str| {
            [name.to_owned(), name.to_lowercase()]
                .iter()
                .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        let own_variable = if url.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let (setting, exceptions) = match proxy {
            Some("none") => (None, String::new()),
            Some(proxy) => (Some(proxy.to_owned()), String::new()),
            None => {
                (variable(own_variable).or_else(|| variable("ALL_PROXY")), variable("NO_PROXY").unwrap_or_default())
            }
        };
        let through =
            |proxy: &str, exceptions: &str| Matcher::builder().all(proxy).no(exceptions).build_lossy().intercept(&url);
        // Any valid proxy will do to learn whether the exceptions cover this server.
        let Some(setting) = setting.filter(|_| through("http://proxy", &exceptions).is_some()) else {
            return Dialer::direct(url, ca);
        };
        // The setting may hold a password, so errors quote no more of it than its scheme.
        let scheme = setting.split_once("://").map_or("http", |(scheme, _)| scheme);
        if !["http", "socks5", "socks5h"].contains(&scheme) {
            bail!(
                "the proxy scheme {} is not supported: use http://, socks5:// or socks5h://",
                postern_proto::quoted(scheme)
            );
        }
        let proxy = through(&setting, "")
            .context("the proxy's URL is not valid; percent-encode special characters in its password")?;
        Ok(Dialer { proxy: Some(proxy), ..Dialer::direct(url, ca)? })
    }

    pub fn url(&self) -> &Uri {
        &self.url
    }

    pub fn host(&self) -> &str {
        self.url.host().unwrap_or_default()
    }

    /// Without its credentials.
    pub fn proxy(&self) -> Option<&Uri> {
        self.proxy.as_ref().map(Intercept::uri)
    }

    /// Refuses to send a token in clear anywhere but over loopback.
    pub fn require_privacy(&self, insecure_plaintext: bool) -> Result<()> {
        let local =
            is_loopback(self.host()) && self.proxy().is_none_or(|proxy| is_loopback(proxy.host().unwrap_or_default()));
        ensure!(
            self.tls.is_some() || local || insecure_plaintext,
            "{} would carry the token in clear: use https://, or pass --insecure-plaintext",
            self.url
        );
        Ok(())
    }

    pub async fn connect_tcp(&self) -> Result<TcpStream> {
        let place = format!("{}:{}", self.host(), port_of(&self.url));
        let target: Uri = format!("http://{place}").parse()?;
        let mut direct = HttpConnector::new();
        direct.enforce_http(false);
        let connecting = async {
            let Some(proxy) = &self.proxy else {
                return direct
                    .call(target)
                    .await
                    .map_err(|error| anyhow!("cannot connect to {place}: {}", describe(&error)));
            };
            let connected = if proxy.uri().scheme_str() == Some("http") {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                let hint = "check its user name and password, and that it allows CONNECT to this port";
                tunnel.call(target).await.map_err(|error| format!("{}; {hint}", describe(&error)))
            } else {
                let address = format!(
                    "socks5://{}:{}",
                    proxy.uri().host().unwrap_or_default(),
                    proxy.uri().port_u16().unwrap_or(1080)
                );
                let mut socks = SocksV5::new(address.parse()?, direct);
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.into(), password.into());
                }
                socks.call(target).await.map_err(|error| describe(&error))
            };
            connected.map_err(|cause| anyhow!("the proxy {} did not connect us to {place}: {cause}", proxy.uri()))
        };
        let late = |_| anyhow!("cannot connect to {place}: no answer within 10 s");
        let stream = timeout(CONNECT_TIMEOUT, connecting).await.map_err(late)??.into_inner();
        crate::socket::tune(&SockRef::from(&stream))?;
        Ok(stream)
    }

    /// Adds TLS if the URL asks for it, offering `protocol` by ALPN.
    pub async fn secure(&self, stream: TcpStream, protocol: &[u8]) -> Result<BoxIo> {
        let Some(config) = &self.tls else { return Ok(Box::new(Socket::plain(stream))) };
        let late = |_| anyhow!("TLS with {} failed: no answer within 10 s", self.host());
        timeout(CONNECT_TIMEOUT, tls::connect(config, self.host(), protocol, stream)).await.map_err(late)?
    }

    pub async fn connect(&self, protocol: &[u8]) -> Result<BoxIo> {
        self.secure(self.connect_tcp().await?, protocol).await
    }
}
