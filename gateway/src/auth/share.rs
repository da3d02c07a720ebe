//! Signing a browser in to one service: a link sets a cookie on that service's own host name.

use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use postern_proto::{Code, Result, headers};
use postern_support::{Response, full};

use crate::peer::Peer;

pub const LINK_PREFIX: &str = "/?postern-share=";
/// The prefix keeps sibling host names from planting a cookie of their own, and browsers allow it only over TLS.
const SECURE_COOKIE: &str = "__Host-postern-share";
const PLAIN_COOKIE: &str = "postern-share";

fn cookie_name(peer: &Peer) -> &'static str {
    if peer.is_secure { SECURE_COOKIE } else { PLAIN_COOKIE }
}

/// Answers a link whose token has been checked, and takes the token out of the address bar.
pub fn sign_in(token: &str, peer: &Peer) -> Response {
    let secure = if peer.is_secure { "; Secure" } else { "" };
    let cookie = headers::text_value(&format!("{}={token}; Path=/; HttpOnly; SameSite=Lax{secure}", cookie_name(peer)));
    let mut response = Response::new(full(""));
    *response.status_mut() = StatusCode::SEE_OTHER;
    let fixed =
        [(header::LOCATION, "/"), (header::CACHE_CONTROL, "no-store"), (header::REFERRER_POLICY, "no-referrer")];
    response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.headers_mut().insert(header::SET_COOKIE, cookie);
    response
}

/// Takes our cookie off a request and returns its token. Joins the rest into one line, as HTTP/1.1 origins expect.
pub fn take_cookie(fields: &mut HeaderMap, peer: &Peer) -> Option<Vec<u8>> {
    let lines = fields.get_all(header::COOKIE);
    let cookies = || lines.iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';')).map(<[u8]>::trim_ascii);
    let value_of = |cookie: &[u8], name: &str| Some(cookie.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.to_vec());
    let is_ours = |cookie: &[u8]| [SECURE_COOKIE, PLAIN_COOKIE].iter().any(|name| value_of(cookie, name).is_some());
    if lines.iter().nth(1).is_none() && !cookies().any(is_ours) {
        return None;
    }
    let token = cookies().find_map(|cookie| value_of(cookie, cookie_name(peer)));
    let others = cookies().filter(|cookie| !is_ours(cookie)).collect::<Vec<_>>().join(&b"; "[..]);
    match HeaderValue::from_bytes(&others).ok().filter(|others| !others.is_empty()) {
        Some(others) => fields.insert(header::COOKIE, others),
        None => fields.remove(header::COOKIE),
    };
    token
}

/// Refuses a request that another site's page caused, unless it is a plain link that a person followed.
/// `SameSite` alone would not do: every service below one domain counts as the same site.
pub fn check_same_origin(method: &Method, fields: &HeaderMap, peer: &Peer) -> Result<()> {
    let is = |name: &str, value: &str| fields.get(name).is_some_and(|found| found == value);
    let own_origin = [peer.scheme().as_bytes(), b"://", peer.host.as_ref().map_or(b"", HeaderValue::as_bytes)].concat();
    let is_own = match fields.get("sec-fetch-site") {
        Some(site) => site == "same-origin" || site == "none",
        None => fields.get(header::ORIGIN).is_none_or(|origin| origin.as_bytes() == own_origin),
    };
    if is_own || (method == Method::GET && is("sec-fetch-mode", "navigate") && is("sec-fetch-dest", "document")) {
        return Ok(());
    }
    Err(Code::Forbidden.because("a page of another site may not use this sign-in"))
}
