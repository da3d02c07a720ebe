//! A gateway, an agent and a small origin in one process, in a folder that is removed afterwards.

use std::{ffi::OsString, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request, StatusCode, header};
use postern_agent::Agent;
use postern_proto::{Rights, Size, api::NewToken, headers};
use postern_support::{
    Client, Dialer, Response, bind, boxed,
    config::listen_address,
    full, process, read_body, respond,
    server::{self, Server},
};
use tokio::time::timeout;

use crate::{config::Config, gateway::Gateway, serve};

const SERVICE: &str = "shop";
const CONNECT_WAIT: Duration = Duration::from_secs(10);

/// Take a tour, or try Postern on your own app, with no set-up
#[derive(clap::Args)]
pub struct Options {
    /// Exit after the tour
    #[arg(long)]
    once: bool,
    /// Serve your own app in place of the tour: app=3000
    #[arg(long, value_name = "SERVICE=ORIGIN")]
    expose: Vec<String>,
    /// Where to listen [default: 127.0.0.1:8080, or any free port if that is taken]
    #[arg(long, value_name = "ADDRESS", value_parser = listen_address)]
    listen: Option<SocketAddr>,
}

fn arguments(pairs: &[(&str, &str)], data: &Path) -> Vec<OsString> {
    pairs.iter().flat_map(|&(flag, value)| [flag.into(), value.into()]).chain(["--data".into(), data.into()]).collect()
}

pub async fn run(options: Options) -> Result<()> {
    // The tour cuts the link on purpose. With the user's own app, a warning says that it is not listening.
    process::init_logging(
        if options.expose.is_empty() { tracing::Level::ERROR } else { tracing::Level::WARN },
        process::LogFormat::Text,
    );
    let (stop, folder) = (process::stop_signal()?, tempfile::tempdir()?);
    let usual = SocketAddr::from(([127, 0, 0, 1], 8080));
    let listen =
        options.listen.or(bind(usual, "").is_ok().then_some(usual)).map_or("0".into(), |address| address.to_string());
    let flags = [("--listen", &*listen), ("--admin-listen", "0"), ("--drain-timeout", "1s")];
    let gateway = serve::start(Config::parse(&arguments(&flags, &folder.path().join("gateway")))?).await?;
    let url = gateway.base_url();
    println!("A gateway is listening at {url}.");

    let is_tour = options.expose.is_empty();
    let exposed = if is_tour { vec![format!("{SERVICE}={}", start_origin()?)] } else { options.expose };
    let (site_token, token) = (issue(&gateway, "site", "listen:*").await?, issue(&gateway, "you", "call:*").await?);
    let mut flags =
        vec![("--gateway", &*url), ("--token", &*site_token), ("--proxy", "none"), ("--drain-timeout", "1s")];
    flags.extend(exposed.iter().map(|origin| ("--expose", origin.as_str())));
    let start_agent = async || {
        // A folder of its own each time, since the last agent's store may take a moment to close.
        let data = tempfile::tempdir_in(&folder)?.keep();
        let agent = Agent::start(postern_agent::Config::parse(&arguments(&flags, &data))?).await?;
        timeout(CONNECT_WAIT, agent.connected()).await.context("the agent did not connect")?;
        anyhow::Ok(agent)
    };
    let mut agent = start_agent().await?;
    println!("An agent has dialled out to it, and opened no port of its own.");

    if is_tour {
        let mut caller =
            Caller { client: Client::new(Dialer::direct(gateway.public_url.clone(), None)?), token: &token };
        let orders = format!("/r/{SERVICE}/orders");
        println!("\n1. A live call, through the tunnel.");
        caller.show(Method::POST, &orders, "2 loaves", StatusCode::CREATED).await?;
        println!("\n2. The site goes offline. The next call is stored on disk, and gets a receipt.");
        agent.stop().await;
        let receipt = caller.show(Method::POST, &orders, "12 eggs", StatusCode::ACCEPTED).await?;
        println!("\n3. The site is back. The call is delivered, and the receipt leads to the real response.");
        agent = start_agent().await?;
        caller.show(Method::GET, &format!("{receipt}/response?wait=10s"), "", StatusCode::CREATED).await?;
    }

    if !options.once {
        suggest(&gateway, &token);
        stop.await;
    }
    agent.stop().await;
    serve::stop_within(&gateway, std::future::pending()).await;
    Ok(())
}

fn suggest(gateway: &Gateway, token: &str) {
    println!("\nTry it from another terminal:\n\n  export TOKEN={token}");
    for service in gateway.services.all() {
        let curl =
            format!("curl -i -H \"Authorization: Bearer $TOKEN\" {}/r/{}/", gateway.base_url(), service.name.in_path());
        println!("  {curl}\n  {curl} -H 'Prefer: respond-async' -d hello");
    }
    println!("  postern status --data {}", gateway.config.data.display());
    println!("\nCtrl-C stops the demo and removes its data.");
}

async fn issue(gateway: &Gateway, subject: &str, right: &str) -> Result<String> {
    Ok(gateway.auth.tokens.issue(NewToken::new(subject, Rights(vec![right.parse()?]), None)).await?.token)
}

/// Stands in for an on-site application: it says what it was sent.
fn start_origin() -> Result<SocketAddr> {
    let listener = bind(([127, 0, 0, 1], 0).into(), "the demo's origin")?;
    let address = listener.local_addr()?;
    let answer = async |request: Request<hyper::body::Incoming>| {
        let (parts, body) = request.into_parts();
        let body = read_body(boxed(body), Size::mib(1), |_| Ok(())).await?;
        let caller = parts.headers.get(headers::CALLER).and_then(|caller| caller.to_str().ok()).unwrap_or("nobody");
        let text =
            format!("The shop got {} {} from {caller}: {}\n", parts.method, parts.uri, String::from_utf8_lossy(&body));
        let mut response = Response::new(full(text));
        *response.status_mut() = if parts.method == Method::POST { StatusCode::CREATED } else { StatusCode::OK };
        response.headers_mut().insert(header::CONTENT_TYPE, headers::text_value("text/plain; charset=utf-8"));
        Ok(response)
    };
    let server = Server::new(server::HEAD_BYTES_MAX, server::HEAD_TIMEOUT, server::CONNECTIONS_MAX);
    server.listen_http(listener, None, move |request, _| async move { respond(answer(request).await) });
    Ok(address)
}

struct Caller<'a> {
    client: Client,
    token: &'a str,
}

impl Caller<'_> {
    /// Prints a request and its response, and returns the response's `Location`.
    async fn show(&mut self, method: Method, path: &str, body: &'static str, expected: StatusCode) -> Result<String> {
        println!("   > {method} {path}  {body}");
        let request =
            Request::builder().method(method).uri(path).header(header::AUTHORIZATION, format!("Bearer {}", self.token));
        let (parts, body) = self.client.send(request.body(Bytes::from(body))?).await?.into_parts();
        let body = read_body(body, Size::mib(1), |_| Ok(())).await?;
        println!("   < {}  {}", parts.status, String::from_utf8_lossy(&body).trim_end());
        ensure!(parts.status == expected, "the tour expected {expected}");
        Ok(parts.headers.get(header::LOCATION).map_or(Ok(""), |location| location.to_str())?.to_owned())
    }
}
