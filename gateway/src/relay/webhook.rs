//! Webhook signatures: checked on arrival in place of a token, and made afresh at delivery if the service asks.

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use postern_broker::Idempotency;
use postern_proto::{
    Code, Problem, Result, Timestamp,
    api::{Provider, Webhook},
    headers,
};

const STRIPE_SIGNATURE: &str = "stripe-signature";
const STANDARD_ID: &str = "webhook-id";
const STANDARD_TIMESTAMP: &str = "webhook-timestamp";
const STANDARD_SIGNATURE: &str = "webhook-signature";

fn refuse(why: impl Into<String>) -> Problem {
    Code::BadSignature.because(why)
}

/// Checks a service's webhook settings.
pub fn check(hook: &Webhook) -> Result<()> {
    let invalid = |why: &str| Err(Code::InvalidRequest.because(why));
    if hook.secret.is_empty() || !hook.path.starts_with('/') {
        return invalid("it needs a secret, and a path that starts with /");
    }
    if [&hook.header, &hook.id_header]
        .into_iter()
        .flatten()
        .any(|name| hook.provider != Provider::Hmac || name.parse::<HeaderName>().is_err())
    {
        return invalid("header and id_header are names of headers, and only for the provider hmac");
    }
    key(hook).map(drop)
}

pub fn is_at(hook: &Webhook, path: &str) -> bool {
    path.trim_end_matches('/') == hook.path.trim_end_matches('/')
}

/// Whether some origin might take this for the webhook's path, so that even a public service must not let it in unsigned.
pub fn may_be_at(hook: &Webhook, path: &str) -> bool {
    let plain = |path: &str| {
        let mut kept = Vec::new();
        for segment in percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_lowercase().split(['/', '\\'])
        {
            match segment.split(';').next().unwrap_or_default() {
                "" | "." => {}
                ".." => _ = kept.pop(),
                name => kept.push(name.to_owned()),
            }
        }
        kept
    };
    plain(path) == plain(&hook.path)
}

/// What the origin gets as `Postern-Caller`.
pub fn caller(hook: &Webhook) -> HeaderValue {
    HeaderValue::from_static(match hook.provider {
        Provider::Github => "webhook:github",
        Provider::Stripe => "webhook:stripe",
        Provider::Standard => "webhook:standard",
        Provider::Hmac => "webhook:hmac",
    })
}

fn key(hook: &Webhook) -> Result<hmac::Key> {
    if hook.provider != Provider::Standard {
        return Ok(hmac::Key::new(hmac::HMAC_SHA256, hook.secret.as_bytes()));
    }
    let secret =
        BASE64_STANDARD.decode(hook.secret.trim_start_matches("whsec_")).ok().filter(|secret| !secret.is_empty());
    let secret = secret
        .ok_or_else(|| Code::InvalidRequest.because("a Standard Webhooks secret is base64, usually after whsec_"))?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &secret))
}

/// The signature of the body, with each of `before` and a dot in front of it.
fn signature(hook: &Webhook, before: &[&str], body: &[u8]) -> Result<hmac::Tag> {
    let mut context = hmac::Context::with_key(&key(hook)?);
    before.iter().flat_map(|part| [part.as_bytes(), b"."]).chain([body]).for_each(|part| context.update(part));
    Ok(context.sign())
}

fn field<'a>(fields: &'a HeaderMap, name: &str) -> Result<&'a str> {
    fields
        .get(name)
        .and_then(|value| value.to_str().ok())
        .ok_or_else(|| refuse(format!("the header {name} is missing")))
}

/// Returns the key by which a repeat of this event is known, if its provider gives events ids.
pub fn verify(hook: &Webhook, method: &Method, fields: &HeaderMap, body: &[u8]) -> Result<Option<Idempotency>> {
    // No provider signs the method, so a captured event could otherwise be replayed as a DELETE.
    if method != Method::POST {
        return Err(refuse("a webhook is a POST; anything else needs a token"));
    }
    let (signed_at, id, given): (Option<&str>, Option<&str>, Vec<&str>) = match hook.provider {
        Provider::Github => (
            None,
            field(fields, "x-github-delivery").ok(),
            field(fields, "x-hub-signature-256")?.strip_prefix("sha256=").into_iter().collect(),
        ),
        Provider::Hmac => {
            let id = hook.id_header.as_ref().and_then(|name| field(fields, name).ok());
            (
                None,
                id,
                vec![field(fields, hook.header.as_deref().unwrap_or("x-signature"))?.trim_start_matches("sha256=")],
            )
        }
        Provider::Stripe => {
            let parts = field(fields, STRIPE_SIGNATURE)?.split(',').map(str::trim);
            let signed_at = parts.clone().find_map(|part| part.strip_prefix("t=")).unwrap_or_default();
            (Some(signed_at), None, parts.filter_map(|part| part.strip_prefix("v1=")).collect())
        }
        Provider::Standard => {
            let given =
                field(fields, STANDARD_SIGNATURE)?.split(' ').filter_map(|part| part.strip_prefix("v1,")).collect();
            (Some(field(fields, STANDARD_TIMESTAMP)?), Some(field(fields, STANDARD_ID)?), given)
        }
    };

    let signed_id = id.filter(|_| hook.provider == Provider::Standard);
    let expected = signature(hook, &signed_id.into_iter().chain(signed_at).collect::<Vec<_>>(), body)?;
    let mut decoded =
        given.iter().filter_map(|text| hex::decode(text).ok().or_else(|| BASE64_STANDARD.decode(text).ok()));
    if !decoded.any(|given| verify_slices_are_equal(&given, expected.as_ref()).is_ok()) {
        return Err(refuse("the signature does not match; check the secret"));
    }
    if let Some(signed_at) = signed_at {
        let signed_at = Timestamp::from_secs(signed_at.parse().map_err(|_| refuse("the timestamp is not a number"))?);
        if signed_at.0.abs_diff(Timestamp::now().0) > hook.tolerance.as_millis() {
            return Err(refuse(format!("it was signed at {signed_at}, more than {} from now", hook.tolerance)));
        }
    }

    #[derive(serde::Deserialize)]
    struct StripeEvent {
        id: String,
    }
    let event = (hook.provider == Provider::Stripe).then(|| serde_json::from_slice::<StripeEvent>(body).ok()).flatten();
    let id = id.or(event.as_ref().map(|event| event.id.as_str()));
    id.map(|id| Idempotency::new("webhook", id.as_bytes()).map(Idempotency::for_any_body)).transpose()
}

/// Replaces a signature that covers a time with one made now. The others do not go stale.
pub fn sign(hook: &Webhook, fields: &mut HeaderMap, body: &[u8]) -> Result<()> {
    let now = Timestamp::now().as_secs().to_string();
    let fresh = match hook.provider {
        Provider::Stripe => {
            vec![(STRIPE_SIGNATURE, format!("t={now},v1={}", hex::encode(signature(hook, &[&now], body)?)))]
        }
        Provider::Standard => {
            let signature = BASE64_STANDARD.encode(signature(hook, &[field(fields, STANDARD_ID)?, &now], body)?);
            vec![(STANDARD_SIGNATURE, format!("v1,{signature}")), (STANDARD_TIMESTAMP, now)]
        }
        Provider::Github | Provider::Hmac => Vec::new(),
    };
    for (name, value) in fresh {
        fields.insert(name, headers::text_value(&value));
    }
    Ok(())
}
