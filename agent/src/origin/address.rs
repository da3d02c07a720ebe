use std::{path::PathBuf, str::FromStr};

use anyhow::{Result, anyhow, bail, ensure};
use http::Uri;
use postern_support::parse_url;

/// Where an origin is. The agent connects nowhere else, whatever the gateway asks.
#[derive(Clone, Debug)]
pub struct Address {
    /// Always `http://` or `https://`. Its path is the base of every request's.
    pub url: Uri,
    pub transport: Transport,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transport {
    Http,
    /// HTTP/2 without TLS, for every request.
    H2c,
    Unix(PathBuf),
    Tcp,
}

impl Address {
    pub fn is_tcp(&self) -> bool {
        self.transport == Transport::Tcp
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Address> {
        let (transport, url) = match text.split_once("://") {
            _ if text.parse::<u16>().is_ok() => (Transport::Http, format!("http://localhost:{text}")),
            _ if let Some(rest) = text.strip_prefix("unix:") => {
                ensure!(cfg!(unix), "this system has no Unix sockets");
                let rest = rest.strip_prefix("//").unwrap_or(rest);
                let (socket, base) = rest.split_once(":/").unwrap_or((rest, ""));
                ensure!(!socket.is_empty(), "expected unix:/path/to/socket");
                (Transport::Unix(socket.into()), format!("http://localhost/{base}"))
            }
            Some(("http" | "https", _)) => (Transport::Http, text.into()),
            Some(("h2c", rest)) => (Transport::H2c, format!("http://{rest}")),
            Some(("tcp", rest)) => (Transport::Tcp, format!("http://{rest}")),
            None if text.contains(':') => (Transport::Http, format!("http://{text}")),
            _ => bail!("the origin must start with http://, https://, h2c://, tcp:// or unix:, or be a port"),
        };
        let url = parse_url(&url).map_err(|error| anyhow!("the origin's URL: {error}"))?;
        ensure!(transport != Transport::Tcp || url.port().is_some(), "a tcp:// origin needs a port");
        Ok(Address { url, transport })
    }
}
