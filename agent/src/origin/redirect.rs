//! A `Location` that names the origin's own address would be useless to the caller, so it is given the public one.

use http::{HeaderMap, HeaderValue, Response, Uri, header};
use postern_proto::headers;
use postern_support::{is_loopback, port_of};

/// Where the caller sees the service.
pub struct PublicAddress {
    scheme: HeaderValue,
    host: HeaderValue,
    prefix: Option<HeaderValue>,
}

impl PublicAddress {
    pub fn of(request: &HeaderMap) -> Option<PublicAddress> {
        let (scheme, host) =
            (request.get(headers::FORWARDED_PROTO)?.clone(), request.get(headers::FORWARDED_HOST)?.clone());
        Some(PublicAddress { scheme, host, prefix: request.get(headers::FORWARDED_PREFIX).cloned() })
    }

    /// The `Location` to send in place of the response's own, if any. `sent_host` is the `Host` that the origin gets.
    pub fn relocate<B>(
        &self,
        response: &Response<B>,
        origin: &Uri,
        sent_host: Option<&HeaderValue>,
    ) -> Option<HeaderValue> {
        let location = response.headers().get(header::LOCATION)?.to_str().ok()?;
        let prefix = self.prefix.as_ref().map_or(Ok(""), HeaderValue::to_str).ok()?;
        let (site, target) = if location.starts_with('/') && !location.starts_with("//") {
            // Outside a redirect, a bare path is the application's own business.
            response.status().is_redirection().then_some((String::new(), location))?
        } else {
            let (scheme, rest) = location.split_once("://")?;
            let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            let named: Uri = format!("{scheme}://{authority}").parse().ok()?;
            let (named_host, own_host) = (named.host()?, origin.host()?);
            let same_host =
                named_host.eq_ignore_ascii_case(own_host) || (is_loopback(named_host) && is_loopback(own_host));
            let is_own =
                (same_host && port_of(&named) == port_of(origin)) || sent_host.is_some_and(|host| host == authority);
            is_own.then_some((format!("{}://{}", self.scheme.to_str().ok()?, self.host.to_str().ok()?), target))?
        };
        // An origin that knows its prefix has used it already.
        let rest = below(target, prefix)
            .filter(|_| !prefix.is_empty())
            .or(below(target, origin.path().trim_end_matches('/')))?;
        let slash = if rest.starts_with('/') { "" } else { "/" };
        // Two slashes at the start would name another host.
        let relocated = Some(format!("{site}{prefix}{slash}{rest}")).filter(|relocated| !relocated.starts_with("//"));
        HeaderValue::try_from(relocated?).ok()
    }
}

fn below<'a>(target: &'a str, base: &str) -> Option<&'a str> {
    target.strip_prefix(base).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_origins_own_address_is_rewritten() {
        let [scheme, host, prefix] = ["https", "gw.example.com", "/r/erp"].map(HeaderValue::from_static);
        let public = PublicAddress { scheme, host, prefix: Some(prefix) };
        let origin: Uri = "http://127.0.0.1:3000/app/".parse().unwrap();
        for (location, expected) in [
            ("http://localhost:3000/app/in?a=1", Some("https://gw.example.com/r/erp/in?a=1")),
            ("http://127.0.0.1:3000/app", Some("https://gw.example.com/r/erp/")),
            ("/app/in", Some("/r/erp/in")),
            ("/r/erp/in", Some("/r/erp/in")),
            ("/application", None),
            ("http://127.0.0.1:3001/app/in", None),
            ("https://login.example.com/app/", None),
            ("in", None),
        ] {
            let response = Response::builder().status(302).header("location", location).body(()).unwrap();
            let relocated = public.relocate(&response, &origin, None);
            assert_eq!(relocated.as_ref().map(|value| value.to_str().unwrap()), expected, "{location}");
        }
    }
}
