//! Tokens from an outside OpenID Connect issuer, whose claims the config file maps to rights.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::Request;
use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Validation,
    jwk::{Jwk, JwkSet},
};
use postern_proto::{Code, Result, Rights, Size, Timestamp, wildcard_match};
use postern_support::{Client, Dialer, parse_url, read_body};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{
    invalid,
    principal::{Life, Principal},
    refused,
};

const KEYS_FRESH_FOR: Duration = Duration::from_secs(900);
/// An unknown key id causes a fetch, and anyone can send one.
const FETCH_AT_MOST_EVERY: Duration = Duration::from_secs(5);
const FETCH_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerConfig {
    issuer: String,
    audience: String,
    /// Found through the issuer's discovery document if absent.
    jwks_url: Option<String>,
    ca: Option<PathBuf>,
    rules: Vec<Rule>,
}

/// Grants rights to tokens that have a claim with a value, in which `*` is a wildcard.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    claim: String,
    value: String,
    allow: Rights,
}

impl Rule {
    fn matches(&self, claim: &Value) -> bool {
        match claim {
            Value::String(text) => wildcard_match(self.value.as_bytes(), text.as_bytes()),
            Value::Array(items) => items.iter().any(|item| self.matches(item)),
            Value::Bool(_) | Value::Number(_) => self.matches(&claim.to_string().into()),
            _ => false,
        }
    }
}

struct Issuer {
    config: IssuerConfig,
    /// The keys, and when a fetch was last tried.
    keys: Mutex<(JwkSet, Option<Instant>)>,
}

pub struct Issuers(Vec<Issuer>);

impl Issuers {
    pub fn new(configs: &BTreeMap<String, IssuerConfig>) -> anyhow::Result<Issuers> {
        let issuer = |(name, config): (&String, &IssuerConfig)| {
            let url = config.jwks_url.as_ref().unwrap_or(&config.issuer);
            dialer(config, url).with_context(|| format!("[oidc.{name}]: {url}"))?;
            Ok(Issuer { config: config.clone(), keys: Mutex::new((JwkSet { keys: Vec::new() }, None)) })
        };
        configs.iter().map(issuer).collect::<anyhow::Result<_>>().map(Issuers)
    }

    pub async fn verify(&self, token: &[u8]) -> Result<Arc<Principal>> {
        // Read unverified only to choose whose keys must vouch for it.
        let claimed: Map<String, Value> = jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(refused)?;
        let issuer = self.0.iter().find(|issuer| claimed.get("iss").is_some_and(|name| *name == *issuer.config.issuer));
        let issuer = issuer.ok_or_else(|| invalid("it is from an issuer that this gateway does not know"))?;
        let jwk = issuer.key(jsonwebtoken::decode_header(token).map_err(refused)?.kid.as_deref()).await?;
        let key = DecodingKey::from_jwk(&jwk).map_err(refused)?;
        if key.family() == AlgorithmFamily::Hmac {
            return Err(invalid("its key is a published secret"));
        }

        let IssuerConfig { issuer, audience, rules, .. } = &issuer.config;
        let mut validation = Validation::new_for_family(key.family());
        validation.set_issuer(&[issuer]);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        validation.validate_nbf = true;
        let claims: Map<String, Value> = jsonwebtoken::decode(token, &key, &validation).map_err(refused)?.claims;

        let granted = rules.iter().filter(|rule| claims.get(&rule.claim).is_some_and(|claim| rule.matches(claim)));
        let rights = Rights(granted.flat_map(|rule| rule.allow.0.clone()).collect());
        let expires_at = Timestamp::from_secs(claims.get("exp").and_then(Value::as_f64).unwrap_or(0.0) as u64);
        let subject = claims.get("sub").and_then(Value::as_str).filter(|subject| !subject.contains(char::is_control));
        let subject = subject.ok_or_else(|| invalid("its subject is not printable"))?;
        let life = Life { expires_at: Some(expires_at), revoked: false };
        Ok(Arc::new(Principal::new(issuer, subject, rights, Default::default(), life)))
    }
}

impl Issuer {
    async fn key(&self, id: Option<&str>) -> Result<Jwk> {
        let find =
            |set: &JwkSet| set.keys.iter().find(|key| id.is_none() || key.common.key_id.as_deref() == id).cloned();
        let (keys, tried) = &mut *self.keys.lock().await;
        let patience = if find(keys).is_some() { KEYS_FRESH_FOR } else { FETCH_AT_MOST_EVERY };
        if tried.is_none_or(|tried| tried.elapsed() >= patience) {
            match timeout(FETCH_WAIT, self.fetch_keys()).await.context("no answer within 10 s").flatten() {
                Ok(fetched) => *keys = fetched,
                Err(error) => tracing::warn!(issuer = %self.config.issuer, "cannot fetch the issuer's keys: {error:#}"),
            }
            *tried = Some(Instant::now());
        }
        if keys.keys.is_empty() {
            return Err(Code::Overloaded.because("the keys of the token's issuer cannot be fetched at present"));
        }
        find(keys).ok_or_else(|| invalid("its issuer has no such key"))
    }

    async fn fetch_keys(&self) -> anyhow::Result<JwkSet> {
        #[derive(Deserialize)]
        struct Discovery {
            jwks_uri: String,
        }
        let discovery = format!("{}/.well-known/openid-configuration", self.config.issuer.trim_end_matches('/'));
        match &self.config.jwks_url {
            Some(url) => self.get(url).await,
            None => self.get(&self.get::<Discovery>(&discovery).await?.jwks_uri).await,
        }
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> anyhow::Result<T> {
        let response = Client::new(dialer(&self.config, url)?).send(Request::get(url).body(Bytes::new())?).await?;
        ensure!(response.status().is_success(), "{url} answered {}", response.status());
        Ok(serde_json::from_slice(&read_body(response.into_body(), Size::mib(1), |_| Ok(())).await?)?)
    }
}

fn dialer(config: &IssuerConfig, url: &str) -> anyhow::Result<Dialer> {
    let dialer = Dialer::new(parse_url(url)?, config.ca.as_deref(), None)?;
    dialer.require_privacy(false).ok().context("keys may be fetched only over https://")?;
    Ok(dialer)
}
