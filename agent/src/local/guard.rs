//! Who may use the agent's rights through its local ports.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::{Request, header, uri::Authority};
use postern_proto::{Code, Result, headers};
use postern_support::is_loopback;

/// What local programs must present, if anything.
#[derive(Clone)]
pub struct Secret(Option<Arc<str>>);

impl Secret {
    pub fn new(secret: Option<String>) -> Secret {
        Secret(secret.map(Arc::from))
    }

    pub fn is_needed(&self) -> bool {
        self.0.is_some()
    }

    pub fn check(&self, given: &[u8]) -> Result<()> {
        let checked = self.0.as_ref().map_or(Ok(()), |secret| verify_slices_are_equal(secret.as_bytes(), given));
        checked.map_err(|_| Code::Unauthenticated.because("give the agent's local secret"))
    }

    /// Refuses web pages and, if there is a secret, those without it. Takes the secret off the request.
    pub fn admit<B>(&self, request: &mut Request<B>) -> Result<()> {
        let fields = request.headers_mut();
        // A page cannot remove these. Only what a person typed into the address bar has `none`.
        if fields.contains_key(header::ORIGIN) || fields.get("sec-fetch-site").is_some_and(|site| site != "none") {
            return Err(Code::Forbidden.because("web pages may not use the agent's local API"));
        }
        let own_header = fields.remove(headers::AUTHORIZATION);
        if self.is_needed() {
            let given = own_header.or_else(|| fields.remove(header::AUTHORIZATION));
            return self.check(given.as_ref().and_then(headers::bearer).unwrap_or_default());
        }
        // A page can point a name of its own at 127.0.0.1, and then its requests count as same-origin.
        let host = fields.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        if host.as_ref().or(request.uri().authority()).is_some_and(|host| !is_loopback(host.host())) {
            return Err(Code::Forbidden.because("address the agent's local API as localhost or 127.0.0.1"));
        }
        Ok(())
    }
}
